"""The plain forms that an option's value takes: numbers, names, paths, lists and pairs."""

import math
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from textwrap import shorten
from typing import Any

_BETWEEN = re.compile(r"((?:[,;]|(?<=[\w)\]])\s+(?=[^\s=:]+[=:]))(?![^(\[]*[)\]]))")
"""A comma, or a space before the next name, outside brackets."""

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_YES, _NO = ("true", "yes", "on", "t", "y", "1"), ("false", "no", "off", "f", "n", "0")
_ALSO_CALLED = {"gpu": "cuda", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_ALSO_CALLED |= {"f32": "fp32", "f16": "fp16", "half": "fp16", "two_level": "two-level"}


class WrongValueError(ValueError):
    """Its text lacks a subject. Whoever knows the flag or the key puts that in front."""

    def __init__(self, value: object, wanted: str, hint: str = "") -> None:
        shown = repr(value[:200]) if isinstance(value, str) else shorten(reprlib.repr(value), 80)
        super().__init__(f"must be {wanted}, not {shown}.{hint}")


def many(value: object) -> list[Any]:
    if isinstance(value, str | os.PathLike | Mapping) or not isinstance(value, Iterable):
        return [value]
    return [value] if getattr(value, "shape", None) == () else list(value)


def pairs(value: object, separators: str, wanted: str) -> list[tuple[str, Any]]:
    """A mapping's items, or texts such as `a=1` and `a=1,b=2`."""
    if isinstance(value, Mapping):
        return [(str(name), item) for name, item in value.items()]
    found: dict[str, Any] = {}
    for each in many(value):
        if isinstance(each, Mapping):
            items = pairs(each, separators, wanted)
        elif not (items := _split(str(each), separators)):
            raise WrongValueError(each, wanted)
        for name, item in items:
            if found.setdefault(name, item) != item:
                raise WrongValueError(f"both {found[name]} and {item}", f"one value for {name!r}")
    return list(found.items())


def _split(text: str, separators: str) -> list[tuple[str, Any]]:
    """A name may hold a separator or a comma, so the last separator counts, and only a comma
    between a value and the next name parts two pairs."""
    separator = next((s for s in separators if s in text), separators[0])
    pieces = [""]
    for word in _BETWEEN.split(text.strip(",; ")):
        last = pieces[-1].rstrip(",; ")
        if separator in word and separator in last and last != pieces[-1]:
            pieces[-1:] = last, word
        else:
            pieces[-1] += word
    found = [piece.rpartition(separator)[::2] for piece in pieces]
    stripped = [(name.strip(), item.strip()) for name, item in found]
    return stripped if all(name and item for name, item in stripped) else []


def whole(value: object, least: int = 0) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise WrongValueError(value, f"a whole number of {least} or more")
    return int(value)


def real(value: object) -> float:
    try:
        number = float(value) if isinstance(value, Real | str) else math.nan
    except ValueError:
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise WrongValueError(value, "a number of 0 or more")
    return number


def seconds(value: object) -> float:
    """A number of them, or a time such as `90s` or `2m`."""
    timed = re.fullmatch(r"\s*([\d.]+)\s*([a-z]*)\s*", value) if isinstance(value, str) else None
    if timed and timed[2] not in _SECONDS:
        raise WrongValueError(value, "a number of seconds, or a time such as 90s or 2m")
    return real(timed[1]) * _SECONDS[timed[2]] if timed else real(value)


def switch(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if (word := name(value)) not in (*_YES, *_NO):
        raise WrongValueError(value, "true or false")
    return word in _YES


def text(value: object, wanted: str = "a name") -> str:
    if not isinstance(value, str) or not value.strip():
        raise WrongValueError(value, wanted)
    return value.strip()


def name(value: object) -> str:
    return text(value).lower()


def usual_name(value: object) -> str:
    """Of a device, a precision or a search that goes by several."""
    return _ALSO_CALLED.get(word := name(value), word)


def one_of(choices: Sequence[str], value: object) -> str:
    if (word := usual_name(value) if value and isinstance(value, str) else "") not in choices:
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(word, choices, 1))
        raise WrongValueError(value, f"one of {', '.join(choices)}", hint)
    return word


def path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise WrongValueError(value, "a path")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise WrongValueError(value, "a path in the home of a known user") from None
