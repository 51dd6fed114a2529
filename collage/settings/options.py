"""The options of an optimization. Each is declared here alone, as a field of `Options`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from collage.errors import OptionError
from collage.settings import sizes, values
from collage.settings.declaration import (
    AMOUNT,
    COUNT,
    SWITCH,
    WHOLE,
    Bearing,
    Declaration,
    Kind,
    choice,
    option,
    path,
)
from collage.settings.reads import Read
from collage.settings.values import WrongValueError

ALL = "all"
"""In place of a set of backends: every usable one."""

NATIVE = "native"

SEARCHES = ("op", "two-level", "evolution")
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
"""The relative error that each precision may have.

TF32 and fp16 both keep 11 significant bits, and bf16 keeps 8. Each is allowed about 20 roundings.
"""

NARROW_FORMATS = ("fp16", "bf16", "int16", "int8", "int4")
"""Those that an error budget may place, the widest first."""
PRECISIONS = tuple(dict.fromkeys((*TOLERANCES, *NARROW_FORMATS)))
_MODES = ("off", "on", "auto")
METRICS = ("l2", "cosine", "top1", "ranking")

Metric = Callable[[dict[str, Any], dict[str, Any]], float]
Data = Path | Mapping[str, Any]


def _metric(value: object) -> object:
    return value if callable(value) else values.one_of(METRICS, value)


def _data(value: object) -> Data:
    return value if isinstance(value, Mapping) else values.path(value)


def _calls(value: object) -> tuple[Data, ...]:
    calls = []
    for item in [value] if _is_array(value) else values.many(value):
        if not _is_array(item) and not isinstance(item, str | os.PathLike | Mapping):
            raise WrongValueError(
                value, "a dict of arrays by name, a .npz file, or a list of those"
            )
        calls.append({sizes.ONLY_INPUT: item} if _is_array(item) else _data(item))
    return tuple(calls)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _backends(value: object) -> tuple[object, ...] | None:
    found: list[object] = []
    for item in values.many(value):
        found += re.findall(r"[^,\s]+", item.lower()) if isinstance(item, str) else [item]
    if not found:
        raise WrongValueError(value, "one or more names, such as tvm-tiled,onnxruntime")
    return None if found == [ALL] else tuple(dict.fromkeys(found))


def _levels(value: object) -> str:
    if not (words := re.findall(r"[^,\s]+", ",".join(map(values.name, values.many(value))))):
        raise WrongValueError(value, "one or more levels, such as x86-64-v3,x86-64-v4")
    return ",".join(dict.fromkeys(words))


def _reads(value: object) -> tuple[str, ...]:
    return tuple(str(Read.parse(each)) for each in values.many(value))


def _rewrites(value: object) -> str:
    """As the flag's text, which can also label a study's column."""

    def mode(item: object) -> str:
        return _MODES[item] if isinstance(item, bool) else values.one_of(_MODES, item)

    if isinstance(value, bool) or (isinstance(value, str) and "=" not in value):
        return mode(value)
    pairs = values.pairs(value, "=", "NAME=on, NAME=off or NAME=auto")
    return ",".join(f"{name}={mode(item)}" for name, item in pairs) or _MODES[-1]


def _pairs(metavar: str, read: Callable[[object], object], in_yaml: object) -> Kind:
    def pairs(value: object) -> dict[str, object]:
        return {name: read(item) for name, item in values.pairs(value, "=", metavar)}

    return Kind(metavar, pairs, in_yaml, many=True)


@dataclass(frozen=True)
class Options:
    """The settings of one optimization, checked and in one form whichever way they were given."""

    backends: tuple[Any, ...] | None = option(
        None,
        Kind("A,B", _backends, list[str], many=True),
        "the backends to use (default: every usable one)",
        per_model=True,
        axis=True,
    )
    target: str | None = option(
        None,
        Kind("DEVICE", values.usual_name, str),
        "cpu or cuda (default: the backends', else a usable GPU)",
    )
    input_shapes: dict[str, sizes.Shape] = option(
        {},
        Kind("NAME:1x3x224x224", sizes.input_shapes, dict[str, list[int | str] | str], many=True),
        "an input's whole shape; a size may be a range",
        per_model=True,
    )
    dims: dict[str, int | range | str] = option(
        {},
        Kind("NAME=SIZE", sizes.dims, dict[str, int | str | list[int]], many=True),
        "a named dimension's size: 128, 1..512, 64..640/32 or past+seq",
        flag="--dim",
        per_model=True,
    )
    inputs: tuple[Data, ...] = option(
        (),
        Kind("X.npz", _calls, list[Path], many=True),
        "real calls, one a file, a folder of them, or a recording",
        bearing=Bearing.NONE,  # each cache hashes the calls themselves
        per_model=True,
    )
    fix: dict[str, Any] = option(
        {},
        _pairs("NAME=VALUE", lambda value: value, dict[str, Any]),
        "make an input a constant, such as sr=16000",
        per_model=True,
    )
    state: dict[str, str] = option(
        {},
        _pairs("OUTPUT=INPUT", str, dict[str, str]),
        "what a stream keeps between calls (default: present*=past*)",
        per_model=True,
    )
    read: tuple[str, ...] = option(
        (),
        Kind("OUTPUT[...]", _reads, list[str], many=True),
        "all that the program reads of an output, such as 'hidden[mask]'; the rest is zero",
        per_model=True,
    )
    seed: int = option(0, WHOLE, "for generated data and the search (default: 0)")
    cpu: str | None = option(
        None,
        Kind("LEVEL", _levels, str | list[str]),
        "build for a lower instruction set, or for several: x86-64-v3,x86-64-v4",
    )
    search: str = option("op", choice(*SEARCHES), "how far to search (default: op)", axis=True)
    threads: int | None = option(
        None, COUNT, "the most threads for a call (default: every physical core)", axis=True
    )
    time_budget: float = option(
        60.0,
        Kind("SECONDS", values.seconds, float | str),
        "for the search over whole modules (default: 60)",
    )
    tune_trials: int | None = option(
        None, WHOLE, "tvm-tuned's trials, over the whole model", bearing=Bearing.UNCACHED
    )
    precision: str = option(
        "",  # it follows from max_error
        choice(*PRECISIONS),
        "the narrowest number format allowed (default: fp32, or any under an error budget)",
        axis=True,
    )
    max_error: float | None = option(
        None,
        replace(AMOUNT, metavar="E"),
        "use narrow formats within this error; needs 16 or more real calls",
        axis=True,
    )
    metric: str | Metric = option(
        "l2",
        Kind("|".join(METRICS), _metric, Literal[METRICS]),
        "what the error budget limits (default: l2)",
        per_model=True,
    )
    atol: float = option(0.0, AMOUNT, "the absolute error allowed (default: 0)")
    rtol: float | None = option(None, AMOUNT, "the relative error allowed (1e-4 in fp32)")
    pin: dict[str, str] = option(
        {},
        _pairs("GLOB=BACKEND", values.name, dict[str, str]),
        "force nodes onto a backend",
        per_model=True,
    )
    rewrites: str = option(
        "auto",
        Kind("NAME=on|off", _rewrites, str | bool | dict[str, str | bool]),
        "use a rewrite or leave it out; on or off alone is for all (default: if it wins a race)",
        axis=True,
    )
    placement: Data | None = option(
        None,
        Kind("R.json", _data, Path),
        "replay a report's placement",
        bearing=Bearing.UNCACHED,
        optimize_only=True,
    )
    report: Path | None = option(
        None, path("R.json"), "write the report here too", bearing=Bearing.NONE, optimize_only=True
    )
    cache_dir: Path | None = option(
        None, path("DIR"), "the cache's folder (default: ~/.cache/collage)", bearing=Bearing.NONE
    )
    cluster: str | None = option(
        None,
        Kind("ADDRESS", lambda value: values.text(value, "an address, as in tcp://host:8786"), str),
        "measure on the workers of this Dask scheduler",
        bearing=Bearing.UNCACHED,
    )
    batching: bool = option(
        True,
        SWITCH,
        "running calls that wait together as one batch; --no-batching stops it",
        flag="--no-batching",
    )
    dry_run: bool = option(
        False, SWITCH, "count the candidates, and measure nothing", optimize_only=True
    )
    race: bool = option(
        True,
        SWITCH,
        "the race against the engines, for the verdict; --no-race skips it",
        flag="--no-race",
        optimize_only=True,
    )
    require_speedup: float | None = option(
        None,
        AMOUNT,
        "fail, and write no module, if the verdict's median is under this",
        bearing=Bearing.NONE,
        optimize_only=True,
    )
    function: str | None = option(
        None,
        Kind("NAME", str, str),
        "which function of a Relax module (default: its only one, or else main)",
        flag="",
        optimize_only=True,
    )

    def __post_init__(self) -> None:
        usual = "fp32" if self.max_error is None else NARROW_FORMATS[-1]
        object.__setattr__(self, "precision", self.precision or usual)

    @classmethod
    def parse(cls, **given: object) -> "Options":
        """Options from keywords or flags. `None` means the default."""
        parsed: dict[str, Any] = {}
        for name, value in given.items():
            if name not in DECLARED:
                raise OptionError(f"Unknown option {name!r}. Choose from: {', '.join(DECLARED)}.")
            try:
                parsed |= {} if value is None else {name: DECLARED[name].kind.read(value)}
            except WrongValueError as error:
                raise OptionError(f"{flag_of(name)} {error}") from None
        return cls(**parsed)

    @property
    def key(self) -> dict[str, str]:
        """What tells this request from another in a cache, beside the model and its calls."""
        return {n: repr(getattr(self, n)) for n, d in DECLARED.items() if d.bearing != Bearing.NONE}

    @property
    def cacheable(self) -> bool:
        """Whether `key` says all that the module depends on. It cannot tell two functions apart."""
        return not any(
            callable(value := getattr(self, name)) or (value and each.bearing == Bearing.UNCACHED)
            for name, each in DECLARED.items()
        )

    @property
    def throughout(self) -> str:
        """The precision that any layer may have, with no regard to its error."""
        return self.precision if self.max_error is None else "fp32"

    @property
    def rewrite_modes(self) -> dict[str, str]:
        """By a rewrite's name. That under `ALL` is for the others."""
        pairs = (word.rpartition("=") for word in self.rewrites.split(","))
        return {ALL: "auto"} | {name or ALL: mode for name, _, mode in pairs}

    @property
    def levels(self) -> list[str | None]:
        """The best first. None is this machine's own, with all its extensions."""
        names = sorted(
            (self.cpu or NATIVE).split(","), key=lambda n: (n == NATIVE, n), reverse=True
        )
        return [None if name == NATIVE else name for name in names]

    @property
    def formats(self) -> tuple[str, ...]:
        """Those that the error budget may place."""
        if self.max_error is None or self.precision not in NARROW_FORMATS:
            return ()
        return NARROW_FORMATS[: NARROW_FORMATS.index(self.precision) + 1]

    def check_together(self) -> None:
        """Refuse an option that needs another, or that cannot go with one."""
        if self.require_speedup is not None and (self.cluster or not self.race):
            raise OptionError(
                "--require-speedup needs the verdict, which there is none of with "
                f"{'--cluster' if self.cluster else '--no-race'}. Drop one of the two."
            )
        if self.max_error is not None:
            if self.precision not in ("fp32", *NARROW_FORMATS):
                raise OptionError(
                    f"--max-error cannot place {self.precision}. Drop one of the two flags, or "
                    f"choose the narrowest format from: {', '.join(NARROW_FORMATS)}."
                )
        elif self.precision not in TOLERANCES:
            raise OptionError(
                f"--precision {self.precision} needs an error to stay within. Add one, as in "
                "--max-error 0.05, and real calls with --inputs."
            )
        elif self.metric != Options.metric:
            raise OptionError("--metric needs a limit for it. Add one, as in --max-error 0.01.")


DECLARED: dict[str, Declaration] = {f.name: f.metadata["declaration"] for f in fields(Options)}


def flag_of(name: str) -> str:
    return DECLARED[name].flag or f"--{name.replace('_', '-')}"
