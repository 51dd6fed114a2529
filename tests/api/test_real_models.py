"""Whole published models: optimized, saved, and run in a new process."""

import math

import numpy as np
import onnx
import pytest
from models import assert_same, expected, failures, normal, python

import collage
from collage.optimizer import workloads

pytestmark = pytest.mark.shipped_defaults


def check_saved(model, inputs, folder, **options):
    module = collage.optimize(model, target="cpu", search="op", **options)
    assert failures(module) == []
    module.save(folder / "m.collage")
    np.savez(folder / "x.npz", **inputs)
    done = python(
        "-m", "collage", "run", "m.collage", "--inputs", "x.npz", "-o", "y.npz", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    assert_same(dict(np.load(folder / "y.npz")), expected(model, inputs))
    return module


@pytest.mark.slow
def test_minilm_as_published(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    mask = (np.arange(128) < 93).astype(np.int64)[None]
    ids = np.random.default_rng(0).integers(30522, size=(1, 128)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sizes = {"batch_size": 1, "sequence_length": 128}
    module = check_saved(path, inputs, tmp_path, dims=sizes, backends="tvm-tiled")
    assert module.report["groups"][-1]["backend"] == "tvm-tiled"
    with pytest.raises(collage.InputError, match="table of 30522 entries"):
        module.run(inputs | {"input_ids": ids + 30522})


@pytest.mark.slow
def test_resnet50(tmp_path):
    inputs = {"input": normal(1, 3, 224, 224)}
    check_saved(workloads.build("resnet50"), inputs, tmp_path, backends="tvm-tiled,onnxruntime")


# Millions of parameters, as published.
PARAMETERS = {
    "bert": 109.5,
    "dcgan": 3.6,
    "gcn": 0.023,
    "mobilenetv2": 3.5,
    "nasnet-a": 5.3,
    "resnet3d-50": 47.0,
    "resnet50": 25.5,
    "resnext50": 25.0,
}


@pytest.mark.parametrize("name", workloads.ALL)
@pytest.mark.slow
def test_a_workload_has_its_published_size_and_well_scaled_weights(name):
    model = workloads.build(f"{name}@2")
    onnx.checker.check_model(model, full_check=True)
    millions = sum(math.prod(t.dims) for t in model.graph.initializer) / 1e6
    assert round(millions, 1 if millions > 1 else 3) == PARAMETERS[name]
    inputs = {}
    for value in model.graph.input:
        data = normal(*(dim.dim_value for dim in value.type.tensor_type.shape.dim))
        is_float = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        inputs[value.name] = data if is_float else (data > -1).astype(np.int64)
        if value.name in ("sources", "targets"):
            inputs[value.name] = np.argsort(normal(len(data), seed=len(inputs))) % 5416
    for output in expected(model, inputs).values():
        assert 0.05 < output.std() < 50
        assert np.abs(output[0] - output[1]).max() > 1e-3 * np.abs(output).max()


def test_workloads_are_seeded():
    assert workloads.build("dcgan") == workloads.build("dcgan")
