"""Running one contest: build each cell, then time the modules and their peers in turns."""

import contextlib
import functools
import importlib.util
import math
import sqlite3
import statistics
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from collage.errors import CollageError, OptionError, first_line
from collage.optimizer import workloads
from collage.optimizer.frontend.samples import read_given
from collage.optimizer.frontend.samples.stored import typical_call
from collage.optimizer.report import terminal
from collage.optimizer.rivals.contestants import PEERS, Contestant
from collage.runtime import timing
from collage.runtime.compare import Tolerance, compare
from collage.runtime.format import archive
from collage.runtime.spec import Arrays
from collage.tools.experiments import environment
from collage.tools.experiments.build import FAILED, OK, UNAVAILABLE, Builds, Record, sized
from collage.tools.experiments.matrix import Cell, Contest
from collage.tools.experiments.results import throughout
from collage.workers.process import Worker, WorkerError
from collage.workers.scratch import scratch

Entrant = tuple[Record, Contestant]

_SECONDS_A_TURN = 0.2


def run(contest: Contest, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """A row for each cell and each peer. Modules are kept in `folder`."""
    machine = environment.describe()
    builds, rows = Builds(contest, folder, machine), []
    entrants: list[tuple[Cell, Entrant]] = []
    for cell in contest.cells:
        try:
            record = builds.get(cell)
        except (CollageError, OSError, sqlite3.Error) as error:
            record = {"status": FAILED, "reason": first_line(error)}
        rows.append(row := _row(contest, cell) | record)
        say(f"  {cell.label}: {_outcome(row)}")
        if row["status"] == OK:
            settings = row["threads"], row["target"], throughout(row)
            entrants.append((cell, (row, Contestant("collage", builds.module(cell), *settings))))
    if entrants and contest.repeats:
        say(f"  Timing {contest.repeats} rounds")
        rows += _time(contest, [entrant for _, entrant in entrants])
        for cell, (row, _) in entrants:
            if row["status"] != OK:
                builds.forget(cell)
    finished = datetime.now(UTC).isoformat(timespec="seconds")
    return {"rows": rows, "environment": machine, "finished": finished}


def run_on_worker(contest: Contest) -> dict[str, Any]:
    """The task of a cluster's worker, which may not see the experiment's folder."""
    with scratch() as folder:
        return run(contest, folder, lambda text: None)


def lost(contest: Contest, error: BaseException) -> dict[str, Any]:
    """The result of a contest whose task gave none."""
    fault = {"status": FAILED, "reason": f"{type(error).__name__}: {first_line(error)}"}
    return {"rows": [_row(contest, cell) | fault for cell in contest.cells], "environment": None}


def _row(contest: Contest, cell: Cell) -> Record:
    return {
        "model": contest.name,
        "batch": contest.batch,
        "label": cell.label,
        "kind": "cell",
        **{k: cell.options[k] for k in ("backends", "search", "threads", "precision", "seed")},
        "budget": cell.options.get("max_error"),
        "cache": cell.cache,
        "build": cell.build,
    }


def _outcome(row: Record) -> str:
    if row["status"] != OK:
        return terminal.printable(f"{row['status']}: {row['reason']}")
    return "an identical build reused" if row["reused"] else f"{row['optimize_seconds']:.0f} s"


def _time(contest: Contest, entrants: list[Entrant]) -> list[Record]:
    """Race the cells, and give the rows of the peers that raced with them."""
    with scratch() as folder:
        try:
            inputs = _inputs(contest.cells[0], entrants[0][1].path)
            peers = _peers(contest, entrants, folder) if contest.peers else []
        except (CollageError, OSError) as error:
            for row, _ in entrants:
                row |= {"status": FAILED, "reason": str(error)}
            return []
        _race(entrants + peers, inputs, contest)
    return [row for row, _ in peers]


def _inputs(cell: Cell, module: Path) -> Arrays:
    if cell.options["inputs"]:
        return read_given(cell.options["inputs"][:1])[0]
    if (call := typical_call(archive.read(module), cell.options["seed"])) is None:
        raise OptionError("This model's inputs cannot be made up for timing. Give it 'inputs'.")
    return call


def _peers(contest: Contest, entrants: list[Entrant], folder: Path) -> list[Entrant]:
    """Each engine on the original model, at each thread count and precision of the cells."""
    model = Path(contest.model)
    if contest.model.startswith(workloads.PREFIX):
        model, name = folder / "model.onnx", sized(contest.model, contest.batch)
        model.write_bytes(workloads.build(name.removeprefix(workloads.PREFIX)).SerializeToString())
    conditions = {(c.threads, c.target, c.precision): row["device"] for row, c in entrants}
    peers = []
    for (threads, target, precision), device in conditions.items():
        detail = f", {threads} threads, {precision}" if len(conditions) > 1 else ""
        for name in PEERS[target]:
            row = {"model": contest.name, "batch": contest.batch, "kind": "peer", "status": OK}
            row |= {"label": f"{name} directly{detail}", "device": device, "target": target}
            row |= {"threads": threads, "precision": precision}
            if importlib.util.find_spec(name) is None:
                row |= {"status": UNAVAILABLE, "reason": f"It is not installed: pip install {name}"}
            peers.append((row, Contestant(name, model, threads, target, precision)))
    return peers


def _race(entrants: list[Entrant], inputs: Arrays, contest: Contest) -> None:
    """Adds each one's median for each round to its row. Each has a process, and only one runs."""
    with contextlib.ExitStack() as stack:
        running = []
        for row, contestant in entrants:
            if row["status"] == OK:
                running.append((row, contestant, worker := Worker(stack.enter_context(scratch()))))
                stack.callback(worker.stop)

        def call(row: Record, worker: Worker, job: Callable[..., Any], *more: Any) -> Any:
            try:
                if row["status"] == OK:
                    return worker.call(job, inputs, *more, timeout=contest.timeout)
            except WorkerError as error:
                row |= {"status": FAILED, "reason": f"In timing, it {error}", "times_ms": []}
            return None

        first = None
        for row, contestant, worker in running:
            if answers := call(row, worker, contestant.answer):
                first = first or answers
                row["difference"] = _difference(answers, first)
        turns = {
            index: functools.partial(call, row, worker, contestant.take_turn, _SECONDS_A_TURN)
            for index, (row, contestant, worker) in enumerate(running)
        }
        for index, rounds in timing.take_turns(turns, contest.repeats).items():
            if (row := running[index][0])["status"] == OK:
                row["times_ms"] = [statistics.median(times) for times in rounds]


def _difference(answers: Arrays, first: Arrays) -> float | None:
    """The relative error, or None where names, shapes or exact values differ."""
    if answers.keys() != first.keys():
        return None
    error = max(compare(answers, first, Tolerance(0.0)).errors.values())
    return error if math.isfinite(error) else None
