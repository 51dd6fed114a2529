"""The `onnx.backend` adapter."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import normal, parse, placed

import collage
from collage.adapters import onnx_backend

QUICK = {"backends": "tvm", "search": "op", "threads": 1}
ENGINE = QUICK | {"backends": "onnxruntime"}


def reshaping():
    return parse("""g (float[n,6] x, int64[2] shape) => (float[A,B] y, float[n,6] z) {
        z = Neg(x)  y = Reshape(z, shape) }""")


def test_each_shape_and_setting_gets_a_module_of_its_own():
    prepared, modules = onnx_backend.prepare(reshaping(), **QUICK), []
    for seed, (rows, shape) in enumerate([(2, [3, 4]), (2, [4, 3]), (4, [3, -1]), (2, [3, 4])]):
        inputs = [normal(rows, 6, seed=seed), np.array(shape)]
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], -inputs[0].reshape(shape), strict=True)
        np.testing.assert_array_equal(outputs["z"], -inputs[0], strict=True)
        modules.append(prepared.module(inputs))
    assert modules[3] is modules[0] and len(set(modules)) == 3
    assert modules[0].stats["calls"] == 2
    assert set(placed(modules[0]).values()) == {"tvm"}


def test_without_specializing_one_module_serves_every_setting():
    prepared = onnx_backend.prepare(reshaping(), specialize=False, **ENGINE)
    calls = [{"x": normal(2, 6), "shape": np.array(shape)} for shape in ([3, 4], [12, 1])]
    assert [prepared.run(call).y.shape for call in calls] == [(3, 4), (12, 1)]
    assert prepared.module(calls[0]) is prepared.module(calls[1])


def test_data_whose_shape_alone_decides_a_size_is_not_built_in():
    model = parse(
        "g (float[2,3] x, float[6] z) => (float[2,3] y) { s = Shape(x)  y = Reshape(z, s) }"
    )
    module = onnx_backend.prepare(model, **QUICK).module([normal(2, 3), normal(6)])
    assert [spec.name for spec in module.inputs] == ["x", "z"]


def test_an_input_with_a_default_may_be_given():
    model = parse("g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }", w=normal(3))
    prepared, x = onnx_backend.prepare(model, **QUICK), normal(3, seed=1)
    np.testing.assert_array_equal(prepared.run(x).y, x + normal(3))
    np.testing.assert_array_equal(prepared.run({"x": x, "w": x}).y, x + x)


def test_one_node_runs_in_the_opset_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1), normal(2, 3, 4)
    (new,) = onnx_backend.run_node(node, [x], **QUICK)
    (old,) = onnx_backend.run_node(node, [x], opset_version=11, **QUICK)
    np.testing.assert_allclose(new.sum(1), 1, 1e-5)
    np.testing.assert_allclose(old.sum((1, 2)), 1, 1e-5)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4"])
def test_types_that_numpy_lacks_pass_in_and_out(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    kind = onnx.TensorProto.DataType.Name(element).lower()
    text = f"""g ({kind}[5] x) => ({kind}[5] y) {{
        wide = Cast<to=1>(x)  turned = Neg(wide)  y = Cast<to={element}>(turned) }}"""
    numbers = np.array([-7, -1, 2, 3, 6], np.float32)
    (y,) = onnx_backend.run_model(parse(text, opset=21), [numbers.astype(dtype)], **ENGINE)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype(np.float32), -numbers)


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
    with pytest.raises(collage.OptionError, match="'CPU' or 'CUDA', not 'TPU'"):
        onnx_backend.prepare(reshaping(), "TPU")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([normal(2, 6)], "takes 2 inputs, not 1"),
        ({"x": normal(2, 6), "size": 1}, "Pass these: x, shape"),
        ([normal(2, 6), np.array([3, 4], np.int32)], "'shape' is int32, but the model takes int64"),
    ],
)
def test_wrong_inputs_are_explained(inputs, message):
    with pytest.raises(collage.InputError, match=message):
        onnx_backend.run_model(reshaping(), inputs, **QUICK)


def test_wrong_options_are_refused_before_any_call():
    with pytest.raises(collage.OptionError, match="Unknown option 'thread'"):
        onnx_backend.prepare(reshaping(), thread=1)
    with pytest.raises(collage.OptionError, match="decide 'target'"):
        onnx_backend.prepare(reshaping(), target="cpu")
