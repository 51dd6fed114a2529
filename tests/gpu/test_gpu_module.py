"""Whole modules on the real Relax VM, over the stand-ins."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import Foreign, collect, counts, worst_error

from collage.errors import DeviceError, InputError, ModuleFileError
from collage.runtime.cuda.memory import Memory
from collage.runtime.format import archive
from collage.runtime.module import RuntimeModule
from scripts.gpu.cases import Sketch
from scripts.gpu.modules import mixed_module, workshop

pytestmark = pytest.mark.standins


def lookup(computed):
    s = Sketch()
    index = s.x(2, 2, dtype="int64")
    if computed:
        s.op("GatherND", s.x(3, 5), s.op("Neg", index))
    else:
        s.op("Gather", s.x(3, 5), index)
    with workshop(s.model(), ["tvm"]) as shop:
        offers = shop.catalog.offers["tvm"]
        chosen = [offers.candidates(offers.exactly((n.index,))[0])[0] for n in shop.graph.nodes]
        return RuntimeModule(shop.whole("lookup", chosen).contents)


def test_a_mixed_module_replays_as_one_graph_with_no_copy_or_allocation_inside(tmp_path):
    built = mixed_module(tensorrt=True)
    runtimes = {external.runtime for external in built.contents.program.externals}
    assert runtimes == {"cudnn_graph", "cudnn_layers", "cublas", "tensorrt"}
    archive.write(built.contents, tmp_path / "m.collage")
    module = RuntimeModule(archive.read(tmp_path / "m.collage"))
    assert worst_error(built, module) < 1e-5
    names = ("graph launches", "launches", "host copies", "allocations")
    before = counts(*names)
    module.run(built.samples[0][0])
    assert list(counts(*names) - before) == [1, 2, 2, 0]  # only the input and the output move


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.slow
def test_a_mixed_module_in_reduced_precision(precision):
    assert worst_error(mixed_module(tensorrt=True, precision=precision)) > 1e-5


def test_it_launches_each_kernel_where_capture_fails():
    import standin

    built = mixed_module(tensorrt=True)
    standin.put("spoil captures", 1)
    try:
        with pytest.warns(UserWarning, match="capture failed"):
            module = RuntimeModule(built.contents)
    finally:
        standin.put("spoil captures", 0)
    before = counts("graph launches", "allocations")
    assert worst_error(built, module) < 1e-5
    assert list(counts("graph launches", "allocations") - before) == [0, 0]
    assert not module.instance().captured and module.instance().time(True) > 0


def test_timing_replays_graphs_and_launches_nothing_from_python():
    instance = RuntimeModule(mixed_module(tensorrt=False).contents).instance()
    instance.time(True), instance.time(False)
    before = counts("graph launches", "launches")
    assert instance.time(False) > 0 and instance.time(True) > 0
    assert list(counts("graph launches", "launches") - before) == [4, 0]


def test_device_arrays_are_answered_on_the_device():
    built = mixed_module(tensorrt=False)
    module = RuntimeModule(built.contents)
    feeds = [{name: Foreign(x) for name, x in inputs.items()} for inputs, _ in built.samples]
    before = counts("host copies")
    results = [module.run(feed) for feed in feeds]
    assert counts("host copies") == before
    for outputs, (_, expected) in zip(results, built.samples, strict=True):
        for name, tensor in outputs.items():  # the first is unchanged by the second call
            assert tensor.__dlpack_device__() == (2, 0)
            np.testing.assert_allclose(Memory().download(tensor), expected[name], atol=1e-5)
    assert worst_error(built, module) < 1e-5  # and host arrays still get host arrays


def test_host_arrays_may_be_strided_or_of_the_other_byte_order():
    built = mixed_module(tensorrt=False)
    samples = [
        ({name: np.asfortranarray(x).astype(">f4") for name, x in inputs.items()}, expected)
        for inputs, expected in built.samples
    ]
    assert worst_error(dataclasses.replace(built, samples=samples)) < 1e-5


def test_bad_device_arrays_are_refused():
    module, table = lookup(computed=False), np.ones((3, 5), np.float32)
    index = np.zeros((2, 2), np.int64)
    for value, message in [
        (Foreign(index + 3), "holds 3"),
        (Foreign(index.astype(np.int32)), "is int32"),
        (Foreign(index[:1]), "has shape"),
        (Foreign(index, ordinal=1), "on GPU 1"),
    ]:
        with pytest.raises(InputError, match=message):
            module.run({"x0": value, "x1": table})


def test_a_computed_index_outside_its_table_is_an_error_and_the_module_goes_on():
    module, table = lookup(computed=True), np.arange(15, dtype=np.float32).reshape(3, 5)
    for bad in ([-3, 0], [0, -5], [10**12, 0]):
        with pytest.raises(InputError, match="outside its table"):
            module.run({"x0": np.array([[0, 0], bad]), "x1": table})
    (found,) = module.run({"x0": np.array([[-2, -4], [1, 5]]), "x1": table}).values()
    assert list(found) == [14, 10]


def test_modules_share_no_memory_and_free_theirs():
    built = mixed_module(tensorrt=True)
    collect()
    before = counts("bytes")
    modules = [RuntimeModule(built.contents) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(lambda module: worst_error(built, module), modules * 4)) < 1e-5
    assert counts("bytes") > before
    del modules
    collect()
    assert counts("bytes") == before


def test_loading_on_a_full_gpu_says_so():
    built = mixed_module(tensorrt=False)
    os.environ["STANDIN_LARGEST_ALLOCATION"] = "4000"
    try:
        with pytest.raises(DeviceError, match="out of memory"):
            RuntimeModule(built.contents)
    finally:
        del os.environ["STANDIN_LARGEST_ALLOCATION"]


def test_a_module_for_another_gpu_is_refused():
    contents = mixed_module(tensorrt=False).contents
    with pytest.raises(ModuleFileError, match=r"for sm_80.*is sm_90"):
        RuntimeModule(dataclasses.replace(contents, needs=contents.needs | {"capability": [8, 0]}))
