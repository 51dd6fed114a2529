"""Every region of the cases and the workloads, through NVIDIA's real parser and builder."""

import importlib.util

import onnx
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import minilm

from collage.backends.tensorrt.spelling import spell_out
from collage.optimizer import workloads
from collage.workers.scratch import local_worker
from scripts.gpu.cases import CASES, Sketch, long_kernels

if importlib.util.find_spec("tensorrt_rtx_bindings") is None:
    pytest.skip("TensorRT-RTX is not installed", allow_module_level=True)

DISTINCT = {(c.sketch, c.precision if c.tensorrt else "", c.dtype): c for c in CASES}.values()


def job(name, *arguments):
    return getattr(importlib.import_module("real_tensorrt"), name)(*arguments)


@pytest.fixture(scope="module")
def ask():
    with local_worker() as worker:
        yield lambda *question: worker.call(job, *question, timeout=600)


def assert_builds(ask, model, lacks=(), variants=None, **settings):
    refused, failures, built = ask("build_regions", model, settings, variants)
    assert set(refused) == set(lacks) and not failures and built
    return built


@pytest.mark.slow
@pytest.mark.parametrize("case", DISTINCT, ids=lambda case: case.name)
def test_each_region_of_a_case_builds(ask, case):
    lacks = ["DynamicQuantizeLinear", "ScatterElements"] if case.sketch is long_kernels else []
    assert_builds(ask, case.model(), lacks, precision=case.precision, dims=case.dims)


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.ALL)
def test_each_region_of_a_workload_builds(ask, name):
    """TensorRT has no scatter that adds, in any spelling, so the GCN's go to other backends."""
    assert_builds(ask, workloads.PREFIX + name, ["ScatterElements"] if name == "gcn" else [])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("resnet50", "fp16"), ("dcgan", "bf16")])
def test_each_region_of_a_workload_builds_with_narrow_edges(ask, name, precision):
    edges = [f"{precision} edges"]
    assert_builds(ask, workloads.PREFIX + name, variants=edges, precision=precision)


@pytest.mark.slow
def test_each_region_of_minilm_builds_over_ranges(ask):
    dims = {"batch_size": "1..4", "sequence_length": "1..64"}
    variants = {"fp16", "fp16 edges", "fp16 sums"}
    built = assert_builds(ask, minilm(), variants=variants, precision="fp16", dims=dims)
    assert set(built) == variants


def old_slice():
    text = '<ir_version: 4, opset_import: ["": 9]> g (float[4, 3] x) => (float[2, 3] y)'
    return onnx.parser.parse_model(text + "{ y = Slice <starts = [1], ends = [3]> (x) }")


def sketched(draw):
    draw(sketch := Sketch())
    return sketch.model()


def unread_moments():
    model = sketched(lambda s: s.op("LayerNormalization", s.x(3, 4), s.w(4), outputs=3))
    del model.graph.output[1:]
    return model


def test_operators_are_written_in_the_form_that_it_accepts(ask):
    def stepped(s):
        s.op("Slice", s.x(4, 5, 3), s.constant([0, 1]), s.constant([3, 5]), "", s.constant([2, 2]))

    short = sketched(lambda s: s.op("Slice", s.x(4, 3), s.constant([1]), s.constant([3])))
    assert ask("refusal", old_slice()) is None
    for model in (short, sketched(stepped), unread_moments()):
        assert ask("refusal", model)
        spell_out(model)
        onnx.checker.check_model(model, full_check=True)
        assert ask("refusal", model) is None
