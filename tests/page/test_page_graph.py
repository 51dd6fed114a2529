"""The page's graph: its drawing, the camera, the keyboard and the search box."""

import itertools

import generated_report
import pytest
from page_reading import BOXES, boxes, on_screen, overlap, search, section

PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}


def middle(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]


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


@pytest.mark.parametrize("detail", ["#groups", "#nodes"])
def test_an_exact_name_opens_its_own_node_first(tab, show, detail):
    names = ["conv_10", "a/conv_1", "CONV_1", "conv_11", "conv_1", "conv_12"]
    show([[i - 1] for i in range(6)], group_size=2, names=names)
    tab.click(detail)
    assert search(tab, "conv_1").startswith("1 of")
    assert tab.inner_text("#details h2").startswith("Group 2:")
    assert section(tab, "This node").locator(".name").inner_text() == "conv_1"
    tab.press("#search", "Enter")
    assert tab.inner_text("#details h2").startswith("Group 1:")


def test_the_details_follow_a_search_as_it_is_typed(tab, show):
    show(generated_report.cells(30))
    search(tab, "#7")
    tab.fill("#search", "")
    for keys, title in (("node_2", "Group 2:"), ("5", "Group 25:")):
        tab.locator("#search").press_sequentially(keys)
        assert tab.inner_text("#details h2").startswith(title)
    tab.keyboard.press("x")
    assert tab.inner_text("#found") == "0 found"
    assert tab.is_visible("#overview") and not tab.is_visible("#details")
