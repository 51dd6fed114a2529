"""BERT-base (Devlin et al.), with layer normalization and GELU spelled out as before opset 17."""

import math

import numpy as np
import onnx

from collage.optimizer.workloads.net import Net, Value

_TOKENS, _WIDTH, _HEADS, _LAYERS, _VOCABULARY = 128, 768, 12, 12, 30522


def bert(net: Net) -> None:
    ids, mask, types = (
        net.input(name, _TOKENS, element=onnx.TensorProto.INT64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    mask = net.op(
        "Cast", net.op("Unsqueeze", mask, net.constant([1, 2])), to=onnx.TensorProto.FLOAT
    )
    lowest = net.constant(float(np.finfo(np.float32).min))
    mask = net.op("Mul", net.op("Sub", net.constant(1.0), mask), lowest)
    net.scope = "/embeddings"
    words, kinds, places = (
        net.op("Gather", net.weight(size, _WIDTH, spread=1.0), index, channels=_WIDTH)
        for size, index in ((_VOCABULARY, ids), (2, types), (512, net.constant([range(_TOKENS)])))
    )
    x = _layer_norm(net, net.op("Add", net.op("Add", words, kinds), places))
    for layer in range(_LAYERS):
        net.scope = f"/layer.{layer}/attention"
        x = _layer_norm(net, net.op("Add", _linear(net, _attend(net, x, mask), _WIDTH), x))
        net.scope = f"/layer.{layer}/feed_forward"
        hidden = _gelu(net, _linear(net, x, 4 * _WIDTH))
        x = _layer_norm(net, net.op("Add", _linear(net, hidden, _WIDTH), x))
    net.scope = "/pooler"
    pooled = net.op("Tanh", net.dense(net.op("Gather", x, net.constant(0), axis=1), _WIDTH))
    net.output("last_hidden_state", x, _TOKENS, _WIDTH)
    net.output("pooler_output", pooled, _WIDTH)


def _linear(net: Net, x: Value, channels: int) -> Value:
    weight = net.weight(x.channels, channels, spread=math.sqrt(1 / x.channels))
    return net.op(
        "Add", net.weight(channels, spread=0.05), net.op("MatMul", x, weight, channels=channels)
    )


def _attend(net: Net, x: Value, mask: Value) -> Value:
    def heads(*order: int) -> Value:
        shape = net.constant([net.batch, _TOKENS, _HEADS, -1])
        return net.op("Transpose", net.op("Reshape", _linear(net, x, _WIDTH), shape), perm=order)

    query, key, value = heads(0, 2, 1, 3), heads(0, 2, 3, 1), heads(0, 2, 1, 3)
    scores = net.op("Div", net.op("MatMul", query, key), net.constant(math.sqrt(_WIDTH // _HEADS)))
    context = net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask), axis=-1), value)
    merged = net.op("Transpose", context, perm=(0, 2, 1, 3))
    return net.op("Reshape", merged, net.constant([net.batch, _TOKENS, _WIDTH]), channels=_WIDTH)


def _layer_norm(net: Net, x: Value) -> Value:
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, net.constant(2.0)), axes=[-1])
    scaled = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, net.constant(1e-12))))
    scaled = net.op("Mul", scaled, net.weight(x.channels, spread=0.05, mean=1.0))
    return net.op("Add", scaled, net.weight(x.channels, spread=0.05))


def _gelu(net: Net, x: Value) -> Value:
    gate = net.op("Erf", net.op("Div", x, net.constant(math.sqrt(2))))
    return net.op(
        "Mul", net.op("Mul", x, net.op("Add", gate, net.constant(1.0))), net.constant(0.5)
    )
