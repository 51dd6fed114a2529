"""What is said of an option, from which its flag, its keyword and its YAML key all follow."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from collage.settings import values


@dataclass(frozen=True)
class Kind:
    """A kind of value."""

    metavar: str
    read: Callable[[object], object]
    """Takes a flag's text or any Python form, its own result too. Raises `WrongValueError`."""
    in_yaml: object
    """The type of what `read` gives, once tuples are lists and ranges are text."""
    many: bool = False
    """Whether the flag takes several words, and may be repeated."""


class Bearing(enum.Enum):
    """What an option means to the caches of finished modules."""

    KEYED = enum.auto()
    """Another value asks for another module."""
    NONE = enum.auto()
    """The module is the same whatever the value."""
    UNCACHED = enum.auto()
    """When it is set, the module depends on something that a key cannot hold."""


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    help: str
    flag: str | None = None
    """By default it is the keyword with dashes. An empty one keeps it off the command line."""
    bearing: Bearing = Bearing.KEYED
    per_model: bool = False
    """Whether an entry of a settings file's `models` may have its own."""
    axis: bool = False
    """Whether an experiment may give several values, and try each."""
    optimize_only: bool = False
    """Whether it means nothing to an experiment."""


def option(default: object, kind: Kind, help: str, **traits: Any) -> Any:
    """A field of `Options`. `traits` are the other fields of `Declaration`."""
    metadata = {"declaration": Declaration(kind, help, **traits)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def choice(*names: str) -> Kind:
    return Kind("|".join(names), functools.partial(values.one_of, names), Literal[names])


def path(metavar: str) -> Kind:
    return Kind(metavar, values.path, Path)


SWITCH = Kind("", values.switch, bool)
"""Its flag takes no value, and gives the opposite of the default."""
WHOLE = Kind("N", values.whole, int)
COUNT = Kind("N", functools.partial(values.whole, least=1), int)
AMOUNT = Kind("X", values.real, float)
