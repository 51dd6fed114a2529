"""The manual's programs run, and its links and its list of folders are true."""

import re

import pytest
from models import python
from places import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(("page", "needs"), [("relax", "tvm"), ("pytorch", "onnxscript")])
@pytest.mark.slow
def test_a_pages_programs_run(tmp_path, page, needs):
    pytest.importorskip(needs)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    done = python("page.py", cwd=tmp_path)
    assert (bool(blocks), done.returncode, done.stderr) == (True, 0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_architecture_page_lists_the_package():
    table = (ROOT / "docs" / "architecture.md").read_text().split("| In `collage/` |")[1]
    rows = re.findall(r"^\|([^|]*)\|", table.split("\n\n")[0], re.M)
    listed = {name.rstrip("/") for row in rows for name in re.findall(r"`([^`]+)`", row)}
    assert listed == {p.name for p in (ROOT / "collage").glob("[!_]*") if p.name != "py.typed"}
