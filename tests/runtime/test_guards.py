"""A fast path that assumes something about values checks it, or the call takes a plain one."""

import kernel_support
import numpy as np
import pytest
from models import assert_same, expected, failures, normal, parse, placed
from rounding_backend import Rounding, formats

import collage
from collage.backends.tiled import Tiled
from collage.errors import GuardFailed
from collage.optimizer.placement import plain

NAN, INF = np.nan, np.inf


class Eager(Tiled):
    """Its guarded kernels always win."""

    def cost(self, match, variant, measured_ms):
        return measured_ms / (1000 if variant.guards or variant.assumes or variant.narrow else 1)


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def quick(model, backend, **options):
    return collage.optimize(model, backends=[backend], search="op", threads=1, **options)


def test_winograd_leaks_nothing_into_windows_that_do_not_touch_it():
    text = """g (float[1,32,33,34] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  y = Where(valid, c, zero) }"""
    model = parse(text, w=normal(32, 32, 3, 3), valid=np.arange(34) < 13, zero=np.float32(0))
    module, x = quick(model, Eager()), normal(1, 32, 33, 34)
    assert "winograd" in str([group["variant"] for group in module.report["groups"]])
    usual = [x, 1e6 * x, 1e-6 * x, 0 * x, changed(x, np.s_[..., 14:], 0)]
    odd = [changed(x, np.s_[:, :n, :, 14:], v) for v in (-9999, 1e20, NAN, INF) for n in (1, 32)]
    for calls, guarded in ((usual, 0), (odd, len(odd))):
        for each in calls:
            assert_same(module.run({"x": each}), expected(model, {"x": each}))
        assert guarded / 2 <= module.stats["guarded_calls"] <= guarded
    assert module.stats["fallback_calls"] == 0


def test_a_kernel_whose_guard_fails_on_the_users_calls_is_not_placed():
    model = parse("g (float[1,32,32,32] x) => (y) { y = Conv(x, w) }", w=normal(32, 32, 3, 3))
    calls = [{"x": normal(1, 32, 32, 32)}, {"x": changed(normal(1, 32, 32, 32), (0, 1, 2), NAN)}]
    module = quick(model, Eager(), inputs=calls)
    assert_same(module.run(calls[1]), expected(model, calls[1]))
    assert module.stats["guarded_calls"] == 0


@pytest.mark.parametrize("backend", ["onednn", "openvino"])
def test_a_library_keeps_a_nan_that_the_model_makes_itself(backend):
    text = """g (float[1,4,40] x) => (y) {
        l = Log(x)  a = Conv(l, w)  r = Relu(a)  b = Conv(r, w)  y = Relu(b) }"""
    model, x = parse(text, w=normal(4, 4, 3)), np.abs(normal(1, 4, 40))
    try:
        module = quick(model, backend, inputs={"x": x})
    except collage.UnavailableError as error:
        pytest.skip(str(error))
    assert placed(module)["r"] == placed(module)["y"] == backend
    for each in (x, changed(x, np.s_[..., 9], -1), changed(x, np.s_[..., 30], NAN)):
        assert_same(module.run({"x": each}), expected(model, {"x": each}))
    assert module.stats == {"calls": 3, "fallback_calls": 0, "guarded_calls": 2}


def test_weights_in_blocks_keep_an_infinity():
    text = """g (float[2,64] x) => (y) {
        p = com.microsoft.MatMulNBits<K=64, N=24, bits=4, block_size=32>(x, w, s)  y = Tanh(p) }"""
    steps = np.random.default_rng(0).integers(256, size=(24, 2, 16), dtype="u1")
    model = parse(text, w=steps, s=normal(24, 2) / 50)
    model.opset_import.add(domain="com.microsoft", version=1)
    module, x = quick(model, Eager()), normal(2, 64)
    for each in (x, changed(x, (0, 7), INF), changed(x, (1, 3), NAN)):
        assert_same(module.run({"x": each}), expected(model, {"x": each}))
    assert module.stats == {"calls": 3, "fallback_calls": 0, "guarded_calls": 2}


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_integer_kernels_take_their_scales_from_the_call():
    text = """g (float[1,16,9,9] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  d = Conv<group=16>(r, k)  b = Conv(d, v)
        f = Flatten<axis=2>(b)  y = MatMul(f, m) }"""
    shapes = {"w": (16, 16, 3, 3), "k": (16, 1, 3, 3), "v": (16, 16, 1, 1), "m": (49, 8)}
    model = parse(text, **{name: normal(*shape) for name, shape in shapes.items()})
    fitted = [{"x": 1 + normal(1, 16, 9, 9, seed=seed)} for seed in range(6)]
    catalog, found = kernel_support.narrow_offered(model, fitted, ["int8", "int16"])
    found = list(filter(kernel_support.one_of_each(), found))
    calls = [{"x": np.float32(gain) * fitted[0]["x"]} for gain in (1, 1e-4, 0.1, 0.5, 3, 12)]
    errors = {}
    for candidate, name, got, values in kernel_support.run(model, calls, catalog, found):
        errors.setdefault(candidate, []).append(error(got, values[name]))
    assert {"matmul", "conv_relu"} <= {candidate.match.pattern for candidate in errors}
    for candidate, (usual, *others) in errors.items():
        assert max(others) < 1.6 * usual + 1e-4, kernel_support.label(candidate)
    for candidate in found:
        with pytest.raises(GuardFailed):
            broken = {"x": changed(fitted[0]["x"], (0, 3, 4, 4), NAN)}
            list(kernel_support.run(model, [broken], catalog, [candidate]))


def test_hidden_keys_and_values_do_not_set_attentions_scale():
    kind = "float[1,2,20,16]"
    text = f"""g ({kind} q, {kind} k, {kind} v) => (y) {{ t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, t)  u = Where(seen, s, low)  p = Softmax(u)  y = MatMul(p, v) }}"""
    model = parse(text, seen=np.arange(20) < 15, low=np.float32(-1e30))
    call = {name: normal(1, 2, 20, 16, seed=ord(name)) for name in "qkv"}
    loud = call | {name: changed(call[name], np.s_[:, :, 15:], 1e4) for name in "kv"}
    found = list(kernel_support.narrow_results(model, [loud], ["int16"]))
    if not found:
        pytest.skip("this CPU has no products of 16-bit integers")
    assert max(error(got, want) for _, got, _, want in found) < 1e-3


def humming(loudness):
    """A hum that is added and taken off again leaves its rounding, however faint the input is."""
    weight, hum = normal(64, 64) / 8, loudness * normal(32, 64, seed=99)
    text = "g (float[32,64] x) => (y) { a = Add(x, hum)  b = MatMul(a, w)  y = Sub(b, echo) }"
    model = parse(text, w=weight, hum=hum, echo=hum @ weight)
    return model, [{"x": normal(32, 64, seed=seed)} for seed in range(16)]


@pytest.mark.parametrize(("loudness", "guarded"), [(0, 0), (3, 3)])
def test_fainter_inputs_stay_narrow_as_far_as_the_budget_holds(loudness, guarded):
    model, calls = humming(loudness)
    loose = quick(model, Eager(), inputs=calls, max_error=0.3, precision="int8")
    most = 1.6 * loose.report["budget"]["error"] if guarded else 0.3
    module = quick(model, Eager(), inputs=calls, max_error=most, precision="int8")
    assert module.report["budget"]["error"] > 1e-5
    for seed in range(20, 23):
        call = {"x": 0.3 * normal(32, 64, seed=seed)}
        got, wanted = module.run(call)["y"], expected(model, call)["y"]
        assert np.linalg.norm(got - wanted) <= most * np.linalg.norm(wanted)
    assert module.stats["guarded_calls"] == guarded


def test_a_faint_input_takes_a_more_accurate_placement_before_float32(tmp_path):
    def error(module, loudness):
        call = {"x": loudness * normal(32, 64, seed=20)}
        got, wanted = module.run(call)["y"], expected(model, call)["y"]
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

    model, calls = humming(3)
    options = {"inputs": calls, "precision": "int8", "backends": [Rounding()], "threads": 1}
    most = 1.6 * collage.optimize(model, max_error=0.3, **options).report["budget"]["error"]
    made = collage.optimize(model, max_error=most, **options)
    made.save(tmp_path / "m.collage")
    replayed = collage.optimize(model, max_error=most, placement=made.report, **options)
    for module in (collage.load(tmp_path / "m.collage"), replayed):
        (careful,) = module.report["branches"]
        assert formats(module) == {"b": "int8"}
        assert [g["precision"] for g in careful["groups"] if "rounding" in g] == ["int16"]
        assert most / 3 < error(module, 1) <= most and module.stats["guarded_calls"] == 0
        assert 2e-5 < error(module, 0.3) < most / 30
        assert error(module, 3) < 2e-6 and module.stats["guarded_calls"] == 2


def test_a_backends_plain_kernel_is_tried_where_anothers_is_measured(monkeypatch):
    class Ahead(Tiled):
        def cost(self, match, variant, measured_ms):
            return measured_ms / (1e6 if variant.guards else 1e3)

    found, place = [], plain.place

    def as_if_passed_over(placer, placements):
        known = placer.measurer.known
        with monkeypatch.context() as patch:
            patch.setattr(placer.measurer, "known", lambda c: c.backend.name == "tvm" and known(c))
            solve = placer.solve
            patch.setattr(placer, "solve", lambda *a, **k: patch.undo() or solve(*a, **k))
            found.append(place(placer, placements))
        return found[-1]

    monkeypatch.setattr(plain, "place", as_if_passed_over)
    model = parse("g (float[1,32,31,32] x) => (y) { y = Conv(x, w) }", w=normal(32, 32, 3, 3))
    collage.optimize(model, backends=[Ahead(), "tvm"], threads=1)
    assert {candidate.backend.name for candidate in found[-1].candidates} == {"tvm-tiled"}


def test_a_budget_holds_on_inputs_unlike_the_calibration():
    text = "g (float[8,64] x) => (y) { a = MatMul(x, w)  y = Tanh(a) }"
    model = parse(text, w=changed(normal(64, 64) / 8, 5, 0))
    calls = [{"x": normal(8, 64, seed=seed)} for seed in range(40)]
    module = quick(model, Eager(), inputs=calls[:16], max_error=0.02)
    assert module.report["budget"]["error"] > 1e-5 and not failures(module)
    for call in calls[16:]:
        module.run(call)
    assert module.stats["guarded_calls"] <= 1
    x = calls[0]["x"]
    for odd in (changed(x, np.s_[:, 5], 1e9), 1 + x / 100, 30 * x, changed(x, (0, 0), NAN)):
        assert_same(module.run({"x": odd}), expected(model, {"x": odd}))
