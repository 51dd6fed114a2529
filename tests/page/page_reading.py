"""What a user sees on the page, and a real report that several tests draw."""

import functools
import itertools
import re

import numpy as np
import pytest
from models import normal, optimized, parse

BOXES = """boxes => boxes.map(box => {
    const { left, top, right, bottom } = box.getBoundingClientRect();
    return [left, top, right, bottom];
})"""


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


def choose(tab, label):
    tab.locator("#choices").get_by_role("button", name=label, exact=True).click()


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


@functools.cache
def mixed(pinned):
    """A report with a node for each kind of answer. If `pinned`, an engine runs its middle."""
    text = """g (float[1,8,6,6] x, int64[2] at) => (float[1,2,6,1] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)  s = Asinh(r)  t = Atan(s)
        g = Gather<axis=1>(t, at)  y = ReduceMean(g, last) }"""
    model = parse(text, w=normal(8, 8, 3, 3), last=np.array([-1]))
    for node in model.graph.node:
        node.name = f"the_{node.op_type.lower()}"
    homes = {"conv": "tvm-tiled", "relu": "tvm-tiled", "asinh": "onnxruntime"}
    homes |= {"atan": "onnxruntime", "gather": "tvm", "reducemean": "tvm"}
    pin = {f"the_{op}": home for op, home in homes.items() if pinned}
    data = {"x": normal(1, 8, 6, 6), "at": np.array([3, -7])}
    backends = ["tvm-tiled", "onednn", "onnxruntime"]
    return optimized(model, data, backends=backends, pin=pin, threads=1).report
