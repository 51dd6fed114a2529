"""From a settings file to cells, and the contests in which cells are timed side by side."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collage.api.config.file import AXES, ConfigFile
from collage.api.config.schema import ModelEntry
from collage.cache import digest
from collage.optimizer import workloads
from collage.settings.declaration import Bearing
from collage.settings.options import ALL, DECLARED, Options

_OPTIMIZE_ONLY = [name for name, each in DECLARED.items() if each.optimize_only]
_ALWAYS_KEYED = {"target", "input_shapes", "dims", "seed", "cpu", "time_budget", "tune_trials"}
_ALWAYS_KEYED |= {"atol", "rtol", "pin", "backends", "search", "threads", "precision"}
"""Stored results have these in their keys. Any other option counts once it leaves its default."""
_CACHE_ORDER = ("cold", "warm", "shared")


@dataclass(frozen=True)
class Cell:
    """One optimization."""

    label: str
    """What sets it apart in its contest. A cell's several builds share it."""
    options: dict[str, Any]
    """The keywords of `optimize`."""
    cache: str
    build: int


@dataclass(frozen=True)
class Contest:
    """The cells for one model at one batch size."""

    name: str
    model: str
    batch: int | None
    cells: tuple[Cell, ...]
    contents: str
    """A digest of the model's file and its data."""
    repeats: int
    peers: bool
    reuse_builds: bool
    timeout: int

    @property
    def label(self) -> str:
        return self.name if self.batch is None else f"{self.name}, batch {self.batch}"

    @property
    def key(self) -> str:
        """Equal for as long as a finished contest's results still answer the settings."""
        cells = [(cell.label, cell.cache, self.build_key(cell)) for cell in self.cells]
        return digest(self.name, self.batch, cells, self.repeats, self.peers)

    def build_key(self, cell: Cell) -> str:
        """Equal for cells that ask for the same module, in whichever experiment."""
        options = {
            name: value
            for name, value in cell.options.items()
            if DECLARED[name].bearing != Bearing.NONE
            and (name in _ALWAYS_KEYED or value not in (None, {}, getattr(Options, name, None)))
        }
        options["backends"] = sorted(options["backends"] or ())
        if options["search"] == "op":
            del options["time_budget"]
        batch = self.batch or (1 if self.model.startswith(workloads.PREFIX) else None)
        return digest(self.contents, batch, json.dumps(options))  # the order of pins counts


def expand(file: ConfigFile) -> list[Contest]:
    settings = file.settings
    if not settings.models:
        raise file.error((), "an experiment needs models. Add a line like 'models: model.onnx'.")
    for key in _OPTIMIZE_ONLY:
        if getattr(settings, key) not in (None, False, getattr(Options, key)):
            raise file.error([key], f"{key} is for a single optimization. Drop it here.")
    contests: list[Contest] = []
    for index, entry in enumerate(settings.models):
        if any(contest.name == entry.label for contest in contests):
            raise file.error(
                ["models", index],
                f"two models are called {entry.label!r}. Write one as {{model: ..., name: ...}}.",
            )
        if settings.batch_sizes and entry.model.startswith(workloads.PREFIX) and "@" in entry.model:
            raise file.error(["models", index], "both @ and batch_sizes size it. Keep one of them.")
        options = file.options(entry)
        for key in (*_OPTIMIZE_ONLY, "cluster"):
            del options[key]
        contents = digest(
            [_contents(str(item)) for item in (entry.model, *(options["inputs"] or ()))]
        )
        cells = tuple(_cells(file, entry, options))
        plan = settings.repeats, settings.peers, settings.reuse_builds, settings.timeout
        batches: Sequence[int | None] = settings.batch_sizes or [None]
        contests += [Contest(entry.label, entry.model, b, cells, contents, *plan) for b in batches]
    return contests


def _cells(file: ConfigFile, entry: ModelEntry, options: dict[str, Any]) -> list[Cell]:
    axes = {key: file.axis(key, entry) for key in AXES}
    axes["cache"] = sorted(file.settings.cache, key=_CACHE_ORDER.index)
    labelled = [
        list(zip(values, _labels(key, values), strict=True)) for key, values in axes.items()
    ]
    cells = []
    for choice in itertools.product(*labelled):
        values = dict(zip(axes, (value for value, _ in choice), strict=True))
        label = ", ".join(text for _, text in choice if text) or "Collage"
        cache = values.pop("cache")
        if values["max_error"] is None:
            values["precision"] = values["precision"] or Options().precision
        for build in range(file.settings.builds):
            seed = {"seed": options["seed"] + build}
            cells.append(Cell(label, options | values | seed, cache, build + 1))
    return cells


def _labels(key: str, values: list[Any]) -> list[str]:
    if len(values) == 1:
        return [""]
    if key == "backends":
        sets = [names or [ALL] for names in values]
        if all(later[:-1] == earlier for earlier, later in itertools.pairwise(sets)):
            return [" + ".join(sets[0]), *(f"+ {names[-1]}" for names in sets[1:])]
        return [_set_label(names, sets) for names in sets]
    if key == "max_error":
        return ["no budget" if value is None else f"error within {value:g}" for value in values]
    if key == "threads":
        return [f"{count or 'all'} thread{'s' * (count != 1)}" for count in values]
    if key in ("search", "precision"):
        return values
    return [f"{value} cache" if key == "cache" else f"{key} {value}" for value in values]


def _set_label(names: list[str], sets: list[list[str]]) -> str:
    if len(names) > 2 and all(set(other) < set(names) for other in sets if other is not names):
        return "all together"
    return " + ".join(names)


def _contents(source: str) -> str:
    """The digest of a file, or of a folder's calls. What is not here goes by its name."""
    if Path(source).is_dir():
        return digest([_contents(str(file)) for file in sorted(Path(source).glob("*.npz"))])
    try:
        with open(source, "rb") as file:
            own = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return source
    # Exporters put large weights beside the model, in a file such as model.onnx.data.
    path = Path(source)
    beside = (
        p for p in path.parent.iterdir() if p.name[:-5] == path.name and p.name[-4:] == "data"
    )
    return digest(own, sorted((p.stat().st_size, p.stat().st_mtime_ns) for p in beside))
