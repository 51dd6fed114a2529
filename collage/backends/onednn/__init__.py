"""oneDNN: convolution, products, pooling, softmax and normalization, with post-ops."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from collage.backends.api import (
    Argument,
    Backend,
    Calibration,
    ExternalKernel,
    Kernel,
    Match,
    Pattern,
    Refusal,
    Variant,
)
from collage.backends.dsl import Shape, anything, op, scalar
from collage.backends.onednn import narrow, post_ops
from collage.backends.shared import expressions, matrices
from collage.backends.shared.rules import LOSES_NAN, among, anchored, finite, makes_nan
from collage.graph import layout
from collage.graph.graph import Var, dtype_of, op_name, shape_of
from collage.graph.sizes import Dim, bounds
from collage.runtime.externals import onednn as runtime
from collage.runtime.externals import onednn_ranges
from collage.runtime.packing import Weight
from collage.targets.base import Target
from collage.targets.cpu.target import CpuTarget

_RANKS = (1, 2, 3)
_CONVOLUTIONS = [f"relax.nn.conv{rank}d{end}" for rank in _RANKS for end in ("", "_transpose")]
_POOLS = [f"relax.nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in _RANKS]
_KEEP_NAN = {"convolution", "deconvolution", "matmul", "average", "average_with_padding"}
_KEEP_NAN |= {"layer_norm", "add", "subtract", "multiply", "divide", "linear", "abs", "sqrt"}


class _Call:
    """Gathers a primitive's description, and the arguments that it is called with."""

    def __init__(self, match: Match, form: str = layout.PLAIN) -> None:
        self.group = group = match.group
        for name in (*group.inputs, *group.outputs):
            if (spec := group.graph.specs[name]).dtype != "float32":
                raise Refusal(f"it works on float32, not {spec.dtype}")
            if not spec.nbytes:
                raise Refusal("it takes no tensor that is empty")
        self.layouts = {n: group.graph.layout(n, form) for n in (*group.inputs, *group.outputs)}
        self.result = group.graph.variables[group.outputs[-1]]
        self.form, self.shape = form, shape_of(self.result)
        self.arguments: list[Argument] = []
        self.own: tuple[str, ...] = ()
        self.tensors: dict[str, dict[str, Any]] = {}
        self.steps: list[dict[str, Any]] = []

    def find(self, operators: Sequence[str]) -> tuple[Var, Any]:
        return next(pair for pair in self.group.bindings.items() if op_name(pair[1]) in operators)

    def tensor(
        self, argument: Argument, sizes: Sequence[int], strides: Sequence[int]
    ) -> dict[str, Any]:
        self.arguments.append(argument)
        return {"sizes": sizes, "strides": strides, "at": len(self.arguments) - 1}

    def operand(self, value: Var) -> dict[str, Any]:
        argument = self.group.argument(value)
        if argument is None:
            raise Refusal("its operand is computed inside the group")
        if dtype_of(value) != "float32":
            raise Refusal(f"it works on float32, not {dtype_of(value)}")
        return self.broadcast(argument, shape_of(value), len(shape_of(value)))

    def broadcast(self, argument: Argument, shape: tuple[int, ...], rank: int) -> dict[str, Any]:
        form = self.layouts[argument] if isinstance(argument, str) else layout.PLAIN
        if len(shape) == rank and not layout.differ(shape):
            form = self.form  # the same order of elements, but it picks kernels by the strides
        ones = rank - len(shape)
        strides = (math.prod(shape),) * ones + layout.strides(shape, form)
        return self.tensor(argument, (1,) * ones + shape, strides)

    def weights(self, source: str, sizes: Sequence[int], strides: Sequence[int]) -> None:
        self.own = (source,)
        self.tensors["weights"] = {"sizes": sizes, "strides": strides, "at": None}

    def finish(self, anchor: Var, channel: int | None) -> None:
        """The epilogue. A first sum along the `channel` axis is the primitive's own bias."""
        if shape_of(anchor) != self.shape:
            raise Refusal("what follows it has another shape")
        rank = len(self.shape)
        for step in post_ops.chain(
            expressions.read(self.group, self.result, {anchor: expressions.ANCHOR})
        ):
            if step.load is None or step.load.argument is None:
                self.steps.append({"op": step.op, "settings": step.settings})
                continue
            tensor = self.broadcast(step.load.argument, step.load.shape, rank)
            first = step.op == "add" and not self.steps and "bias" not in self.tensors
            if (
                first
                and channel is not None
                and tensor["sizes"][channel] == math.prod(tensor["sizes"]) == self.shape[channel]
            ):
                flat = {"sizes": [self.shape[channel]], "strides": [1]}
                self.tensors["bias"] = tensor | flat if channel == 1 else tensor
            else:
                self.steps.append({"op": step.op, "tensor": tensor})

    def variant(self, kind: str, **settings: Any) -> Variant:
        strides = layout.strides(self.shape, self.form)
        self.tensors["dst"] = {"sizes": self.shape, "strides": strides, "at": len(self.arguments)}
        used = {kind, *(step["op"] for step in self.steps)}
        group, loses = self.group, not used <= _KEEP_NAN
        if loses and makes_nan(group):
            raise Refusal(LOSES_NAN)
        spec = {"kind": kind, "tensors": self.tensors, "post_ops": self.steps} | settings
        if symbols := self.group.symbols:
            spec["typical"] = {symbol.name: symbol.points[0] for symbol in symbols}
        blob = json.dumps(spec, default=lambda size: asdict(size.stored())).encode()
        name = "onednn_ranges" if symbols else "onednn"
        kernel = ExternalKernel(self.arguments, name, blob, self.own)
        return Variant(
            layouts=self.layouts, settings=kernel, assumes=finite(group, group.inputs * loses)
        )


def _window(call: Any, taps: Sequence[int]) -> dict[str, list[int]]:
    """oneDNN counts the gaps in a dilation, and works the output's size out from the padding."""
    attrs, rank = call.attrs, len(taps)
    window = {
        "taps": [int(size) for size in taps],
        "strides": [int(stride) for stride in attrs.strides],
        "gaps": [int(dilation) - 1 for dilation in attrs.dilation],
        "before": [int(size) for size in attrs.padding[:rank]],
        "after": [],
    }
    large, small = shape_of(call.args[0])[2:], shape_of(call)[2:]
    if transposed := op_name(call).endswith("transpose"):
        large, small = small, large
    for i in range(rank):
        reach = (small[i] - 1) * window["strides"][i] + (taps[i] - 1) * (window["gaps"][i] + 1) + 1
        after = reach - large[i] - window["before"][i]
        # One that varies is kept from going below 0 when its sizes are known.
        window["after"].append(after if transposed or isinstance(after, Dim) else max(after, 0))
    return window


def _convolution(match: Match) -> Variant:
    primitive = _Call(match, layout.CHANNELS_LAST)
    anchor, call = primitive.find(_CONVOLUTIONS)
    weight, groups = match.group.argument(call.args[1]), int(call.attrs.groups)
    if not isinstance(weight, Weight):
        raise Refusal("its weights are not constant, so they cannot be reordered ahead")
    if weight.steps:
        raise Refusal("it takes weights only as they are stored, and these are rearranged first")
    primitive.tensors["src"] = primitive.operand(call.args[0])
    sizes = [groups, weight.shape[0] // groups, *weight.shape[1:]]
    strides = list(layout.strides(sizes, layout.PLAIN))
    if transposed := op_name(call).endswith("transpose"):  # ONNX has inputs before outputs
        sizes[1:3], strides[1:3] = sizes[2:0:-1], strides[2:0:-1]
        if match.group.symbols and max(call.attrs.strides) == 1 and onednn_ranges.leaks_code():
            raise Refusal("this oneDNN would leak memory at each new size, with no stride")
    primitive.weights(weight.source, sizes[groups == 1 :], strides[groups == 1 :])
    primitive.finish(anchor, channel=1)
    kind = "deconvolution" if transposed else "convolution"
    return primitive.variant(kind, window=_window(call, weight.shape[2:]))


def _product(match: Match) -> Variant:
    primitive = _Call(match)
    anchor, call = primitive.find(["relax.matmul"])
    for role, value in zip(("src", "weights"), call.args, strict=True):
        side = matrices.operand(match.group, value)
        sizes = (1,) * (len(primitive.shape) - len(side.shape)) + side.shape
        strides = list(layout.strides(sizes, layout.PLAIN))
        if side.transposed:
            strides[-2:] = [1, sizes[-2]]
        if role == "weights" and side.stored:
            primitive.weights(side.stored, sizes, strides)
        else:
            primitive.tensors[role] = primitive.tensor(side.argument, sizes, strides)
    depth = shape_of(call.args[0])[-1]
    if bounds(depth)[0] < 1 and depth not in primitive.shape:
        raise Refusal(f"it writes no zeros for sums of no terms, and {depth} can be 0")
    primitive.finish(anchor, channel=-1)
    return primitive.variant("matmul")


def _pool(match: Match) -> Variant:
    primitive = _Call(match, layout.CHANNELS_LAST)
    anchor, call = primitive.find(_POOLS)
    primitive.tensors["src"] = primitive.operand(call.args[0])
    primitive.finish(anchor, channel=None)
    kind = "max_pool" if "max_pool" in op_name(call) else "average"
    if kind == "average" and call.attrs.count_include_pad:
        if call.attrs.ceil_mode:
            raise Refusal("it would count what lies beyond the padding")
        kind = "average_with_padding"
    return primitive.variant(kind, window=_window(call, [int(n) for n in call.attrs.pool_size]))


def _softmax(match: Match) -> Variant:
    primitive = _Call(match)
    primitive.tensors["src"] = primitive.operand(match.parts["x"])
    return primitive.variant(
        "softmax", axis=int(match["softmax"].attrs.axis) % len(primitive.shape)
    )


def _layer_norm(match: Match) -> Variant:
    primitive, group = _Call(match), match.group
    rank, width = len(primitive.shape), primitive.shape[-1:]
    expressions.read(group, primitive.result, {}, rows=True)  # refuses any axis but the last
    if "norm" in match:
        epsilon = float(match["norm"].attrs.epsilon)
    else:
        epsilon, power = (group.literal(match.parts[name]).item() for name in ("epsilon", "power"))  # type: ignore[union-attr]
        if power != 2:
            raise Refusal("it is not a variance")
    if rank < 2:
        raise Refusal("its input is a vector, not a matrix")
    if any(shape_of(match.parts[name]) != width for name in ("scale", "shift")):
        raise Refusal("its scale and shift are not one row")
    for role, name in (("src", "x"), ("scale", "scale"), ("shift", "shift")):
        primitive.tensors[role] = primitive.operand(match.parts[name])
    return primitive.variant("layer_norm", epsilon=epsilon)


def _spelled_layer_norm() -> Shape:
    x = anything("x")
    centred = op("subtract")(x, op("mean")(x))
    variance = op("mean")(op("power")(centred, scalar().named("power")))
    unit = op("divide")(centred, op("sqrt")(op("add")(variance, scalar().named("epsilon"))))
    return op("add")(op("multiply")(unit, anything("scale")), anything("shift"))


_PRIMITIVES: dict[str, Callable[[Match], Variant]] = {
    "convolution": _convolution,
    "product": _product,
    "pool": _pool,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
}


class OneDnn(Backend):
    name = "onednn"
    targets = ("cpu",)
    symbolic = True
    patterns = (
        Pattern("softmax", op("nn.softmax")(anything("x")).named("softmax")),
        Pattern(
            "layer_norm", op("nn.layer_norm")(*map(anything, ("x", "scale", "shift"))).named("norm")
        ),
        Pattern("layer_norm", _spelled_layer_norm()),
    )
    rules = (
        anchored("convolution", among(_CONVOLUTIONS)),
        anchored("product", among(["relax.matmul"])),
        anchored("pool", among(_POOLS)),
    )

    def probe(self) -> str:
        return runtime.version()

    def sources(self) -> Sequence[Path]:
        shared = (runtime, onednn_ranges, matrices, expressions)
        return [Path(__file__).parent, *(Path(str(module.__file__)) for module in shared)]

    def variants(self, match: Match, target: Target) -> Iterator[Variant]:
        yield _PRIMITIVES[match.rule or match.pattern](match)

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> Iterator[Variant]:
        assert isinstance(target, CpuTarget)
        if match.rule in ("convolution", "product"):
            wide = _PRIMITIVES[match.rule](match)
            yield from narrow.variants(match.group, wide, target.extensions, calibration)

    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel:
        kernel: Kernel = variant.settings
        return kernel
