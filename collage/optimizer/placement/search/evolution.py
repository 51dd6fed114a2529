"""The second level of search: evolving placements by the time of the whole module.

Costs do not add up exactly, since engines optimize across operators and caches carry over. So
placements near the best are bred and raced. A child is made by stating preferences and letting
the dynamic program fill in the rest, which keeps every child a legal placement.
"""

import dataclasses
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.problem import NoCoverError, Problem

Cover = tuple[int, ...]
"""Indices into the problem's options, in execution order."""

Race = Callable[[list[Cover]], list[list[float]]]
"""Times covers in turns, giving each one's milliseconds by round. Empty for one that failed."""

INTERRUPTED = "it was interrupted"

_CHILDREN, _SURVIVORS, _PATIENCE, _TRIES = 4, 3, 2, 6
_PLAUSIBLE = 1.1  # a child predicted to be slower than this times its parent is not built
_LEAST_GAIN = 0.005


@dataclass
class Evolution:
    problem: Problem
    kinds: Sequence[Hashable]
    """Equal for options that are the same kernel in different places. They change together."""
    race: Race
    seed: int = 0
    clock: Callable[[], float] = time.monotonic
    history: list[dict[str, float]] = field(default_factory=list)
    stopped: str = ""

    def run(self, population: Sequence[Cover], budget: float) -> Cover:
        """The best cover within `budget` seconds. `population` starts with the best so far."""
        self._draw, start = random.Random(self.seed), self.clock()
        population, seen = list(population), set(population)
        idle, longest, gain = 0, 0.0, 1.0
        self.stopped = "gains were within the noise"
        try:
            while idle < _PATIENCE:
                began = self.clock()
                if began - start + longest >= budget:
                    self.stopped = "the time budget ran out"
                    break
                if not (children := self._breed(population, seen)):
                    self.stopped = "no other placement was close"
                    break
                ratios = self._against(population[0], children)
                ranked = sorted(ratios, key=lambda cover: statistics.median(ratios[cover]))
                idle += 1
                # The best of several is flattered by luck, so it has to win a second time, alone.
                if ranked and _wins(ratios[ranked[0]]):
                    again = self._against(population[0], ranked[:1]).get(ranked[0], [])
                    if _wins(again):
                        population.insert(0, ranked.pop(0))
                        idle, gain = 0, gain / statistics.median(again)
                population = [*population[:2], *ranked, *population[2:]][: _SURVIVORS + 1]
                longest = max(longest, self.clock() - began)
                self.history.append(
                    {"seconds": self.clock() - start, "tried": len(children), "gain": gain}
                )
        except KeyboardInterrupt:
            self.stopped = INTERRUPTED
        return population[0]

    def _against(self, leader: Cover, covers: list[Cover]) -> dict[Cover, list[float]]:
        """Each cover's time over the leader's, round by round."""
        first, *rest = self.race([leader, *covers])
        ratios = ([ms / base for ms, base in zip(times, first, strict=False)] for times in rest)
        return {cover: found for cover, found in zip(covers, ratios, strict=True) if found}

    def _breed(self, population: list[Cover], seen: set[Cover]) -> list[Cover]:
        children: list[Cover] = []
        for attempt in range(_CHILDREN * _TRIES):
            parent = population[0] if attempt % 3 else self._draw.choice(population)
            if not parent or len(children) == _CHILDREN:
                break
            change = self._draw.choice([self._move_run, self._swap_variants, self._cross])
            child = self._decode(parent, change(parent, population))
            if child and child not in seen:
                seen.add(child)
                if self.problem.total(child) <= _PLAUSIBLE * self.problem.total(parent):
                    children.append(child)
        return children

    def _run_of(self, cover: Cover) -> set[int]:
        """The nodes of some consecutive groups or, within one large group, consecutive nodes."""
        options = self.problem.options
        units = [options[index].nodes for index in cover]
        if len(units) < 4:
            units = [(node,) for nodes in units for node in nodes]
        length = self._draw.randint(1, max(1, len(units) // 2))
        start = self._draw.randint(0, len(units) - length)
        return {node for nodes in units[start : start + length] for node in nodes}

    def _move_run(self, parent: Cover, population: list[Cover]) -> set[int]:
        """Prefer another backend's options over a run."""
        run, options = self._run_of(parent), self.problem.options
        own = set(parent)
        touching = [
            i for i, o in enumerate(options) if i not in own and not run.isdisjoint(o.nodes)
        ]
        if not touching:
            return set()
        backend = self._draw.choice(sorted({options[index].backend for index in touching}))
        whole = self.problem.size
        return {
            i for i in touching if options[i].backend == backend and len(options[i].nodes) < whole
        }

    def _swap_variants(self, parent: Cover, population: list[Cover]) -> set[int]:
        """Prefer a close runner-up for some kinds of kernel, wherever they occur."""
        options, rivals = self.problem.options, defaultdict(list)
        for index, option in enumerate(options):
            rivals[option.nodes].append(index)
        wanted = set()
        for index in {self.kinds[index]: index for index in parent}.values():
            limit = _PLAUSIBLE * options[index].cost
            close = [
                i for i in rivals[options[index].nodes] if i != index and options[i].cost <= limit
            ]
            if close and self._draw.random() < 0.4:
                wanted.add(self.kinds[self._draw.choice(close)])
        return {index for index, kind in enumerate(self.kinds) if kind in wanted}

    def _cross(self, parent: Cover, population: list[Cover]) -> set[int]:
        """Prefer another cover's groups over a run."""
        run, other = self._run_of(parent), self._draw.choice(population)
        return {
            i for i in set(other) - set(parent) if not run.isdisjoint(self.problem.options[i].nodes)
        }

    def _decode(self, parent: Cover, preferred: set[int]) -> Cover | None:
        """The cheapest cover once the preferred options, then the parent's, are made cheaper."""
        if not preferred:
            return None
        options, own = self.problem.options, set(parent)
        changed = {node for index in preferred for node in options[index].nodes}
        changed.update(
            n for i in parent if not changed.isdisjoint(options[i].nodes) for n in options[i].nodes
        )
        kept = [i for i, o in enumerate(options) if i in own or not changed.isdisjoint(o.nodes)]
        bonus = self.problem.total(parent) + 1e-9
        biased = [
            dataclasses.replace(
                options[i], cost=options[i].cost + bonus * len(options[i].nodes) * rank
            )
            for i in kept
            for rank in [0 if i in preferred else 1 if i in own else 1.001]
        ]
        try:
            solution = dp.solve(dataclasses.replace(self.problem, options=biased))
        except NoCoverError:
            return None
        return tuple(kept[index] for index in solution.chosen)


def _wins(ratios: list[float]) -> bool:
    """Whether it was ahead by more than the noise: by a margin, and in three rounds of four."""
    ahead = sum(ratio < 1 for ratio in ratios)
    return (
        len(ratios) > 2
        and statistics.median(ratios) < 1 - _LEAST_GAIN
        and ahead >= 0.75 * len(ratios)
    )
