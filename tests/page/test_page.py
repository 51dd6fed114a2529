"""The report's page, in a real browser."""

import dataclasses
import functools
import itertools
import re
import shutil
from pathlib import Path

import awkward_module
import generated_report
import numpy as np
import pytest
import rounding_backend
from awkward_module import NAMES
from models import normal, optimized, parse, python

from collage.optimizer.report import verdict
from collage.runtime.format import archive
from collage.tools.cli import main

RELEASED = Path(__file__).parent.parent / "released" / "files"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
BOXES = """boxes => boxes.map(box => {
    const { left, top, right, bottom } = box.getBoundingClientRect();
    return [left, top, right, bottom];
})"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, request):
    """Any error, dialog or request for something other than the page fails the test."""
    tab, trouble = browser.new_page(**getattr(request, "param", DESKTOP), offline=True), []
    tab.on("pageerror", trouble.append)
    tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda r: r.url.endswith("/page.html") or trouble.append(r.url))
    yield tab
    tab.close()
    assert not trouble


@pytest.fixture
def show(tab, tmp_path):
    """Opens the real module's page, or one for a generated graph or a report. Gives the report."""

    def show(reads=None, name="m", report=None, **options):
        contents, path = awkward_module.module().contents, tmp_path / f"{name}.collage"
        if reads is not None:
            report = generated_report.report(contents.report, reads, **options)
        contents = dataclasses.replace(contents, report=report or contents.report)
        archive.write(contents, path)
        assert main(["inspect", str(path), "--html", str(tmp_path / "page.html")]) == 0
        tab.goto((tmp_path / "page.html").as_uri())
        return contents.report

    return show


def boxes(tab, selector=".vertex"):
    return tab.eval_on_selector_all(f"{selector} .box", BOXES)


def on_screen(tab, selector=".vertex"):
    ((left, top, right, bottom),) = tab.eval_on_selector_all("#graph", BOXES)
    return all(
        left <= a and top <= b and c <= right and d <= bottom for a, b, c, d in boxes(tab, selector)
    )


def overlap(rectangles):
    rectangles = sorted(rectangles)
    for i, (_, top, right, bottom) in enumerate(rectangles):
        near = itertools.takewhile(lambda other, edge=right: other[0] < edge, rectangles[i + 1 :])
        if any(other[1] < bottom and top < other[3] for other in near):
            return True
    return False


def search(tab, text):
    tab.fill("#search", text)
    tab.press("#search", "Enter")
    return tab.inner_text("#found")


def section(tab, title):
    return tab.locator("aside:visible section", has=tab.locator("h3", has_text=title))


def words(locator):
    return " ".join(locator.inner_text().split())


def answers(tab, node):
    """What the page says of each backend, for one node."""
    tab.click("#nodes")
    assert search(tab, node) == "1 of 1"
    cards = "all => all.map(card => [card.dataset.backend, card.innerText])"
    pairs = tab.eval_on_selector_all("#details [data-backend]", cards)
    return {backend: " ".join(text.split()) for backend, text in pairs}


def time_after(start, text):
    amount, unit = re.search(rf"{start} ([\d.]+) (ms|µs)", text).groups()
    return pytest.approx(float(amount) / (1 if unit == "ms" else 1e3), rel=0.01, abs=1e-5)


def middle(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]


@functools.cache
def mixed(pinned):
    """A report with a node for each kind of answer. If `pinned`, an engine runs its middle."""
    text = """g (float[1,8,6,6] x, int64[2] at) => (float[1,2,6,1] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)  s = Sin(r)  t = Cos(s)
        g = Gather<axis=1>(t, at)  y = ReduceMean(g, last) }"""
    model = parse(text, w=normal(8, 8, 3, 3), last=np.array([-1]))
    for node in model.graph.node:
        node.name = f"the_{node.op_type.lower()}"
    homes = {"conv": "tvm-tiled", "relu": "tvm-tiled", "sin": "onnxruntime", "cos": "onnxruntime"}
    homes |= {"gather": "tvm", "reducemean": "tvm"}
    pin = {f"the_{op}": home for op, home in homes.items() if pinned}
    data = {"x": normal(1, 8, 6, 6), "at": np.array([3, -7])}
    backends = ["tvm-tiled", "onednn", "onnxruntime"]
    return optimized(model, data, backends=backends, pin=pin, threads=1).report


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
        tab.press("#search", "Shift+Enter")
        assert name in tab.locator("#details .node .name").all_text_contents()
    assert (tab.locator("script").count(), tab.locator("img").count()) == (2, 0)
    assert tab.title() == "<img src=x>&lt;$title · Collage"
    assert tab.inner_text("h1") == "<img src=x>&lt;$title"


def test_the_graph_is_the_placement_coloured_by_backend(tab, show):
    report = show()
    fills = tab.eval_on_selector_all(".group .box", "all => all.map(b => getComputedStyle(b).fill)")
    pairs = set(zip(fills, (group["backend"] for group in report["groups"]), strict=True))
    assert len(pairs) == len(set(fills)) == 3
    assert tab.locator(".conversion").count() == len(report["conversions"]) > 0
    assert (tab.locator(".input").count(), tab.locator(".output").count()) == (2, 1)
    assert tab.locator(".edges path").count() == len(boxes(tab)) - 1  # this graph is a tree
    tab.locator(".group", has_text="Conv + Relu").click()
    text = tab.inner_text("#details")
    for part in (
        "tvm-tiled",
        "float32 [1, 8, 9, 9]",
        "[6, 8, 3, 3]",
        "pads=1,1,1,1",
        "channels_last",
    ):
        assert part in text
    tab.locator(".conversion", has_text="channels_last → plain").click()
    assert "Sin, onnxruntime" in section(tab, "To").inner_text()
    tab.click("#nodes")
    ops = tab.locator(".vertex.node .title").all_text_contents()
    assert sorted(ops) == sorted(node["op"] for node in report["graph"]["nodes"])


def test_the_keyboard_reaches_everything(tab, show):
    show([[-1], [0], [0], [1, 2]])

    def press(*keys):
        for key in keys:
            tab.keyboard.press(key)
        return tab.inner_text("#details h2").split(":")[0]

    assert press("ArrowDown") == "Input v-1"
    assert press("ArrowDown", "ArrowDown") == "Group 1"
    assert press("ArrowRight") == "Group 2"
    assert press("ArrowDown", "ArrowDown") == "Output v3"
    assert press("ArrowUp", "p", "p", "n") == "Group 2"
    assert press("/", "#", "0", "Enter") == "Group 0"
    press("Escape")
    assert tab.locator(".marked").count() == 0
    tab.keyboard.press("Escape")
    assert tab.is_visible("#overview") and not tab.is_visible("#details")


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(tab, show):
    show(generated_report.cells(30))
    left, top, right, _ = start = boxes(tab)[5]
    x, y = round(left) + 8, round(top) + 8
    tab.mouse.move(x, y)
    tab.mouse.down()
    tab.mouse.move(x + 60, y + 40, steps=3)
    tab.mouse.up()
    assert boxes(tab)[5][:2] == pytest.approx([left + 60, top + 40], abs=0.1)
    assert not tab.is_visible("#details")  # a drag is no click
    tab.dispatch_event("#graph", "wheel", {"deltaY": -120, "clientX": x + 60, "clientY": y + 40})
    zoomed = boxes(tab)[5]
    growth = (zoomed[2] - zoomed[0]) / (right - left)
    assert growth > 1.2
    assert x + 60 - zoomed[0] == pytest.approx(growth * (x - left), abs=0.5)
    tab.click("#fit")
    assert boxes(tab)[5] == pytest.approx(start, abs=0.1)


def test_the_panels_show_the_reports_figures(tab, show):
    report = show(generated_report.cells(100), group_size=5)
    groups = report["groups"]
    assert "60.0 ms" in tab.inner_text("#figures")
    assert "unknown" in tab.inner_text("#figures")  # the error, which is not a number
    assert "onednn 120 ms 0.67× tvm 4000 ms 0.02×" in words(section(tab, "Each backend alone"))
    own = [group["cost_ms"] for group in groups if group["backend"] == "onednn"]
    assert f"onednn {sum(own):.2f} ms" in words(section(tab, "Time by backend"))
    assert "12 placements raced in 3 rounds: 20% less time" in words(section(tab, "Search"))
    assert tab.locator(".curve circle").count() == 3
    tab.locator("#legend button", has_text="onednn").click()
    assert tab.locator(".marked").count() == len(own)

    layers = section(tab, "Time by layer")
    second = sum(group["cost_ms"] for group in groups[10:])
    assert f"block.1 {second:.{1 if second >= 10 else 2}f} ms" in words(layers)
    layers.get_by_title("/block.0", exact=True).click()
    layers.get_by_title("/block.0/part.0", exact=True).click()
    layers.locator(".leaf").first.click()
    assert tab.inner_text("#details h2").startswith("Group 0:")
    assert re.search("The fastest of 2.* chosen .*mkl .* 0.40×", words(section(tab, "Alternat")))
    assert "<b>too odd</b>" in words(section(tab, "Refusals"))
    assert "float32 [batch, 3, past+seq]" in words(section(tab, "Values"))
    tab.keyboard.press("Enter")
    assert (tab.locator(".vertex.node").count(), tab.locator(".group").count()) == (5, 19)
    tab.keyboard.press("n")
    assert "too odd" not in tab.inner_text("#details")


@pytest.mark.parametrize(
    ("shape", "group_size"),
    [(generated_report.cells, 1), (generated_report.gathered, 2000)],
    ids=["a group for each node", "one region with long edges"],
)
@pytest.mark.slow
def test_two_thousand_nodes(tab, show, shape, group_size):
    reads = shape(2000)
    show(reads, group_size=group_size)
    assert len(boxes(tab)) == 2002
    assert on_screen(tab) and not overlap(boxes(tab))
    assert search(tab, "NODE_1777") == "1 of 1"
    assert "/block.35/part.2/node_1777" in tab.inner_text("#details")
    ((left, _, right, _),) = boxes(tab, ".selected")
    assert on_screen(tab, ".selected") and right - left > 100
    assert tab.is_visible(".selected .title")
    edges = len(reads[1777]) + sum(1777 in sources for sources in reads)
    assert tab.locator(".lit path").count() == edges


def test_edges_run_from_box_to_box_and_through_none(tab, show):
    reads = generated_report.cells(120)
    show(reads)
    trace = """paths => {
        const boxes = [...document.querySelectorAll(".vertex")].map(vertex => {
            const { e, f } = vertex.transform.baseVal[0].matrix;
            return { e, f, size: vertex.querySelector(".box").getBBox() };
        });
        const at = ({ x, y }, slack) => boxes.findIndex(({ e, f, size }) =>
            x > e && x < e + size.width && y > f - slack && y < f + size.height + slack);
        return paths.map(path => {
            const length = path.getTotalLength(), point = to => path.getPointAtLength(to);
            const along = Array.from({ length: length / 25 }, (_, i) => at(point(25 * i), -2));
            return [at(point(0), 1), at(point(length), 8), along.some(box => box >= 0)];
        });
    }"""
    wanted = [[j + 1, i + 1, False] for i, sources in enumerate([*reads, [119]]) for j in sources]
    assert sorted(tab.eval_on_selector_all(".edges path", trace)) == sorted(wanted)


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


@pytest.mark.slow
def test_a_budgets_page_shows_the_formats_and_the_curve(tab, tmp_path):
    module = rounding_backend.within(0.009)
    module.save(tmp_path / "m.collage")
    assert (
        main(["inspect", str(tmp_path / "m.collage"), "--html", str(tmp_path / "page.html")]) == 0
    )
    tab.goto((tmp_path / "page.html").as_uri())
    assert "0.009 allowed" in tab.inner_text("#figures") and "int4" in tab.inner_text("#machine")
    precision = section(tab, "Precision")
    assert precision.locator("circle").count() == len(module.report["budget"]["curve"])
    assert "this module" in precision.inner_text()
    search(tab, "format:int4")
    error = re.search(r"Format\s+int4\s+Error at the outputs\s+(\S+)", tab.inner_text("#details"))
    (group,) = (g for g in module.report["groups"] if g.get("precision") == "int4")
    assert float(error[1]) == pytest.approx(group["error"], rel=0.05)


def test_the_page_begins_with_the_verdict_and_its_race(tab, show):
    race = generated_report.speedup(60.0, 1.24, tensorrt="<i>it gave other answers</i>")
    report = show(report=show(generated_report.cells(10)) | {"speedup": race})
    first = tab.inner_text("body").splitlines()[0]
    assert first == verdict.line(report) == "1.24 times as fast as OpenVINO (1.22 to 1.26)."
    engines, alone = (words(section(tab, title)) for title in ("the engines", "backend alone"))
    assert "This module 60.0 ms 1.24× OpenVINO 74.4 ms 1.00× ONNX Runtime 149 ms 0.50×" in engines
    assert "TensorRT was left out: <i>it gave other answers</i>." in engines
    assert "Best placement 80.0 ms 1.00× onednn 120 ms" in alone
    assert "80.0 ms" not in engines and "60.0 ms" not in alone
    assert "tvm-tiled (Collage's own kernels)" in tab.inner_text("#legend")


def test_a_module_that_was_not_raced_says_why(tab, show):
    why = "<img src=x> $script is not installed"
    show(report=awkward_module.module().report | {"speedup": None, "not_raced": why})
    assert tab.inner_text("#verdict").startswith(f"Not raced against an engine: {why}.")
    assert section(tab, "the engines").count() == tab.locator("img").count() == 0


def test_the_times_sign_only_ever_means_faster(tab, show):
    show(generated_report.cells(20), group_size=5)
    texts = [tab.inner_text("body")]
    search(tab, "#0")
    texts.append(tab.inner_text("body"))
    assert not re.search(r"×\S|[^\d\s]×", " ".join(texts))
    for title in ("Alternatives", "the engines", "backend alone"):
        rows = re.findall(r"([\d.]+) (ms|µs) ([\d.]+×|chosen)", words(section(tab, title)))
        ms = [float(amount) / (1 if unit == "ms" else 1e3) for amount, unit, _ in rows]
        speeds = [1.0 if ratio == "chosen" else float(ratio[:-1]) for *_, ratio in rows]
        assert len(rows) > 1
        assert speeds == pytest.approx([speeds[0] * ms[0] / own for own in ms], rel=0.02)
        tab.click("#fit")
        tab.keyboard.press("Escape")


def test_each_placement_is_shown_at_its_own_size(tab, show):
    small, large = mixed(pinned=False), mixed(pinned=True)
    large = large | {"predicted_ms": large["predicted_ms"] + 0.5}  # entering may measure as free
    show(report=generated_report.with_ranges(small, large))
    sizes = words(section(tab, "Sizes"))
    assert "n 2 to 128, in steps of 2" in sizes and "Placement 1 serves from n=40." in sizes
    assert "n=2 1.50 ms Placement 0 · 1.50× the speed of OpenVINO n=8 3.50 ms" in sizes
    assert "a loss at n=100" in tab.inner_text("#verdict")
    for index, (report, at, ms) in enumerate([(small, "n=8", 3.5), (large, "n=100", 14.0)]):
        tab.click(f"#choices button >> nth={index}")
        total = sum(step["cost_ms"] for step in report["groups"] + report["conversions"])
        times = words(section(tab, "Time by backend"))
        assert total == time_after(f"by itself at {at}:", times)
        assert ms == time_after("A whole call takes", times)
        assert ms == time_after(f"a call at {at}", words(tab.locator("#figures")))
        assert ms == time_after("This module", words(section(tab, "the engines")))
        assert tab.locator("#strip rect").count() == len(report["groups"] + report["conversions"])
    assert large["predicted_ms"] - total == time_after("in all, and", times)
    assert tab.locator(".conversion").count() == len(large["conversions"]) > 0
    assert on_screen(tab) and not overlap(boxes(tab))
    tab.locator(".group", has_text="Sin + Cos").click()
    assert re.search("onnxruntime Pattern region .* at n=100", words(tab.locator("#details")))
    tab.keyboard.press("Escape")
    tab.locator(".point", has_text="n=2").click()
    assert tab.inner_text("#choices [aria-pressed=true]") == "0: at n=8"


def test_a_real_module_shows_its_ranges_and_branches(tab, show):
    first, second = (f"{op.lower()} () => (out) {{ out = {op}(x) }}" for op in ("Tanh", "Exp"))
    model = parse(f"""g (float[n,2] x, bool soft) => (float[n,2] y) {{
        y = If(soft)<then_branch={first}, else_branch={second}> }}""")
    data = {"x": normal(2, 2), "soft": np.array(True)}
    module = optimized(model, data, dims={"n": (1, 2)}, backends="tvm-tiled", threads=1)
    show(report=module.report)
    reports = [module.report, *module.report["branches"]]
    assert tab.locator("#choices button").all_inner_texts() == [each["when"] for each in reports]
    for index, report in enumerate(reports):
        tab.click(f"#choices button >> nth={index}")
        (node,), (placement,) = report["graph"]["nodes"], report["placements"]
        assert tab.locator(".group .title").all_text_contents() == [node["op"]]
        assert "n 1 to 2" in words(section(tab, "Sizes"))
        assert placement["predicted_ms"] == time_after(
            r"at n=\d:", words(section(tab, "by backend"))
        )


def test_every_node_has_a_true_answer_for_every_backend(tab, show):
    report = show(report=mixed(pinned=False))
    homes = {node: group["backend"] for group in report["groups"] for node in group["nodes"]}
    said = {node: answers(tab, node) for node in homes}
    for node, own in said.items():
        assert own.keys() == {"tvm", "tvm-tiled", "onednn", "onnxruntime"}
        assert [name for name in own if own[name].endswith(" runs this node.")] == [homes[node]]
        assert re.match("ONNX Runtime (runs|was timed on .*: .*s, against)", own["onnxruntime"])
    for name in ("tvm-tiled", "onednn"):
        assert said["the_gather"][name].startswith(f"{name} has no pattern for Gather")
    assert re.match("onednn (runs|was timed on a 2-node group)", said["the_relu"]["onednn"])
    assert "is only used where another backend cannot be" in said["the_conv"]["tvm"]
    refusal = said["the_reducemean"]["tvm-tiled"]
    assert refusal.startswith("tvm-tiled refused this node: it takes a mean only inside a group")
    assert refusal.endswith("rows of 6 end as rows of 1. the_reducemean")
    tab.click("text=← Overview")
    assert "the_reducemean" in words(section(tab, "Refusals"))


def test_pins_are_given_as_the_reason_only_where_a_backend_could_run_the_node(tab, show):
    show(report=mixed(pinned=True))
    relu, gather = answers(tab, "the_relu"), answers(tab, "the_gather")
    assert relu["tvm-tiled"] == "tvm-tiled runs this node, as --pin asked."
    assert relu["onednn"] == "onednn can run this node, but --pin asked for tvm-tiled."
    assert gather["onnxruntime"] == "ONNX Runtime can run this node, but --pin asked for tvm."
    assert "has no pattern for Gather" in gather["onednn"]


def test_a_rival_is_set_against_the_groups_that_it_would_replace(tab, show):
    report = show(generated_report.cells(20), group_size=2)
    for group in report["groups"]:
        group.update(backend="tvm-tiled", cost_ms=2.0, alternatives=[])
    timed = [("onnxruntime", "3-12", 9.0), ("onnxruntime", "4-11", 12.2), ("onednn", "7-8", 1.0)]
    timed += [("tvm", "6", 1.5), ("tvm", "7", 1.75)]
    report["timed"] = [{"backend": name, "nodes": at, "cost_ms": ms} for name, at, ms in timed]
    names = [node["name"] for node in report["graph"]["nodes"]]
    report["rejected"] = [
        {"backend": "onednn", "variant": "", "nodes": names[5:7], "reason": "hung"}
    ]
    show(report=report)
    said = answers(tab, "node_7")
    assert said["onnxruntime"] == (
        "ONNX Runtime was timed on an 8-node region that includes this node: 12.2 ms, "
        "against 8.00 ms for the chosen groups."
    )
    assert "as 2 groups: 3.25 ms in all, against 2.00 ms for the chosen group." in said["tvm"]
    assert said["onednn"].endswith("4.00 ms for the chosen groups, which also run 2 other nodes.")
    assert answers(tab, "node_6")["onednn"] == (
        f"onednn failed on a group that includes this node: hung. {names[5]} {names[6]}"
    )


@pytest.mark.parametrize("name", ["fixed", "placements"])
def test_released_modules_open(tab, tmp_path, name):
    path, page = RELEASED / f"{name}.collage", tmp_path / "page.html"
    assert main(["inspect", str(path), "--html", str(page)]) == 0
    tab.goto(page.as_uri())
    assert "an earlier version made this module" in tab.inner_text("#verdict")
    report = archive.read(path).report
    for index, placement in enumerate(report.get("placements", [report])):
        if index:
            tab.click(f"#choices button >> nth={index}")
        for group in placement["groups"]:
            search(tab, f"#{group['id']}")
            assert " runs th" in tab.inner_text(f"[data-backend={group['backend']}]")
            assert not re.search("undefined|NaN", tab.inner_text("body"))


def test_groups_are_listed_by_cost(tab, show):
    report = show(generated_report.cells(60), group_size=2)
    ids = [group["id"] for group in sorted(report["groups"], key=lambda g: -g["cost_ms"])]
    listed = section(tab, "Groups by cost")
    listed.get_by_text("Show 24 more").click()
    assert re.findall(r"#(\d+)", words(listed)) == list(map(str, ids))
    listed.locator(".row").nth(1).click()
    assert tab.inner_text("#details h2").startswith(f"Group {ids[1]}:")


def test_a_click_on_a_layer_selects_it(tab, show):
    show(generated_report.cells(150), group_size=5)
    layers = section(tab, "Time by layer")
    for layer, ids in (("/block.1", range(10, 20)), ("/block.1/part.2", [14, 15])):
        layers.get_by_title(layer, exact=True).click()
        tab.mouse.move(0, 0)
        titles = tab.locator(".vertex.selected > title").all_text_contents()
        assert [title.split(":")[0] for title in titles] == [f"Group {i}" for i in ids]
        assert tab.locator("#strip .selected").count() == len(ids) and on_screen(tab, ".selected")
        assert layers.locator("[aria-current]").get_attribute("title") == layer
    tab.keyboard.press("Escape")
    assert tab.locator(".selected, .marked, [aria-current]").count() == 0


def test_plus_zooms_toward_the_selection(tab, show):
    show(generated_report.cells(50))
    tab.locator(".group").nth(3).click()
    (before,), (frame,) = boxes(tab, ".selected"), tab.eval_on_selector_all("#graph", BOXES)
    for zoom in (lambda: tab.keyboard.press("+"), lambda: tab.click("#in")) * 2:
        zoom()
        (after,) = boxes(tab, ".selected")
        assert after[2] - after[0] > 1.2 * (before[2] - before[0])
        assert middle(after) == pytest.approx(middle(frame), abs=1)
        before = after


def test_a_search_shows_its_match_at_a_readable_size(tab, show):
    show(generated_report.cells(40))
    tab.fill("#search", "#33")
    for selector in (".marked", ".selected"):  # as it is typed, and once it is entered
        ((left, _, right, _),) = boxes(tab, selector)
        assert on_screen(tab, selector) and right - left >= 168
        assert tab.is_visible(f"{selector} .title")
        tab.click("#fit")
        tab.press("#search", "Enter")


def test_the_arrows_work_after_a_click_on_any_button(tab, show):
    show([[i - 1] for i in range(8)])
    search(tab, "#0")
    buttons = ["#in", "#out", "#fit", "#nodes", "#groups", "#legend button >> nth=0"]
    for group, button in enumerate(buttons, 1):
        tab.click(button)
        tab.keyboard.press("ArrowDown")
        assert tab.inner_text("#details h2").startswith(f"Group {group}:")


def test_the_model_cannot_be_panned_out_of_sight(tab, show):
    show(generated_report.cells(30))
    ((left, top, right, bottom),) = tab.eval_on_selector_all("#graph", BOXES)

    def in_sight():
        inside = (
            c > left + 40 and a < right - 40 and d > top + 40 and b < bottom - 40
            for a, b, c, d in boxes(tab)
        )
        return any(inside)

    for start, end in itertools.permutations([(left + 5, top + 5), (right - 5, bottom - 5)]):
        for _ in range(2):
            tab.mouse.move(*start)
            tab.mouse.down()
            tab.mouse.move(*end, steps=2)
            tab.mouse.up()
            assert in_sight()
    tab.dispatch_event("#graph", "wheel", {"deltaX": -9000})
    assert in_sight()
    repeat = """(graph, [kind, type, settings]) => {
        for (let i = 0; i < 200; i++) graph.dispatchEvent(new window[kind](type, settings));
    }"""
    corner = {"deltaY": -150, "clientX": left, "clientY": bottom}
    key = {"key": "ArrowRight", "shiftKey": True, "bubbles": True}
    for event in (["WheelEvent", "wheel", corner], ["KeyboardEvent", "keydown", key]):
        before = boxes(tab)
        tab.eval_on_selector("#graph", repeat, event)
        assert in_sight() and boxes(tab) != before


@pytest.mark.parametrize("tab", [PHONE], indirect=True, ids=["phone"])
def test_on_a_phone_a_taps_details_are_on_screen(tab, show):
    show(generated_report.cells(30), group_size=3)
    width, height = PHONE["viewport"].values()
    assert tab.evaluate("document.documentElement.scrollWidth") == width
    for target in (tab.locator(".group").nth(4), section(tab, "by cost").locator(".row").first):
        target.scroll_into_view_if_needed()
        scrolled = tab.evaluate("scrollY")
        target.tap()
        panel, facts = tab.eval_on_selector_all("#details, #details > .facts", BOXES)
        ((_, top, _, bottom),) = boxes(tab, ".selected")
        assert 0 <= top < bottom <= panel[1] < facts[1] < facts[3] <= height
        tab.tap("text=← Overview")
        assert tab.evaluate("scrollY") == scrolled
