"""The fastest cover within a limit on error, where the options' errors add as their squares.

The dynamic program minimizes `time + weight * error^2`. Each weight gives a corner of the lower
hull of time against squared error, and the next weight to try is the slope between two corners.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from collage.optimizer.placement.search import dp
from collage.optimizer.placement.search.problem import Problem


@dataclasses.dataclass(frozen=True)
class Point:
    chosen: tuple[int, ...]
    """Indices into the problem's options, in execution order."""
    cost: float
    error: float
    exact: bool = True


class Tradeoff:
    """The options that have no error must be enough to cover the graph."""

    def __init__(self, problem: Problem, errors: Sequence[float]) -> None:
        self._problem, self._squares = problem, [error**2 for error in errors]
        self.fastest, self.safest = self._solve(0.0), self._solve(math.inf)
        self._corners = [self.safest, self.fastest]
        """Those found so far, by rising error."""
        self._adjacent: set[tuple[Point, Point]] = set()
        self._alike: dict[object, list[int]] = defaultdict(list)
        for index, option in enumerate(problem.options):
            self._alike[option.nodes, option.inputs, option.outputs].append(index)

    def within(self, limit: float) -> Point:
        """The fastest cover that it can find whose error is at most `limit`."""
        if self.fastest.error <= limit:
            return self.fastest
        while True:
            above = next(i for i, point in enumerate(self._corners) if point.error > limit)
            low, high = self._corners[above - 1 : above + 1]
            if not self._divide(low, high):
                found = self._narrowed(low, limit), self._widened(high, limit)
                return min((p for p in found if p.error <= limit), key=lambda point: point.cost)

    def curve(self, count: int) -> list[Point]:
        """About that many corners, spread over the time that can be saved."""
        step = (self.safest.cost - self.fastest.cost) / count
        while any(
            self._divide(low, high)
            for low, high in itertools.pairwise(self._corners)
            if low.cost - high.cost > 1.5 * step
        ):
            pass
        kept = [self.safest]
        for point in self._corners[1:]:
            if kept[-1].cost - point.cost > step / 2 or point is self.fastest:
                kept.append(point)
        return kept

    def _divide(self, low: Point, high: Point) -> bool:
        """Add a corner between two, and say whether there was one."""
        if (low, high) not in self._adjacent and low.error < high.error and high.cost < low.cost:
            point = self._solve((low.cost - high.cost) / (high.error**2 - low.error**2))
            if low.error < point.error < high.error:
                self._corners.insert(self._corners.index(high), point)
                return True
        self._adjacent.add((low, high))
        return False

    def _solve(self, weight: float) -> Point:
        options, squares = self._problem.options, self._squares
        kept = [i for i in range(len(options)) if weight < math.inf or not squares[i]]
        weighted = [
            dataclasses.replace(options[i], cost=options[i].cost + weight * squares[i])
            if squares[i]
            else options[i]
            for i in kept
        ]
        solution = dp.solve(dataclasses.replace(self._problem, options=weighted))
        return self._point([kept[index] for index in solution.chosen], solution.exact)

    def _point(self, chosen: Sequence[int], exact: bool) -> Point:
        error = math.sqrt(sum(self._squares[index] for index in chosen))
        return Point(tuple(chosen), self._problem.total(chosen), error, exact)

    def _swaps(self, chosen: Sequence[int]) -> list[tuple[float, float, int, int]]:
        """Each change of one group's variant: time saved, squared error added, where, to what."""
        options, price, squares = self._problem.options, self._problem.price, self._squares
        return [
            (price(own) - price(options[other]), squares[other] - squares[index], place, other)
            for place, index in enumerate(chosen)
            for own in [options[index]]
            for other in self._alike[own.nodes, own.inputs, own.outputs]
        ]

    def _narrowed(self, point: Point, limit: float) -> Point:
        """Spend what is left of the limit, one group at a time, where it buys the most."""
        chosen, room = list(point.chosen), limit**2 * (1 - 1e-9) - point.error**2
        while swaps := [s for s in self._swaps(chosen) if s[0] > 0 and s[1] <= room]:
            _, added, place, other = min(swaps, key=lambda swap: swap[1] / swap[0])
            chosen[place], room = other, room - added
        return self._point(chosen, point.exact)

    def _widened(self, point: Point, limit: float) -> Point:
        """Come down to the limit, one group at a time, where that loses the least."""
        chosen, excess = list(point.chosen), point.error**2 - limit**2 * (1 - 1e-9)
        while excess > 0 and (swaps := [s for s in self._swaps(chosen) if s[1] < 0]):
            _, added, place, other = min(swaps, key=lambda s: -s[0] / min(-s[1], excess))
            chosen[place], excess = other, excess + added
        return self._narrowed(self._point(chosen, point.exact), limit)
