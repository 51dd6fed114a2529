"""Timing a saved module, alone or beside the engines that a user could run instead."""

import contextlib
import functools
import importlib.util
import statistics
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from collage.api.module import Module, load
from collage.errors import CollageError, OptionError
from collage.graph.model import spec_of
from collage.optimizer import workloads
from collage.optimizer.frontend.load import model_file, read_proto
from collage.optimizer.frontend.samples.stored import typical_call
from collage.optimizer.report.profile import ProfileRow, steps_of, summarize, write_trace
from collage.optimizer.rivals.contestants import RIVALS, Contestant
from collage.runtime import timing
from collage.runtime.compare import Tolerance, compare
from collage.runtime.files import check_writable
from collage.runtime.profile import measure
from collage.runtime.recording import read_call
from collage.runtime.spec import NATIVE_DTYPES, Arrays, TensorSpec
from collage.workers.process import Worker, WorkerError

_SECONDS_A_TURN = 0.3
_TIMEOUT_SECONDS = 1800.0
_UNLIKE = 0.3  # relative error: more than any precision gives


def benchmark(
    module: Path,
    against: str | None,
    inputs: Path | None,
    threads: int | None,
    rounds: int,
    profile: bool = False,
    trace: Path | None = None,
) -> dict[str, Any]:
    if rounds < 1:
        raise OptionError(f"--rounds must be 1 or more, not {rounds}.")
    if trace:
        check_writable(trace)
    loaded = load(module, threads)
    arrays = call_for(loaded, inputs)
    outputs = loaded.run(arrays)
    steps = steps_that_ran(loaded, arrays) if profile or trace else None
    result: dict[str, Any] = {"threads": loaded.threads}
    if against is None:
        times = timing.sample(lambda: loaded.run(arrays), rounds * _SECONDS_A_TURN, most=100_000)
        result["latency_ms"] = timing.percentiles(times)
    else:
        result |= _against(against, module, loaded, arrays, outputs, rounds)
    if steps is not None:  # last, since it leaves a module of format 1 slower
        counts = [step["calls"] for step in steps]
        timings = measure(loaded.instance(arrays), counts, rounds * _SECONDS_A_TURN)
        result["profile"] = summarize(steps, timings)
        if trace:
            write_trace(trace, module.name, steps, timings)
            result["trace"] = str(trace)
    return result


def call_for(loaded: Module, inputs: Path | None) -> Arrays:
    """The call in that file, or else a typical one."""
    if (arrays := read_call(inputs) if inputs else typical_call(loaded.contents, 0)) is None:
        raise OptionError("This module's inputs cannot be made up. Give some with --inputs X.npz.")
    return arrays


def steps_that_ran(loaded: Module, arrays: Arrays) -> list[ProfileRow]:
    """The report's steps for the program that took this call, which was the module's first."""
    if loaded.stats["fallback_calls"]:
        raise OptionError("No group runs on inputs of these sizes. Give others to profile.")
    if loaded.stats["guarded_calls"]:
        raise OptionError("These inputs take the plain path. Give others to profile.")
    serving = loaded.instance(arrays).program
    number = [program is serving for program in loaded.contents.programs].index(True)
    reports = [loaded.report, *loaded.report.get("branches", ())]
    return steps_of([p for each in reports for p in each.get("placements", [each])][number])


def _against(
    source: str, module: Path, loaded: Module, inputs: Arrays, outputs: Arrays, rounds: int
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="collage-") as folder:
        model = _model_file(source, Path(folder), inputs, outputs)
        target, precision = loaded.contents.target, loaded.report["environment"]["precision"]
        rtol = loaded.report["tolerance"]["rtol"]
        paths = {"collage": module} | dict.fromkeys(RIVALS[target], model)
        entries = [
            Contestant(name, path.resolve(), loaded.threads, target, precision, rtol)
            for name, path in paths.items()
        ]
        result = _race(
            entries, inputs, outputs, rounds, Path(folder), loaded.contents.metadata.get("read", ())
        )
    if (error := min(peer["relative_error"] for peer in result["peers"].values())) > _UNLIKE:
        warnings.warn(
            f"{source} answers differently from the module (relative error {error:.1e}). Unless "
            "it draws random numbers, it is not the model that the module was made from.",
            stacklevel=2,
        )
    return result


def _model_file(source: str, folder: Path, inputs: Arrays, outputs: Arrays) -> Path:
    proto, _ = read_proto(source)
    if difference := _difference(proto.graph, inputs, outputs):
        raise OptionError(
            f"--against {source} is not the model that the module was made from: {difference}. "
            "Give that model, or drop the flag."
        )
    return model_file(proto if source.startswith(workloads.PREFIX) else source, folder)


def _difference(graph: onnx.GraphProto, inputs: Arrays, outputs: Arrays) -> str | None:
    """How the graph's inputs and outputs are not those of the module's call."""
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    taken = [value for value in graph.input if value.name in inputs or value.name not in stored]
    for kind, values, arrays in (("inputs", taken, inputs), ("outputs", graph.output, outputs)):
        if (names := {value.name for value in values}) != arrays.keys():
            own, module = (", ".join(sorted(each)) or "none" for each in (names, arrays))
            return f"its {kind} are {own}, and the module's are {module}"
    for spec in (spec_of(value.name, value.type, {}) for value in taken):
        if spec.dtype in NATIVE_DTYPES and spec.shape is not None:
            given = TensorSpec(spec.name, np.shape(array := inputs[spec.name]), array.dtype.name)
            sizes = zip(spec.shape, given.dims, strict=False)
            fits = all(isinstance(own, str) or own == size for own, size in sizes)
            if not fits or (spec.dtype, len(spec.shape)) != (given.dtype, len(given.dims)):
                return f"it takes {spec.name!r} as {spec.describe()}, not {given.describe()}"
    return None


def _race(
    entries: list[Contestant],
    inputs: Arrays,
    outputs: Arrays,
    rounds: int,
    folder: Path,
    partly_read: Sequence[str],
) -> dict[str, Any]:
    """Each runs in its own process. They take turns, each starting once the last has gone quiet."""
    workers: dict[str, tuple[Worker, Contestant]] = {}
    errors, settings, left_out = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for contestant in entries:
            if importlib.util.find_spec(name := contestant.name) is None:
                left_out[name] = f"not installed (pip install {name})"
                continue
            worker = Worker(folder)
            stack.callback(worker.stop)
            try:
                answers = worker.call(contestant.answer, inputs, timeout=_TIMEOUT_SECONDS)
            except (CollageError, WorkerError) as error:
                left_out[name] = str(error)
                continue
            if answers.keys() != outputs.keys():
                left_out[name] = "it gives the outputs other names"
                continue
            answers |= {n: np.where(outputs[n] == 0, outputs[n], answers[n]) for n in partly_read}
            settings[name] = worker.call(contestant.settings, timeout=_TIMEOUT_SECONDS)
            errors[name] = max(compare(outputs, answers, Tolerance(0.0)).errors.values())
            workers[name] = worker, contestant
        if "collage" not in workers or len(workers) < 2:
            why = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
            raise OptionError(f"There is nothing to compare with on the module's inputs. {why}.")
        entrants = {
            name: functools.partial(
                worker.call, contestant.take_turn, inputs, _SECONDS_A_TURN, timeout=_TIMEOUT_SECONDS
            )
            for name, (worker, contestant) in workers.items()
        }
        turns = timing.take_turns(entrants, rounds)
    medians = {name: [statistics.median(turn) for turn in own] for name, own in turns.items()}
    peers: dict[str, dict[str, Any]] = {
        name: {
            "ms": statistics.median(times),
            "speedup": float(np.median(np.divide(times, medians["collage"]))),
            "relative_error": errors[name],
            "settings": settings[name],
        }
        for name, times in medians.items()
        if name != "collage"
    }
    return {
        "latency_ms": timing.percentiles([time for turn in turns["collage"] for time in turn]),
        "speedup": min(peers.values(), key=lambda peer: peer["ms"])["speedup"],
        "peers": peers,
        "left_out": left_out,
    }
