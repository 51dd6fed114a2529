"""What `tvm-tuned` tunes on a GPU in 16 bits, and what its schedules compile to."""

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import worst_error
from test_gpu_real_libraries import AMPERE, HOPPER, assert_real_cubins, or_skip

from collage.backends.tuned import tuner
from collage.optimizer.report.budget import precision_of
from collage.targets.cuda import nvcc as cuda_nvcc
from scripts.gpu.cases import Sketch, fused_layers
from scripts.gpu.modules import workshop


@pytest.mark.slow
def test_its_schedules_use_tensor_cores_and_compile_to_cubins():
    or_skip(cuda_nvcc.version)
    fused_layers(sketch := Sketch())
    with workshop(sketch.model(), ["tvm-tuned"], HOPPER, precision="fp16") as shop:
        trials = shop.candidates("tvm-tuned")
        assert [trial.group.nodes[0].op for trial in trials] == ["MatMul", "Conv"]
        kernels = [t.backend.lower(t.match, t.variant, shop.target) for t in trials]
        functions = [kernel.build() for kernel in kernels]
    for trial, kernel, function in zip(trials, kernels, functions, strict=True):
        assert "wmma_sync_16x16x16_f16f16f32" in trial.variant.settings.record.trace
        assert "mma_sync" in function.script() and kernel.arguments[1].dtype == "float16"
        assert precision_of(trial) == "fp16"
    for gpu in (AMPERE, HOPPER):
        with workshop(sketch.model(), [], gpu, precision="fp16") as shop:
            target, folder = shop.target, shop.builder.folder
            codes = [target.compile(f, f"trial{n}", folder) for n, f in enumerate(functions)]
            assert_real_cubins(target.link(codes, folder), 2)


@pytest.mark.slow
@pytest.mark.standins
def test_a_narrow_function_that_tensor_cores_cannot_take_is_tuned_by_the_plain_rules():
    fused_layers(sketch := Sketch())
    with workshop(sketch.model(), ["tvm-tuned"], precision="bf16") as shop:
        dense, _ = shop.candidates("tvm-tuned")
        assert dense.layouts == ["plain bfloat16"] * 2
        assert "wmma" not in dense.variant.settings.record.trace
        assert worst_error(shop.alone(dense)) > 1e-5


def test_nodes_that_have_a_kernel_written_by_hand_are_tuned_in_tvms_own_groups():
    s = Sketch()
    s.op("LayerNormalization", s.op("Add", s.x(5, 40), s.x(5, 40)), s.w(40), s.w(40))
    with workshop(s.model(), ["tvm-tuned"], HOPPER, precision="fp16") as shop:
        assert "rows" in {match.rule for match in shop.catalog.largest("tvm", {0, 1})}
        found = tuner.fused_groups(shop.catalog, {0, 1})
    assert {match.rule for match in found} == {"tvm"}
    assert sorted(index for match in found for index in match.group.indices) == [0, 1]
