"""Timing whole models through their public call."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

K = TypeVar("K")
T = TypeVar("T")

_STEADY_MS = 25.0  # a call this long averages out the machine's hiccups by itself
_LONG_MS = 100.0  # and one this long gains nothing from a call that warms up
_CALLS_A_TURN, _SHORTEST_TURN, _LONGEST_TURN = 50, 0.004, 0.06
_YARD = 192
YARDSTICK_WORK = 2 * _YARD**3
_TELLING_ROUNDS, _TELLING_LONG_ROUNDS = 4, 2
_BEHIND, _LEVEL = 1.03, 1.01  # times the leader's time: in every round, and in the median


def settle(limit: float = 0.5) -> None:
    """Wait until this process's idle thread pools have stopped spinning."""
    deadline, nap = time.perf_counter() + limit, 0.005
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return


def sample(
    call: Callable[[], object], seconds: float, least: int = 3, most: int = 2000
) -> list[float]:
    """Milliseconds for each call of a burst, after one call that is not counted."""
    call()
    return _burst(call, seconds, least, most)


def _burst(call: Callable[[], object], seconds: float, least: int, most: int = 2000) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or (len(times) < most and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def yardstick() -> float:
    """Milliseconds for a fixed piece of arithmetic, which tell the machine's present pace."""
    matrix = np.ones((_YARD, _YARD), np.float32)
    return min(sample(lambda: matrix @ matrix, 0.0, least=5))


def take_turns(
    entrants: Mapping[K, Callable[[], T | None]],
    rounds: int,
    staying: Callable[[dict[K, list[T]]], Iterable[K]] = dict.keys,
) -> dict[K, list[T]]:
    """Each entrant's result in each round. They take turns, so noise falls on all alike.

    Each round starts with the next entrant, so that none always comes first. One whose turn gives
    None has dropped out. After a round, `staying` sees the results of those that are still
    running, and names those that go on.
    """
    results: dict[K, list[T]] = {key: [] for key in entrants}
    running = list(entrants)
    for number in range(rounds):
        if not running:
            break
        first = number % len(running)
        for key in running[first:] + running[:first]:
            if (result := entrants[key]()) is None:
                running.remove(key)
            else:
                results[key].append(result)
        running = list(staying({key: results[key] for key in running})) if running else []
    return results


def turn_seconds(ms: float) -> float:
    """How long a turn in a race is, for a call of about this long."""
    return min(max(_CALLS_A_TURN * ms / 1e3, _SHORTEST_TURN), _LONGEST_TURN)


def turn(call: Callable[[], object], seconds: float) -> float:
    """The median milliseconds of a burst of calls, which starts once all threads are quiet."""
    settle()
    if (first := _burst(call, 0.0, 1))[0] > _LONG_MS:
        return first[0]
    times = _burst(call, seconds, 1)
    if len(times) < 3 and min(times) < _STEADY_MS:
        times += sample(call, 0.0, least=2)
    return float(np.median(times))


def race(calls: Sequence[Callable[[], object]], rounds: int, seconds: float) -> list[list[float]]:
    """Each call's median milliseconds in each round, until it is plainly behind.

    The race ends early once those that are left are level.
    """

    def close(medians: dict[int, list[float]]) -> list[int]:
        leader = min(medians.values(), key=np.median)
        short = min(leader) < _LONG_MS
        unsure = len(leader) < 3 and short
        limit = (3.0 if unsure else 1.5) * np.median(leader)
        left = [index for index, times in medians.items() if min(times) < limit]
        if len(leader) < (_TELLING_ROUNDS if short else _TELLING_LONG_ROUNDS):
            return left
        ratios = {index: np.divide(medians[index], leader) for index in left}
        left = [index for index in left if min(ratios[index]) < _BEHIND]
        return left if any(np.median(ratios[index]) > _LEVEL for index in left) else []

    turns = {index: functools.partial(turn, call, seconds) for index, call in enumerate(calls)}
    return list(take_turns(turns, rounds, close).values())


def percentiles(times: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(times, rank)) for rank in (50, 90, 99)}
