"""Operators that only move elements."""

import itertools

import numpy as np

from collage.graph.graph import Expr, shape_of
from collage.optimizer.frontend.converters.site import Converter, Site, op


def _reshape(site: Site) -> Expr:
    return op.reshape(site.inputs[0], site.result_shape)


def _expand(site: Site) -> Expr:
    same = site.shape == site.result_shape
    return site.inputs[0] if same else op.broadcast_to(site.inputs[0], site.result_shape)


def _concatenate(site: Site) -> Expr:
    parts = [part for part in site.inputs if 0 not in shape_of(part)]
    return op.concat(parts, site.setting("axis", 0)) if len(parts) > 1 else parts[0]


def _split(site: Site) -> Expr:
    axis = site.setting("axis", 0) % len(site.shape)
    ends = itertools.accumulate(site.model.spec(name).dims[axis] for name in site.node.output)
    return [
        op.strided_slice(site.inputs[0], [axis], [start], [end])
        for start, end in itertools.pairwise([0, *ends])
    ]


def _slice(site: Site) -> Expr:
    """Bounds are made small here, since ONNX's may be as large as an integer gets."""
    starts = site.numbers(1, "starts") or []
    axes = [axis % len(site.shape) for axis in site.numbers(3, "axes") or range(len(starts))]
    given = site.numbers(4, "steps") or [1] * len(starts)
    firsts, ends, steps = [], [], []
    for axis, start, step in zip(axes, starts, given, strict=True):
        size, count = site.shape[axis], site.result_shape[axis]
        firsts.append(min(max(start + size * (start < 0), 0), size - 1))
        steps.append(step if count > 1 else 1)
        end = firsts[-1] + (count - 1) * steps[-1] + (1 if steps[-1] > 0 else -1)
        ends.append(end if end >= 0 else -size - 1)
    return op.strided_slice(site.inputs[0], axes, firsts, ends, steps) if axes else site.inputs[0]


def _pad(site: Site) -> Expr | None:
    """TVM's cannot crop, reflect twice, or take a value that is computed."""
    pads, mode = site.numbers(1, "pads") or [], site.setting("mode", b"constant").decode()
    value = site.input(2)
    if 0 in site.shape:
        fill = site.scalar(site.setting("value", 0)) if value is None else op.reshape(value, ())
        return op.broadcast_to(fill, site.result_shape)
    fixed = value is None or site.literal(2) is not None
    if mode == "constant" and fixed and min(pads, default=0) >= 0 and "float" in site.dtype:
        return None
    value = site.scalar(site.setting("value", 0)) if value is None else op.reshape(value, ())
    axes = [axis % len(site.shape) for axis in site.numbers(3, "axes") or range(len(site.shape))]
    result = site.inputs[0]
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not (before or after):
            continue
        size = site.shape[axis]
        sources = np.arange(-before, size + after, dtype=np.int32)
        if mode != "constant":
            kept = sources[(sources >= 0) & (sources < size)]
            sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        result = op.take(result, site.weight(sources), axis, mode="clip")
        if mode == "constant":
            result = op.where(site.along(axis, (sources >= 0) & (sources < size)), result, value)
    return result


def _space_to_depth(site: Site) -> Expr:
    (batch, channels, height, width), block = site.shape, site.setting("blocksize")
    split = (batch, channels, height // block, block, width // block, block)
    order = [0, 1, 3, 5, 2, 4] if site.setting("mode") == b"CRD" else [0, 3, 5, 1, 2, 4]
    return op.reshape(op.permute_dims(op.reshape(site.inputs[0], split), order), site.result_shape)


CONVERTERS: dict[str, Converter] = {
    "Concat": _concatenate,
    "Expand": _expand,
    "Flatten": _reshape,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _reshape,
    "Unsqueeze": _reshape,
}
