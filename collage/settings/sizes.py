"""The values of `--dim` and `--input-shapes`."""

import re
from collections.abc import Iterable, Mapping

from collage.runtime.sizes import Bounds
from collage.settings.values import WrongValueError, many, pairs, whole

ONLY_INPUT = ""
"""In place of a name, where the user gave none since the model has one input."""

Shape = tuple[int | range | None, ...]
"""None leaves a size as the model has it."""

_RANGE = re.compile(r"(\d+)(?:\.\.\.?|…)(\d+)(?:/(\d+)(?:\+(\d+))?)?")
_LIKE_A_RANGE = re.compile(r".*(\.\.|…).*|\d+[-:,]\d[-:,/\d]*")
_UNKNOWN = ("-1", "?", "none")


def dims(value: object) -> dict[str, int | range | str]:
    found: dict[str, int | range | str] = {}
    for name, size in pairs(value, "=:", "NAME=SIZE, such as batch=1"):
        name = name.strip()
        if (span := _range(f"{name}=", size)) is not None:
            found[name] = span
        elif isinstance(size, str) and not re.fullmatch(r"[-?\d.\s]*", size):
            found[name] = size.strip()
        else:
            try:
                found[name] = whole(size)
            except WrongValueError:
                wanted = f"a whole number, or a range as in {name}=1..8"
                raise WrongValueError(f"{name}={size}", wanted) from None
    return found


def input_shapes(value: object) -> dict[str, Shape]:
    wanted = "NAME:[1,3,224,224] or NAME:1..4x3x224x224"
    if not isinstance(value, Mapping):
        items = many(value)
        if items and not any(isinstance(item, str | Mapping) for item in items):
            single = len(items) == 1 and isinstance(items[0], list | tuple)
            value = {ONLY_INPUT: items[0] if single else items}
        elif len(items) == 1 and re.fullmatch(r"[-\d\s[\]()xX×,./?+]+", str(items[0])):
            value = {ONLY_INPUT: items[0]}
    shapes = {}
    for name, shape in pairs(value, ":=", wanted):
        sizes, label = shape, f"{name}:" if name else ""
        if shape is None:
            raise WrongValueError(label, wanted)
        if isinstance(shape, str):
            text = re.sub(r"\s*(\.\.+|/|\+)\s*", r"\1", shape.strip("[]() "))
            sizes = [size for size in re.split(r"[xX×*,\s]+", text) if size]
        shapes[name] = tuple(_size(size, f"{label}{shape}", wanted) for size in many(sizes))
    return shapes


def describe(sizes: int | range | str) -> str:
    """As it is written in a flag."""
    if not isinstance(sizes, range):
        return str(sizes)
    return str(Bounds(sizes[0], sizes[-1], "", 0, sizes.step))


def plainest(sizes: range) -> int | range:
    return sizes[0] if len(sizes) == 1 else range(sizes[0], sizes[-1] + 1, sizes.step)


def _size(size: object, shape: str, wanted: str) -> int | range | None:
    if str(size).strip().lower() in _UNKNOWN:
        return None
    if (span := _range("", size)) is not None:
        return span
    try:
        return whole(size)
    except WrongValueError:
        raise WrongValueError(shape, f"whole numbers or ranges, as in {wanted}") from None


def _range(label: str, size: object) -> int | range | None:
    """None if it is not meant as one."""
    if isinstance(size, range):
        if not size or size.step < 1 or size.start < 0:
            raise WrongValueError(f"{label}{size}", "a range that counts up from 0 or more")
        return plainest(size)
    if isinstance(size, Iterable) and not isinstance(size, str) and len(ends := many(size)) > 1:
        text = ("..".join if len(ends) == 2 else ",".join)(map(str, ends))
    elif isinstance(size, str):
        text = re.sub(r"^[(\[](\d+),(\d+)[)\]]$", r"\1..\2", "".join(size.split()))
    else:
        return None
    if not _LIKE_A_RANGE.fullmatch(text):
        return None
    parts = _RANGE.fullmatch(text)
    if not parts or (low := int(parts[1])) > (high := int(parts[2])) or int(parts[3] or 1) < 1:
        example = f"{label}1..512, or {label}64..640/32 for multiples of 32"
        raise WrongValueError(label + text, f"a range with its least size first, as in {example}")
    step, offset = int(parts[3] or 1), int(parts[4] or 0)
    if not (sizes := range(low + (offset - low) % step, high + 1, step)):
        raise WrongValueError(label + text, f"a range that holds a multiple of {step}")
    return plainest(sizes)
