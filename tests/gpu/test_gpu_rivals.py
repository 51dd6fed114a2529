"""Each rival runs as its own documentation recommends, and only if its answers are right."""

import types

import numpy as np
import onnx
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime
from gpu_support import minilm

from collage.backends.shared.onnx_precision import EXACT, MIXED_PRECISION
from collage.errors import CollageError
from collage.optimizer import workloads
from collage.optimizer.frontend.job import prepare
from collage.optimizer.rivals import gpu_peers
from collage.runtime.compare import Tolerance, compare
from collage.settings.options import Options
from scripts.gpu import cases as gpu_cases
from scripts.gpu.cases import Sketch


def block(s):
    x = s.op("Conv", s.x(1, 4, 5, 6), s.w(8, 4, 3, 3), s.w(8), pads=[1] * 4)
    x = s.op("Add", x, s.op("Conv", s.op("Sigmoid", x), s.w(8, 8, 1, 1)))
    x = s.op("Split", s.op("Reshape", x, s.constant([8, 30])), s.constant([3, 5]), outputs=2)
    s.op("MatMul", s.op("Softmax", x), s.w(30, 3))


def cancelling(s):
    """Its sum loses the product if it is rounded to 16 bits."""
    large = s.constant(4096.0)
    s.op("Sub", s.op("Add", s.op("MatMul", s.x(3, 4), s.w(4, 5)), large), large)


def saved(folder, *draws):
    sketch = Sketch()
    for draw in draws:
        draw(sketch)
    onnx.save(sketch.model(), path := folder / "m.onnx")
    return path, prepare(path, Options()).samples


def assert_right(run, path, samples, rtol):
    for sample in samples:
        verdict = compare(run(sample), gpu_peers._reference(path, sample), Tolerance(rtol))
        assert verdict.errors and not verdict.fault


def test_a_16_bit_rival_stays_narrow_between_its_products(tmp_path):
    path, (sample, _) = saved(tmp_path, block)

    def casts(between):
        model = gpu_peers._model(path, "fp16", sample, between)
        onnx.checker.check_model(model, full_check=True)
        weights = {tensor.name for tensor in model.graph.initializer}
        return sum(n.op_type == "Cast" and n.input[0] not in weights for n in model.graph.node)

    assert casts(MIXED_PRECISION) == 3  # its input and its two outputs
    assert casts(EXACT) == 6


@pytest.mark.standins
def test_tensorrt_keeps_its_auxiliary_streams_and_is_widened_only_if_wrong(tmp_path):
    import standin

    path, samples = saved(tmp_path, block)
    standin.put("most auxiliary streams", 0)
    run, words = gpu_peers.start("tensorrt", path, "fp16", samples[0])
    assert words.startswith("fp16 throughout") and standin.count("most auxiliary streams") == -1
    assert_right(run, path, samples, 1e-2)

    path, samples = saved(tmp_path, cancelling)
    run, words = gpu_peers.start("tensorrt", path, "fp16", samples[0])
    assert words.startswith("fp16 products")
    assert_right(run, path, samples, 1e-2)
    with pytest.raises(CollageError, match=r"none of its settings.*wrong values"):
        gpu_peers.start("tensorrt", path, "fp16", samples[0], rtol=1e-9)


@pytest.fixture
def cuda_provider(monkeypatch):
    """ONNX Runtime on the CPU, which like its CUDA provider replays only what was bound first."""
    sessions = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **others):
            self.settings = providers[0][1] if isinstance(providers[0], tuple) else {}
            if self.settings.get("enable_cuda_graph") == "1" and b"Softmax" in model:
                raise RuntimeError("all nodes have not been partitioned to the CUDA provider")
            super().__init__(model, options, providers=["CPUExecutionProvider"], **others)
            self.bindings = []
            sessions.append(self)

        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def run_with_iobinding(self, binding):
            self.bindings.append(binding)
            super().run_with_iobinding(self.bindings[0])

    def place(array, device_type):
        assert device_type == "cuda"
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)

    library = types.SimpleNamespace(**vars(onnxruntime))
    library.InferenceSession, library.preload_dlls = Session, lambda: None
    library.OrtValue = type("OrtValue", (), {"ortvalue_from_numpy": place})
    library.get_available_providers = lambda: ["CUDAExecutionProvider"]
    monkeypatch.setattr(gpu_peers.ort, "library", lambda: library)
    return lambda: [session for session in sessions if session.settings][-1]


@pytest.mark.parametrize(("draw", "graph"), [(gpu_cases.mixed, True), (block, False)])
def test_onnx_runtime_has_io_binding_and_if_it_can_a_graph(cuda_provider, tmp_path, draw, graph):
    path, samples = saved(tmp_path, draw)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=200)
    run, words = gpu_peers.start("onnxruntime", path, "fp32", samples[0])
    assert words == "fp32, I/O binding" + ", CUDA graph" * graph
    assert_right(run, path, samples, 1e-5)
    session = cuda_provider()
    assert session.bindings and session.settings["use_tf32"] == "0"
    assert session.settings["enable_cuda_graph"] == str(int(graph))


@pytest.fixture
def torch_peer(monkeypatch):
    """PyTorch on the CPU. Its compiler traces the model whole, and then runs the trace."""
    torch = pytest.importorskip("torch")
    from collage.optimizer.rivals import torch_peer

    def trace(network, mode, **settings):
        assert mode == "max-autotune"
        return compile_model(network, backend=record, **settings)

    def record(graph, _):
        torch_peer.traced = graph.code
        return graph

    compile_model = torch.compile
    monkeypatch.setattr(torch, "compile", trace)
    monkeypatch.setattr(torch_peer, "traced", "", raising=False)
    monkeypatch.setattr(torch_peer, "DEVICE", "cpu")
    monkeypatch.setattr(torch_peer, "require_cuda", lambda: None)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    yield torch_peer
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


def others(s):
    x, c = s.x(2, 4, 7, 9), s.constant
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [0, 0, 1, 1]}
    s.op("MaxPool", x, **window)
    s.op("AveragePool", x, **window)
    s.op("Slice", x, c([1, -5]), c([2**62, -1]), c([1, 3]), c([2, 1]))
    s.op("Pad", x, c([0, 0, 1, 2, 0, 1, 0, 3]), c(0.5))
    s.op("Concat", s.op("HardSigmoid", x), s.op("HardSwish", x), axis=1)
    s.op("LayerNormalization", x, s.w(7, 9), axis=2)
    s.op("ReduceSum", s.op("Pow", x, c(2.0)), c([1, -1]), keepdims=0)
    s.op("Gather", x, c(-1), axis=2)
    s.op("Gather", x, c([[0, -1]]), axis=1)
    s.op("Div", s.op("Cast", s.op("Mul", x, c(9.0)), to=onnx.TensorProto.INT64), c(-2))


@pytest.mark.slow
def test_pytorch_is_compiled_whole_and_gives_the_references_answers(torch_peer, tmp_path):
    kinds = "odd_convolutions transposed_convolutions activations layers products attention"
    path, samples = saved(tmp_path, block, others, *(getattr(gpu_cases, k) for k in kinds.split()))
    run, words = gpu_peers.start("torch", path, "fp32", samples[0])
    assert words == "fp32, max-autotune"
    assert torch_peer.traced.count("scaled_dot_product_attention(") == 2
    assert not torch_peer.torch.backends.cudnn.allow_tf32
    assert_right(run, path, samples, 1e-5)

    for draw, expected in ((block, "bf16 throughout"), (cancelling, "tf32")):
        path, samples = saved(tmp_path, draw)
        run, words = gpu_peers.start("torch", path, "bf16", samples[0])
        assert words.startswith(expected)
        assert_right(run, path, samples, 8e-2)

    path, samples = saved(tmp_path, lambda s: s.op("Softsign", s.x(3)))
    with pytest.raises(CollageError, match="no PyTorch form of Softsign"):
        gpu_peers.start("torch", path, "fp32", samples[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.ALL, "minilm"])
def test_pytorch_has_every_workload(torch_peer, name):
    """On tensors that have shapes and no data."""
    dims = {"batch_size": 1, "sequence_length": 16} if name == "minilm" else None
    source = minilm() if name == "minilm" else workloads.PREFIX + name
    model, torch = prepare(source, Options.parse(dims=dims)).model, torch_peer.torch
    network = torch_peer.Network(model, torch.float16).to("meta")
    specs = map(model.spec, model.inputs)
    inputs = [torch.from_numpy(np.zeros(spec.dims, spec.dtype)).to("meta") for spec in specs]
    assert [y.shape for y in network(*inputs)] == [model.spec(n).dims for n in model.outputs]
