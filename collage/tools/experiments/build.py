"""Optimizing one cell, in a process of its own, so that a crash costs only that cell."""

import contextlib
import json
import os
import shutil
import sqlite3
import time
from collections import Counter
from pathlib import Path
from typing import Any

import collage
from collage.cache import Cache, default_folder, digest
from collage.errors import CollageError, ModelError, UnavailableError, UsageError, first_line
from collage.optimizer import workloads
from collage.runtime.files import replacing
from collage.tools.experiments.matrix import Cell, Contest
from collage.workers.process import MachineError, Worker, WorkerError
from collage.workers.scratch import scratch

Record = dict[str, Any]
OK, FAILED, UNAVAILABLE = "ok", "failed", "unavailable"
_FORMAT = 1


class Builds:
    """A contest's modules, each with its record beside it. What is there is not built again."""

    def __init__(self, contest: Contest, folder: Path, environment: dict[str, Any]) -> None:
        self._contest, self._folder, self._environment = contest, folder, environment

    def module(self, cell: Cell) -> Path:
        return self._folder / f"{self._key(cell)}-{cell.cache}.collage"

    def get(self, cell: Cell) -> Record:
        module, kept = self.module(cell), self._kept(cell)
        if record := _recall(module):
            return record
        if self._contest.reuse_builds and cell.cache == "shared" and (record := _recall(kept)):
            return _remember(module, record | {"reused": True}, kept)
        primed = any(self._folder.glob(f"{self._key(cell)}-*.json"))
        record = self._build(cell)
        if cell.cache == "warm" and record.get("measured") and not primed:
            record = self._build(cell)  # the first one warmed the cache
        if record["status"] != OK:
            return record
        if self._contest.reuse_builds:
            _remember(kept, record, module)
        return _remember(module, record)

    def forget(self, cell: Cell) -> None:
        """Have it built afresh next time."""
        for module in (self.module(cell), self._kept(cell)):
            module.unlink(missing_ok=True)

    def _kept(self, cell: Cell) -> Path:
        return _shared(cell) / "builds" / f"{self._key(cell)}.collage"

    def _key(self, cell: Cell) -> str:
        return digest(_FORMAT, self._contest.build_key(cell), self._environment)

    def _build(self, cell: Cell) -> Record:
        contest, module, shared = self._contest, self.module(cell), _shared(cell)
        with scratch() as folder:
            cache = folder / "cache" if cell.cache == "cold" else shared
            job = contest.model, contest.batch, cell.options | {"cache_dir": cache}, module
            worker = Worker(folder)
            try:
                return worker.call(_optimize, *job, timeout=contest.timeout)
            except MachineError as error:
                return {"status": FAILED, "reason": str(error)}
            except WorkerError as error:
                return {"status": FAILED, "reason": f"Its process {error}"}
            finally:
                worker.stop()
                if cache != shared:
                    _add_costs(cache, shared)


def _shared(cell: Cell) -> Path:
    return Path(cell.options["cache_dir"] or default_folder())


def _optimize(model: str, batch: int | None, options: dict[str, Any], path: Path) -> Record:
    """The job of a cell's process."""
    started = time.perf_counter()
    try:
        if batch is not None and not model.startswith(workloads.PREFIX):
            options = options | {"dims": options["dims"] | _batch_dims(model, batch)}
        module = collage.optimize(sized(model, batch), progress=False, race=False, **options)
        module.save(path)
    except CollageError as error:
        status = UNAVAILABLE if isinstance(error, UnavailableError) else FAILED
        return {"status": status, "reason": str(error), "fixable": isinstance(error, UsageError)}
    except Exception as error:
        return {"status": FAILED, "reason": f"{type(error).__name__}: {first_line(error)}"}
    return _summary(module.report) | {"optimize_seconds": time.perf_counter() - started}


def sized(model: str, batch: int | None) -> str:
    """A workload's name at a batch size. A file is sized through its dimensions instead."""
    return f"{model}@{batch}" if batch and model.startswith(workloads.PREFIX) else model


def _batch_dims(model: str, batch: int) -> dict[str, int]:
    """The batch is the first dimension of the first input that has any."""
    from collage.optimizer.frontend.load import read_proto

    graph = read_proto(model)[0].graph
    weights = {tensor.name for tensor in graph.initializer}
    shapes = (v.type.tensor_type.shape.dim for v in graph.input if v.name not in weights)
    first = next((shape[0] for shape in shapes if shape), None)
    if first is not None and first.dim_param:
        return {first.dim_param: batch}
    if first is not None and first.dim_value == batch:
        return {}
    raise ModelError(
        f"A batch of {batch} needs the first input's first dimension to be a named symbol. "
        "Export the model with a dynamic batch, or drop batch_sizes."
    )


def _summary(report: dict[str, Any]) -> Record:
    environment, search = report["environment"], report["search"]
    times: Counter[str] = Counter()
    for group in report["groups"]:
        times[group["backend"]] += group["cost_ms"]
    return {
        "status": OK,
        "reused": False,
        **{key: environment[key] for key in ("device", "target", "threads", "versions")},
        **{key: report[key] for key in ("measured", "cached", "predicted_ms", "baselines")},
        "winner_ms": search["winner_ms"],
        "generations": search.get("generations", []),
        "stopped": search.get("stopped"),
        "groups": dict(Counter(group["backend"] for group in report["groups"])),
        "shares": {name: ms / (times.total() or 1) for name, ms in times.most_common()},
        "max_error": max(report["max_error"].values(), default=0.0),
        **(_budgeted(report) if "budget" in report else {}),
    }


def _budgeted(report: dict[str, Any]) -> Record:
    counts = Counter(group["precision"] for group in report["groups"])
    formats = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    return {"error": report["budget"]["error"], "formats": formats}


def _recall(module: Path) -> Record | None:
    with contextlib.suppress(OSError, ValueError):
        if module.is_file():
            return dict(json.loads(module.with_suffix(".json").read_bytes()))
    return None


def _remember(module: Path, record: Record, source: Path | None = None) -> Record:
    """The record is written last, so a module without one is not taken for whole."""
    if source is not None:
        module.parent.mkdir(parents=True, exist_ok=True)
        for stale in (module.with_suffix(".json"), module):
            stale.unlink(missing_ok=True)
        try:
            os.link(source, module)
        except OSError:
            shutil.copyfile(source, module)
    with replacing(module.with_suffix(".json")) as file:
        file.write(json.dumps(record).encode())
    return record


def _add_costs(source: Path, shared: Path) -> None:
    """Put what a cold build has measured and compiled in the shared cache."""
    for path in source.glob("*.sqlite"):
        Cache(shared).close()  # it makes the tables
        connection = sqlite3.connect(shared / path.name, timeout=60, isolation_level=None)
        with contextlib.closing(connection):
            connection.execute("ATTACH ? AS cold", [str(path)])
            tables = connection.execute("SELECT name FROM cold.sqlite_master WHERE type = 'table'")
            for (table,) in tables.fetchall():
                connection.execute(f"REPLACE INTO main.{table} SELECT * FROM cold.{table}")
