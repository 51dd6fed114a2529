"""The page's overview: times by group and layer, rewrites, and an error budget."""

import functools
import re
import shlex

import generated_report
import pytest
import rounding_backend
from page_reading import on_screen, search, section, time_after, words

from collage.optimizer.alternatives import Considered
from collage.optimizer.report import terminal
from collage.optimizer.report.read import when_guarded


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


def test_a_convolutional_network_with_numbered_nodes_is_listed_by_stage(tab, show):
    names = [f"p2o.Conv.{i}" for i in range(18)]
    report = generated_report.report([[i - 1] for i in range(18)], names=names)
    values = report["graph"]["values"]
    for i, node in enumerate(report["graph"]["nodes"]):
        node["op"], side = "Conv", 64 >> i // 6
        values[f"v{i}"] = values[f"v{i}"] | {"shape": [1, 8 + i, side, side]}
    show(report=report)
    layers = section(tab, "Time by layer")
    stages = ["[…, 64, 64]", "[…, 32, 32]", "[…, 16, 16]"]
    assert layers.locator(".label").all_inner_texts() == stages
    layers.get_by_title(stages[1]).click()
    layers.locator(".leaf").first.wait_for()
    assert layers.locator(".leaf .label").all_inner_texts() == names[6:12]
    cost = sum(group["cost_ms"] for group in report["groups"][6:12])
    assert cost == time_after(re.escape(stages[1]), words(layers))


def rewritten():
    usual, plain = (generated_report.report(generated_report.cells(count)) for count in (3, 5))
    rows = [
        Considered("scale-into-product", reason="it has no such scale", matched=False),
        Considered("last-layer", False, 1.01, "which is too little", True),
        Considered("packing", True, 3.2, matched=True),
        Considered("pieces", True, reason="to bound the memory of larger batches"),
    ]
    return usual | {
        "when": "calls that pass its guards",
        "branches": [plain | {"when": when_guarded(""), "speedup": None}],
        "rewrites": [row.as_json for row in rows],
        "could_read": {"read": ["<b>it's</b>[mask]"], "speedup": 2.5},
    }


def test_each_rewrite_is_shown_with_its_gain(tab, show):
    report = show(report=rewritten())
    assert [words(card) for card in tab.locator(".rewrite").all()] == [
        "last-layer not used 1.01 times as fast, which is too little.",
        "packing used 3.20 times as fast.",
        "pieces used To bound the memory of larger batches.",
    ]
    assert "Not for this model: scale-into-product." in words(section(tab, "Rewrites"))
    assert shlex.split(tab.inner_text(".hint code")) == ["--read", *report["could_read"]["read"]]
    tab.click("text=See the graph for calls that fail a guard")
    assert tab.locator(".group").count() == 5 and "not raced" in tab.inner_text("#verdict")
    tab.click("text=See the usual graph")
    assert tab.locator(".group").count() == 3


def test_the_summary_has_the_rewrites_of_every_branch():
    report = rewritten()
    step = {"when": "step=true", "rewrites": [Considered("last-layer", True, 1.5).as_json]}
    report["branches"].append(report["branches"][0] | step)
    text = " ".join(terminal.summary(report).split())
    assert (
        "Rewrites last-layer: not used, 1.01 times as fast, which is too little "
        "packing: used, 3.20 times as fast pieces: used, to bound the memory of larger batches "
        "last-layer, for step=true: used, 1.50 times as fast"
    ) in text


@functools.cache
def within_budget():
    race = generated_report.speedup(60.0, 1.24) | {"calls": 16}
    return rounding_backend.within(0.009).report | {"speedup": race}


def test_a_budgets_page_shows_the_formats_and_the_curve(tab, show):
    report = show(report=within_budget())
    assert "0.009 allowed" in tab.inner_text("#figures") and "int4" in tab.inner_text("#machine")
    precision = section(tab, "Precision")
    assert precision.locator("circle").count() == len(report["budget"]["curve"])
    search(tab, "format:int4")
    error = re.search(r"Format\s+int4\s+Error at the outputs\s+(\S+)", tab.inner_text("#details"))
    (group,) = (g for g in report["groups"] if g.get("precision") == "int4")
    assert float(error[1]) == pytest.approx(group["error"], rel=0.05)


def test_under_a_budget_the_rivals_are_said_to_be_in_fp32(tab, show):
    report = show(report=within_budget())
    assert tab.inner_text("#verdict").startswith("1.24 times as fast as OpenVINO in fp32 (")
    assert "on the original model, in fp32" in words(section(tab, "the engines"))
    assert "OpenVINO in fp32: 74.4 ms" in terminal.summary(report)


def test_a_budget_says_what_a_looser_one_would_give(tab, show):
    report = show(report=within_budget())
    curve = report["budget"]["curve"]
    (chosen,), last = (point for point in curve if point["chosen"]), curve[-1]
    gain, flag = chosen["ms"] / last["ms"], f"--max-error {last['least_budget']}"
    assert f"about {gain:.2f} times as fast with {flag}." in words(section(tab, "Precision"))
    assert f"{flag}: about {terminal.ms(60.0 / gain)}" in terminal.summary(report)
    cut = "all => all.map(label => label.scrollWidth > label.clientWidth)"
    assert tab.eval_on_selector_all(".budget .label", cut) == [False] * len(curve)
    show(report=report | {"budget": report["budget"] | {"curve": curve[: curve.index(chosen) + 1]}})
    assert "A looser budget would gain nothing" in words(section(tab, "Precision"))


def test_a_budget_names_its_narrow_layers_and_has_the_groups_times(tab, show):
    report = show(report=within_budget())
    narrow = sorted((g for g in report["groups"] if "rounding" in g), key=lambda g: -g["error"])
    rows = [words(row).split()[:2] for row in tab.locator(".narrow").all()]
    assert rows == [[*group["nodes"], group["precision"]] for group in narrow] and len(rows) == 4
    total = sum(step["cost_ms"] for step in report["groups"] + report["conversions"])
    assert total == time_after("This module", words(section(tab, "Precision")))
    assert total == time_after("by itself:", words(section(tab, "Time by backend")))
    tab.locator(".narrow").first.click()
    assert tab.inner_text("#details h2").startswith(f"Group {narrow[0]['id']}:")
    assert re.match("It would add an error of|It rounds", tab.inner_text(".rival .why"))
