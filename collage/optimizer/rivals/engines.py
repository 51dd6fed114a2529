"""The race that gives the verdict: a finished module beside each engine on the original model."""

import functools
import importlib.util
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import first_line
from collage.optimizer.report import verdict
from collage.optimizer.rivals.contestants import PEERS, Contestant
from collage.runtime import host, timing
from collage.runtime.engine_fallback.engines import Runner
from collage.runtime.format.archive import Contents
from collage.runtime.inputs import converted
from collage.runtime.module import RuntimeModule
from collage.runtime.spec import Arrays
from collage.workers.process import JobRunner, WorkerError

Times = dict[str, list[float]]
"""Each entrant's milliseconds, by round."""

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 11
_STEADY = 1.05  # the upper quartile of the ratios over the lower, which needs no more rounds
_OUTRUN = 1.1  # times the other engine's time, in each of `_TELLING` rounds
_FAR_AHEAD = 2.0
_TELLING, _LONG_MS = 3, 200.0
_COPIES = 3  # of the weights, that an engine may hold while it loads
_TURN_MS, _SECONDS = 50.0, 7.0  # of the module's calls in a round, and for the further rounds
_PATIENCE = 1800.0


def against_engines(
    contents: Contents, model: Path, parts: Sequence[list[Arrays]], worker: JobRunner
) -> list[dict[str, Any] | str]:
    """For each list of calls: the report's `speedup`, or why there is none."""
    names = PEERS[contents.target]
    absent = {name: "it is not installed" for name in names if not importlib.util.find_spec(name)}
    precision, rtol = contents.report["environment"]["precision"], contents.report["tolerance"]
    engines = [
        Contestant(name, model, contents.threads, contents.target, precision, rtol["rtol"])
        for name in names
        if name not in absent
    ]
    weights = sum(array.nbytes for array in contents.weights.values())
    crowded = weights * _COPIES * (len(engines) + 1) > host.memory_bytes() // 2
    races: list[tuple[Times, dict[str, str]]] = [({}, dict(absent)) for _ in parts]
    heats = [[engine] for engine in engines] if crowded else [engines] if engines else []
    for heat in heats:  # which grows, if one of two engines crashes
        try:
            results = worker.call(race, contents, heat, parts, timeout=_PATIENCE)
        except WorkerError as error:
            heats += [[engine] for engine in heat if len(heat) > 1]
            results = [({}, {heat[0].name: f"it {error}"} if len(heat) == 1 else {})] * len(parts)
        for (times, left_out), (more, faults) in zip(races, results, strict=True):
            _join(times, more)
            left_out |= faults
    return [_result(*each, len(calls) > 1) for each, calls in zip(races, parts, strict=True)]


def _join(times: Times, more: Times) -> None:
    """Add a heat, on the scale of the earlier one: the module runs in both."""
    if times and more:
        own, again = times[verdict.MODULE], more.pop(verdict.MODULE)
        for name, theirs in more.items():
            times[name] = [ms * a / b for ms, a, b in zip(theirs, own, again, strict=False)]
    else:
        times |= more


def _result(times: Times, left_out: dict[str, str], varied: bool) -> dict[str, Any] | str:
    if len(times) > 1:
        return verdict.speedup(times, varied) | {"left_out": left_out}
    return "; ".join(f"{verdict.ENGINES[name]}: {why}" for name, why in left_out.items())


def race(
    contents: Contents, engines: Sequence[Contestant], parts: Sequence[list[Arrays]]
) -> list[tuple[Times, dict[str, str]]]:
    """A worker's job. For each list of calls: the times of a call, and why any engine has none."""
    module, results = RuntimeModule(contents, contents.threads), []
    started: dict[Contestant, Runner] = {}
    for calls in parts:
        own = [_as_served(call, contents) for call in calls]
        entrants: dict[str, Callable[[Arrays], object]] = {verdict.MODULE: module.run}
        (ms,), faults = timing.sample(functools.partial(module.run, own[0]), 0.0, 1), {}
        for engine in engines:
            try:
                if engine not in started or engine.target != "cpu":  # which builds for one size
                    started[engine] = engine.start(own[0])[0]
                started[engine](own[0])
                entrants[engine.name] = started[engine]
            except Exception as error:
                faults[engine.name] = _cannot(error)
        turns = {name: _turns(run, own, ms, name, faults) for name, run in entrants.items()}
        staying = functools.partial(_staying, time.monotonic() + _SECONDS / len(parts))
        times = timing.take_turns(turns, _MOST_ROUNDS, staying) if len(turns) > 1 else {}
        results.append(({name: times[name] for name in times if name not in faults}, faults))
    return results


def _as_served(call: Arrays, contents: Contents) -> Arrays:
    """A copy, in the model's types."""
    specs = [spec for spec in contents.inputs if spec.name in call]
    call = call | converted({spec.name: call[spec.name] for spec in specs}, specs)
    return {name: np.array(v) if isinstance(v, np.ndarray) else v for name, v in call.items()}


def _cannot(error: Exception) -> str:
    return f"it cannot run the model ({first_line(error, 120)})"


def _turns(
    run: Callable[[Arrays], object],
    calls: list[Arrays],
    ms: float,
    name: str,
    faults: dict[str, str],
) -> Callable[[], float | None]:
    """Each has all the calls or, if those are long, the next few."""
    count, due = min(len(calls), math.ceil(_TURN_MS / ms)), itertools.cycle(calls)

    def turn() -> float | None:
        own = list(itertools.islice(due, count))
        each = functools.partial(run, *own) if count == 1 else lambda: list(map(run, own))
        try:
            return timing.turn(each, timing.turn_seconds(ms * count)) / count
        except Exception as error:
            if name == verdict.MODULE:
                raise
            faults[name] = _cannot(error)
            return None

    return turn


def _staying(deadline: float, times: Times) -> list[str]:
    """The module and the engines that may be the fastest, until their ratio is clear."""
    own, engines = times[verdict.MODULE], [name for name in times if name != verdict.MODULE]
    if not engines:
        return []
    fastest = times[leader := min(engines, key=lambda name: np.median(times[name]))]
    low, high = np.quantile(np.divide(fastest, own), [0.25, 0.75])
    if len(own) >= _LEAST_ROUNDS and (high <= _STEADY * low or time.monotonic() > deadline):
        return []
    if len(own) >= _TELLING - (min(fastest) > _LONG_MS):  # which one hiccup cannot sway
        engines = [name for name in engines if min(np.divide(times[name], fastest)) < _OUTRUN]
        if min(fastest) > _LONG_MS and low > _FAR_AHEAD:  # then either of two level ones will do
            engines = [leader]
    return [verdict.MODULE, *engines]
