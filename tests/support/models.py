"""Small models, and their answers from ONNX Runtime."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import collage

ort = pytest.importorskip("onnxruntime")


class Text:
    """Builds a model in ONNX's text format, with seeded weights and inputs."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.lines, self.weights, self.inputs, self.outputs = [], {}, {}, []

    def input(self, *shape, scale=1.0):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (self.rng.standard_normal(shape) * scale).astype(np.float32)
        return name

    def weight(self, *shape):
        return self.constant((self.rng.standard_normal(shape) * 0.3).astype(np.float32))

    def constant(self, value):
        array, name = np.asarray(value), f"w{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def op(self, kind, *operands, **attributes):
        name = f"v{len(self.lines)}"
        settings = ", ".join(f"{key}={value!r}" for key, value in attributes.items())
        settings = f"<{settings}>".replace("'", '"') if settings else ""
        self.lines.append(f"{name} = {kind}{settings}({', '.join(operands)})")
        return name

    def output(self, *names):
        self.outputs += names

    def model(self):
        inputs = ", ".join(f"float{list(a.shape)} {n}" for n, a in self.inputs.items())
        body = f"g ({inputs}) => ({', '.join(self.outputs)}) {{ {' '.join(self.lines)} }}"
        return onnx.shape_inference.infer_shapes(parse(body, self.opset, **self.weights))


def parse(text, opset=18, **weights):
    """Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def small_network(seed=0):
    text = """g (float[1,8,9,9] x) => (float[1,5] y) {
        conv = Conv<pads=[1,1,1,1]>(x, w, b)  relu = Relu(conv)  sine = Asinh(relu)
        pool = GlobalAveragePool(sine)  flat = Flatten(pool)  y = MatMul(flat, v) }"""
    shapes = {"w": (6, 8, 3, 3), "b": (6,), "v": (6, 5)}
    weights = {name: normal(*shape, seed=seed) * 0.2 for name, shape in shapes.items()}
    return parse(text, **weights), {"x": normal(1, 8, 9, 9)}


def expected(model, inputs):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, array in want.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), name
        if array.dtype.kind == "f":
            scale = np.abs(array[np.isfinite(array)]).max(initial=0)
            np.testing.assert_allclose(got[name], array, rtol=0, atol=1e-4 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], array, err_msg=name)


def optimized(model, data, **options):
    """A module that has been seen to give ONNX Runtime's answers on `data`."""
    module = collage.optimize(model, **({"target": "cpu", "search": "op"} | options))
    assert_same(module.run(data), expected(model, data))
    return module


def placed(module):
    return {node: g["backend"] for g in module.report["groups"] for node in g["nodes"]}


def failures(module):
    """Candidates that were built and turned out wrong or broken, as opposed to refused."""
    return [row for row in module.report["rejected"] if "variant" in row]


def python(*arguments, cwd=None, env=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
        timeout=1200,
    )
