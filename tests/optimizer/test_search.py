"""The dynamic program, on made-up costs."""

import itertools
import random

import pytest

from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.problem import NoCoverError, Option, Problem

LAYOUTS = ("a", "b", "c")


def random_problem(seed):
    draw = random.Random(seed)
    size, layouts = draw.randint(2, 7), LAYOUTS[: draw.randint(1, 3)]
    reads = [
        draw.sample(range(-1, node), draw.randint(1, min(3, node + 1))) for node in range(size)
    ]
    results = {n for n in range(size) if draw.random() < 0.2 or all(n not in r for r in reads)}
    sets = [(node,) for node in range(size) for _ in range(2) if draw.random() < 0.9]
    # Any set at all, so that many form cycles, alone or only together.
    sets += [
        tuple(sorted(draw.sample(range(size), draw.randint(2, min(size, 3))))) for _ in range(9)
    ]
    options = []
    for nodes in sets:
        inputs = sorted({t for node in nodes for t in reads[node]} - set(nodes))
        outside = results | {t for node in range(size) if node not in nodes for t in reads[node]}
        ports = [
            tuple((t, draw.choice(layouts)) for t in tensors)
            for tensors in (inputs, sorted(outside.intersection(nodes)))
        ]
        options.append(Option(nodes, draw.uniform(0.5, 3), draw.choice(["lib", "engine"]), *ports))
    return Problem(
        size,
        options,
        producers={node: node for node in range(size)},
        given={-1: "a"},
        wanted=dict.fromkeys(results, "a"),
        conversions={
            (tensor, *pair): draw.uniform(0, 1.5)
            for tensor in range(-1, size)
            for pair in itertools.permutations(layouts, 2)
            if draw.random() < 0.95
        },
        switching={"engine": draw.uniform(0, 1)},
    )


def run_cost(problem, options):
    """Execute the options as soon as each can run, paying as a runtime would. None if stuck."""
    made, copies, cost, waiting = dict(problem.given), set(), 0.0, list(options)
    while waiting:
        option = next((o for o in waiting if all(t in made for t, _ in o.inputs)), None)
        if option is None:
            return None
        waiting.remove(option)
        cost += option.cost + (problem.switching.get(option.backend, 0) if len(options) > 1 else 0)
        copies.update(option.inputs)
        made.update(option.outputs)
    for tensor, layout in copies | set(problem.wanted.items()):
        if made[tensor] != layout:
            if (tensor, made[tensor], layout) not in problem.conversions:
                return None
            cost += problem.conversions[tensor, made[tensor], layout]
    return cost


def covers(problem, left):
    if not left:
        yield []
    for option in problem.options:
        if left and max(left) in option.nodes and left.issuperset(option.nodes):
            yield from ([option, *rest] for rest in covers(problem, left - set(option.nodes)))


def test_it_equals_brute_force():
    solved = 0
    for seed in range(600):
        problem = random_problem(seed)
        costs = [run_cost(problem, cover) for cover in covers(problem, set(range(problem.size)))]
        costs = [cost for cost in costs if cost is not None]
        if not costs:
            with pytest.raises(NoCoverError):
                dp.solve(problem)
            continue
        solution = dp.solve(problem)
        chosen = [problem.options[index] for index in solution.chosen]
        assert solution.exact, seed
        assert sorted(node for o in chosen for node in o.nodes) == list(range(problem.size)), seed
        assert solution.cost == pytest.approx(min(costs)), seed
        assert run_cost(problem, chosen) == pytest.approx(min(costs)), seed
        solved += 1
    assert solved > 500


def test_two_groups_that_are_legal_apart_are_not_placed_into_a_cycle():
    def option(nodes, cost, inputs, outputs):
        return Option(nodes, cost, "", *(tuple((t, "a") for t in ts) for ts in (inputs, outputs)))

    singles = [option((0,), 5, [], [0]), option((1,), 5, [], [1])]
    singles += [option((2,), 5, [0], []), option((3,), 5, [1], [])]
    crossed = [option((0, 3), 1, [1], [0]), option((1, 2), 2, [0], [1])]
    solution = dp.solve(Problem(4, singles + crossed, producers={0: 0, 1: 1}))
    assert (solution.cost, solution.chosen) == (11, [1, 4, 2])


def test_too_many_states_give_a_valid_placement_that_says_so():
    dropped = 0
    for seed in range(100):
        problem = random_problem(seed)
        try:
            best, narrow = dp.solve(problem), dp.solve(problem, max_states=2)
        except NoCoverError:
            continue
        cost = run_cost(problem, [problem.options[index] for index in narrow.chosen])
        assert cost == pytest.approx(narrow.cost)
        assert narrow.cost == pytest.approx(best.cost) or (
            narrow.cost > best.cost and not narrow.exact
        )
        dropped += not narrow.exact
    assert dropped > 20
