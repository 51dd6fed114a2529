"""TensorRT's regions in 16 bits: which layers are narrow, and the forms at their edges."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import worst_error
from onnx import TensorProto

from collage.backends.shared.onnx_precision import MIXED_PRECISION
from collage.optimizer.rivals import gpu_peers
from collage.runtime.externals.tensorrt import StoredEngine
from collage.runtime.module import RuntimeModule
from scripts.gpu.cases import Sketch
from scripts.gpu.modules import narrow_edges_module, workshop

TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def block(s):
    """A residual block of a convolutional network, and its classifier."""
    x = s.op("Conv", s.x(2, 4, 6, 5), s.w(8, 4, 1, 1), name="conv")
    y = s.op("Conv", s.op("Sigmoid", x, name="gate"), s.w(8, 8, 3, 3), pads=[1] * 4, name="again")
    x = s.op("Relu", s.op("Add", x, y, name="residual"), name="relu")
    x = s.op("Resize", x, "", s.constant([1.0, 1.0, 2.0, 2.0]), name="resize")
    x = s.op("Flatten", s.op("GlobalAveragePool", x, name="pool"), name="flatten")
    s.op("Softmax", s.op("Gemm", x, s.w(8, 7), s.w(7), name="dense"), name="softmax")


def encoder(s):
    """Embeddings, masked attention, and a layer normalization that is spelled out."""
    x = s.op("Gather", s.w(11, 8), s.x(1, 5, dtype="int64"), name="embed")
    hidden = s.op("Cast", s.op("Less", s.x(1, 1, 5), s.constant(-9.0)), to=1, name="hidden")
    mask = s.op("Mul", hidden, s.constant(np.finfo("f").min), name="mask")
    keys = s.op("Transpose", s.op("MatMul", x, s.w(8, 8), name="key"), perm=[0, 2, 1], name="keys")
    scores = s.op("Add", s.op("MatMul", x, keys, name="scores"), mask, name="masked")
    y = s.op("MatMul", s.op("Softmax", scores, name="softmax"), x, name="context")
    x, last = s.op("Add", x, y, name="residual"), s.constant([-1])
    x = s.op("Sub", x, s.op("ReduceMean", x, last, name="mean"), name="centred")
    variance = s.op("ReduceMean", s.op("Mul", x, x, name="square"), last, name="variance")
    spread = s.op("Sqrt", s.op("Add", variance, s.constant(1e-12), name="eps"), name="spread")
    s.op("Mul", s.op("Div", x, spread, name="normal"), s.w(8), name="scale")


def overflowing(s):
    x = s.op("Tanh", s.op("MatMul", s.x(3, 8), s.w(8, 8), name="first"), name="tanh")
    x = s.op("MatMul", x, s.constant(np.full((8, 8), 1.5e4)), name="large")
    x = s.op("Div", s.op("Mul", x, s.constant(50.0), name="larger"), s.constant(9e3), name="less")
    s.op("MatMul", s.op("Relu", x, name="relu"), s.w(8, 4), name="last")


def positions(s):
    """Rotary angles, which are far off if they are rounded."""
    place = s.op("Cast", s.x(4, 1, dtype="int64"), to=1, name="place")
    angles = s.op("MatMul", s.op("Add", place, s.constant(999.0)), s.w(1, 6), name="angles")
    s.op("MatMul", s.op("Sin", angles, name="sin"), s.w(6, 3), name="product")


def plan_of(shop, candidate):
    return StoredEngine.from_blob(shop.builder.lowering.steps(candidate)[-1].kernel.blob)


def narrow_nodes(plan, precision):
    """By ONNX's own inference of types. A product counts if its operands have been rounded."""
    model = onnx.ModelProto.FromString(plan.region.model)
    for header in map(TensorProto.FromString, plan.region.headers):
        declared = onnx.helper.make_tensor_value_info(header.name, header.data_type, header.dims)
        model.graph.input.append(declared)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    narrow = {v.name for v in values if v.type.tensor_type.elem_type == TYPES[precision]}
    rounded = {n.output[0] for n in graph.node if n.op_type == "Cast" and n.input[0] in narrow}
    products = {n.name for n in graph.node if n.op_type in ("Gemm", "MatMul")}
    summed = {n.name for n in graph.node if n.name in products and rounded.issuperset(n.input)}
    own = {node.name for node in graph.node if node.name and node.output[0] in narrow}
    assert precision == "bf16" or own.isdisjoint(products), "its sums are not in fp32"
    return own | summed


@pytest.mark.standins
@pytest.mark.parametrize(
    ("draw", "precision", "throughout", "cautious"),
    [
        (block, "fp16", "conv gate again residual relu resize flatten dense", "conv again dense"),
        (block, "bf16", "conv gate again residual relu resize flatten dense", "conv again dense"),
        (encoder, "fp16", "embed key keys scores context residual scale", "key scores context"),
        (encoder, "bf16", "embed key keys scores context residual scale", "key scores context"),
        (overflowing, "fp16", "first tanh relu last", "first last"),
        (overflowing, "bf16", "first tanh large larger less relu last", "first large last"),
        (positions, "fp16", "product", None),
    ],
)
def test_a_region_is_narrow_but_for_sums_masks_and_overflows(draw, precision, throughout, cautious):
    draw(sketch := Sketch())
    with workshop(sketch.model(), ["tensorrt"], precision=precision) as shop:
        candidates = [c for c in shop.candidates("tensorrt") if "sums" not in c.variant.name]
        found = {c.variant.name: narrow_nodes(plan_of(shop, c), precision) for c in candidates}
        assert worst_error(shop.alone(candidates[0])) > 1e-5
    expected = {precision: throughout, f"{precision} products": cautious}
    assert found == {name: set(nodes.split()) for name, nodes in expected.items() if nodes}


def computing(model, precision):
    """The named nodes whose results are in 16 bits, and how many casts back to fp32 there are."""
    graph, narrow = model.graph, set()
    for node in graph.node:
        to = node.attribute[0].i if node.op_type == "Cast" else None
        if to == TYPES[precision] or (to is None and not narrow.isdisjoint(node.input)):
            narrow.update(node.output)
    widenings = sum(n.op_type == "Cast" and n.input[0] in narrow for n in graph.node)
    return {node.name for node in graph.node if node.name and node.output[0] in narrow}, widenings


@pytest.mark.standins
@pytest.mark.parametrize(
    ("draw", "precision"), [(block, "fp16"), (encoder, "fp16"), (encoder, "bf16")]
)
def test_one_variant_has_the_form_that_the_rival_gets(draw, precision, tmp_path):
    draw(sketch := Sketch())
    onnx.save(sketch.model(), path := tmp_path / "m.onnx")
    with workshop(sketch.model(), ["tensorrt"], precision=precision) as shop:
        (candidate,) = shop.of_variants("tensorrt", f"{precision} sums*")
        own = onnx.ModelProto.FromString(plan_of(shop, candidate).region.model)
        built = shop.alone(candidate)
    call = built.samples[0][0]
    rivals = gpu_peers._model(path, precision, call, MIXED_PRECISION)
    assert computing(own, precision) == computing(rivals, precision)
    assert "softmax" in computing(own, precision)[0] and worst_error(built) > 1e-5
    if draw is encoder:  # but a row that is all masked does not become NaN
        (result,) = RuntimeModule(built.contents).run(call | {"x1": call["x1"] * 0 - 10}).values()
        assert np.isfinite(result).all()


def test_the_rivals_form_leaves_wide_what_would_overflow():
    overflowing(sketch := Sketch())
    with workshop(sketch.model(), ["tensorrt"], precision="fp16") as shop:
        (candidate,) = shop.of_variants("tensorrt", "fp16 sums*")
        own = onnx.ModelProto.FromString(plan_of(shop, candidate).region.model)
    assert computing(own, "fp16")[0] == {"first", "tanh", "last"}


def edge_forms(shop, *names):
    indices = tuple(node.index for node in shop.graph.nodes if node.name in names)
    offers = shop.catalog.offers["tensorrt"]
    candidates = offers.candidates(offers.exactly(indices)[0])
    return [dict(c.inputs + c.outputs) for c in candidates if "edges" in c.variant.name]


def test_an_edge_stays_wide_if_it_would_overflow_or_is_the_models_own():
    overflowing(sketch := Sketch())
    with workshop(sketch.model(), ["tensorrt"], precision="fp16") as shop:
        assert edge_forms(shop, "tanh", "large") == [{"first": "plain float16", "large": "plain"}]
        assert edge_forms(shop, "first") == [{"x0": "plain", "first": "plain float16"}]
        assert edge_forms(shop, "last") == [{"relu": "plain float16", "last": "plain"}]
    with workshop(sketch.model(), ["tensorrt"], precision="tf32") as shop:
        assert not edge_forms(shop, "first")


@pytest.mark.standins
@pytest.mark.parametrize(("precision", "batches"), [("fp16", ""), ("bf16", "1..8")])
def test_narrow_images_pass_between_regions_with_no_kernel_between_them(precision, batches):
    built = narrow_edges_module(precision=precision, batches=batches)
    program = built.contents.program
    engines = [each for each in program.externals if each.runtime == "tensorrt"]
    first, second, third = (StoredEngine.from_blob(each.blob).region for each in engines)
    guards = [each for each in program.externals if each.runtime == "cuda_flag"]
    assert len(program.instructions) == 3 + 2 * len(guards)
    dtype = {"fp16": "float16", "bf16": "bfloat16"}[precision]
    assert [(s.dtype, s.dims[1:]) for s in first.outputs] == [(dtype, (9, 10, 8))]
    assert {spec.dtype for spec in (*second.inputs, *second.outputs, *third.inputs)} == {dtype}
    assert worst_error(built) > 1e-5


@pytest.mark.parametrize(
    ("draw", "formats", "expected"),
    [
        (block, "fp16 bf16", "fp16"),
        (block, "bf16", "bf16"),
        (overflowing, "fp16 bf16", "fp16 bf16"),
    ],
)
def test_a_budget_is_offered_bf16_only_for_what_fp16_cannot_hold(draw, formats, expected):
    draw(sketch := Sketch())
    with workshop(sketch.model(), ["tensorrt"], precision="fp16") as shop:
        match, offers = shop.candidates("tensorrt")[0].match, shop.catalog.offers["tensorrt"]
        found = offers.narrow(match, SimpleNamespace(formats=formats.split()))
        assert {candidate.precision for candidate in found} == set(expected.split())
        assert all(
            narrow_nodes(plan_of(shop, c), c.precision)
            for c in found
            if "sums" not in c.variant.name
        )
