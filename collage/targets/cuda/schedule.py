"""Untuned schedules for a GPU: the first of dlight's rules that is fit, or the plain one."""

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from collage.runtime.ffi import tvm_ffi
from collage.targets.cuda import blocks, checks, loops

_LARGEST_GRID = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}


def apply(function: Any, target: Any) -> Any:
    if "tirx.is_scheduled" in function.attrs:
        return function
    with target:
        for scheduled in _schedules(function, target):
            if not checks.fault(scheduled) and _is_valid(scheduled, target):
                return scheduled
    return blocks.apply(function, shares_sums=False)


def _schedules(function: Any, target: Any) -> Iterator[Any]:
    """The likeliest to be fastest first."""
    if not any(block.writes for block in loops.find(function.body, s_tir.SBlock)):
        return
    # dlight would inline into what does not declare its reads, and takes no loop to be empty.
    unsafe = blocks.has_handwritten(function) or blocks.may_be_empty(function)
    if not (unsafe or blocks.has_long_sum(function)):
        yield from (f for f in _by_dlight(function, target) if not checks.is_poor(f, function))
    with contextlib.suppress(s_tir.ScheduleError):  # TVM shares out only the sums that it knows
        yield blocks.apply(function)


def _by_dlight(function: Any, target: Any) -> Iterator[Any]:
    gpu = dlight.gpu
    if _has_narrow_sum(function):
        define_tensor_core_instructions()
    for rule in (gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.GeneralReduction, gpu.Fallback):
        try:
            schedule = rule().apply(function, target, False)
        except Exception:  # a rule may also raise, on a form that it did not foresee
            continue
        if schedule is not None:
            yield (schedule[0] if isinstance(schedule, list) else schedule).mod["main"]


def _has_narrow_sum(function: Any) -> bool:
    """Whether dlight may put it on tensor cores."""
    sums = (block for block in loops.find(function.body, s_tir.SBlock) if block.init is not None)
    return any(str(r.source.dtype) in ("float16", "int8") for block in sums for r in block.reads)


@functools.cache
def define_tensor_core_instructions() -> None:
    """dlight imports these when it first needs one, and each of the hundreds asks for the stack
    with its source lines. That searches every loaded module for each frame, and takes minutes."""

    def without_source(context: int = 1) -> list[inspect.FrameInfo]:
        return [
            inspect.FrameInfo(
                frame, frame.f_code.co_filename, line, frame.f_code.co_name, None, None
            )
            for frame, line in traceback.walk_stack(sys._getframe(1))
        ]

    with mock.patch.object(inspect, "stack", without_source):
        importlib.import_module("tvm.s_tir.tensor_intrin")


def _is_valid(function: Any, target: Any) -> bool:
    """Whether it lowers, launches something, and fits the device's limits."""
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    try:
        lower = tirx.get_default_tir_pipeline(target)[0]
        lowered = lower(tirx.transform.BindTarget(target)(module))
    except Exception:
        return False
    limits = {
        "max_shared_memory_per_block": int(target.attrs["max_shared_memory_per_block"]),
        "max_threads_per_block": int(target.attrs["max_threads_per_block"]),
    }
    if "shared.dyn" in function.script():  # tensor-core tiles, for which the launch asks for more
        del limits["max_shared_memory_per_block"]
    kernels = [f for f in lowered.functions.values() if f.attrs["target"].kind.name == "cuda"]
    return bool(kernels) and _grids_fit(function) and all(_fits(k, limits) for k in kernels)


def _grids_fit(function: Any) -> bool:
    """Whether it can be launched at every size in the ranges."""
    grids = (
        (loop, _LARGEST_GRID.get(loops.axis(loop))) for loop in loops.find(function.body, tirx.For)
    )
    return all(loops.bounds(loop.extent)[1] <= most for loop, most in grids if most)


def _fits(kernel: Any, limits: dict[str, int]) -> bool:
    """Only its grid may vary with the sizes, and TVM's check takes no grid that does."""

    def one_block(node: Any) -> Any:
        if node.attr_key != "thread_extent" or node.node.thread_tag not in _LARGEST_GRID:
            return node
        return tirx.AttrStmt(node.node, node.attr_key, tirx.const(1, "int32"), node.body)

    body = tvm_ffi.structural_map(kernel.body, (tirx.AttrStmt, one_block))
    fixed = [n.value for n in loops.find(body, tirx.AttrStmt) if n.attr_key == "thread_extent"]
    fixed += [size for node in loops.find(body, tirx.AllocBuffer) for size in node.buffer.shape]
    if not all(isinstance(size, tirx.IntImm) for size in fixed):
        return False
    return bool(s_tir.analysis.verify_gpu_code(kernel.with_body(body), limits))
