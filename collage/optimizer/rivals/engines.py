"""The race that gives the verdict: a finished module beside each engine on the original model."""

import functools
import importlib.util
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
from collage.runtime.module import RuntimeModule
from collage.runtime.spec import Arrays
from collage.workers.process import JobRunner, WorkerError

Times = dict[str, list[float]]
"""Each entrant's milliseconds, by round."""

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 11
_STEADY = 1.05  # the upper quartile of the ratios over the lower, which needs no more rounds
_OUTRUN = 1.1  # times the other engine's time, in each of `_TELLING` rounds
_TELLING = 3
_COPIES = 3  # of the weights, that an engine may hold while it loads
_PATIENCE = 1800.0


def against_engines(
    contents: Contents, model: Path, calls: Sequence[Arrays], ms: Sequence[float], worker: JobRunner
) -> list[dict[str, Any] | str]:
    """For each call, which takes about `ms`: the report's `speedup`, or why there is none."""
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
    races: list[tuple[Times, dict[str, str]]] = [({}, dict(absent)) for _ in calls]
    heats = [[engine] for engine in engines] if crowded else [engines] if engines else []
    for heat in heats:  # which grows, if one of two engines crashes
        try:
            results = worker.call(race, contents, heat, calls, ms, timeout=_PATIENCE)
        except WorkerError as error:
            heats += [[engine] for engine in heat if len(heat) > 1]
            results = [({}, {heat[0].name: f"it {error}"} if len(heat) == 1 else {})] * len(calls)
        for (times, left_out), (more, faults) in zip(races, results, strict=True):
            _join(times, more)
            left_out |= faults
    return [_result(*each) for each in races]


def _join(times: Times, more: Times) -> None:
    """Add a heat, on the scale of the earlier one: the module runs in both."""
    if times and more:
        own, again = times[verdict.MODULE], more.pop(verdict.MODULE)
        for name, theirs in more.items():
            times[name] = [ms * a / b for ms, a, b in zip(theirs, own, again, strict=False)]
    else:
        times |= more


def _result(times: Times, left_out: dict[str, str]) -> dict[str, Any] | str:
    if len(times) > 1:
        return verdict.speedup(times) | {"left_out": left_out}
    return "; ".join(f"{verdict.ENGINES[name]}: {why}" for name, why in left_out.items())


def race(
    contents: Contents, engines: Sequence[Contestant], calls: Sequence[Arrays], ms: Sequence[float]
) -> list[tuple[Times, dict[str, str]]]:
    """A worker's job. For each call: the times, and why any engine has none."""
    module, results = RuntimeModule(contents, contents.threads), []
    started: dict[Contestant, Runner] = {}
    for call, expected in zip(calls, ms, strict=True):
        own = {name: np.array(v) if isinstance(v, np.ndarray) else v for name, v in call.items()}
        entrants: dict[str, Callable[[], object]] = {
            verdict.MODULE: functools.partial(module.run, own)
        }
        faults = {}
        for engine in engines:
            try:
                if (
                    engine not in started or engine.target != "cpu"
                ):  # a GPU's is built for its sizes
                    started[engine] = engine.start(own)[0]
                started[engine](own)
                entrants[engine.name] = functools.partial(started[engine], own)
            except Exception as error:
                faults[engine.name] = f"it cannot run the model ({first_line(error, 120)})"
        seconds = timing.turn_seconds(expected)
        turns = {
            name: functools.partial(timing.turn, run, seconds) for name, run in entrants.items()
        }
        times = timing.take_turns(turns, _MOST_ROUNDS, _staying) if len(turns) > 1 else {}
        results.append((times, faults))
    return results


def _staying(times: Times) -> list[str]:
    """The module and the engines that may be the fastest, until their ratio is clear."""
    own, engines = times[verdict.MODULE], [name for name in times if name != verdict.MODULE]
    fastest = times[min(engines, key=lambda name: np.median(times[name]))]
    low, high = np.quantile(np.divide(fastest, own), [0.25, 0.75])
    if len(own) >= _LEAST_ROUNDS and high <= _STEADY * low:
        return []
    if len(own) >= _TELLING:
        engines = [name for name in engines if min(np.divide(times[name], fastest)) < _OUTRUN]
    return [verdict.MODULE, *engines]
