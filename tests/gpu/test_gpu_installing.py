"""Where NVIDIA's libraries are looked for, which versions will do, and `install` on a GPU."""

import functools
import os
import subprocess
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement

import collage
from collage.errors import UnavailableError
from collage.runtime.cuda import api as cuda_api
from collage.runtime.cuda.memory import Memory
from collage.runtime.externals import cudnn_graph
from collage.targets.cuda import nvcc


@pytest.mark.parametrize("where", ["CUDA_HOME", "CUDA_PATH", "cuda", "cuda-13.1"])
def test_a_toolkit_needs_no_wheels(where, tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda_api, "_USUAL_TOOLKITS", tmp_path)
    toolkit, soname = tmp_path / where, f"libfor{where}.so.13"
    for folder in ("lib64", "bin"):
        (toolkit / folder).mkdir(parents=True)
    with pytest.raises(UnavailableError, match=r"is not installed.*CUDA_HOME"):
        cuda_api.open_library(soname, "It")
    if where.isupper():
        monkeypatch.setenv(where, str(toolkit))
    (toolkit / "lib64" / soname).touch()
    with pytest.raises(UnavailableError, match="does not load"):
        cuda_api.open_library(soname, "It")
    command = ["cc", "-shared", "-xc", "-", "-o", toolkit / "lib64" / soname]
    subprocess.run(command, input=b"int answer() { return 13; }", check=True)
    assert cuda_api.open_library(soname, "It").answer() == 13

    (toolkit / "bin" / "nvcc").touch(0o755)
    monkeypatch.setattr(nvcc, "wheel_files", lambda pattern: [])
    monkeypatch.setenv("PATH", "")
    assert nvcc.path() == str(toolkit / "bin" / "nvcc")


@pytest.mark.standins
def test_cudnns_frontend_is_told_its_runtime_and_may_not_be_too_old():
    cudnn = cudnn_graph.library()
    assert os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"] == "libcudart.so.13"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "backend_version", lambda: 91900)
        assert cudnn_graph.library.__wrapped__() is cudnn
        patch.setattr(cudnn, "backend_version", lambda: 91801)
        with pytest.raises(UnavailableError, match=r"older than 9\.19"):
            cudnn_graph.library.__wrapped__()


@pytest.mark.standins
def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(UnavailableError, match="There is no GPU 9"):
        cuda_api.gpu(9)


def test_the_extras_admit_the_oldest_pytorch_and_the_cudnn_that_it_pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lines = (line for extra in project["optional-dependencies"].values() for line in extra)
    allowed = {r.name: r.specifier for r in map(Requirement, lines)}
    assert "2.11.0" in allowed["torch"] and "9.19.0.56" in allowed["nvidia-cudnn-cu13"]


CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
X = np.arange(6, dtype="f").reshape(2, 3)


@functools.cache
def saved(folder):
    """A model, with a module for each target."""
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (float[2,3] x) => (float[2,3] twice, float[2,3] square) {
            twice = Add(x, x)  square = Mul(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), model := folder / "m.onnx")
    for target in ("cpu", "cuda"):
        module = collage.optimize(model, backends="tvm", target=target, search="op", race=False)
        module.save(folder / f"{target}.collage")
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sessions")


@pytest.mark.standins
@pytest.mark.slow
def test_a_session_is_served_only_on_the_device_that_it_asks_for(folder):
    import onnxruntime as ort
    import standin
    from gpu_support import counts

    def served(modules, providers, options=None):
        with warnings.catch_warnings(record=True) as seen, collage.install(folder / modules):
            warnings.simplefilter("always")
            session = ort.InferenceSession(model, None, providers, options)
        np.testing.assert_array_equal(session.run(["twice"], {"x": X})[0], 2 * X)
        if not hasattr(session, "module"):
            return next(str(each.message) for each in seen if "is not used" in str(each.message))
        return session.module.target, session.get_provider_options().get(CUDA, {}).get("device_id")

    model = saved(folder)
    assert served("", [CUDA, CPU]) == ("cuda", "0")
    assert served("", None) == served("", [CPU, CUDA]) == ("cpu", None)
    assert "for the target cuda, and the session asks for CPU" in served("cuda.collage", [CPU])
    assert "for the target cpu, and the session asks for CUDA" in served("cpu.collage", [CUDA])
    assert "no GPU 1" in served("cuda.collage", [(CUDA, {"device_id": 1})])
    assert "'next_year'" in served("cuda.collage", [(CUDA, {"next_year": 1})])
    standin.put("more GPUs", 1)
    try:
        before = counts("uses of GPU 1")
        assert served("", [CUDA], [{"device_id": "1"}]) == ("cuda", "1")
        assert counts("uses of GPU 1") > before
        own = collage.InferenceSession(
            folder / "cuda.collage", providers=[(CUDA, {"device_id": 1})]
        )
        assert own.get_input_memory_infos()[0].device_id == 1
    finally:
        standin.put("more GPUs", 0)

    with collage.install(folder) as installed, pytest.warns(UserWarning, match="another device"):
        session = ort.InferenceSession(model, providers=[CUDA, CPU])
        session.set_providers([CPU])
    assert session.get_providers() == [CPU]
    np.testing.assert_array_equal(session.run(["square"], {"x": X})[0], X * X)
    assert installed.stats["m.onnx"]["fallback_calls"] == 1


@pytest.mark.standins
@pytest.mark.slow
def test_a_session_takes_and_gives_values_on_the_gpu(folder, tmp_path):
    import onnxruntime as ort
    from gpu_support import counts

    def on_gpu(array):
        return ort.OrtValue.from_dlpack(memory.tensor(memory.upload(array), array.shape, "float32"))

    def read(value):
        assert value.device_name() == "cuda"
        return Memory().download(memory.tensor(value.data_ptr(), value.shape(), "float32"))

    model, memory = saved(folder), Memory()
    with collage.install(folder):
        session = ort.InferenceSession(model, providers=[CUDA])
    x, mine, binding = on_gpu(X), on_gpu(0 * X), ort.IOBinding(session)
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("twice", "cuda", 0, np.float32, X.shape, mine.data_ptr())
    binding.bind_output("square", "cuda")
    binding.synchronize_inputs()  # the uploads are still in their queue
    before = counts("host copies")
    session.run_with_iobinding(binding)
    assert counts("host copies") == before
    twice, square = binding.get_outputs()
    assert twice.data_ptr() == mine.data_ptr()
    np.testing.assert_array_equal([read(mine), read(square)], [2 * X, X * X])
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [2 * X, X * X])

    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X + 1)
    binding.bind_output("twice", "cuda")
    binding.bind_output("square")
    session.run_with_iobinding(binding)
    again, on_host = binding.get_outputs()
    np.testing.assert_array_equal([read(again), on_host.numpy()], [2 * X + 2, (X + 1) ** 2])
    np.testing.assert_array_equal(session.run(["twice"], {"x": square})[0], 2 * X * X)
    binding.bind_output("square", "cuda", 1)
    with pytest.raises(collage.InputError, match="bound to GPU 1"):
        session.run_with_iobinding(binding)

    with collage.install(folder, record=tmp_path):
        own = [(CUDA, {"user_compute_stream": str(memory.stream)})]
        session = ort.InferenceSession(model, providers=own)
    (result,) = session.run_with_ort_values(["twice"], {"x": on_gpu(X + 5)})  # in its order
    np.testing.assert_array_equal(result.numpy(), 2 * X + 10)
    np.testing.assert_array_equal(np.load(next(tmp_path.glob("*/*.npz")))["x"], X + 5)
