"""Turning what a caller gives into the arrays that the native module takes."""

import difflib
import zipfile
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import IO, Any

import numpy as np

from collage.errors import InputError, first_line
from collage.runtime.native.arrays import Resident
from collage.runtime.spec import NATIVE_DTYPES, Arrays, TensorSpec

Accept = Callable[[str, object], np.ndarray | None]
"""Gives what stands for an input that is in a device's memory."""


def converted(
    inputs: Mapping[str, Any],
    specs: Sequence[TensorSpec],
    optional: Set[str] = frozenset(),
    accept: Accept | None = None,
) -> Arrays:
    """With each tensor as a contiguous array of its input's type. Shapes are not checked here."""
    names = {spec.name for spec in specs}
    if not isinstance(inputs, Mapping) or not names - optional <= inputs.keys() <= names:
        raise _wrong_names(inputs, [spec for spec in specs if spec.name not in optional], names)
    return {
        spec.name: _plain(spec, value, accept) if spec.dtype in NATIVE_DTYPES else value
        for spec in specs
        if spec.name in inputs
        for value in [inputs[spec.name]]
    }


def _wrong_names(inputs: object, needed: Sequence[TensorSpec], names: Set[str]) -> InputError:
    wanted = ", ".join(f"{spec.name!r} ({spec.describe()})" for spec in needed) or "none"
    if not isinstance(inputs, Mapping):
        return InputError(
            f"Inputs must be a dict of arrays by name, not {type(inputs).__name__}. "
            f"The model's inputs are: {wanted}."
        )
    missing = [spec.name for spec in needed if spec.name not in inputs]
    faults = [f"{name!r} is missing" for name in missing]
    for name in inputs:
        if name not in names:
            near = difflib.get_close_matches(str(name), missing, n=1)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            faults.append(f"{name!r} is not an input{hint}")
    return InputError(f"Wrong inputs: {'; '.join(faults)}. Pass exactly these: {wanted}.")


def _plain(spec: TensorSpec, value: object, accept: Accept | None) -> np.ndarray:
    array = value if type(value) is np.ndarray else _as_array(spec, value, accept)
    if array.dtype != spec.dtype and array.dtype.name != spec.dtype:  # copying mends the byte order
        raise InputError(
            f"Input {spec.name!r} is {array.dtype.name}, but the model takes {spec.dtype}. "
            f"Convert it with .astype('{spec.dtype}')."
        )
    return array if isinstance(array, Resident) else np.asarray(array, spec.dtype, order="C")


def _as_array(spec: TensorSpec, value: Any, accept: Accept | None) -> np.ndarray:
    name = spec.name
    if type(value) in (list, tuple, int, float, bool):
        return _from_numbers(spec, value)
    try:
        if accept and (resident := accept(name, value)) is not None:
            return resident
        if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        return np.from_dlpack(value)
    except InputError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Input {name!r} cannot be read as an array: {first_line(error)}. "
            "Pass a NumPy array, or a tensor in host memory that has __dlpack__."
        ) from error


def _from_numbers(spec: TensorSpec, value: Any) -> np.ndarray:
    """Python's own numbers have no width, so they take the input's, if it can hold them."""
    try:
        given = np.asarray(value)
        widens = given.dtype.kind in {"b": "b", "f": "biuf"}.get(np.dtype(spec.dtype).kind, "biu")
        if widens or not given.size:
            with np.errstate(over="raise"):
                array = np.asarray(value, spec.dtype)
            if array.dtype.kind == "f" or np.array_equal(array, given):
                return array
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InputError(
            f"Input {spec.name!r} is no array of {spec.dtype}: {first_line(error)}"
        ) from None
    raise InputError(
        f"Input {spec.name!r} holds {given.dtype.name}, but the model takes {spec.dtype}. "
        f"Convert it with np.array(values).astype('{spec.dtype}')."
    )


def read_npz(path: Path) -> Arrays:
    fix = "Write it with numpy.savez(path, input_name=array, ...)."
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            raise InputError(f"{path} holds one array with no name. {fix}")
        with loaded:
            return dict(loaded)
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path} is not a whole .npz file of plain arrays. {fix}") from None


def write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """Not numpy.savez, which takes names as keywords and so cannot save an array called "file"."""
    with zipfile.ZipFile(file, "w") as saved:
        for name, value in arrays.items():
            with saved.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, value.astype(str) if value.dtype == object else value
                )
