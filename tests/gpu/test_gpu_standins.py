"""Faults that a card would show are planted in a real kernel, and each must be caught with none."""

import contextlib
import os
import re
from unittest import mock

import pytest

pytest.importorskip("onnxruntime")

from gpu_support import counts, worst_error
from tvm.s_tir import dlight

from collage.errors import CollageError, DeviceError
from collage.optimizer.lower.build import BuildError
from collage.runtime.module import RuntimeModule
from collage.targets.cuda import checks, nvcc, schedule
from scripts.gpu.cases import Sketch
from scripts.gpu.launches import count
from scripts.gpu.modules import workshop

pytestmark = [pytest.mark.standins, pytest.mark.planted_kernel_fault]


@contextlib.contextmanager
def built(sketch, variant, cache):
    """With a cache of its own, since a planted kernel has the name of a sound one."""
    import standin

    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
        workshop(sketch.model(), ["tvm"]) as shop,
    ):
        try:
            yield shop.alone(shop.of_variants("tvm", variant)[0])
        finally:
            standin.runtime.standin_recover()


@contextlib.contextmanager
def normalization(pattern, replacement, cache):
    """Of one row that takes three warps, with the last match in its CUDA source replaced."""

    def planted(source, arch, compile_source=nvcc.cubin):
        *_, found = re.finditer(pattern, source)
        edited = source[: found.start()] + found.expand(replacement) + source[found.end() :]
        return compile_source(edited, arch)

    (s := Sketch()).op("LayerNormalization", s.x(1, 1100), s.w(1100), s.w(1100))
    with mock.patch.object(nvcc, "cubin", planted), built(s, "by rows*", cache) as module:
        yield module


def test_with_no_fault_the_kernel_is_right(tmp_path):
    with normalization("__syncthreads", "__syncthreads", tmp_path) as module:
        assert worst_error(module) < 1e-6


def test_a_missing_barrier_gives_wrong_values(tmp_path):
    with normalization(r"__syncthreads\(\);", "", tmp_path) as module:
        with pytest.raises(AssertionError, match="wrong values"):
            worst_error(module)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"= \*\(float4\*\)\(", r"\g<0>1 + ", "misaligned address"),
        (r"(shared_ptr\w*)\[2\]", r"\1[3]", "access outside shared memory"),
        (r"= \*\(float4\*\)\(", r"\g<0>(1 << 20) + ", "access outside an allocation"),
        (r"(local_ptr\w*)\[3\] =", r"\1[threadIdx.x] =", "index outside an array"),
    ],
    ids=["a misaligned vector load", "a read past shared memory", "past memory", "past registers"],
)
def test_a_bad_access_takes_the_device_down(tmp_path, pattern, replacement, fault):
    before = counts(fault)
    with normalization(pattern, replacement, tmp_path) as module:
        with pytest.raises(DeviceError, match="illegal memory access"):
            worst_error(module)
    assert counts(fault) > before


def test_a_launch_beyond_its_kernels_bound_is_refused(tmp_path):
    with normalization(r"__launch_bounds__\(96\)", "__launch_bounds__(64)", tmp_path) as module:
        with pytest.raises((CollageError, RuntimeError), match="CUDALaunch"):
            worst_error(module)


def test_a_launch_inside_a_host_loop_is_refused_and_else_counted(tmp_path):
    """It is what dlight's own rule makes of a mean of everything."""

    def by_dlight(function, target):
        return dlight.gpu.GeneralReduction().apply(function, target, False).mod["main"]

    (s := Sketch()).op("ReduceMean", s.x(10, 10), keepdims=0)
    with mock.patch.object(schedule, "apply", by_dlight):
        with pytest.raises(BuildError, match="inside a loop on the host"), built(s, "*", tmp_path):
            pass
        with mock.patch.object(checks, "fault", lambda _: None), built(s, "*", tmp_path) as module:
            loaded = RuntimeModule(module.contents, cuda_graphs="never")
            before = counts("kernels")
            loaded.run(module.samples[0][0])
            assert counts("kernels") - before == count(module.contents.program).total == 101
