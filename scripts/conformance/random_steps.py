"""The steps that a random graph grows by."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scripts.conformance.random_graphs import SIZES, WIDTHS, Draft, Unfit

_ACTIVATIONS = ["Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "Exp", "Sin"]
_ACTIVATIONS += ["HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Softplus", "Gelu", "Clip"]
_REDUCTIONS = ["Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare"]


def grow(seed: int) -> Draft:
    d = Draft(seed)
    if d.chance(0.6):
        rank = d.one_of([1, 2, 2, 2, 2, 3])
        extent = [d.one_of(SIZES[: 7 if rank == 3 else None]) for _ in range(rank)]
        d.input(d.one_of([1, 1, 2, 3]), d.one_of(WIDTHS), *extent)
    else:
        d.input(*(d.one_of(SIZES) for _ in range(d.one_of([0, 1, 1, 2, 2, 3]))), d.one_of(WIDTHS))
    size, steps = d.one_of(range(3, 11)), [s for s, share in _STEPS.items() for _ in range(share)]
    while len(d.nodes) < size:
        d.attempt(d.one_of(steps))
    try:
        d.evaluate(d.model())
    except Exception:  # before opset 22, ONNX Runtime infers a pool's shape unlike it computes it
        return grow(seed + 2**32)
    return d


def _activate(d: Draft, x: str | None = None) -> str:
    x, kind = x or d.pick(0), d.one_of(_ACTIVATIONS)
    if kind == "Clip":
        return d.op(kind, x, d.one_of(["", d.constant(-0.5), d.constant(0.0)]), d.constant(1.5))
    if kind == "Gelu":
        return d.op(kind, x, approximate=d.one_of(["none", "tanh"]))
    return d.op(kind, x)


def _combine(d: Draft, x: str | None = None) -> str:
    """With an earlier value, which closes a diamond, or with anything else that broadcasts."""
    x = x or d.pick(0)
    shape = d.shape(x)

    def fits(other: str) -> bool:
        return all(
            1 in p or p[0] == p[1] for p in zip(shape[::-1], d.shape(other)[::-1], strict=False)
        )

    if (earlier := list(filter(fits, d.others(x)))) and d.chance(0.6):
        y = d.one_of(earlier)
    else:
        sizes = [1 if d.chance(0.5) else n if n > 1 else d.one_of([1, 1, 3]) for n in shape]
        y = d.operand(*sizes[d.one_of(range(len(sizes) + 1)) :])
    kind = d.one_of(
        ["Add", "Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "PRelu", "Where"]
    )
    if kind == "Div":
        return d.op(kind, x, d.op("Add", d.op("Abs", y), d.constant(0.5)))
    if kind == "PRelu" and np.broadcast_shapes(shape, d.shape(y)) != shape:
        raise Unfit
    if kind == "Where":
        return d.op(kind, d.constant(d.rng.random(shape[-1:]) < 0.5), x, y)
    return d.op(kind, *((x, y) if kind == "PRelu" or d.chance(0.5) else (y, x)))


def _finish(d: Draft, x: str) -> None:
    """The elementwise work that backends fuse."""
    for _ in range(d.one_of([0, 0, 1, 1, 2, 3])):
        x = d.one_of([_activate, _combine])(d, x)


def _window(d: Draft, rank: int, dilated: float) -> dict[str, Any]:
    square = d.chance(0.5)
    kernel = [d.one_of([1, 2, 3, 3, 3, 5])] * rank if square else d.numbers(1, 4, rank)
    settings: dict[str, Any] = {"kernel_shape": kernel}
    if d.chance(0.4):
        settings["strides"] = d.numbers(1, 3, rank)
    if d.chance(0.12):
        return settings | {"auto_pad": d.one_of(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    if d.chance(dilated):
        settings["dilations"] = d.numbers(1, 2, rank)
    pads = [k // 2 if square else d.one_of(range(k)) for k in kernel * 2]
    return settings | {"pads": pads}


def _convolve(d: Draft) -> None:
    x = d.pick(3)
    _, channels, *extent = d.shape(x)
    settings = _window(d, len(extent), 0.2)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    groups = d.one_of([1, 1, 1, channels, d.one_of(divisors)])
    each = d.one_of([channels // groups, d.one_of(WIDTHS if groups == 1 else SIZES[:4])])
    kernel, inner = settings["kernel_shape"], channels // groups
    terms = inner * math.prod(kernel)
    bias = [d.operand(each * groups, computed=0.05)] if d.chance(0.7) else []
    if d.chance(0.25):
        kind, weight = (
            "ConvTranspose",
            d.operand(channels, each, *kernel, terms=terms, computed=0.05),
        )
        if "strides" in settings and "pads" in settings:
            settings["output_padding"] = [d.one_of(range(s)) for s in settings["strides"]]
    else:
        kind, weight = "Conv", d.operand(each * groups, inner, *kernel, terms=terms, computed=0.05)
    y = d.op(kind, x, weight, *bias, group=groups, **settings)
    _finish(d, _batch_normalize(d, y) if d.chance(0.15) else y)


def _pool(d: Draft) -> None:
    x, kind = d.pick(3), d.one_of(["MaxPool", "AveragePool"])
    if d.chance(0.2):
        return _finish(d, d.op(f"Global{kind}", x))
    settings = _window(d, len(d.shape(x)) - 2, 0.1)
    dilations = settings.get("dilations", [1] * 3)
    spans = zip(d.shape(x)[2:], settings["kernel_shape"], dilations, strict=False)
    if any(size < (k - 1) * step + 1 for size, k, step in spans):
        raise Unfit  # ONNX does not define a window that holds nothing
    if "pads" in settings:
        settings["ceil_mode"] = int(d.chance(0.3))
    if kind == "AveragePool":
        settings["count_include_pad"] = int(d.chance(0.5))
    return _finish(d, d.op(kind, x, **settings))


def _multiply(d: Draft) -> None:
    x, width = d.pick(), d.one_of(WIDTHS)
    *outer, inner = shape = d.shape(x)
    batch = [n if d.chance(0.7) else 1 for n in outer[:-1]] if d.chance(0.3) else []
    if len(shape) == 2 and d.chance(0.5):
        turn_a, turn_b = d.chance(0.2), d.chance(0.5)
        rows, inner = shape[::-1] if turn_a else shape
        weight = d.operand(*((width, inner) if turn_b else (inner, width)), terms=inner)
        addend = d.operand(*d.one_of([(width,), (width,), (rows, 1), (rows, width), ()]))
        scales: dict[str, Any] = {"alpha": 0.5, "beta": -2.0} if d.chance(0.2) else {}
        y = d.op("Gemm", x, weight, addend, transA=int(turn_a), transB=int(turn_b), **scales)
    elif outer and d.chance(0.15):
        y = d.op("MatMul", d.operand(*batch, width, outer[-1], terms=outer[-1]), x)
    elif d.chance(0.07):
        y = d.op("MatMul", x, d.operand(inner, terms=inner))
    else:
        y = d.op("MatMul", x, d.operand(*batch, inner, width, terms=inner))
        y = d.op("Add", y, d.weight(width)) if d.chance(0.5) else y
    _finish(d, y)


def _project(d: Draft) -> None:
    """Products side by side, which can be merged."""
    x, width = d.pick(2), d.one_of(WIDTHS)
    inner = d.shape(x)[-1]
    for _ in range(d.one_of([2, 3])):
        _finish(d, d.op("MatMul", x, d.weight(inner, width, terms=inner)))


def _attend(d: Draft) -> None:
    query = d.pick(2, 4)
    *batch, rows, size = d.shape(query)
    count, rank = d.one_of([rows, d.one_of(WIDTHS)]), len(batch) + 2
    key, value = (d.operand(*batch, count, size, computed=0.9) for _ in range(2))
    turned = d.op("Transpose", key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = d.op("Mul", d.op("MatMul", query, turned), d.constant(size**-0.5))
    if d.chance(0.5):
        scores = d.op("Add", scores, d.operand(*d.one_of([(count,), (rows, count), (rows, 1)])))
    d.op("MatMul", d.op("Softmax", scores), value)


def _batch_normalize(d: Draft, x: str) -> str:
    channels = d.shape(x)[1]
    variance = d.constant(d.rng.uniform(0.5, 2, channels))
    return d.op("BatchNormalization", x, *(d.weight(channels) for _ in range(3)), variance)


def _normalize(d: Draft) -> None:
    x = d.pick()
    shape, axis = d.shape(x), d.one_of([-1, -1, d.axis(x)])
    kind = d.one_of(
        ["Softmax", "Softmax", "LogSoftmax", "Layer", "Layer", "RMS", "Batch", "Instance"]
    )
    if "max" in kind:
        y = d.op(kind, x, axis=axis)
    elif kind in ("Layer", "RMS"):
        terms = [d.weight(*shape[axis:]) for _ in range(1 + (kind == "Layer" and d.chance(0.8)))]
        y = d.op(f"{kind}Normalization", x, *terms, axis=axis, epsilon=0.01)
    elif len(shape) < 2:
        raise Unfit
    elif kind == "Instance":
        y = d.op("InstanceNormalization", x, d.weight(shape[1]), d.weight(shape[1]), epsilon=0.01)
    else:
        y = _batch_normalize(d, x)
    _finish(d, y)


def _reduce(d: Draft) -> None:
    x = d.pick()
    rank = len(d.shape(x))
    axes = [-1] if d.chance(0.4) else sorted(set(d.numbers(0, rank - 1, 2)))
    kind = f"Reduce{d.one_of(_REDUCTIONS)}"
    y = d.op(kind, x, d.constant(axes), keepdims=int(d.chance(0.7)))
    _finish(d, d.op("Sub", x, y) if d.chance(0.4) else y)


def _reshape(d: Draft) -> None:
    x = d.pick()
    shape = list(d.shape(x))
    at = d.one_of(range(len(shape)))
    if d.chance(0.45) and len(shape) > 1:
        d.op("Transpose", x, perm=d.rng.permutation(len(shape)).tolist())
    elif d.chance(0.2):
        d.op("Flatten", x, axis=at)
    elif d.chance(0.5) or len(shape) > 4:
        d.op("Reshape", x, d.constant([*shape[:at], -1, *shape[at + 2 :]]))
    else:
        part = d.one_of([n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
        d.op("Reshape", x, d.constant([*shape[:at], part, -1, *shape[at + 1 :]]))


def _concatenate(d: Draft) -> None:
    x = d.pick()
    shape = d.shape(x)
    axis = d.one_of([1 % len(shape), d.axis(x) % len(shape)])
    before, after = shape[:axis], shape[axis + 1 :]
    shapes = {other: d.shape(other) for other in d.others(x) if len(d.shape(other)) == len(shape)}
    fitting = [n for n, s in shapes.items() if (s[:axis], s[axis + 1 :]) == (before, after)]
    parts = [x]
    for _ in range(d.one_of([1, 1, 2, 3])):
        if fitting and d.chance(0.6):
            parts.append(d.one_of(fitting))
        elif d.chance(0.5):
            parts.append(_activate(d, x))
        else:
            parts.append(d.operand(*before, d.one_of(SIZES), *after, computed=0.6))
    _finish(d, d.op("Concat", *map(str, d.rng.permutation(parts)), axis=axis))


def _select(d: Draft) -> None:
    x = d.pick()
    shape, axis = d.shape(x), d.axis(x)
    size, rank = shape[axis], len(shape)
    kind = d.one_of(["Slice", "Split", "Gather", "Pad", "Resize", "CumSum", "Tile"])
    if kind == "Slice":
        bounds = [*d.numbers(-size - 1, size + 1, 2), axis, d.one_of([1, 1, 2, -1, -2])]
        d.op(kind, x, *(d.constant([number]) for number in bounds))
    elif kind == "Split":
        d.op(kind, x, outputs=(count := d.one_of([2, 3])), axis=axis, num_outputs=count)
    elif kind == "Gather":
        indices = d.rng.integers(-size, size, d.numbers(1, 4, d.one_of([0, 1, 1])))
        d.op(kind, x, d.constant(indices), axis=axis)
    elif kind == "Pad":
        mode = d.one_of(["constant", "constant", "edge", "reflect"])
        pads = [d.one_of([0, 0, 1, 2, -(mode == "constant" and n > 2)]) for n in shape * 2]
        d.op(kind, x, d.constant(pads), d.constant(d.one_of([0.0, 0.5])), mode=mode)
    elif kind == "Resize":
        scales = [1.0] * (rank - 2) + [d.one_of([0.6, 1.5, 2.0]) for _ in shape[-2:]]
        d.op(kind, x, "", d.constant(scales), mode=d.one_of(["nearest", "linear", "cubic"]))
    elif kind == "CumSum":
        d.op(kind, x, d.constant(axis), exclusive=int(d.chance(0.5)), reverse=int(d.chance(0.5)))
    else:
        d.op(kind, x, d.constant(np.array(d.numbers(1, 2, rank))))


_STEPS: dict[Callable[[Draft], object], int] = {
    _activate: 3,
    _attend: 1,
    _combine: 4,
    _concatenate: 3,
    _convolve: 7,
    _multiply: 4,
    _normalize: 3,
    _pool: 4,
    _project: 1,
    _reduce: 2,
    _reshape: 4,
    _select: 3,
}
"""How often each is drawn."""
