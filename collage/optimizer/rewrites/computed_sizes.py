"""An operator whose size depends on data, as a node that finds that size and then the operator.

The finder is a `ConstantOfShape` of the one number, which any engine can run too. Its length is a
symbol like any other, so what follows it needs no kernel of its own.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph.operators import Trait, has, operator, record
from collage.graph.operators.movement import slices
from collage.graph.site import UNKNOWN, Rewrite, Site
from collage.graph.sizes import Dim, Size, least, quotient, surely
from collage.optimizer.rewrites.rule import Rule, Stage

_MOST = 2**31  # which is more than any size can be


@dataclass(frozen=True)
class _Data:
    """One element of a value."""

    name: str
    at: int = 0


class ComputedSizes(Rule):
    stage = Stage.SPELL

    def matches(self, node: onnx.NodeProto) -> bool:
        kind = operator(node)
        return record(node).extents is not None or kind in ("Range", "Slice")

    def rewrite(self, r: Rewrite) -> None:
        r.require(r.opset >= 11 and r.model.origin is None)
        try:
            how = {"Range": _range, "Slice": _slice}.get(r.node.op_type, _with_found_extents)
            r.replace(*how(r))
        except UNKNOWN as error:
            raise NotImplementedError(error) from None


def _elements(site: Site, name: str) -> list[Size | _Data]:
    """Those of a vector of sizes, as far back as they can be followed."""
    if (known := site.model.known(name)) is not None:
        return list(known.ravel().tolist())
    node = site.model.producer(name)
    if node and has(node, Trait.RESHAPES):
        return _elements(site, node.input[0])
    if node and node.op_type == "Concat" and len(site.shape(name)) == 1:
        return [element for part in node.input for element in _elements(site, part)]
    return [_Data(name, at) for at in range(int(math.prod(site.shape(name))))]


def _vector(r: Rewrite, element: Size | _Data) -> str:
    """An int64[1]."""
    if not isinstance(element, _Data):
        return r.sizes([element])
    flat = r.reshape(r.cast(element.name, "int64"), [-1])
    return r.slice(flat, 0, element.at, element.at + 1)


def _found(r: Rewrite, size: str) -> str:
    """The same int64[1], as the shape of something."""
    false = numpy_helper.from_array(np.zeros(1, bool))
    return r.op("Shape", r.op("ConstantOfShape", size, label="size", value=false))


def _joined(r: Rewrite, parts: list[str]) -> str:
    return r.op("Concat", *parts, axis=0)


def _at_least(r: Rewrite, x: str, low: str) -> str:
    """Old opsets have no `Max` of integers."""
    return r.op("Where", r.op("Less", x, low), low, x)


def _at_most(r: Rewrite, x: str, high: str) -> str:
    return r.op("Where", r.op("Less", high, x), high, x)


def _with_found_extents(r: Rewrite) -> list[str]:
    at, inputs = record(r.node).extents or 0, list(r.node.input)
    r.require(r.input(at) and r.dtype(at) == "int64" and len(r.shape(at)) <= 1)
    r.require(at or r.shape(at) != (1,), "it is a finder itself")
    elements = _elements(r, r.input(at))
    if r.node.op_type == "Reshape":
        parts = _resolved(r, elements)
    else:
        r.require(any(isinstance(each, _Data) for each in elements), "its sizes are known")
        parts = [
            _found(r, _vector(r, e)) if isinstance(e, _Data) else r.sizes([e]) for e in elements
        ]
    inputs[at] = r.reshape(_joined(r, parts), r.shape(at))
    return r.several(operator(r.node), inputs, len(r.node.output), **r.settings)


def _resolved(r: Rewrite, elements: list[Size | _Data]) -> list[str]:
    """The sizes of a `Reshape`, any of which may be 0 for the input's own or -1 for the rest."""
    source, copies = r.shape(), not r.setting("allowzero")
    own = [source[at] if copies and e == 0 else e for at, e in enumerate(elements)]
    known = [size for size in own if not isinstance(size, _Data) and size != -1]
    if len(known) + own.count(-1) == len(own):
        divisor = math.prod(known)
        undivided = isinstance(divisor, Dim) and quotient(math.prod(source), divisor) is None
        r.require(
            -1 in own and undivided and r.model.has_found(r.node.input), "its sizes are known"
        )
    parts, product = [_vector(r, size) for size in own], r.sizes([math.prod(known)])
    for at in (at for at, size in enumerate(own) if isinstance(size, _Data)):
        if copies and at < len(source):
            is_zero = r.op("Equal", parts[at], r.sizes([0]))
            parts[at] = r.op("Where", is_zero, r.sizes([source[at]]), parts[at])
        product = r.op("Mul", product, r.op("Abs", parts[at]))
    rest = r.op("Div", r.sizes([math.prod(source)]), _at_least(r, product, r.sizes([1])))
    return [
        _found(r, r.op("Where", r.op("Equal", part, r.sizes([-1])), rest, part))
        if isinstance(size, _Data) or size == -1
        else part
        for size, part in zip(own, parts, strict=True)
    ]


def _steps_within(r: Rewrite, first: str, end: str, step: int) -> str:
    """How many places there are from the first up to the end, as a found size."""
    gap = r.op("Sub", end, first) if step > 0 else r.op("Sub", first, end)
    count = r.op("Div", r.op("Add", gap, r.sizes([abs(step) - 1])), r.sizes([abs(step)]))
    return _found(r, _at_least(r, count, r.sizes([0])))


def _counting(r: Rewrite, count: str) -> str:
    return r.op("Range", r.sizes(0), r.reshape(count, []), r.sizes(1))


def _whole(r: Rewrite, name: str) -> Size | _Data | None:
    """The integer that one number is, if it is one."""
    if "int" in r.dtype(name):
        return _elements(r, name)[0]
    if (value := r.constant_at(name)) is not None:
        return int(value.item()) if value.item() % 1 == 0 else None
    node = r.model.producer(name)
    widens = node and node.op_type == "Cast" and "int" in r.dtype(node.input[0])
    return _whole(r, node.input[0]) if node and widens else None


def _range(r: Rewrite) -> list[str]:
    dtype, (start, limit, step) = r.dtype(), (_whole(r, name) for name in r.node.input)
    known = [r.model.known(name) is not None for name in r.node.input]
    r.require(not all(known) and dtype != "float16", "its count is known")
    if start is not None and limit is not None and isinstance(step, int) and step:
        if not isinstance(start, _Data) and not isinstance(limit, _Data):
            return [r.cast(r.op("Range", *map(r.sizes, (start, limit, step))), dtype)]
        first = _vector(r, start)
        steps = _counting(r, _steps_within(r, first, _vector(r, limit), step))
        steps = steps if step == 1 else r.op("Mul", steps, r.sizes(step))
        return [r.cast(steps if start == 0 else r.op("Add", steps, first), dtype)]
    first, end, delta = (r.reshape(name, [1]) for name in r.node.input)
    gap, size = (r.cast(each, "float64") for each in (r.op("Sub", end, first), delta))
    most, none = (r.constant([number], "float64") for number in (_MOST, 0))
    count = _at_least(r, _at_most(r, r.op("Ceil", r.op("Div", gap, size)), most), none)
    steps = _counting(r, _found(r, r.cast(count, "int64")))
    # ONNX Runtime adds the step again and again, and its rounding builds up.
    terms = r.op("Where", r.op("Equal", steps, r.sizes(0)), first, delta)
    return [r.op("CumSum", terms, r.sizes(0))]


def _slice(r: Rewrite) -> list[str]:
    starts, ends = (_elements(r, r.input(at)) for at in (1, 2))
    computed = any(isinstance(each, _Data) for each in (*starts, *ends))
    x, shape, count = r.input(0), r.shape(), len(starts)
    if not computed and all(r.model.known(r.input(at)) is not None for at in (1, 2)):
        r.require(None in slices(r).values(), "its sizes are known")
    axes, steps = r.numbers(3, "axes", range(count)), r.numbers(4, default=[1] * count)
    for axis, start, end, step in zip(axes, starts, ends, map(int, steps), strict=True):
        size, back = shape[axis], step < 0
        first = _place(r, start, size, 0, size - back)
        taken = _steps_within(r, first, _place(r, end, size, -back, size - back), step)
        if step == 1 and not isinstance(start, _Data) and surely(0, start):
            x = r.op("Slice", x, first, r.op("Add", first, taken), r.sizes([axis]))
        else:
            places = r.op("Add", r.op("Mul", _counting(r, taken), r.sizes(step)), first)
            x = r.op("Gather", x, places, axis=axis)
    return [x]


def _place(r: Rewrite, index: Size | _Data, size: Size, low: Size, high: Size) -> str:
    """A bound of a `Slice`, counted from the start and kept within the axis."""
    if not isinstance(index, _Data) and surely(0, index) and not low:
        return r.sizes([least(index, high)])
    given = _vector(r, index)
    from_end = r.op("Where", r.op("Less", given, r.sizes([0])), r.sizes([size]), r.sizes([0]))
    return _at_most(r, _at_least(r, r.op("Add", given, from_end), r.sizes([low])), r.sizes([high]))
