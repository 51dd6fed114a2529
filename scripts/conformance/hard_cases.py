"""One small instance or more of every operator that a backend other than the reference takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OPSET = 23
FLOAT, ROWS, IMAGE = "float32", (5, 19), (1, 8, 6, 7)
INTEGERS = ("int64", "int32", "uint8")


@dataclass(frozen=True)
class Input:
    """An operand that is given on each call. Friendly values are normal, or within `between`."""

    shape: tuple[int, ...] = ROWS
    dtype: str = FLOAT
    between: tuple[float, float] | None = None
    hard: bool = True
    """False for one whose values must stay as they are, such as a divisor."""


@dataclass(frozen=True)
class Case:
    """`nodes` is ONNX text that makes `y`, and maybe `z`, from the operands."""

    name: str
    nodes: str
    operands: dict[str, Any] = field(default_factory=dict)


def _case(name: str, nodes: str, x: Any = None, **operands: Any) -> Case:
    text = nodes if " = " in nodes else f"y = {nodes}"
    return Case(name, text, {"x": Input() if x is None else x} | operands)


def _weight(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * 0.3


def _elementwise() -> Iterator[Case]:
    f = np.float32
    names = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu"
    names += " HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu"
    names += " Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"
    yield from (_case(name, f"{name}(x)") for name in names.split())
    yield _case("Gelu/tanh", 'Gelu<approximate="tanh">(x)')
    yield _case("Clip", "Clip(x, a, b)", a=f(-1), b=f(2))
    yield _case("Clip/given", "Clip(x, a)", a=Input((), hard=False))
    yield _case("PRelu", "PRelu(x, a)", a=_weight(19))
    for power in (2, 3, 0.5, -1.5):
        yield _case(f"Pow/{power}", "Pow(x, a)", a=f(power))
    for name in ("Max", "Min"):
        yield _case(f"{name}/constant", f"{name}(x, a)", a=f(0.5))
        yield _case(f"{name}/weight", f"{name}(a, x)", a=_weight(19))
    names = "Add Sub Mul Div Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual"
    yield from (_case(name, f"{name}(x, a)", a=Input()) for name in names.split())
    yield _case("Mod", "Mod<fmod=1>(x, a)", a=f(0.7))
    yield _case("Where", "Where(c, x, a)", c=Input(dtype="bool"), a=Input())
    for name, to in (("bool", 9), ("float16", 10), ("float64", 11)):
        yield _case(f"Cast/{name}", f"Cast<to={to}>(x)")
    for name, to in (("int32", 6), ("int64", 7)):
        yield _case(f"Cast/{name}", f"c = Clip(x, a, b)  y = Cast<to={to}>(c)", a=f(-1e9), b=f(1e9))
    quantizing = {"a": f(0.0625), "b": np.uint8(100)}
    yield _case("QuantizeLinear", "QuantizeLinear(x, a, b)", **quantizing)
    yield _case("DequantizeLinear", "DequantizeLinear(x, a, b)", Input(dtype="uint8"), **quantizing)
    yield _case("DynamicQuantizeLinear", "y, z, point = DynamicQuantizeLinear(x)")
    truths = Input(dtype="bool")
    yield from (_case(name, f"{name}(x, a)", truths, a=truths) for name in ("And", "Or", "Xor"))
    yield _case("Not", "Not(x)", truths)


def _reductions() -> Iterator[Case]:
    last, long = np.array([-1]), Input((2, 70000))
    for name in [
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    ]:
        yield _case(f"Reduce{name}", f"Reduce{name}(x, a)", a=last)
    for name in ("Max", "Sum"):
        yield _case(f"Reduce{name}/columns", f"Reduce{name}(x, a)", a=np.array([0]))
    yield _case("ReduceMean/long", "ReduceMean(x, a)", long, a=last)
    for name in ("ArgMax", "ArgMin"):
        yield _case(name, f"{name}<axis=1>(x)")
        yield _case(f"{name}/last", f"{name}<axis=1, select_last_index=1>(x)")
    yield _case("TopK", "y, z = TopK(x, k)", k=np.array([3]))
    yield _case("CumSum", "CumSum(x, a)", a=np.array(1))
    for name in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"):
        yield _case(name, f"{name}(x)")
    yield _case("Softmax/long", "Softmax(x)", long)
    yield _case("Softmax/columns", "Softmax<axis=0>(x)")
    for name, width in (("", 19), ("/long", 70000)):
        x, terms = Input((2, width)), {"a": 1 + _weight(width), "b": _weight(width)}
        yield _case(f"LayerNormalization{name}", "LayerNormalization(x, a, b)", x, **terms)
        yield _case(f"RMSNormalization{name}", "RMSNormalization(x, a)", x, a=terms["a"])
    spelled = """m = ReduceMean(x, a)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean(p, a)
        e = Add(v, tiny)  d = Sqrt(e)  u = Div(c, d)  s = Mul(u, w)  y = Add(s, w)"""
    numbers = {"a": last, "two": np.float32(2), "tiny": np.float32(1e-5), "w": _weight(768)}
    yield _case("LayerNormalization/spelled", spelled, Input((3, 768)), **numbers)
    for name, x in (("", Input(IMAGE)), ("/long", Input((1, 8, 128, 128)))):
        terms = {"a": 1 + _weight(8), "b": _weight(8)}
        yield _case(f"InstanceNormalization{name}", "InstanceNormalization(x, a, b)", x, **terms)
        text = "GroupNormalization<num_groups=2>(x, a, b)"
        yield _case(f"GroupNormalization{name}", text, x, **terms)
        yield _case(f"GlobalAveragePool{name}", "GlobalAveragePool(x)", x)
    yield _case("MeanVarianceNormalization", "MeanVarianceNormalization(x)", Input(IMAGE))
    terms = {"a": _weight(8), "b": 1 + np.abs(_weight(8))}
    yield _case("BatchNormalization", "BatchNormalization(x, b, a, a, b)", Input(IMAGE), **terms)
    yield _case("LRN", "LRN<size=3>(x)", Input(IMAGE))


def _windows() -> Iterator[Case]:
    image, window = Input(IMAGE), "kernel_shape=[3,3], pads=[1,1,1,1]"
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield _case(name, f"{name}<{window}>(x)", image)
    yield _case("GlobalMaxPool", "GlobalMaxPool(x)", image)
    wide, bias = Input((1, 32, 12, 12)), _weight(32)
    yield _case("Conv/3x3", f"Conv<{window}>(x, w, b)", wide, w=_weight(32, 32, 3, 3), b=bias)
    for name, group in (("depthwise", 32), ("groups", 8)):
        text = f"Conv<{window}, group={group}>(x, w)"
        yield _case(f"Conv/{name}", text, wide, w=_weight(32, 32 // group, 3, 3))
    text = "ConvTranspose<strides=[2,2]>(x, w)"
    yield _case("ConvTranspose", text, image, w=_weight(8, 5, 3, 3))
    bounds = {"a": np.float32(0), "b": np.float32(6)}
    for name in ("Relu", "Clip", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Gelu", "Exp"):
        text = f"c = Conv(x, w)  y = {name}(c{', a, b' * (name == 'Clip')})"
        yield _case(f"Conv/{name}", text, image, w=_weight(8, 8, 1, 1), **bounds)
    for mode in ("nearest", "linear", "cubic"):
        scales = np.array([1, 1, 2, 1.5], np.float32)
        yield _case(f"Resize/{mode}", f'Resize<mode="{mode}">(x, , a)', image, a=scales)
    grid = Input((1, 3, 4, 2), between=(-1.2, 1.2), hard=False)
    yield _case("AffineGrid", "AffineGrid(x, a)", Input((1, 2, 3)), a=np.array([1, 1, 4, 5]))
    places = np.arange(8 * 6 * 7).reshape(IMAGE) // 7 * 28 + np.arange(7) * 2
    text = "MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, a)"
    yield _case("MaxUnpool", text, image, a=places)
    region = {"a": np.array([[1, 1, 4, 5]], np.float32), "b": np.array([0])}
    yield _case("RoiAlign", "RoiAlign<sampling_ratio=2>(x, a, b)", image, **region)
    yield _case("GridSample", "GridSample(x, a)", image, a=grid)


def _products() -> Iterator[Case]:
    yield _case("MatMul", "MatMul(x, w)", w=_weight(19, 11))
    yield _case("MatMul/given", "MatMul(x, a)", Input((2, 5, 19)), a=Input((2, 19, 7)))
    yield _case("MatMul/long", "MatMul(x, a)", Input((4, 70000)), a=Input((70000, 4)))
    yield _case("Gemm", "Gemm<transB=1, alpha=0.5>(x, w, b)", w=_weight(11, 19), b=_weight(11))
    yield _case("Einsum", 'Einsum<equation="ij,kj->ik">(x, a)', a=Input())
    heads = Input((1, 2, 9, 16))
    operands = {"k": heads, "v": heads, "m": Input((9, 9), between=(-1e9, 0))}
    yield _case("Attention", "Attention(x, k, v, m)", heads, **operands)
    spelled = """t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(x, t)  s = Mul(p, a)  h = Add(s, m)
        w = Softmax(h)  y = MatMul(w, v)"""
    yield _case("Attention/spelled", spelled, heads, a=np.float32(0.25), **operands)
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = {"w": _weight(1, 4 * gates, 6), "r": _weight(1, 4 * gates, 4)}
        yield _case(name, f"{name}<hidden_size=4>(x, w, r)", Input((3, 2, 6)), **weights)
    turns = {"a": _weight(1, 9, 8), "b": 1 - _weight(1, 9, 8)}
    yield _case("RotaryEmbedding", "RotaryEmbedding(x, a, b)", heads, **turns)
    bytes_ = Input(dtype="uint8")
    small = (np.abs(_weight(19, 4)) * 50).astype(np.uint8)
    yield _case("MatMulInteger", "MatMulInteger(x, w)", bytes_, w=small)
    pixels = Input((1, 19, 2, 2), "uint8")
    yield _case("ConvInteger", "ConvInteger(x, w)", pixels, w=small.T.reshape(4, 19, 1, 1))


def _movements(dtype: str) -> Iterator[Case]:
    x, pair, zero = Input(dtype=dtype), np.array([1, 2]), np.array([0])
    index = Input((5, 3), "int64", (-5, 5), hard=False)
    listed: list[tuple[str, str, dict[str, Any]]] = [
        ("Transpose", "Transpose(x)", {}),
        ("Concat", "Concat<axis=1>(x, x)", {}),
        ("Slice", "Slice(x, a, b)", {"a": pair, "b": np.array([2**62, -3])}),
        ("Split", "y, z = Split<axis=1, num_outputs=2>(x)", {}),
        ("Tile", "Tile(x, a)", {"a": pair}),
        ("Expand", "u = Unsqueeze(x, a)  y = Expand(u, b)", {"a": zero, "b": np.array([2, 1, 1])}),
        ("Pad", "Pad(x, a)", {"a": np.array([1, 0, 2, 1])}),
        ("Reshape", "Reshape(x, a)", {"a": np.array([19, 5])}),
        ("Flatten", "u = Flatten<axis=0>(x)  y = Squeeze(u, a)", {"a": zero}),
        ("Trilu", "Trilu(x)", {}),
        ("Gather", "Gather(x, a)", {"a": index}),
        ("GatherElements", "GatherElements(x, a)", {"a": index}),
        ("GatherND", "GatherND(x, a)", {"a": Input((4, 1), "int64", (-5, 5), hard=False)}),
        (
            "ScatterND",
            "ScatterND(x, a, b)",
            {"a": np.array([[-1], [1]]), "b": Input((2, 19), dtype)},
        ),
        (
            "ScatterElements",
            "ScatterElements(x, a, b)",
            {"a": np.array([[-1, 2]]), "b": Input((1, 2), dtype)},
        ),
    ]
    for name, text, operands in listed:
        yield _case(f"{name}/{dtype}", text, x, **operands)


def _float_movements() -> Iterator[Case]:
    for name in ("DepthToSpace", "SpaceToDepth"):
        yield _case(name, f"{name}<blocksize=2>(x)", Input((1, 8, 4, 6)))
    text = "ReverseSequence<batch_axis=0, time_axis=1>(x, a)"
    yield _case("ReverseSequence", text, a=np.array([1, 19, 4, 7, 2]))
    yield _case("CenterCropPad", "CenterCropPad(x, a)", a=np.array([7, 10]))


def _integers(dtype: str, bounded: bool) -> Iterator[Case]:
    """If `bounded`, the operands are made small first, so that narrow arithmetic can take them."""
    x, number, last = Input(dtype=dtype), np.dtype(dtype).type, np.array([-1])
    listed: list[tuple[str, str, dict[str, Any]]] = []
    listed += [
        (name, f"{name}(p, q)", {}) for name in ("Add", "Sub", "Mul", "Max", "Equal", "Less")
    ]
    listed += [(name, f"{name}(p, q)", {}) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")]
    listed += [(name, f"{name}(p, k)", {"k": number(41)}) for name in ("Div", "Mod")]
    listed += [(name, f"{name}(p)", {}) for name in ("Abs", "Sign", "BitwiseNot")]
    listed += [
        ("Mod/truncated", "Mod<fmod=1>(p, k)", {"k": number(7)}),
        ("Add/constant", "Add(p, k)", {"k": number(3)}),
        ("Mul/constant", "Mul(p, k)", {"k": number(3)}),
        ("Where", "Where(c, p, q)", {"c": Input(dtype="bool")}),
        ("ArgMax", "ArgMax<axis=1>(p)", {}),
        ("ArgMin", "ArgMin<axis=1>(p)", {}),
        ("ReduceMax", "ReduceMax(p, k)", {"k": last}),
        ("ReduceMin", "ReduceMin(p, k)", {"k": last}),
        ("Cast/float32", "Cast<to=1>(p)", {}),
        ("Cast/int8", "Cast<to=3>(p)", {}),
        ("Cast/bool", "Cast<to=9>(p)", {}),
    ]
    if dtype == "uint8":
        listed += [("BitShift", 'BitShift<direction="LEFT">(p, k)', {"k": number(3)})]
    else:
        pair = np.array([0, 1], np.float32)
        listed += [
            ("Neg", "Neg(p)", {}),
            ("CumSum", "CumSum(p, k)", {"k": np.array(1)}),
            ("TopK", "y, z = TopK(p, k)", {"k": np.array([3])}),
            ("MatMul", "MatMul(p, k)", {"k": np.ones((19, 2), dtype)}),
            (
                "OneHot",
                "OneHot(p, k, v)",
                {"k": np.array(4) if dtype == "int64" else np.float32(4), "v": pair},
            ),
            (
                "Gather/hashed",
                "i = Mod(p, k)  y = Gather(t, i)",
                {"k": number(50), "t": _weight(50, 3)},
            ),
        ]
        sums = [("ReduceSum", "ReduceSum(p, k)"), ("ReduceMean", "ReduceMean(p, k)")]
        listed += [(name, text, {"k": last}) for name, text in sums if bounded]
        listed += [("Pow", "Pow(p, k)", {"k": number(2)})] * bounded
    for name, text, operands in listed:
        most = 2000 if name in ("Mul", "Pow") else 400_000
        text = text if " = " in text else f"y = {text}"
        if bounded:
            # Not by Clip, which older versions of the reference get wrong just past 2**31.
            text = f"m = Mod(x, span)  p = Sub(m, most)  n = Mod(a, span)  q = Sub(n, most)  {text}"
            operands = operands | {"span": number(2 * most + 1), "most": number(most)}
        else:
            text = text.replace("(p", "(x").replace(", p", ", x").replace(", q", ", a")
        yield _case(f"{name}/{dtype}{'/bounded' * bounded}", text, x, a=x, **operands)


def cases() -> list[Case]:
    found = [*_elementwise(), *_reductions(), *_windows(), *_products(), *_float_movements()]
    found += [case for dtype in (FLOAT, "int64", "int32") for case in _movements(dtype)]
    found += [case for dtype in INTEGERS for case in _integers(dtype, bounded=False)]
    return [*found, *_integers("int64", bounded=True)]
