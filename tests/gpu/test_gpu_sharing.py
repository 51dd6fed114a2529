"""A module beside other users of CUDA in one process, and the rule by which groups are timed."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import Foreign, collect, counts, largest_first, worst_error

import collage
from collage.runtime.cuda.api import cudart, current
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.memory import Memory
from collage.runtime.format import archive
from scripts.gpu.cases import Sketch, projections
from scripts.gpu.modules import mixed_module, workshop

pytestmark = pytest.mark.standins


@functools.cache
def built(batches):
    return mixed_module(tensorrt=True, **({"batches": batches} if batches else {}))


@pytest.mark.parametrize("batches", [None, "1..8"])
@pytest.mark.parametrize(("callers", "modules"), [(1, 0), (0, 1)])
def test_a_module_keeps_to_its_gpu_and_leaves_the_caller_on_its_own(
    tmp_path, batches, callers, modules
):
    import standin

    archive.write(built(batches).contents, tmp_path / "m.collage")
    names = f"allocations on GPU {callers}", "on the wrong GPU", f"allocations on GPU {modules}"
    standin.put("more GPUs", 1)
    cudart().cudaSetDevice(callers)
    try:
        before = counts(*names)
        module = collage.load(tmp_path / "m.collage", device=modules)
        assert current() == callers
        assert worst_error(built(batches), module) < 1e-5
        assert module.instance().time(True) > 0
        assert current() == callers
        assert list(np.sign(counts(*names) - before)) == [0, 0, 1]
        feed = {
            name: Foreign(x, ordinal=callers) for name, x in built(batches).samples[0][0].items()
        }
        with pytest.raises(collage.InputError, match=f"load the module with device={callers}"):
            module.run(feed)
        assert current() == callers
        with pytest.raises(collage.ModuleFileError, match="There is no GPU 2"):
            collage.load(tmp_path / "m.collage", device=2)
    finally:
        cudart().cudaSetDevice(0)
        standin.put("more GPUs", 0)


def test_a_module_on_another_gpu_never_touches_the_first():
    import standin

    def serve():
        module = collage.Module(built("1..8").contents, device=1)
        assert worst_error(built("1..8"), module) < 1e-5
        own = Memory(1)
        for _ in range(2):
            module.run(built("1..8").samples[0][0], cuda_stream=own.stream)
            module.run(built("1..8").samples[0][0])
        del module, own
        collect()
        return current()

    built("1..8"), collect(), standin.put("more GPUs", 1)
    try:
        collage.Module(built("1..8").contents, device=1)  # which unloads other tests' kernels
        before = counts("uses of GPU 0", "uses of GPU 1")
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(serve).result() == 0
        assert list(np.sign(counts("uses of GPU 0", "uses of GPU 1") - before)) == [0, 1]
    finally:
        standin.put("more GPUs", 0)


@pytest.mark.parametrize(
    ("mode", "framework", "recorded"),
    [
        ("auto", None, [1, 1, 1]),
        ("auto", "in use", [1, 1, 0]),
        ("load", None, [1, 1, 0]),
        ("always", "in use", [1, 1, 1]),
        ("never", None, [0, 0, 0]),
    ],
)
def test_graphs_are_recorded_only_when_the_user_allows(mode, framework, recorded):
    """On loading, on warming up, and while a thread serves a new size."""
    ranged, seen = built("1..8"), [counts("captures")[0]]
    small = min((inputs for inputs, _ in ranged.samples), key=lambda feed: len(feed["x0"]))
    fixed = collage.Module(built(None).contents, cuda_graphs=mode)
    seen += [*counts("captures")]
    module = collage.Module(ranged.contents, cuda_graphs=mode)
    module.warm_up([small], callers=2)
    seen += [*counts("captures")]
    torch = {"torch.cuda": SimpleNamespace(is_initialized=lambda: bool(framework))}
    with mock.patch.dict(sys.modules, torch), ThreadPoolExecutor(1) as server:
        assert server.submit(worst_error, ranged, module).result() < 1e-5
        assert server.submit(worst_error, built(None), fixed).result() < 1e-5
    seen += [*counts("captures")]
    assert list(np.sign(np.diff(seen))) == recorded
    if recorded == [1, 1, 0]:  # each stream's graph has outlasted the larger calls
        before, callers = counts("graph launches"), [Memory(), Memory()]
        for own in callers:
            module.run(small, cuda_stream=own.stream)
        assert counts("graph launches") - before == 2
    with pytest.raises(collage.OptionError, match="cuda_graphs must be one of"):
        collage.Module(ranged.contents, cuda_graphs=False)
    with pytest.raises(collage.InputError, match="list of calls"):
        module.warm_up(small)


def test_more_streams_upload_no_weight_again_and_need_no_graph_to_run_ahead():
    projections(s := Sketch())
    with workshop(s.model(), ["cublas"]) as shop:
        stacked = (c for c in shop.candidates("cublas") if c.match.pattern == "parallel_products")
        alone = shop.alone(next(stacked))
    module = collage.Module(alone.contents, cuda_graphs="never")
    (inputs, expected), callers = alone.samples[0], [Memory(), Memory()]
    feed = {name: Foreign(x) for name, x in inputs.items()}
    collect()
    before = counts("host copies", "streams")
    results = [module.run(feed, cuda_stream=own.stream) for own in callers]
    assert list(counts("host copies", "streams") - before) == [0, 1]
    ready, before = {name: x.tensor for name, x in feed.items()}, counts("synchronizations")
    module.run(ready, cuda_stream=callers[0].stream)
    assert counts("synchronizations") == before
    for outputs, own in zip(results, callers, strict=True):
        for name, tensor in outputs.items():
            np.testing.assert_allclose(own.download(tensor), expected[name], atol=1e-5)


def test_a_part_of_torch_compile_runs_in_pytorchs_stream_and_does_not_wait():
    torch = pytest.importorskip("torch")
    from collage.adapters.pytorch import building

    module, own = collage.Module(built(None).contents), Memory()
    inputs, expected = built(None).samples[0]
    x = own.tensor(own.upload(inputs["x0"]), inputs["x0"].shape, "float32")
    before = counts("synchronizations")
    with (  # this PyTorch has no CUDA
        mock.patch.object(torch.cuda, "current_stream", lambda _: own.stream),
        mock.patch.object(torch, "from_dlpack", lambda tensor: tensor),
        mock.patch.object(building, "_position", lambda _: 0),
    ):
        (result,) = building.call(module, [SimpleNamespace(detach=lambda: x)])
    assert counts("synchronizations") == before
    np.testing.assert_allclose(own.download(result), *expected.values(), atol=1e-5)


@pytest.mark.parametrize("batches", [None, "1..8"])
def test_replay_comes_back_after_a_spoiled_capture(batches):
    import standin

    (inputs, expected), *_ = built(batches).samples
    standin.put("spoil captures", 1)
    try:
        with pytest.warns(UserWarning, match="capture failed"):
            module = collage.Module(built(batches).contents, cuda_graphs="always")
            module.run(inputs), module.run(inputs)
    finally:
        standin.put("spoil captures", 0)
    assert not module.instance().captured
    for _ in range(20):
        for name, array in module.run(inputs).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5)
    assert module.instance().captured


def test_the_warning_has_the_error_that_spoiled_the_capture():
    import standin

    device = CudaDevice(1)

    def launch():
        if standin.capturing(device.stream):
            standin.spoil(device.stream)
            raise RuntimeError("this library cannot be captured")

    with pytest.warns(UserWarning, match=r"capture failed \(this library cannot be captured\)"):
        assert not device.record(launch).captured


@pytest.mark.parametrize("cold", [False, True])
def test_a_cost_is_the_work_alone_on_inputs_that_were_just_written(cold):
    import standin

    device, written = CudaDevice(1), []

    def work():
        written.append(standin.count("bytes written since a flush"))
        standin.put("bytes written since a flush", 0)
        standin.put("ticks", standin.count("ticks") + 40)

    replay = device.record(lambda: standin.enqueue(device.stream, work))
    inputs = [(device.memory.allocate(96), 96)]
    standin.put("made-up clock", 1)
    try:
        written.clear()
        before = counts("flushes")
        assert replay.seconds(cold, inputs) == pytest.approx(40e-6, rel=1e-3)
    finally:
        standin.put("made-up clock", 0)
    assert min(written) >= 96
    assert bool(counts("flushes") - before) == cold


def test_a_group_with_no_weights_is_timed_as_the_others_are():
    s = Sketch()
    s.op("Relu", s.x(4, 8))
    with workshop(s.model(), ["tvm"]) as shop:
        module = collage.Module(shop.whole("", largest_first(shop, ["tvm"])).contents)
    before = counts("flushes")
    module.instance().time(True)
    assert counts("flushes") > before
