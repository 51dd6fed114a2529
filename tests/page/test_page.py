"""The page as a file: what it needs, what it shows as text, and which reports it opens."""

import dataclasses
import re

import awkward_module
import pytest
from awkward_module import NAMES
from models import python
from page_reading import search
from places import RELEASED

from collage.runtime.format import archive
from collage.tools.cli import main


def test_the_page_needs_neither_tvm_nor_the_modules_code(tmp_path):
    contents = awkward_module.module().contents
    program = dataclasses.replace(contents.program, library=b"not code")
    archive.write(dataclasses.replace(contents, program=program), tmp_path / "m.collage")
    code = """import sys, collage.tools.cli as cli
cli.main(['inspect', 'm.collage', '--html', 'p.html'])
print({'tvm', 'tvm_ffi', 'onnx', 'onnxruntime'} & sys.modules.keys())"""
    assert python("-c", code, cwd=tmp_path).stdout == "Written p.html\nset()\n"
    assert not re.search("https?:", (tmp_path / "p.html").read_text())


def test_a_report_with_no_graph_leaves_the_old_page(tmp_path, capsys):
    contents, old = awkward_module.module().contents, tmp_path / "old.html"
    report = {key: value for key, value in contents.report.items() if key != "graph"}
    archive.write(dataclasses.replace(contents, report=report), tmp_path / "m.collage")
    old.write_text("precious")
    assert main(["inspect", str(tmp_path / "m.collage"), "--html", str(old)]) == 2
    assert "Optimize the model again" in capsys.readouterr().err
    assert old.read_text() == "precious"


def test_names_stay_text(tab, show):
    show(name="<img src=x>&lt;$title")
    for name in NAMES.values():
        assert search(tab, name).startswith("1 of")
        assert name in tab.locator("#details .node .name").all_text_contents()
    assert (tab.locator("script").count(), tab.locator("img").count()) == (2, 0)
    assert tab.title() == "<img src=x>&lt;$title · Collage"
    assert tab.inner_text("h1") == "<img src=x>&lt;$title"


def test_a_notebook_shows_the_same_picture_in_a_frame_of_its_own(tab, tmp_path):
    module = awkward_module.module()
    cell = module._repr_html_()
    notebook = f"<!doctype html><meta charset=utf-8><title>notebook</title>{cell}{cell}"
    (tmp_path / "page.html").write_text(notebook)
    tab.goto((tmp_path / "page.html").as_uri())
    first, second = tab.frames[1:]
    first.locator(".group", has_text="Conv + Relu").click()
    assert NAMES["relu"] in first.inner_text("#details")
    assert second.locator(".group").count() == len(module.report["groups"])
    assert not second.is_visible("#details")
    assert (first.evaluate("origin"), tab.title()) == ("null", "notebook")
    assert tab.locator("script, style, svg").count() == 0


@pytest.mark.parametrize("name", ["fixed", "placements"])
def test_released_modules_open(tab, visit, name):
    visit(path := RELEASED / f"{name}.collage")
    assert "an earlier version made this module" in tab.inner_text("#verdict")
    report = archive.read(path).report
    for index, placement in enumerate(report.get("placements", [report])):
        if index:
            tab.keyboard.press("Escape")
            tab.keyboard.press("Escape")
            tab.locator(".point", has_text=f"Placement {index}").first.click()
        for group in placement["groups"]:
            search(tab, f"#{group['id']}")
            assert " runs th" in tab.inner_text(f"[data-backend={group['backend']}]")
            assert not re.search("undefined|NaN", tab.inner_text("body"))


@pytest.mark.slow
def test_every_released_module_is_drawn_at_each_branch_and_size(tab, visit):
    walk = """() => {
        const all = selector => [...document.querySelectorAll(selector)], texts = [];
        const each = (selector, then) => {
            for (let i = 0; i < Math.max(all(selector).length, 1); i++)
                (all(selector)[i]?.click(), then());
        };
        each(".choice[aria-label=Branch] button", () =>
            each(".choice:not([aria-label=Branch]) button", () => {
                texts.push(document.body.innerText);
                for (const _ of all("#strip rect")) {
                    document.dispatchEvent(new KeyboardEvent("keydown", { key: "n" }));
                    texts.push(document.body.innerText);
                }
            }));
        return texts;
    }"""
    for path in sorted(RELEASED.rglob("*.collage")):
        visit(path)
        overview, *details = tab.evaluate(walk)
        assert "Time by backend" in overview, path
        assert not re.search(r"undefined|NaN|\[object", " ".join([overview, *details])), path
