"""The page's first line and its races, for each branch and size."""

import re

import awkward_module
import generated_report
import pytest
from page_reading import (
    BOXES,
    boxes,
    choose,
    mixed,
    on_screen,
    overlap,
    search,
    section,
    time_after,
    words,
)

from collage.optimizer.report import verdict
from collage.optimizer.report.read import when_guarded


def headline(tab):
    return tab.inner_text("#verdict"), tab.get_attribute("#verdict", "class")


def branched(**keys):
    """Two branches with ranges, of which only the second has a call that takes 7 ms."""
    own = generated_report.report(generated_report.cells(4))
    first, second = (generated_report.with_ranges(own, own) for _ in range(2))
    for point in (*second["points"], *(first["points"] if keys else ())):
        del point["speedup"]
    del second["speedup"]
    second |= {"when": "step=true", "latency_ms": {"p50": 7.0, "p90": 7.0, "p99": 7.0}}
    return first | {"when": "step=false", "branches": [second]} | keys


def traffic(*parts):
    """Each part is its `when`, its number of calls, the module's time and its speed-up."""
    races = [generated_report.speedup(*race) | {"when": w, "calls": n} for w, n, *race in parts]
    return verdict.combined(races)


def test_the_page_begins_with_the_verdict_and_its_race(tab, show):
    race = generated_report.speedup(60.0, 1.24, tensorrt="<i>it gave other answers</i>")
    report = show(report=generated_report.report(generated_report.cells(10)) | {"speedup": race})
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
    assert "n=2 1.50 ms 1.50× the speed of OpenVINO Placement 0 n=8 3.50 ms" in sizes
    assert "a loss at n=100" in tab.inner_text("#verdict")
    for report, at, ms in [(small, "n=8", 3.5), (large, "n=100", 14.0)]:
        choose(tab, at.removeprefix("n="))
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
    tab.locator(".group", has_text="Asinh + Atan").click()
    assert re.search("onnxruntime Pattern region .* at n=100", words(tab.locator("#details")))
    tab.keyboard.press("Escape")
    tab.locator(".point", has_text="n=2").click()
    assert tab.inner_text("#choices [aria-pressed=true]") == "2"
    assert "steps were timed at n=8" in words(section(tab, "Sizes"))


def test_the_headline_is_for_the_size_and_the_branch_under_it(tab, show):
    show(report=branched())
    text, colour = headline(tab)
    assert text.startswith("For step=false: 1.24 times as fast as OpenVINO (1.22 to 1.26) at n=8")
    assert "a loss at n=100" in text and colour == "mixed"
    choose(tab, "100")
    text, colour = headline(tab)
    assert text.startswith("For step=false at n=100: Slower than OpenVINO: 0.80 times its speed")
    assert colour == "loss" and "14.0 ms" in tab.inner_text("#figures")
    choose(tab, "step=true")
    assert headline(tab) == ("For step=true at n=8: not raced against an engine.", "unraced")
    assert "a call with step=true at n=8 7.00 ms" in words(tab.locator("#figures"))
    assert tab.inner_text("#overall").startswith("For step=false: 1.24 times")
    assert section(tab, "the engines").count() == 0


def test_a_verdict_on_the_users_calls_names_the_part_that_loses(tab, show):
    small, large = "step=true, x of 2", "step=true, <b>x</b> of 100"
    race = traffic(("step=false", 2, 40.0, 2.0), (small, 6, 2.0, 1.5), (large, 2, 14.0, 0.5))
    report = show(report=branched(speedup=race))
    assert headline(tab) == (verdict.line(report), "mixed")
    assert f"on your 10 calls, a loss with {large}." in verdict.line(report)
    assert "the mean of your 10 calls 12.0 ms" in words(tab.locator("#figures"))
    assert [words(part) for part in tab.locator(".part").all()] == [
        "20% with step=false 40.0 ms 2.00× the speed of OpenVINO",
        f"60% with {small} 2.00 ms 1.50× the speed of OpenVINO",
        f"20% with {large} 14.0 ms 0.50× the speed of OpenVINO, a loss",
    ]
    assert tab.locator(".part .loss").count() == 1
    choose(tab, "step=true")
    text, colour = headline(tab)
    assert text.startswith("For step=true: Slower than OpenVINO: 0.80") and colour == "loss"
    assert "the mean of your 8 calls 5.00 ms" in words(tab.locator("#figures"))
    engines = words(section(tab, "the engines"))
    assert "This module 5.00 ms 0.80×" in engines and "your 8 calls with step=true:" in engines
    assert tab.inner_text("#overall") == f"In all: {verdict.line(report)}"
    choose(tab, "100")
    text, colour = headline(tab)
    assert text.startswith("For step=true at n=100: not raced by itself") and colour == "unraced"
    assert "mean" not in tab.inner_text("#figures")


@pytest.mark.parametrize(
    ("ratios", "colour"),
    [((2.0, 1.5), "win"), ((2.0, 1.0), "mixed"), ((1.2, 0.3), "loss"), ((1.0, 1.0), "tie")],
)
def test_only_a_win_on_every_part_is_coloured_as_one(tab, show, ratios, colour):
    race = traffic(*((f"x of {i}", 3, 1.0, ratio) for i, ratio in enumerate(ratios)))
    report = show(report=generated_report.report([[-1]]) | {"speedup": race})
    assert headline(tab) == (verdict.line(report), colour)


def test_calls_of_one_size_have_one_time(tab, show):
    show(report=generated_report.report([[-1]]) | {"speedup": traffic(("", 16, 3.0, 14.0))})
    assert re.findall(r"[\d.]+ [mµ]s", tab.inner_text("#figures")) == ["3.00 ms"]
    assert "A whole call takes 3.00 ms" in words(section(tab, "Time by backend"))
    own, engine, _ = tab.eval_on_selector_all("section:first-child .bar i", BOXES)
    assert (engine[2] - engine[0]) / (own[2] - own[0]) == pytest.approx(14, rel=0.05)


def test_the_time_of_a_single_call_is_that_of_its_race(tab, show):
    own, race = generated_report.report([[-1]]), traffic(("", 1, 3.0, 2.0))
    guarded = {"when": "calls that pass its guards", "branches": [own | {"when": when_guarded("")}]}
    show(report=own | guarded | {"speedup": race})
    assert re.findall(r"[\d.]+ [mµ]s", tab.inner_text("#figures")) == ["3.00 ms"]
    show(report=branched(speedup=race))
    assert "your call 3.00 ms" in words(tab.locator("#figures"))
