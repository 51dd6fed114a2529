"""A call's way in and out of a GPU: pinned buffers, pooled outputs, callers' streams, threads."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import Foreign, collect, counts, largest_first, worst_error

import collage
from collage.runtime.cuda import pool as cuda_pool
from collage.runtime.cuda import transfers
from collage.runtime.cuda.api import cudart
from collage.runtime.cuda.memory import DEFAULT_STREAM, ON_DEVICE, Memory, span
from collage.runtime.externals import tensorrt
from collage.runtime.ffi import tvm_ffi
from collage.runtime.format import archive
from scripts.gpu import serving as gpu_serving
from scripts.gpu.cases import Sketch
from scripts.gpu.modules import mixed_module, workshop
from scripts.gpu.verify import Saved

pytestmark = pytest.mark.standins


@functools.cache
def mixed():
    return mixed_module(tensorrt=True)


@functools.cache
def small(dims=None):
    """Two inputs and two outputs: their sum and their product."""
    s = Sketch()
    x, y = (s.x("n" if dims else 2, 3) for _ in "xy")
    s.op("Add", x, y), s.op("Mul", x, y)
    with workshop(s.model(), ["tvm"], dims={"n": dims} if dims else {}) as shop:
        return shop.whole("", largest_first(shop, ["tvm"])).contents


def opened(dims=None):
    module = collage.Module(small(dims))
    return module, *(spec.name for spec in module.outputs)


def feed(value, wrap=np.asarray, rows=2):
    return {name: wrap(np.full((rows, 3), value, "f")) for name in ("x0", "x1")}


def on(memory, array):
    """A tensor that is written in that stream's order, and that tells nobody so."""
    return memory.tensor(memory.upload(array), array.shape, array.dtype.name)


def values(tensor, memory=None):
    return set((memory or Memory()).download(tensor).flat)


@contextlib.contextmanager
def spending(**expected):
    names = [name.replace("_", " ") for name in expected]
    before = counts(*names)
    yield
    assert dict(zip(expected, counts(*names) - before, strict=True)) == expected


@pytest.mark.parametrize("dims", [None, "1..4"])
def test_host_arrays_go_through_pinned_memory_with_one_wait(dims):
    module, total, product = opened(dims)
    module.run(feed(0)), module.run(feed(0))
    nothing_new = {"allocations": 0, "pinned_allocations": 0, "pageable_copies": 0}
    with spending(synchronizations=2, host_copies=8, **nothing_new):
        first, second = module.run(feed(3)), module.run(feed(4))
    assert [set(o[n].flat) for o in (first, second) for n in (total, product)] == [
        {6}, {9}, {8}, {16},
    ]  # fmt: skip


def test_a_checked_index_costs_no_second_wait_and_is_checked_on_a_stream_too():
    s = Sketch()
    index = s.op("Neg", s.x(2, dtype="int64"))
    s.op("Gather", s.x(3), index)
    with workshop(s.model(), ["tvm"]) as shop:
        module = collage.Module(shop.whole("", largest_first(shop, ["tvm"])).contents)
    table, own = np.arange(3, dtype="f"), Memory()
    with spending(synchronizations=1):
        (found,) = module.run({"x0": np.array([-2, 0]), "x1": table}).values()
    assert list(found) == [2, 0]
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run({"x0": np.array([-3, 0]), "x1": table}, cuda_stream=own.stream)


def test_an_outputs_memory_is_used_again_only_once_nothing_holds_it():
    module, total, _ = opened()
    own = Memory()
    inputs = [feed(value, functools.partial(on, own)) for value in range(4)]
    own.wait()
    capsule = module.run(inputs[1])[total].__dlpack__()  # as another framework holds it
    module.run(inputs[2])
    with spending(allocations=0, synchronizations=3, host_copies=0):
        for _ in range(3):
            module.run(inputs[3])
    kept = tvm_ffi.from_dlpack(capsule)
    assert kept.__dlpack_device__() == (2, 0) and values(kept) == {2}


def test_an_output_outlives_its_module_and_then_everything_is_freed():
    small(), opened()[0].run(feed(1, Foreign)), collect()
    names = ("bytes", "pinned bytes", "streams")
    before = counts(*names)
    module, total, _ = opened()
    module.run(feed(1))
    kept = module.run(feed(5, Foreign))[total]
    del module
    collect()
    assert values(kept) == {10}
    del kept
    assert list(counts(*names)) == list(before)


def test_a_dropped_output_is_not_overwritten_before_the_default_stream_has_read_it():
    module, total, _ = opened()
    own = Memory()
    copy = on(own, np.zeros((2, 3), "f"))
    own.wait()
    result = module.run(feed(1, Foreign))[total]
    cudart().cudaMemcpyAsync(copy.data_ptr(), *span(result), ON_DEVICE, DEFAULT_STREAM)
    del result
    module.run(feed(7, Foreign))
    cudart().cudaStreamSynchronize(DEFAULT_STREAM)
    assert values(copy) == {2}


def test_the_pool_stays_small_as_callers_come_and_go():
    module, streams = opened()[0], [Memory() for _ in range(12)]
    module.run(feed(0))
    before = counts("bytes")
    for own in streams:
        module.run(feed(1), cuda_stream=own.stream)
        own.wait()
    assert counts("bytes") - before <= 3 * 2 * 256


def test_calls_on_a_callers_stream_are_in_its_order_and_never_wait():
    module, total, product = opened()
    own = Memory()
    kinds = [
        own.stream,
        SimpleNamespace(cuda_stream=own.stream),
        SimpleNamespace(ptr=own.stream),
        SimpleNamespace(__cuda_stream__=lambda: (0, own.stream)),
    ]
    inputs = feed(1, functools.partial(on, own))
    with spending(synchronizations=0, host_copies=0, streams=0):
        for stream in kinds:
            outputs = module.run(inputs, cuda_stream=stream)
            inputs = dict.fromkeys(inputs, outputs[total])
    assert (values(outputs[total], own), values(outputs[product], own)) == ({16}, {64})


def test_a_host_input_is_not_overwritten_while_an_earlier_call_waits_to_read_it():
    module, total, _ = opened()
    results = [module.run(feed(value), cuda_stream=0)[total] for value in (1, 2, 3)]
    cudart().cudaStreamSynchronize(DEFAULT_STREAM)
    assert list(map(values, results)) == [{2}, {4}, {6}]


@pytest.mark.filterwarnings("ignore:.*original graph")
@pytest.mark.parametrize("rows", [2, 5], ids=["placed", "outside its range"])
@pytest.mark.parametrize("streamed", [False, True])
def test_outputs_go_to_the_callers_own_arrays(rows, streamed):
    module, total, product = opened("1..4")
    own, blank = Memory(), np.zeros((rows, 3), "f")
    into = {total: Foreign(blank), product: np.asfortranarray(blank)}
    stream = own.stream if streamed else None
    outputs = module.run(feed(3, rows=rows), into=into, cuda_stream=stream)
    assert all(outputs[name] is into[name] for name in (total, product))
    assert (values(into[total].tensor), set(into[product].flat)) == ({6}, {9})
    outputs = module.run(feed(4, rows=rows), into={product: blank}, cuda_stream=stream)
    assert set(blank.flat) == {16}
    assert (values(outputs[total]) if streamed else set(outputs[total].flat)) == {8}
    assert module.stats == {"calls": 2, "fallback_calls": 2 * (rows > 4), "guarded_calls": 0}


def test_with_its_own_stream_and_tensors_a_caller_allocates_nothing_and_may_work_in_place():
    module, total, product = opened()
    own = Memory()
    inputs = feed(3, functools.partial(on, own))
    into = {total: inputs["x0"], product: inputs["x1"]}
    with spending(allocations=0, pinned_allocations=0, synchronizations=0):
        for _ in range(2):
            module.run(inputs, into=into, cuda_stream=own.stream)
    assert (values(into[total], own), values(into[product], own)) == ({15}, {54})


def test_bad_outputs_and_streams_are_refused_and_the_module_goes_on():
    import standin

    module, total, _ = opened()
    good, frozen = np.zeros((2, 3), "f"), np.broadcast_to(np.float32(0), (2, 3))
    for into, message in [
        ([good], "must be a dict"),
        ({"nothing": good}, "'nothing', which is not an output"),
        ({total: good.tolist()}, "cannot be written to a list"),
        ({total: frozen}, "read-only"),
        ({total: good[:1]}, r"is float32\[2, 3\], but its memory is for float32\[1, 3\]"),
        ({total: Foreign(good.astype("float16"))}, "its memory is for float16"),
        ({total: Foreign(good, ordinal=1)}, "tensor for output .* is on GPU 1"),
    ]:
        with pytest.raises(collage.InputError, match=message):
            module.run(feed(1), into=into)
    standin.put("more GPUs", 1)
    elsewhere, recording, gone = Memory(1), Memory(), Memory().stream
    standin.put("more GPUs", 0)
    cudart().cudaStreamBeginCapture(recording.stream, 2)
    for stream, message in [
        ("default", "cannot be a str"),
        (True, "cannot be a bool"),
        (-1, "not the handle of a stream"),
        (7, "not the handle of a stream"),
        (gone, "CUDA does not know"),
        (elsewhere.stream, "is on GPU 1, and the module is on GPU 0"),
        (recording.stream, "is recording a CUDA graph"),
    ]:
        with pytest.raises(collage.InputError, match=message):
            module.run(feed(1), cuda_stream=stream)
    cudart().cudaStreamEndCapture(recording.stream, ctypes.byref(ctypes.c_void_p()))
    assert set(module.run(feed(2))[total].flat) == {4}


def test_callers_that_overlap_get_a_stream_each_over_one_copy_of_the_weights():
    import standin

    meeting, seen, launcher = threading.Barrier(3), set(), tensorrt.launcher
    armed = threading.Event()

    def meet(stream):
        if armed.is_set():
            seen.add(stream)
            meeting.wait(60)

    def meeting_launcher(engine, inputs, outputs, device):
        launch = launcher(engine, inputs, outputs, device)

        def call(*tensors):
            launch(*tensors)
            if standin.capturing(device.stream):
                standin.enqueue(device.stream, functools.partial(meet, device.stream))

        return call

    (inputs, expected), *_ = mixed().samples
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(3) as threads:
        patch.setattr(tensorrt, "launcher", meeting_launcher)
        module = collage.Module(mixed().contents)
        collect()
        armed.set()
        with spending(streams=2, engines=0, engines_built=0):  # no call ends until all have begun
            results = list(threads.map(module.run, [inputs] * 3))
        armed.clear()
    assert len(seen) == 3
    for outputs in results:
        for name, array in outputs.items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5)
    with spending(streams=0, allocations=0):
        assert worst_error(mixed(), module) < 1e-5


def test_busy_streams_do_not_queue_behind_each_other_up_to_a_limit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_pool, "MOST_STREAMS", 2)
        module, total, _ = opened()
    streams = [Memory() for _ in range(3)]
    collect()
    with spending(streams=1):
        results = [module.run(feed(n), cuda_stream=s.stream) for n, s in enumerate(streams)]
    assert [values(r[total], s) for r, s in zip(results, streams, strict=True)] == [{0}, {2}, {4}]


def test_on_a_full_gpu_callers_share_the_streams_that_there_are():
    module, total, product = opened()
    own, into = Memory(), {name: np.zeros((2, 3), "f") for name in (total, product)}
    earlier = module.run(feed(1), cuda_stream=own.stream)
    os.environ["STANDIN_LARGEST_ALLOCATION"] = "0"
    try:
        with pytest.warns(UserWarning, match="another CUDA stream .*out of memory"):
            module.run(feed(2), into=into)
    finally:
        del os.environ["STANDIN_LARGEST_ALLOCATION"]
    assert (values(earlier[total], own), set(into[total].flat)) == ({2}, {4})


def test_many_threads_at_many_sizes_get_their_own_answers():
    module, total, _ = opened("1..4")

    def work(value):
        wrap = Foreign if value % 2 else np.asarray
        result = module.run(feed(value, wrap, rows=1 + value % 3))[total]
        return values(result) if value % 2 else set(result.flat)

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(90))) == [{2 * value} for value in range(90)]
    assert module.stats == {"calls": 90, "fallback_calls": 0, "guarded_calls": 0}


@pytest.mark.parametrize(("kind", "streams"), [("function", 0), ("object with bind", 1)])
def test_a_plug_in_is_loaded_once_and_gets_another_stream_only_if_it_can_bind(kind, streams):
    loads, program = [], mixed().contents.program

    def load(blob, weights, device):
        loads.append(engine := tensorrt.load(blob, weights, device))
        return engine.bind(device) if kind == "function" else engine

    entry = SimpleNamespace(load=lambda: SimpleNamespace(load=load))
    externals = tuple(
        dataclasses.replace(each, runtime="mine") if each.runtime == "tensorrt" else each
        for each in program.externals
    )
    program = dataclasses.replace(program, externals=externals)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("importlib.metadata.entry_points", lambda **_: [entry])
        module = collage.Module(dataclasses.replace(mixed().contents, program=program))
        (inputs, expected), callers = mixed().samples[0], [Memory(), Memory()]
        collect()
        with spending(streams=streams):
            results = [module.run(inputs, cuda_stream=own.stream) for own in callers]
    assert len(loads) == 1
    for outputs, own in zip(results, callers, strict=True):
        for name, tensor in outputs.items():
            np.testing.assert_allclose(own.download(tensor), expected[name], atol=1e-5)


def pageable(_, tensors):
    return [np.empty(tensor.shape, str(tensor.dtype)) for tensor in tensors]


def test_the_gpu_check_passes_each_of_these_and_sees_a_fault_in_it(tmp_path):
    archive.write(mixed().contents, path := tmp_path / "m.collage")
    saved = Saved("", path, mixed().samples, mixed().rtol, [])
    for name, fault, cause in [
        ("host arrays", (transfers._Pinned, "arrays", pageable), "not pinned"),
        (
            "pooled outputs",
            ("collage.runtime.cuda.output_pool._give_back", lambda *_: None),
            "cudaMalloc",
        ),
        ("a caller's stream and outputs", (Memory, "order", lambda *_: None), "wrong values"),
    ]:
        assert gpu_serving.check(name, saved)[0] == "ok"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*fault)
            status, details = gpu_serving.check(name, saved)
        assert status == "FAILED" and cause in details
    assert gpu_serving.check("threads", saved) == ("ok", "4 callers ran at once, on a stream each")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_pool, "MOST_STREAMS", 1)
        patch.setattr(gpu_serving, "_MEETING_SECONDS", 0.01)
        assert gpu_serving.check("threads", saved)[0] == "FAILED"
