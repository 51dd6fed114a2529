"""Operators that only move elements."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval, hull
from collage.graph.operators import Operator, Requirement, Shape, Trait
from collage.graph.operators.elementwise import broadcast, broadcast_shape, stretched
from collage.graph.relax import Expr, Import, counting, expression, op, tirx
from collage.graph.site import Site
from collage.graph.sizes import Dim, Size, greatest, least, quotient, surely

_TO_THE_END = 2**31 - 1


def _divides(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total % np.maximum(part, 1) == 0


def _target(site: Site) -> list[Any]:
    """That of a `Reshape`, with each 0 worked out."""
    target, source = site.numbers(1, "shape"), site.shape()
    keeps = not site.setting("allowzero")
    return [source[axis] if keeps and size == 0 else size for axis, size in enumerate(target)]


def _reshaped(site: Site) -> Shape:
    target = _target(site)
    site.require(all(surely(0, n) for n in target if isinstance(n, Dim)), "a size may be -1")
    if -1 in target:
        total, rest = math.prod(site.shape()), -math.prod(target)
        checked = isinstance(rest, int) and rest > 0 and site.model.has_found(site.node.input)
        target[target.index(-1)] = total // rest if checked else quotient(total, rest)
    return target


def _same_count(site: Site) -> Iterator[Requirement]:
    target = _target(site)
    total, wanted = math.prod(site.shape()), math.prod(size for size in target if size != -1)
    if all(surely(1, size) for size in target if isinstance(size, Dim)):
        if -1 not in target:
            yield np.equal, wanted, total
        elif quotient(total, wanted) is None:
            yield _divides, wanted, total


def _only_ones(site: Site) -> Iterator[Requirement]:
    return ((np.equal, site.shape()[axis], 1) for axis in site.numbers(1, "axes", ()))


def _flattened(site: Site) -> Shape:
    shape, axis = site.shape(), site.setting("axis", 1)
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _expanded(site: Site) -> Shape:
    return broadcast_shape(site, [site.shape(), site.numbers(1)])


def _expand(site: Import) -> Expr:
    for own, size in zip(site.numbers(1)[::-1], site.result_shape[::-1], strict=False):
        site.equate((own - 1) * (own - size), 0)
    same = site.shape() == site.result_shape
    return site.operands[0] if same else op.broadcast_to(stretched(site, 0), site.result_shape)


def _concatenated(site: Site) -> Shape:
    shapes, axis = [site.shape(i) for i in range(len(site.node.input))], site.setting("axis", 0)
    result = list(shapes[0])
    result[axis] = sum(shape[axis] for shape in shapes)
    return result


def _side_by_side(site: Site) -> Iterator[Requirement]:
    first, axis = site.shape(), site.setting("axis", 0) % len(site.shape())
    for other in map(site.shape, site.node.input[1:]):
        yield from ((np.equal, first[i], other[i]) for i in range(len(first)) if i != axis)


def _concatenate(site: Import) -> Expr:
    shape, axis = site.result_shape, site.setting("axis", 0) % len(site.result_shape)
    parts = [
        site.fitted(at, [*shape[:axis], site.shape(at)[axis], *shape[axis + 1 :]])
        for at in range(len(site.operands))
        if 0 not in site.shape(at)
    ]
    return op.concat(parts, axis) if len(parts) > 1 else parts[0]


def _split(site: Import) -> Expr:
    axis = site.setting("axis", 0) % len(site.shape())
    ends = itertools.accumulate(site.shape(name)[axis] for name in site.node.output)
    spans = list(itertools.pairwise([0, *ends]))
    site.equate(spans[-1][1], site.shape()[axis])
    return [
        op.strided_slice(site.operands[0], [axis], [expression(a)], [expression(b)], None, True)
        for a, b in spans
    ]


def _split_types(site: Site) -> list[tuple[str, Shape]]:
    shape, count = site.shape(), len(site.node.output)
    axis = site.setting("axis", 0) % len(shape)
    most = (shape[axis] + count - 1) // count
    parts = site.numbers(1, "split") or [*[most] * (count - 1), shape[axis] - most * (count - 1)]
    if not site.numbers(1, "split") and not site.setting("num_outputs"):
        parts = [shape[axis] // count] * count
    return [(site.dtype(), [*shape[:axis], size, *shape[axis + 1 :]]) for size in parts]


def slices(site: Site) -> dict[int, tuple[Size, Size, int] | None]:
    """For each axis of a `Slice`: the first index, how many and the step. None if that varies."""
    shape, starts = site.shape(), site.numbers(1, "starts")
    axes, steps = (
        site.numbers(3, "axes", range(len(starts))),
        site.numbers(4, default=[1] * len(starts)),
    )
    found: dict[int, tuple[Size, Size, int] | None] = {}
    for axis, start, end, step in zip(axes, starts, site.numbers(2, "ends"), steps, strict=True):
        size, axis = shape[axis], axis % len(shape)
        found[axis] = None
        if not any(isinstance(value, Dim) for value in (size, start, end, step)):
            taken = range(*slice(max(start, -size), end, step).indices(size))
            found[axis] = taken.start, len(taken), step
        elif isinstance(step, int) and step > 0:
            first, last = _position(start, size), _position(end, size)
            if first is not None and last is not None:
                found[axis] = first, (greatest(last - first, 0) + step - 1) // step, step
        elif isinstance(step, int) and isinstance(start, int) and isinstance(end, int):
            # Each is one further on, and a step back from the first element still takes it.
            first, last = (size if n == -1 else _position(n + 1, size) for n in (start, end))
            if first is not None and last is not None:
                first = greatest(first, least(size, 1))
                found[axis] = first - 1, (greatest(first - last, 0) - step - 1) // -step, step
    return found


def _position(index: Size, size: Size) -> Size | None:
    if surely(_TO_THE_END, index):
        return size
    if surely(index, -1):
        return 0 if surely(index, -_TO_THE_END) else greatest(index + size, 0)
    return least(index, size) if surely(0, index) else None


def _sliced(site: Site) -> Shape:
    counts = {axis: taken and taken[1] for axis, taken in slices(site).items()}
    return [counts.get(axis, size) for axis, size in enumerate(site.shape())]


def _slice(site: Import) -> Expr:
    """Bounds are made small here, since ONNX's may be as large as an integer gets."""
    result, fixed = site.operands[0], []
    for axis, taken in slices(site).items():
        assert taken is not None  # or the node would have found out a size
        (first, count, step), size = taken, site.shape()[axis]
        if not site.varies:
            step = step if count > 1 else 1
            end = first + (count - 1) * step + (1 if step > 0 else -1)
            fixed.append((axis, first, end if end >= 0 else -size - 1, step))
        elif step != 1:
            result = op.take(result, counting(first, count, step), axis, mode="clip")
        elif count != size:
            ends = [expression(first)], [expression(first + count)]
            result = op.strided_slice(result, [axis], *ends, assume_inbound=True)
    return op.strided_slice(result, *map(list, zip(*fixed, strict=True))) if fixed else result


def one_row(site: Site) -> tuple[int, int]:
    """The axis and the index, if the node takes one of several rows. It may count from the end."""
    shape = site.shape()
    if site.node.op_type == "Gather":
        axis, indices = site.setting("axis", 0) % len(shape), site.numbers(1)
    else:
        site.require(site.node.op_type == "Slice")
        changed = [axis for axis, size in enumerate(shape) if size != site.result_shape[axis]]
        site.require(len(changed) == 1 and site.result_shape[changed[0]] == 1)
        axis, taken = changed[0], slices(site)
        site.require(all(at == axis or (own and own[::2] == (0, 1)) for at, own in taken.items()))
        indices = (taken[axis] or ())[:1]
    site.require(len(indices) == 1 and shape[axis] != 1)
    index = indices[0] - shape[axis] if isinstance(indices[0], Dim) else indices[0]
    site.require(isinstance(index, int) and surely(max(index + 1, -index), shape[axis]))
    return axis, index


def _transposed(site: Site) -> dependence.Along:
    rank = len(site.shape())
    return {at: [axis] for at, axis in enumerate(site.setting("perm") or range(rank)[::-1])}


def _pads(site: Site) -> list[tuple[int, Any, Any]]:
    """Each axis that is padded, with how much before and after."""
    pads, rank = site.numbers(1, "pads"), len(site.shape())
    axes = [axis % rank for axis in site.numbers(3, "axes", range(rank))]
    return [each for each in zip(axes, pads, pads[len(axes) :], strict=False) if any(each[1:])]


def _padded(site: Site) -> Shape:
    shape = list(site.shape())
    for axis, before, after in _pads(site):
        shape[axis] += before + after
    return shape


def _within_reach(site: Site) -> Iterator[Requirement]:
    for axis, *widths in _pads(site) if site.setting("mode") == b"reflect" else ():
        yield from ((np.less, width, site.shape()[axis]) for width in widths)


def _pad(site: Import) -> Expr | None:
    """TVM's cannot crop, reflect twice, or take a value that is computed."""
    if site.varies:
        return _pad_any_size(site)
    pads, mode = _pads(site), site.setting("mode", b"constant").decode()
    result, given = site.operands[0], site.operand(2)
    value = site.scalar(site.setting("value", 0)) if given is None else op.reshape(given, ())
    if 0 in site.shape():
        return op.broadcast_to(value, site.result_shape)
    plain = mode == "constant" and (given is None or site.literal(2) is not None)
    if plain and all(min(each) >= 0 for each in pads) and "float" in site.dtype():
        return None
    for axis, before, after in pads:
        size = site.shape()[axis]
        sources = np.arange(-before, size + after, dtype=np.int32)
        inside = (sources >= 0) & (sources < size)
        if mode != "constant":
            sources = np.pad(sources[inside], (max(before, 0), max(after, 0)), mode)
        result = op.take(result, site.weight(sources), axis, mode="clip")
        if mode == "constant":
            result = op.where(site.along(axis, inside), result, value)
    return result


def _pad_any_size(site: Import) -> Expr:
    result, shape, mode = site.operands[0], list(site.shape()), site.setting("mode", b"constant")
    given = site.operand(2)
    value = site.scalar(site.setting("value", 0)) if given is None else op.reshape(given, ())
    for axis, before, after in _pads(site):
        size = shape[axis]
        shape[axis] += before + after
        if mode != b"constant":
            site.assume(0, before), site.assume(0, after), site.assume(1, size)
            places = _padded_places(site, size, before, after)
            result = op.take(result, places, axis, mode="wrap" if mode == b"wrap" else "clip")
            continue

        def element(at: Sequence[Expr], x: Expr, filler: Expr, shift: Expr, i: int = axis) -> Expr:
            place = at[i] - shift
            inside = tirx.all(place >= 0, place < x.shape[i])
            return tirx.if_then_else(inside, x(*at[:i], place, *at[i + 1 :]), filler())

        result = site.compute(element, result, value, shape=shape, sizes=[before])
    return result


def _padded_places(site: Import, size: Size, before: Size, after: Size) -> Expr:
    """Where each element of a padded axis is in the input, once clipped to that or wrapped."""
    places = counting(-before, before + size + after)
    if site.setting("mode") != b"reflect":
        return places
    site.assume(before + 1, size), site.assume(after + 1, size)
    return op.minimum(op.abs(places), op.subtract(counting(2 * (size - 1)), places))


def _with_filler(site: Site, x: list[Interval]) -> Interval:
    value, given = site.setting("value", 0), x[2:3] if site.input(2) else []
    return hull([x[0], Interval(value, value), *given])


def _tiled(site: Site) -> Shape:
    return [size * count for size, count in zip(site.shape(), site.numbers(1), strict=True)]


def _tile(site: Import) -> Expr | None:
    if not site.varies:
        return None
    pairs = list(zip(site.numbers(1), site.shape(), strict=True))
    spaced = op.reshape(site.operands[0], [n for _, size in pairs for n in (1, size)])
    repeated = op.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return op.reshape(repeated, site.result_shape)


def _in_blocks(site: Site) -> Shape:
    (batch, channels, *sizes), side = site.shape(), site.setting("blocksize")
    if site.node.op_type == "DepthToSpace":
        return [batch, channels // side**2, *(size * side for size in sizes)]
    return [batch, channels * side**2, *(size // side for size in sizes)]


def _whole_blocks(site: Site) -> Iterator[Requirement]:
    return ((_divides, site.setting("blocksize"), size) for size in site.shape()[2:])


def _blocks(site: Import) -> Expr:
    (batch, channels, height, width), side = site.shape(), site.setting("blocksize")
    channels_first = site.setting("mode") == b"CRD"
    if site.node.op_type == "SpaceToDepth":
        site.require(height % side == 0 == width % side, "its blocks do not divide every size")
        split = channels, height // side, side, width // side, side
        order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    elif channels_first:
        split, order = (channels // side**2, side, side, height, width), (0, 1, 4, 2, 5, 3)
    else:
        split, order = (side, side, channels // side**2, height, width), (0, 3, 4, 1, 5, 2)
    blocks = op.reshape(site.operands[0], (batch, *split))
    return op.reshape(op.permute_dims(blocks, order), site.result_shape)


_REARRANGES = Trait.MOVES | Trait.KEEPS_ALL
_moving = functools.partial(Operator, copies=slice(1), any_size=True)
_reshaping = functools.partial(
    Operator,
    traits=_REARRANGES | Trait.RESHAPES,
    copies=slice(1),
    relax=lambda site: op.reshape(site.operands[0], site.result_shape),
    any_size=lambda site: site.equate(math.prod(site.shape()), math.prod(site.result_shape)),
)

OPERATORS = [
    _moving("Identity", _REARRANGES, along=dependence.broadcasting),
    _moving("Transpose", _REARRANGES, along=_transposed),
    _reshaping("Reshape", settings=(1,), extents=1, shape=_reshaped, requires=_same_count),
    _reshaping("Flatten", shape=_flattened),
    _reshaping("Squeeze", settings=(1,), requires=_only_ones),
    _reshaping("Unsqueeze", settings=(1,)),
    _moving(
        "Expand",
        _REARRANGES | Trait.SPREADS,
        along=lambda site: dependence.broadcasting(site, 1),
        settings=(1,),
        extents=1,
        shape=_expanded,
        requires=lambda site: broadcast([site.shape(), site.numbers(1)]),
        relax=_expand,
    ),
    _moving("Tile", _REARRANGES, settings=(1,), extents=1, shape=_tiled, relax=_tile),
    _moving(
        "Concat",
        Trait.MOVES | Trait.ALL_DATA,
        copies=slice(None),
        shape=_concatenated,
        along=dependence.one_axis(0, every_input=True),
        requires=_side_by_side,
        relax=_concatenate,
    ),
    _moving(
        "Split",
        Trait.MOVES,
        settings=(1,),
        extents=1,
        along=dependence.one_axis(0),
        types=_split_types,
        relax=_split,
    ),
    _moving(
        "Slice",
        Trait.MOVES | Trait.SATURATES,
        settings=(1, 2, 3, 4),
        shape=_sliced,
        along=dependence.except_for(slices),
        relax=_slice,
    ),
    _moving(
        "Pad",
        Trait.SELECTS | Trait.MAY_BE_INFINITE,
        settings=(1, 3),
        copies=slice(0, 3, 2),
        shape=_padded,
        along=dependence.except_for(lambda site: (axis for axis, *_ in _pads(site))),
        requires=_within_reach,
        bounds=_with_filler,
        relax=_pad,
    ),
    _moving("Trilu", Trait.SELECTS, bounds=_with_filler),
    _moving("DepthToSpace", shape=_in_blocks, along=dependence.by_batch, relax=_blocks),
    _moving(
        "SpaceToDepth",
        shape=_in_blocks,
        along=dependence.by_batch,
        requires=_whole_blocks,
        relax=_blocks,
    ),
]
