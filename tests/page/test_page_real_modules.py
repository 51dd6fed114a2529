"""The page of modules that are optimized and raced here, against what their reports say."""

import re

import numpy as np
import pytest
from encoders import batch, encoder
from models import normal, optimized, parse
from page_reading import choose, search, section, time_after, words

import collage
from collage.api import optimize as api
from collage.graph import sizes
from collage.optimizer import pipeline
from collage.optimizer.placement import ranges
from collage.optimizer.report import verdict
from collage.settings.options import Options

pytestmark = pytest.mark.slow
BY_SIZE = ("tvm-tiled", "onnxruntime")


@pytest.fixture(autouse=True)
def raced(monkeypatch):
    monkeypatch.setattr(api, "Options", Options)


@pytest.fixture
def two_placements(monkeypatch):
    """One backend serves the largest size and another the rest, whichever is faster."""
    find = pipeline.Run.find

    def divided(self, *arguments, **keywords):
        def divide(graph, racer, winners):
            small, large = map(self._placers[0].place_greedily, BY_SIZE)
            *rest, last = sorted(range(len(winners)), key=lambda at: sizes.at(graph.work, at))

            def times(placement, points):
                return {at: racer.race([placement], at, 1)[placement].ms for at in points}

            return [
                ranges.Span(small, 0, times(small, rest)),
                ranges.Span(large, sizes.at(graph.work, last), times(large, [last])),
            ]

        monkeypatch.setattr(ranges, "divide", divide)
        return find(self, *arguments, **keywords)

    monkeypatch.setattr(pipeline.Run, "find", divided)


@pytest.fixture
def opened(visit, tmp_path):
    def opened(module):
        module.save(path := tmp_path / "m.collage")
        visit(path)
        return module.report

    return opened


def forked():
    first, second = (f"{op.lower()} () => (out) {{ out = {op}(x) }}" for op in ("Tanh", "Exp"))
    return parse(f"""g (float[n,2] x, bool soft) => (float[n,2] y) {{
        y = If(soft)<then_branch={first}, else_branch={second}> }}""")


def test_each_size_of_each_branch_has_its_own_placement_and_verdict(tab, opened, two_placements):
    call = {"x": normal(2, 2), "soft": np.array(True)}
    module = optimized(forked(), call, dims="n=1..4000", backends=list(BY_SIZE), threads=1)
    whole = opened(module)
    reports = [whole, *whole["branches"]]
    branches = tab.locator("[aria-label=Branch] button").all_inner_texts()
    assert branches == [each["when"] for each in reports] and len(branches) == 2
    for report in reports:
        choose(tab, when := report["when"])
        (node,), shown = report["graph"]["nodes"], set()
        for point in report["points"]:
            choose(tab, n := str(point["sizes"]["n"]))
            (group,) = report["placements"][point["placement"]]["groups"]
            assert tab.locator(".group .title").all_text_contents() == [node["op"]]
            assert group["cost_ms"] == time_after(r"at n=\d+:", words(section(tab, "by backend")))
            assert "n 1 to 4000" in words(section(tab, "Sizes"))
            first, figures = tab.inner_text("#verdict"), words(tab.locator("#figures"))
            if report is whole:
                assert first.startswith(f"For {when}") and f"at n={n}" in first
                assert verdict.claim(point["speedup"]) in first
                assert point["speedup"]["ms"] == time_after(f"with {when} at n={n}", figures)
            else:
                assert first == f"For {when} at n={n}: not raced against an engine."
                assert f"a call with {when} at n={n}" in figures
            shown.add(group["backend"])
            assert tab.inner_text("#legend button").startswith(group["backend"])
        assert shown == set(BY_SIZE)


def test_a_race_on_the_users_calls_is_shown_by_branch(tab, opened):
    sent = [(1, True), (200, True), (1, False), (2, False)]
    calls = [{"x": normal(n, 2), "soft": np.array(soft)} for n, soft in sent]
    module = optimized(forked(), calls[0], inputs=calls, backends="tvm-tiled", threads=1)
    report = opened(module)
    parts = report["speedup"]["parts"]
    assert tab.inner_text("#verdict") == verdict.line(report) and len(parts) == 3
    for part, card in zip(parts, tab.locator(".part").all(), strict=True):
        assert part["ms"] == time_after(part["when"], words(card))
    choose(tab, when := report["branches"][0]["when"])
    own = verdict.combined([part for part in parts if part["when"].startswith(when)])
    assert tab.inner_text("#verdict").startswith(f"For {when}: {verdict.claim(own)} on your 2")
    assert own["ms"] == time_after("your 2 calls", words(tab.locator("#figures")))


def test_a_packed_encoder_shows_its_gain_and_the_graph_behind_its_guard(tab, opened):
    options = {"backends": "tvm-tiled", "threads": 1, "rewrites": "on", "read": "y[mask]"}
    module = collage.optimize(encoder(sizes="2,9"), inputs=batch([9, 3]), **options)
    report = opened(module)
    (packing,) = (each for each in report["rewrites"] if each["name"] == "packing")
    card = words(tab.locator(".rewrite", has_text="packing"))
    assert card.startswith(f"packing used {packing['speedup']:.2f} times as fast")
    assert tab.inner_text("#verdict") == verdict.line(report)
    assert report["speedup"]["ms"] == time_after("a call", words(tab.locator("#figures")))
    tab.click("text=See the graph for calls that fail a guard")
    (plain,) = report["branches"]
    assert tab.inner_text("#verdict").startswith(f"For {plain['when']}: not raced")
    assert tab.locator(".group").count() == len(plain["groups"])
    for group in plain["groups"]:
        assert search(tab, group["nodes"][0]).startswith("1 of")
        assert tab.inner_text("#details h2").startswith(f"Group {group['id']}:")
        assert not re.search("undefined|NaN|--pin|--placement", tab.inner_text("#details"))
