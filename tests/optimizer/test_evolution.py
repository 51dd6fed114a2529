"""The second level of search, on made-up times."""

import itertools
import random

import pytest
from models import optimized, small_network

from collage.optimizer import pipeline
from collage.optimizer.placement import levels
from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.evolution import Evolution
from collage.optimizer.placement.search.greedy import longest_first
from collage.optimizer.placement.search.problem import Option, Problem

SIZE = 12

pytestmark = pytest.mark.own_workers


def chain():
    """By its parts, "a" is a little cheaper than "b" on every node."""
    options = [
        Option((node,), cost, backend, ((node - 1, "x"),), ((node, "x"),))
        for node in range(SIZE)
        for backend, cost in (("a", 1.0), ("b", 1.04))
    ]
    return Problem(SIZE, options, {node: node for node in range(SIZE)}, given={-1: "x"})


def search(truth, noise=0.0, budget=1000, interrupt_at=None):
    problem, draw, raced = chain(), random.Random(1), []

    def race(plans):
        raced.append(plans)
        if len(raced) == interrupt_at:
            raise KeyboardInterrupt
        backends = [[problem.options[index].backend for index in plan] for plan in plans]
        assert all(len(names) == SIZE for names in backends)
        return [
            [truth(b) * draw.gauss(1, noise) for _ in range(8)] if truth(b) else []
            for b in backends
        ]

    evolution = Evolution(problem, range(len(problem.options)), race, clock=lambda: len(raced))
    best = evolution.run([tuple(dp.solve(problem).chosen)], budget)
    return [problem.options[index].backend for index in best], evolution, raced


def carry_over(backends):
    """Neighbours on "b" help each other, which no cost of a part shows."""
    return SIZE - 0.5 * sum(pair == ("b", "b") for pair in itertools.pairwise(backends))


def test_it_finds_what_the_costs_of_parts_hide():
    best, evolution, _ = search(carry_over, noise=0.005)
    assert carry_over(best) <= 0.7 * SIZE
    assert evolution.history[-1]["gain"] == pytest.approx(SIZE / carry_over(best), rel=0.05)


def test_it_stops_early_and_keeps_the_leader_when_gains_are_noise():
    best, evolution, _ = search(lambda backends: 1 + 0.002 * backends.count("b"), noise=0.01)
    assert (set(best), len(evolution.history)) == ({"a"}, 2)
    assert "noise" in evolution.stopped


def test_it_keeps_to_its_budget():
    _, evolution, raced = search(carry_over, budget=5)
    assert (len(raced), evolution.stopped) == (4, "the time budget ran out")
    assert search(carry_over, budget=0)[2] == []


def test_an_interrupt_gives_the_best_so_far():
    best, evolution, _ = search(carry_over, interrupt_at=3)
    assert carry_over(best) < SIZE
    assert evolution.stopped == "it was interrupted"


def test_a_child_that_fails_is_never_chosen():
    best, _, _ = search(lambda backends: None if "b" in backends else 1.0)
    assert set(best) == {"a"}


def test_greedy_takes_the_longest_match_first_and_the_next_tier_only_for_gaps():
    own, spare = [(0,), (0, 1), (1, 2, 3), (3,)], [(0, 4), (4,), (2,)]
    assert longest_first(own, spare) == [(1, 2, 3), (0,), (4,)]


def test_ctrl_c_while_refining_still_gives_a_checked_module(monkeypatch):
    def interrupted(self, population, seen):
        raise KeyboardInterrupt

    verified, verify = [], pipeline.verify
    monkeypatch.setattr(Evolution, "_breed", interrupted)
    monkeypatch.setattr(pipeline, "verify", lambda *given: verified.append(1) or verify(*given))
    report = optimized(*small_network(), backends="tvm,tvm-tiled", search="evolution").report
    assert (report["search"]["level"], report["search"]["stopped"]) == (
        "evolution",
        "it was interrupted",
    )
    assert verified


def test_a_winner_that_leans_on_untuned_tvm_is_refined_too(monkeypatch):
    """`tvm` is not named and an engine could take the sine, yet `tvm` has it in the winner."""
    starts, run = [], Evolution.run
    monkeypatch.setattr(levels, "_competitive", lambda found, _: sorted(found, key=uses_engine))
    monkeypatch.setattr(Evolution, "run", lambda *given: starts.append(1) or run(*given))
    optimized(*small_network(), backends="tvm-tiled,onnxruntime", search="evolution", time_budget=0)
    assert starts


def uses_engine(placement):
    return any(candidate.backend.name == "onnxruntime" for candidate in placement.candidates)
