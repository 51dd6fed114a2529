"""Checking the arrays that a caller gives for a call's outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from collage.errors import InputError, first_line
from collage.runtime.spec import NATIVE_DTYPES, Arrays, TensorSpec


def destinations(
    into: Any, specs: Sequence[TensorSpec], accept: Callable[[str, Any], Any] | None = None
) -> Arrays:
    """Each as a call writes to it. `accept` is for arrays in a device's own memory."""
    names = ", ".join(repr(spec.name) for spec in specs)
    if not isinstance(into, Mapping):
        raise InputError(
            f"into must be a dict of arrays by output name, not {type(into).__name__}. "
            f"The model's outputs are: {names}."
        )
    found, known = {}, {spec.name: spec for spec in specs}
    for name, value in into.items():
        if name not in known:
            raise InputError(f"into has {name!r}, which is not an output. Choose from: {names}.")
        if known[name].shape is None or known[name].dtype not in NATIVE_DTYPES:
            raise InputError(
                f"Output {name!r} is not an array of numbers of a known rank. Leave it out of into."
            )
        found[name] = _writable(name, value, accept)
    return found


def deliver(made: Arrays, into: Mapping[str, np.ndarray]) -> Arrays:
    """Copy those outputs that were not written straight to the caller's arrays."""
    late = {name: array for name, array in into.items() if made[name] is not array}
    for name, array in late.items():
        check_fit(name, made[name].shape, made[name].dtype, array)
        for other in (other for other in into if other != name):
            if np.shares_memory(array, into[other]):
                raise shared_memory(name, other)
    for name, array in late.items():
        array[...] = made[name]
    return made | late


def shared_memory(first: str, second: str) -> InputError:
    return InputError(
        f"The arrays for the outputs {first!r} and {second!r} share memory. Give each its own."
    )


def check_fit(name: str, shape: Sequence[int], dtype: Any, array: Any) -> None:
    """Raise unless `array` can hold an output of this shape and type."""
    if (tuple(shape), np.dtype(dtype)) != (array.shape, array.dtype):
        raise InputError(
            f"Output {name!r} is {dtype}{list(shape)}, but its memory is for "
            f"{array.dtype}{list(array.shape)}. Give it that shape and type."
        )


def _writable(name: str, value: Any, accept: Callable[[str, Any], Any] | None) -> Any:
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            raise InputError(f"The array for output {name!r} is read-only. Pass a writable one.")
        return value
    try:
        resident = accept(name, value) if accept else None
    except InputError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The tensor for output {name!r} cannot be written to: {first_line(error)}."
        ) from error
    if resident is None:
        raise InputError(
            f"Output {name!r} cannot be written to a {type(value).__name__}. Pass a NumPy array"
            f"{', or a tensor on the GPU that has __dlpack__' if accept else ''}."
        )
    return resident
