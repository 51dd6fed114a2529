"""Models that hold many awkward instances of one kind of operator, side by side."""

import math

import numpy as np
from models import Text


def conv(t, x, channels, filters, window, groups=1, **attributes):
    weight = t.weight(filters, channels // groups, *window)
    return t.op("Conv", x, weight, t.weight(filters), group=groups, **attributes)


def convolutions():
    t = Text()
    x = t.input(2, 19, 11, 13)
    residual = t.op("Add", conv(t, x, 19, 19, (1, 1)), x)
    t.output(t.op("Relu", residual))
    t.output(conv(t, x, 19, 37, (3, 2), strides=[2, 1], dilations=[1, 3], pads=[2, 0, 1, 3]))
    t.output(conv(t, x, 19, 1, (1, 1), strides=[2, 2]))
    t.output(conv(t, t.input(1, 3, 21, 37), 3, 17, (7, 7), strides=[2, 2], pads=[3] * 4))
    t.output(conv(t, t.input(1, 5, 9, 9), 5, 7, (2, 2), strides=[2, 2], auto_pad="SAME_LOWER"))
    t.output(conv(t, t.input(1, 36, 6, 5), 36, 22, (3, 3), groups=2, pads=[1] * 4))
    t.output(conv(t, t.input(2, 18, 41), 18, 9, (5,), dilations=[2], pads=[4, 4]))
    t.output(conv(t, t.input(1, 17, 1, 4, 4), 17, 9, (3, 3, 3), strides=[1, 2, 2], pads=[1] * 6))
    return t


def three_by_three():
    t = Text()
    x = t.input(2, 33, 23, 19)
    t.output(t.op("Relu", t.op("Add", conv(t, x, 33, 33, (3, 3), pads=[1] * 4), x)))
    t.output(conv(t, t.input(1, 32, 9, 12), 32, 41, (3, 3), pads=[0, 2, 1, 0]))
    t.output(conv(t, t.input(2, 32, 5, 9, 8), 32, 32, (3, 3, 3), strides=[2, 1, 1], pads=[1] * 6))
    return t


def long_windows():
    t = Text()
    x = t.input(2, 67, 301)
    t.output(t.op("Relu", t.op("Add", conv(t, x, 67, 67, (7,), pads=[3, 3]), x)))
    t.output(conv(t, x, 67, 64, (11,), dilations=[3], pads=[15, 2]))
    t.output(conv(t, t.input(1, 64, 9, 29), 64, 70, (2, 5), pads=[1, 2, 0, 1]))
    t.output(conv(t, t.input(1, 64, 333), 64, 128, (17,), strides=[2], pads=[1, 4]))
    t.output(conv(t, t.input(2, 3, 11, 9, 10), 3, 64, (7, 5, 5), strides=[1, 2, 2], pads=[2] * 6))
    return t


def normalized_images():
    t = Text()
    x = conv(t, t.input(2, 20, 37, 31), 20, 30, (1, 1))
    by_group = t.op("Reshape", x, t.constant([0, 3, -1]))
    by_group = t.op("InstanceNormalization", by_group, t.weight(3), t.weight(3))
    by_group = t.op("Reshape", by_group, t.constant([2, 30, 37, 31]))
    by_channel = t.op("InstanceNormalization", x, t.weight(30), t.weight(30), epsilon=0.1)
    for each in (t.op("Mul", by_group, t.weight(30, 1, 1)), by_channel):
        t.output(conv(t, t.op("Relu", each), 30, 5, (1, 1)))
    return t


def narrow_groups():
    t = Text()
    x = t.input(2, 22, 9, 33)
    clipped = conv(t, t.op("Relu", x), 22, 22, (5, 5), groups=22, pads=[2] * 4)
    t.output(t.op("Clip", clipped, t.constant(0.0), t.constant(1.5)))
    t.output(conv(t, x, 22, 22, (3, 3), groups=22, strides=[2, 2], pads=[0, 0, 1, 1]))
    t.output(conv(t, t.input(1, 3, 7, 7), 3, 3, (3, 3), groups=3, dilations=[2, 2], pads=[2] * 4))
    t.output(conv(t, t.input(1, 40, 8, 7), 40, 40, (3, 3), groups=10, pads=[1] * 4))
    t.output(conv(t, t.input(1, 6, 4, 5, 6), 6, 12, (3, 3, 3), groups=6, pads=[1] * 6))
    return t


def transposed_convolutions():
    t = Text()
    for shape, weight, attributes in [
        ((2, 7, 5, 6), (7, 19, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        ((1, 20, 1, 1), (20, 9, 4, 4), {}),
        ((1, 6, 4, 3), (6, 3, 3, 2), {"strides": [2, 3], "output_padding": [1, 2], "group": 2}),
        ((1, 9, 13), (9, 5, 7), {"strides": [3], "pads": [2, 1]}),
        ((1, 4, 2, 3, 3), (4, 5, 2, 3, 3), {"strides": [2, 2, 2]}),
    ]:
        bias = t.weight(weight[1] * attributes.get("group", 1))
        y = t.op("ConvTranspose", t.input(*shape), t.weight(*weight), bias, **attributes)
        t.output(t.op("Relu", y))
    return t


def products():
    t = Text()
    t.output(t.op("Add", t.op("MatMul", t.input(3, 11, 67), t.weight(67, 83)), t.weight(83)))
    t.output(t.op("MatMul", t.input(1, 1), t.weight(1, 1)))
    t.output(t.op("Gemm", t.input(1, 70), t.weight(131, 70), t.weight(131), transB=1))
    t.output(t.op("Gemm", t.input(19, 7), t.weight(19, 13), t.weight(7, 1), alpha=0.5, transA=1))
    t.output(t.op("MatMul", t.input(2, 3, 13, 21), t.input(2, 3, 21, 35)))
    t.output(t.op("MatMul", t.input(2, 1, 5, 9), t.input(3, 9, 17)))
    t.output(t.op("Gemm", t.input(9, 37), t.input(41, 37), transB=1))
    t.output(t.op("MatMul", t.weight(6, 10), t.input(2, 10, 7)))
    return t


def pools():
    t = Text(opset=19)
    x, window = t.input(2, 21, 11, 29), {"kernel_shape": [3, 3], "pads": [1] * 4}
    t.output(t.op("MaxPool", x, strides=[2, 2], **window))
    t.output(t.op("MaxPool", x, kernel_shape=[2, 4], strides=[2, 3], ceil_mode=1))
    t.output(t.op("AveragePool", x, **window))
    t.output(t.op("AveragePool", x, strides=[2, 3], count_include_pad=1, **window))
    t.output(t.op("MaxPool", t.input(1, 5, 4, 6, 7), kernel_shape=[3, 3, 3], pads=[1] * 6))
    column = t.op("MaxPool", x, kernel_shape=[1, 29])
    t.output(column, t.op("Mul", column, t.weight(21, 1, 1)))
    t.output(t.op("GlobalAveragePool", t.op("Relu", t.op("MaxPool", x, **window))))
    return t


def spelled_layer_norm(t, x, width):
    axes = t.constant([-1])
    centred = t.op("Sub", x, t.op("ReduceMean", x, axes))
    variance = t.op("ReduceMean", t.op("Pow", centred, t.constant(2.0)), axes)
    unit = t.op("Div", centred, t.op("Sqrt", t.op("Add", variance, t.constant(1e-5))))
    return t.op("Add", t.op("Mul", unit, t.weight(width)), t.weight(width))


def spelled_gelu(t, x):
    gate = t.op("Add", t.op("Erf", t.op("Div", x, t.constant(math.sqrt(2)))), t.constant(1.0))
    return t.op("Mul", t.op("Mul", x, gate), t.constant(0.5))


def rows():
    t = Text(opset=20)
    for width in (1, 7, 65, 131):
        t.output(t.op("Softmax", t.input(3, 23, width, scale=30)))
    t.output(spelled_layer_norm(t, t.op("Add", t.input(2, 37, 77), t.input(37, 1)), 77))
    t.output(t.op("LayerNormalization", t.input(5, 33), t.weight(33), t.weight(33)))
    t.output(spelled_gelu(t, t.input(4099, scale=3)))
    t.output(t.op("Gelu", t.input(3, 19, scale=3)))
    t.output(t.op("Gelu", t.input(3, 19, scale=3), approximate="tanh"))
    t.output(t.op("Sub", t.weight(5, 1, 1), t.op("LeakyRelu", t.input(2, 5, 3, 7), alpha=0.1)))
    t.output(t.op("Relu", t.op("Concat", t.input(5, 3), t.input(5, 37), axis=1)))
    return t


def attention():
    t = Text()
    for batch, tokens, heads, size, scale_first in ((2, 37, 3, 20, False), (1, 5, 1, 32, True)):

        def split(*order, batch=batch, tokens=tokens, heads=heads, size=size):
            shape = t.constant([batch, tokens, heads, size])
            x = t.op("Reshape", t.input(batch, tokens, heads * size), shape)
            return t.op("Transpose", x, perm=list(order))

        query, key, value = split(0, 2, 1, 3), split(0, 2, 3, 1), split(0, 2, 1, 3)
        if scale_first:
            query, key = (t.op("Mul", x, t.constant(size**-0.25)) for x in (query, key))
        scores = t.op("MatMul", query, key)
        if not scale_first:
            scores = t.op("Div", scores, t.constant(size**0.5))
            scores = t.op("Add", scores, t.input(batch, 1, 1, tokens, scale=3))
        context = t.op("MatMul", t.op("Softmax", scores), value)
        merged = t.op("Transpose", context, perm=[0, 2, 1, 3])
        t.output(t.op("Reshape", merged, t.constant([batch, tokens, -1])))
    keys = t.op("Transpose", t.input(4, 50, 16), perm=[0, 2, 1])
    scores = t.op("Add", t.op("MatMul", t.input(4, 3, 16), keys), t.weight(3, 50))
    t.output(t.op("MatMul", t.op("Softmax", scores), t.input(4, 50, 9)))
    return t


def one_operator_attention():
    t = Text(opset=23)
    flat = [t.input(2, 19, 48) for _ in range(3)]
    t.output(t.op("Attention", *flat, q_num_heads=3, kv_num_heads=3, is_causal=1))
    split = [t.input(1, 2, tokens, 8) for tokens in (5, 21, 21)]
    t.output(t.op("Attention", *split, t.input(5, 21), scale=0.3))
    return t


def merges():
    t = Text()
    x = t.input(2, 13, 40)
    for activation in ("Relu", "Tanh", "HardSwish"):
        t.output(t.op(activation, t.op("Add", t.op("MatMul", x, t.weight(40, 70)), t.weight(70))))
    x = t.input(1, 32, 14, 15)
    parts = [
        t.op("Relu", conv(t, x, 32, 19, (1, 1))),
        x,
        conv(t, x, 32, 33, (3, 3), pads=[1] * 4),
        t.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        t.op("Sigmoid", x),
    ]
    t.output(t.op("Mul", t.op("Concat", *parts, axis=1), t.weight(148, 1, 1)))
    return t


def masked_attention():
    """With a causal mask that selects, and PyTorch's guard for a query that sees no key."""
    t = Text()
    visible = np.tri(21, k=-1, dtype=bool)
    for fill in (-1e9, -np.inf):
        keys = t.op("Transpose", t.input(3, 21, 8), perm=[0, 2, 1])
        scores = t.op("Mul", t.op("MatMul", t.input(3, 21, 8), keys), t.constant(0.3))
        weights = t.op("Softmax", t.op("Where", t.constant(visible), scores, t.constant(fill)))
        if fill == -np.inf:
            weights = t.op("Where", t.op("IsNaN", weights), t.constant(0.0), weights)
        t.output(t.op("MatMul", weights, t.input(3, 21, 8)))
    return t
