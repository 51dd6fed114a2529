"""Each Relax operator gives TVM's own answer, on TVM and, written out as ONNX, on an engine."""

import numpy as np
import pytest
from functions import build, stock
from models import assert_same, failures, normal
from tvm import relax

import collage

op, nn, const = relax.op, relax.op.nn, relax.const
DATA = {
    "x": normal(2, 4, 6, 5),
    "y": normal(2, 4, 6, 5, seed=1),
    "v": np.abs(normal(4)) + 0.5,
    "m": normal(6, 5),
    "i": np.array([4, 0, 0, 3, 1, 2]),
}


def weight(*shape):
    return const(normal(*shape))


def elementwise(x, y, v, m, i):
    unit, half = op.sigmoid(x), const(0.5, "float32")
    plain = [op.abs, op.atan, op.asinh, op.ceil, op.cos, op.cosh, op.erf, op.exp, op.floor]
    plain += [op.negative, op.sign, op.sin, op.sinh, op.square, op.tanh, op.isnan, op.isinf]
    plain += [nn.relu, nn.gelu, nn.gelu_tanh, nn.silu, nn.selu, nn.softplus, nn.leakyrelu]
    pairs = [op.add, op.subtract, op.multiply, op.maximum, op.minimum, op.equal, op.not_equal]
    pairs += [op.less, op.less_equal, op.greater, op.greater_equal, op.floor_divide]
    return [
        *(f(x) for f in plain),
        *(f(x, m) for f in pairs),
        *(f(unit) for f in (op.acos, op.asin, op.atanh, op.log, op.rsqrt, op.sqrt, op.tan)),
        op.round(op.astype(i, "float32") + half),
        op.power(unit, y),
        y / unit,
        op.clip(x, -0.5, 1),
        nn.prelu(x, v, 1),
        op.where(op.logical_xor(x > y, op.logical_not(x > half)), x, m),
        op.floor_mod(i - const(3, "int64"), const(2, "int64")),
        (i - const(3, "int64")) / const(2, "int64"),
    ]


def reductions(x, y, v, m, i):
    every = [op.sum, op.mean, op.max, op.min, op.variance, op.std]
    return [
        *(f(x, axis, keep) for f in every for axis, keep in (([1, -1], True), (None, False))),
        op.prod(m, 0),
        op.argmax(x, 1),
        op.argmin(m, None, True),
        op.cumsum(m, 1),
        op.cumsum(m),
        op.collapse_sum_to(x, (4, 1, 5)),
        nn.softmax(x, 1),
        nn.log_softmax(x),
        op.topk(m, 2),
        op.sort(m, 0, descending=True),
        op.argsort(m),
        op.matmul(x, op.permute_dims(m)),
        op.linear(m, weight(3, 5), weight(3)),
    ]


def movement(x, y, v, m, i):
    rows = op.broadcast_to(op.reshape(i, (6, 1)), (6, 5))
    return [
        op.flatten(op.permute_dims(x, [0, -1, 1, 2])),
        op.squeeze(op.expand_dims(m, [0, 2]), 0),
        op.concat([x, y], -2),
        op.stack([m, m * m], 1),
        op.split(x, [1, 4], 2),
        op.strided_slice(x, [1, 3], [1, 4], [9, 0], [2, -1]),
        op.flip(m, 1),
        op.tile(m, [2, 1, 3]),
        op.repeat(m, 2, 0),
        op.repeat(v, 3),
        op.tril(m, 1),
        op.triu(m, -1),
        *(nn.pad(x, [0, 0, 0, 0, 1, 2, 2, 0], mode) for mode in ("reflect", "replicate")),
        nn.pad(m, [1, 0, 2, 1], pad_value=1.5),
        m + op.ones_like(m) + op.zeros((5,), "float32") + op.full((6, 1), op.sum(v)),
        i + op.arange(3, 15, 2),
        op.take(x, i, 2),
        *(op.take(v, i - const(1, "int64") + i, 0, mode) for mode in ("clip", "wrap")),
        op.gather_elements(m, rows, 0),
        op.gather_elements(m, op.reshape(i, (6, 1)), 1),
        op.gather_nd(m, op.reshape(i, (3, 2))),
        op.index_tensor(m, [i, op.flip(i, 0)]),
        op.scatter_elements(m, rows, m * m, 0, "add"),
        op.scatter_nd(m, op.reshape(i, (6, 1)), m * m, "add"),
        op.grad.take_backward(op.take(x, i, 2), x, i, 2),
    ]


def layers(x, y, v, m, i):
    last, scores = op.permute_dims(x, [0, 2, 3, 1]), nn.log_softmax(m)
    sloped = op.strided_slice(op.flatten(m), [0], [0], [6])
    return [
        nn.conv2d(x, weight(6, 2, 3, 2), (2, 1), (1, 0, 2, 1), (1, 2), 2),
        nn.conv2d(last, weight(3, 3, 4, 2), data_layout="NHWC", kernel_layout="HWIO"),
        nn.conv2d_transpose(x, weight(4, 3, 3, 3), (2, 2), (1, 1), (1, 0)),
        nn.conv1d(op.reshape(x, (2, 4, 30)), weight(3, 4, 5), 2, 1),
        nn.conv3d(op.reshape(x, (1, 2, 4, 6, 5)), weight(3, 2, 2, 2, 2)),
        nn.max_pool2d(x, 3, 2, 1),
        nn.avg_pool2d(last, 2, 2, 0, ceil_mode=True, layout="NHWC"),
        nn.avg_pool2d(x, 3, 1, 1, count_include_pad=True),
        nn.adaptive_avg_pool2d(x, 1),
        nn.adaptive_avg_pool2d(x, (3, 5)),
        op.image.resize2d(x, (9, 7)),
        *(
            nn.batch_norm(image, v, weight(4), weight(4), v, axis, training=training)
            for image, axis in ((x, 1), (last, 3))
            for training in (False, True)
        ),
        nn.layer_norm(x, m, m, [-2, -1]),
        nn.rms_norm(x, weight(5), -1),
        nn.group_norm(x, v, weight(4), 2, 1, [2, 3]),
        nn.attention(x, y, y),
        nn.attention(x, y, y, weight(2, 6, 4, 4), causal_mask="TopLeft"),
        nn.cross_entropy_with_logits(scores, m),
        *(nn.nll_loss(scores, i, None, kind, 0) for kind in ("mean", "sum", "none")),
        nn.nll_loss(scores, i, op.abs(weight(5))),
        op.grad.nll_loss_backward(op.sum(v), scores, i, op.abs(weight(5)), "mean", 3),
        op.grad.nll_loss_backward(sloped, scores, i, None, "none"),
    ]


def test_operators_with_no_onnx_form_stay_on_tvm():
    def body(x, y, v, m, i):
        odd = [nn.adaptive_avg_pool2d(x, (4, 3)), op.outer(v, v), op.trunc(m)]
        return [*odd, op.einsum([m, m], "ab,cb->ac"), nn.relu(y)]

    function = build(body, **DATA)
    module = collage.optimize(function, backends="onnxruntime", search="op")
    assert_same(
        dict(enumerate(module.run(DATA).values())), dict(enumerate(stock(function, *DATA.values())))
    )
    assert sorted(group["backend"] for group in module.report["groups"]) == [
        "onnxruntime",
        *["tvm"] * 4,
    ]
    assert sum(row["reason"] == "it has no ONNX form" for row in module.report["rejected"]) == 4


@pytest.mark.parametrize("body", [elementwise, reductions, movement, layers])
@pytest.mark.parametrize("backend", ["onnxruntime", "tvm"])
@pytest.mark.slow
def test_operators(body, backend):
    function = build(body, **DATA)
    module = collage.optimize(
        function, backends=backend, search="op", inputs=[DATA, DATA], target="cpu"
    )
    assert_same(
        dict(enumerate(module.run(DATA).values())), dict(enumerate(stock(function, *DATA.values())))
    )
    assert {group["backend"] for group in module.report["groups"]} == {backend}
    assert module.report["reference"] == "the untuned TVM build of the Relax function"
    assert not failures(module)
