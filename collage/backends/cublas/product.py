"""One product and its epilogue, as cuBLASLt's run-time side wants it described."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from collage.backends.api import Match, Pattern, Refusal
from collage.backends.dsl import Shape, anything, op, scalar
from collage.backends.shared import nvidia
from collage.backends.shared.nvidia import Strided
from collage.graph import layout
from collage.graph.graph import op_name, shape_of


def _patterns() -> Iterator[Pattern]:
    def addend() -> Shape:
        return op("multiply")(anything(), scalar()) | anything()

    for name in ("matmul", "transposed_matmul"):
        a, b = (
            anything() if name == "matmul" else op("permute_dims")(anything()) | anything()
            for _ in range(2)
        )
        product = op("matmul")(a, b).named("product")
        scaled = op("multiply", "divide")(product, scalar()) | product
        added = op("add")(scaled, addend())
        forms = {"": product, "_scale": op("multiply", "divide")(product, scalar()), "_add": added}
        forms["_add_add"] = op("add")(added, anything())
        for suffix, shape in forms.items():
            yield Pattern(name + suffix, shape)
            yield Pattern(f"{name}{suffix}_relu", op("nn.relu")(shape))
            yield Pattern(f"{name}{suffix}_gelu", op("nn.gelu", "nn.gelu_tanh")(shape))


PATTERNS = tuple(_patterns())


def describe(match: Match) -> tuple[dict[str, Any], dict[str, Strided]]:
    """The call and its operands by role. A row-major XW is the column-major W'X', so they swap."""
    group, product = match.group, match["product"]
    dtype, shape = nvidia.float_type(match, "product"), shape_of(product)
    left, right = (nvidia.strided(group, operand) for operand in product.args)
    if min(len(left.shape), len(right.shape)) < 2:
        raise Refusal("an operand is a vector, not a matrix")
    operands, alpha, epilogue = {"a": right, "b": left}, 1.0, []
    for call, other in nvidia.followers(group, match.parts["product"]):
        if (name := op_name(call)) == "relax.nn.gelu":
            raise Refusal("its GELU epilogue is the tanh approximation, and this is the erf form")
        if name == "relax.nn.relu" and group.keeps_nan:
            raise Refusal("its ReLU epilogue may turn a NaN into 0, and one can arrive here")
        if name in ("relax.multiply", "relax.divide"):
            alpha *= nvidia.scaling(group, name, other)
        elif name != "relax.add":
            epilogue.append(name.removeprefix("relax.nn."))
        elif other is None or shape_of(call) != shape:
            raise Refusal("it adds the product to itself, or broadcasts it")
        else:
            view = nvidia.strided(group, other)
            per_column = view.shape[-1:] == shape[-1:] and math.prod(view.shape) == shape[-1]
            role = "bias" if per_column and view.scale == 1 and "bias" not in operands else "c"
            if role in operands:
                raise Refusal("it adds two matrices, and there is room for one and a bias")
            operands[role] = view
            epilogue += ["bias"] if role == "bias" else []
    result = Strided("", shape, layout.strides(shape, layout.PLAIN))
    addend = operands.get("c", result)
    if (1, 1, *addend.shape)[-2:] != shape[-2:]:
        raise Refusal("what it adds is neither a bias nor a whole matrix")
    addend = addend if len(addend.shape) > 1 else _rows(addend)
    batch = shape[:-2]
    if math.prod(right.shape[:-2]) == 1 and left.contiguous and addend.shape[:-2] == batch:
        # One tall product is quicker than a batch of them.
        left, addend, result, batch = _rows(left), _rows(addend), _rows(result), ()
    matrices = {"a": right, "b": left, "c": addend, "d": result}
    return {
        "dtype": dtype,
        "precision": "fp32",
        "batch": math.prod(batch),
        "alpha": alpha,
        "beta": addend.scale if "c" in operands else 0.0,
        "epilogue": epilogue,
        "arguments": list(operands),
        **{role: _matrix(view, batch) for role, view in matrices.items()},
    }, operands


def _rows(view: Strided) -> Strided:
    width = view.shape[-1]
    return replace(view, shape=(math.prod(view.shape[:-1]), width), strides=(width, 1))


def _matrix(view: Strided, batch: tuple[int, ...]) -> dict[str, int]:
    """How column-major eyes see the memory, and whether to transpose that to get the view's own."""
    (height, width), (down, across) = view.shape[-2:], view.strides[-2:]
    if across == 1 or width == 1:
        rows, columns, leading, transposed = width, height, down, 0
    elif down == 1 or height == 1:
        rows, columns, leading, transposed = height, width, across, 1
    else:
        raise Refusal("neither the rows nor the columns of an operand are contiguous")
    own = [step if n != 1 else 0 for n, step in zip(view.shape, view.strides, strict=True)][:-2]
    steps = [0] * len(batch) + own
    axes = [(n, step) for n, step in zip(batch[::-1], steps[::-1], strict=False) if n != 1]
    stride = expected = axes[0][1] if axes else 0
    for size, step in axes:
        if step != expected:
            raise Refusal("the matrices of an operand's batch are not evenly spaced")
        expected *= size
    return {
        "rows": rows,
        "columns": columns,
        "leading": leading if columns != 1 else rows,
        "transposed": transposed,
        "batch_stride": stride,
    }
