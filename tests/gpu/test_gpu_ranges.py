"""One GPU module for a range of sizes, over the stand-ins."""

import dataclasses
import functools
import os

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime
from gpu_support import Foreign, busy_steps, collect, counts, largest_first, worst_error

import collage
from collage.errors import DeviceError, InputError, RangeError
from collage.runtime.cuda import context as cuda_context
from collage.runtime.cuda import plans as cuda_plans
from collage.runtime.cuda.memory import Memory
from collage.runtime.externals.tensorrt import StoredEngine
from collage.runtime.module import RuntimeModule
from scripts.gpu.cases import RANGES, Sketch, mixed, ranged_region
from scripts.gpu.modules import mixed_module, workshop

standins = pytest.mark.standins


@functools.cache
def contents():
    return mixed_module(tensorrt=True, batches="1..8").contents


@functools.cache
def model():
    mixed(sketch := Sketch(), "n")
    return sketch.model()


@functools.cache
def reference():
    return onnxruntime.InferenceSession(model().SerializeToString())


def call(module, batch, wrap=np.asarray):
    """With new values every time, so that a stale answer shows."""
    seed = [batch, module.stats["calls"]]
    x = np.random.default_rng(seed).standard_normal((batch, 4, 9, 10), np.float32)
    (result,) = module.run({"x0": wrap(x)}).values()
    if wrap is Foreign:
        assert result.__dlpack_device__() == (2, 0)
        result = Memory().download(result)
    np.testing.assert_allclose(result, reference().run(None, {"x0": x})[0], atol=1e-5)


def spent(module, batch, *names):
    before = counts(*names)
    call(module, batch)
    return list(counts(*names) - before)


@standins
def test_a_size_is_launched_then_recorded_then_replayed_and_no_weight_moves():
    module = RuntimeModule(contents())
    call(module, 8)
    names = ("plans", "captures", "graph launches", "allocations", "host copies", "bytes copied")
    for batch in (3, 1, 7):
        edges = 4 * batch * (4 * 9 * 10 + 12)  # the input and the output
        assert spent(module, batch, *names) == [2, 0, 0, 0, 2, edges]
        assert spent(module, batch, *names) == [0, 1, 0, 0, 2, edges]
    for batch in (3, 1, 7, 3):
        assert spent(module, batch, "plans", "graph launches", "launches") == [0, 1, 2]
        call(module, 5)
    assert module.stats["fallback_calls"] == 0


@standins
def test_memory_moves_only_once_the_graphs_into_it_are_gone():
    collect()
    module, before = RuntimeModule(contents()), counts("graphs", "overruns")
    for batch in (1, 1, 1):
        call(module, batch)
    assert list(counts("graphs", "overruns") - before) == [1, 0]
    call(module, 8)
    assert list(counts("graphs", "overruns") - before) == [0, 0]
    for batch in (1, 1, 8, 1, 8):
        call(module, batch)
    assert list(counts("graphs", "overruns") - before) == [2, 0]


@standins
def test_the_caches_are_bounded_and_the_least_recently_used_goes():
    names = ("graphs", "contexts", "products", "engines", "bytes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_context, "MOST_GRAPHS", 2)
        patch.setattr(cuda_plans, "MOST_PLANS", 1)
        contents(), collect()
        before = counts(*names)
        module = RuntimeModule(contents())
    for batch in (8, 1, 1, 2, 2, 1, *[3] * 7):
        call(module, batch)
    assert spent(module, 3, "captures", "graphs") == [1, 0]
    for batch in (4, 5, 6):
        call(module, batch)
    collect()  # the plans of 1 and 3 have left their cache, and last in their graphs
    assert list(counts(*names[:3]) - before[:3]) == [2, 3, 3]
    assert [spent(module, batch, "graph launches") for batch in (1, 3, 2)] == [[1], [1], [0]]
    del module
    collect()
    assert list(counts(*names)) == list(before)


@standins
def test_a_full_gpu_fails_one_call_and_the_module_goes_on():
    module = RuntimeModule(contents())
    call(module, 1), call(module, 1)
    os.environ["STANDIN_LARGEST_ALLOCATION"] = "30000"
    try:
        with pytest.raises(DeviceError, match="out of memory"):
            call(module, 8)
        call(module, 1)
    finally:
        del os.environ["STANDIN_LARGEST_ALLOCATION"]
    call(module, 8)


@standins
def test_where_capture_fails_it_warns_once():
    import standin

    module = RuntimeModule(contents())
    standin.put("spoil captures", 1)
    try:
        with pytest.warns(UserWarning, match="capture failed") as caught:
            for batch in (4, 4, 2, 2, 4, 2):
                call(module, batch)
    finally:
        standin.put("spoil captures", 0)
    assert len(caught) == 1


@standins
def test_device_arrays_stay_on_the_device_with_either_of_two_placements():
    work = contents().program.inputs[0].dims[0]
    others = ((4, contents().program),)
    module = RuntimeModule(dataclasses.replace(contents(), work=work, others=others))
    for batch in (2, 5, 2, 5, 2, 5):
        before = counts("host copies")
        call(module, batch, Foreign)
        assert counts("host copies") - before == 2  # both by the test itself


@standins
def test_outside_the_range_tensorrt_builds_for_the_call_and_keeps_few_engines():
    module = RuntimeModule(contents())
    collect()
    before = counts("engines")
    with pytest.warns(UserWarning, match=r"n=9, but the module is for 1\.\.8.*TensorRT runs"):
        call(module, 9)
    builds = [spent(module, batch, "engines built") for batch in (9, 10, 9, 11, 9, 10)]
    assert builds == [[0], [1], [0], [1], [0], [1]]
    call(module, 9, Foreign)
    assert counts("engines") - before == 2
    assert module.stats == {"calls": 8, "fallback_calls": 8, "guarded_calls": 0}


@standins
def test_a_size_that_a_library_cannot_plan_goes_to_the_engine():
    import standin

    module = RuntimeModule(contents())
    standin.put("batch with no plan", 5)
    try:
        with pytest.warns(UserWarning, match="At n=5, cuDNN has no plan for it"):
            call(module, 5)
    finally:
        standin.put("batch with no plan", 0)
    call(module, 4)
    assert module.stats == {"calls": 2, "fallback_calls": 1, "guarded_calls": 0}


def on_tvm(sketch, **dims):
    with workshop(sketch.model(), ["tvm"], dims=dims) as shop:
        return RuntimeModule(shop.whole("", largest_first(shop, ["tvm"])).contents)


@standins
def test_a_computed_index_is_checked_against_a_table_of_this_calls_size():
    s = Sketch()
    index = s.op("Neg", s.x("count", dtype="int64"))
    s.op("Gather", s.x("rows"), index)
    module = on_tvm(s, count="0..4", rows="1..6")

    def run(rows, *indices):
        feed = {"x0": -np.array(indices, np.int64), "x1": np.arange(rows, dtype="f")}
        return next(iter(module.run(feed).values())).tolist()

    for _ in range(3):
        assert run(6, 3, 1) == [3, 1] and run(3) == []
        for rows, bad in ((3, 3), (6, -7)):
            with pytest.raises(InputError, match="outside its table"):
                run(rows, 0, bad)
    with pytest.MonkeyPatch.context() as patch:  # then no engine takes it
        patch.setattr("tensorrt._UNSUPPORTED", {"Neg"})
        with pytest.raises(RangeError, match=r"rows=7, but .* for 1\.\.6.*onnxruntime-gpu"):
            run(7, 0)


@standins
def test_an_empty_tensor_launches_nothing_and_scratch_memory_settles():
    s = Sketch()
    s.op("Relu", s.x("past", 256))
    module = on_tvm(s, past="0..3")
    before = counts("launches")
    assert next(iter(module.run({"x0": np.ones((0, 256), "f")}).values())).shape == (0, 256)
    assert counts("launches") == before
    s = Sketch()
    s.op("Softmax", s.x("past", 2))  # its maxima and sums are scratch memory
    del module
    collect()
    before = counts("allocations", "overruns", "bytes")
    module = on_tvm(s, past="0..64")
    for rows in range(65):
        (result,) = module.run({"x0": np.ones((rows, 2), "f")}).values()
        np.testing.assert_array_equal(result, np.full((rows, 2), 0.5))
    del module
    collect()
    allocations, overruns, left = counts("allocations", "overruns", "bytes") - before
    assert allocations < 20 and not overruns
    assert not left  # it was the module's own, and not from a pool that TVM may free or lend


def region_plans(shop):
    nodes = [node for node in shop.graph.nodes if node.op in ("Slice", "MatMul")]
    offers = shop.catalog.offers["tensorrt"]
    chosen = [offers.candidates(offers.exactly((node.index,))[0])[0] for node in nodes]
    return [StoredEngine.from_blob(shop.builder.lowering.steps(c)[0].kernel.blob) for c in chosen]


def test_tensorrts_profiles_come_from_the_ranges():
    ranged_region(sketch := Sketch())
    with workshop(sketch.model(), ["tensorrt"], dims=RANGES) as shop:
        sliced, product = region_plans(shop)
        n, m, past = (symbol.points[0] for symbol in shop.graph.model.symbols)
    assert product.profile == {"x2": [[1, 0, 6], [n, past, 6], [3, 5, 6]]}
    assert sliced.region.fed == ("m",)
    assert sliced.profile == {
        "x1": [[1, 3], [past + m, 3], [14, 3]],
        "collage/size/m/carrier": [[1], [m], [9]],
    }


@standins
def test_a_profile_that_is_too_narrow_shows():
    program = contents().program
    (own,) = (external for external in program.externals if external.runtime == "tensorrt")
    plan = StoredEngine.from_blob(own.blob)
    narrow = {name: [least, least, usual] for name, (least, usual, _) in plan.profile.items()}
    spoiled = dataclasses.replace(own, blob=dataclasses.replace(plan, profile=narrow).to_blob())
    externals = tuple(spoiled if external is own else external for external in program.externals)
    program = dataclasses.replace(program, externals=externals)
    module = RuntimeModule(dataclasses.replace(contents(), program=program))
    with pytest.warns(UserWarning, match=r"TensorRT could not take .* as \[8, 8, 9, 10\]"):
        call(module, 8)


def over_two_lengths(s):
    """Each can be 0 if the other is not, so neither range is narrowed."""
    s.op("Conv", s.op("Concat", s.x(1, 2, "n"), s.x(1, 2, "m"), axis=2), s.w(2, 2, 3))


@pytest.mark.parametrize(
    ("backend", "draw", "symbols", "reason"),
    [
        ("cublas", lambda s: s.op("MatMul", s.x(3, "n"), s.x("n", 5)), "n", "n may be 0"),
        ("tensorrt", over_two_lengths, "nm", "negative at the"),
    ],
)
def test_a_range_that_a_library_cannot_cover_is_refused(backend, draw, symbols, reason):
    draw(sketch := Sketch())
    with workshop(sketch.model(), [backend], dims=dict.fromkeys(symbols, "0..40")) as shop:
        assert shop.graph.nodes[-1] not in [
            node for candidate in shop.candidates(backend) for node in candidate.group.nodes
        ]
        assert reason in " ".join(shop.catalog.offers[backend].refusals.values())


@standins
def test_a_range_in_reduced_precision():
    assert worst_error(mixed_module(tensorrt=True, precision="fp16", batches="1..8")) > 1e-5


@standins
@pytest.mark.slow
def test_optimize_load_and_profile(tmp_path):
    pin = {f"{name}/*": name for name in ("cudnn", "cublas", "tensorrt", "tvm")}
    options = {"dims": {"n": "1..8"}, "pin": pin, "search": "op", "backends": list(pin.values())}
    collage.optimize(model(), target="cuda", **options).save(tmp_path / "m.collage")
    module = collage.load(tmp_path / "m.collage")
    assert {group["backend"] for group in module.report["groups"]} == set(pin.values())
    assert not [row for row in module.report["rejected"] if "variant" in row]
    for batch in [*range(1, 9)] * 3:
        call(module, batch)
    assert module.instance().captured and not module.stats["fallback_calls"]
    busy, _, _ = busy_steps(tmp_path / "m.collage")
    assert [step["backend"] for step in busy] == ["cudnn", "tensorrt", "cudnn", "cublas"]
