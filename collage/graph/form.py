"""How a value lies in memory between groups: the order of its axes, and the type of its elements.

A form is not all that a quantized value needs. Its scale belongs to the value, and is the same in
every placement, so it stays out of the form, and out of the search's state.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from collage.graph import layout
from collage.runtime.packing import to_bfloat16
from collage.runtime.spec import TensorSpec

_HELD_AS = {"float16": "float16", "bfloat16": "uint16"}  # NumPy cannot lend an array of bfloat16
"""The types that a float32 value can be narrowed to, and the type of the memory for each."""


class Form(str):
    """A layout, and an element type if that is not the model's own.

    A form is equal to its name, such as "plain" or "channels_last bfloat16". So a layout is a form
    too, and the search, the cache and the report need nothing but text.
    """

    __slots__ = ()

    def __new__(cls, layout: str, dtype: str | None = None) -> "Form":
        if dtype and dtype not in _HELD_AS:
            raise ValueError(f"a form's type is {' or '.join(_HELD_AS)}, not {dtype!r}")
        return super().__new__(cls, f"{layout} {dtype}" if dtype else layout)

    @property
    def layout(self) -> str:
        return self.partition(" ")[0]

    @property
    def dtype(self) -> str | None:
        return self.partition(" ")[2] or None


def stored(spec: TensorSpec, form: str) -> TensorSpec:
    """The shape and the type of the memory that holds a value in this form."""
    if spec.opaque:
        return spec
    form = Form(form)
    dtype = _HELD_AS[form.dtype] if form.dtype else spec.dtype
    return replace(spec, shape=layout.physical(spec.dims, form.layout), dtype=dtype)


def arranged(value: np.ndarray, form: str) -> np.ndarray:
    """One of the model's values, with its axes in this form's order and rounded to its type."""
    form = Form(form)
    if form.layout != layout.PLAIN:
        value = value.transpose(layout.axes(form.layout, value.ndim)).copy()
    if form.dtype == "bfloat16":
        return to_bfloat16(value).view(ml_dtypes.bfloat16)
    return value.astype(form.dtype) if form.dtype else value


def as_stored(value: np.ndarray, form: str) -> np.ndarray:
    """An `arranged` value as a program takes it."""
    dtype = Form(form).dtype
    return value.view(_HELD_AS[dtype]) if dtype else value


def restored(value: np.ndarray, form: str) -> np.ndarray:
    """What a program gives in this form, as the model has it."""
    form = Form(form)
    if form.dtype:
        value = value.view(ml_dtypes.bfloat16) if form.dtype == "bfloat16" else value
        value = value.astype("float32")
    if form.layout == layout.PLAIN:
        return value
    axes = list(layout.axes(form.layout, value.ndim))
    return value.transpose([axes.index(axis) for axis in range(value.ndim)]).copy()
