"""Fused attention, which cuDNN has only for 16-bit types."""

from collections.abc import Iterator

import numpy as np

from collage.backends.api import Match, OnlyNarrow, Pattern, Refusal
from collage.backends.cudnn.call import CudnnOperation
from collage.backends.dsl import Shape, anything, op, scalar
from collage.backends.shared import nvidia
from collage.backends.shared.nvidia import Strided
from collage.backends.shared.precision import LARGEST, NARROW_TYPES
from collage.graph import layout, sizes
from collage.graph.form import Form
from collage.graph.graph import dtype_of, op_name, permutation, shape_of


def _scaled(x: Shape) -> Shape:
    return op("multiply", "divide")(x, scalar()) | x


def _cast(x: Shape) -> Shape:
    """Decoders are often written to take their softmax in float32, as cuDNN does anyway."""
    return op("astype")(x) | x


def _split() -> Shape:
    return op("permute_dims")(op("reshape")(anything(), anything()))


def _heads() -> Shape:
    return op("permute_dims")(_split()) | _split() | anything()


def _attention(query: Shape, key: Shape, value: Shape) -> Shape:
    scores = _scaled(op("matmul")(_scaled(query), _scaled(key)).named("scores"))
    weights = _cast(op("nn.softmax")(_cast(op("add")(scores, anything()) | scores)))
    return op("matmul")(weights, value).named("context")


_KEYS = _split() | op("permute_dims")(_split() | anything()) | anything()
_WHOLE = op("reshape")(op("permute_dims")(_attention(_heads(), _KEYS, _heads())), anything())
_CORE = _attention(anything(), op("permute_dims")(anything()) | anything(), anything())
PATTERNS = (Pattern("attention", _WHOLE), Pattern("attention_core", _CORE))


def calls(match: Match, precision: str) -> Iterator[CudnnOperation]:
    group, scores, context = match.group, match["scores"], match["context"]
    dtype, shape = nvidia.float_type(match, "scores"), shape_of(scores)
    nvidia.float_type(match, "context")
    narrow = NARROW_TYPES.get(precision) if dtype == "float32" else None
    if dtype == "float32" and not narrow:
        raise OnlyNarrow("its fused attention needs --precision fp16 or bf16")
    query, key, value = (nvidia.strided(group, x) for x in (*scores.args, context.args[1]))
    if any(len(view.shape) != 4 or view.shape[:2] != shape[:2] for view in (query, key, value)):
        raise Refusal("its operands are not all [batch, heads, tokens, features]")
    result = Strided("", shape_of(context), layout.strides(shape_of(context), layout.PLAIN))
    call = CudnnOperation.graph(narrow or dtype, "attention", dtype, narrow, precision)
    scale = query.scale * key.scale
    for step, other in nvidia.followers(group, match.parts["scores"]):
        if (name := op_name(step)) in ("relax.multiply", "relax.divide"):
            scale *= nvidia.scaling(group, name, other)
        elif name == "relax.add":
            if other is None or shape_of(step) != shape:
                raise Refusal("its mask adds axes to the scores")
            _give_mask(call, nvidia.strided(group, other), shape)
        elif name == "relax.nn.softmax" and int(step.attrs.axis) % 4 != 3:
            raise Refusal("its softmax is not over the keys")
        elif name == "relax.astype" and dtype_of(step) not in (dtype, "float32"):
            raise Refusal(f"it rounds its scores to {dtype_of(step)}")
        elif name == "relax.permute_dims":  # it writes the heads where they would be merged to
            merged = Strided("", shape_of(step), layout.strides(shape_of(step), layout.PLAIN))
            result = merged.permute(np.argsort(permutation(step)).tolist())
    views = {"q": query, "k": key.permute((0, 1, 3, 2)), "v": value, "y": result}
    for role, view in views.items():
        if view.strides[-1] != 1 or view.shape[-1] % 8:
            raise Refusal("a head's features are not contiguous, or not a multiple of 8")
        if view.argument in call.masks:
            raise Refusal("its mask is one of its operands too")
        tensor = {"dim": list(view.shape), "stride": list(view.strides)}
        if role == "y":
            call.description["tensors"][role] = tensor
        else:
            call.give(role, view.argument, tensor)
    values = (name for name in (*group.inputs, *group.outputs) if name not in call.masks)
    call.layouts = dict.fromkeys(values, Form(layout.PLAIN, narrow))
    call.description["scale"] = scale
    yield call


def _give_mask(call: CudnnOperation, mask: Strided, scores: tuple[int, ...]) -> None:
    """cuDNN broadcasts a bias over the batch and the heads, but not over the tokens."""
    shape = (*(1, 1, 1, 1, *mask.shape)[-4:-2], *scores[2:])
    if isinstance(mask.argument, str) and call.narrow:
        call.masks[mask.argument] = shape
    elif isinstance(mask.argument, str) and mask.shape[-2:] != scores[2:]:
        raise Refusal("its mask does not have a row for each query")
    elif not isinstance(mask.argument, str) and sizes.symbols_in(shape):
        raise Refusal("its constant mask would need a copy for each number of tokens")
    call.description["mask_limit"] = LARGEST[call.description["dtype"]]
    strides = layout.strides(shape, layout.PLAIN)
    call.give("mask", mask.argument, {"dim": list(shape), "stride": list(strides)})
