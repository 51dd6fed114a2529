"""Values that stay in 16 bits from the first layer to the last, over the stand-ins."""

import json
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from gpu_support import counts, largest_first, minilm, python, worst_error

from collage.graph.form import Form
from collage.optimizer.accuracy.calibration import Calibrator
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.runtime.module import RuntimeModule
from scripts.gpu.cases import Sketch, attention, spelled_gelu, spelled_norm
from scripts.gpu.launches import BACKENDS, count, fewest_launches
from scripts.gpu.modules import workshop


def launched(module):
    """What the stand-in device is given for one call, less its inputs and outputs."""
    context, before = module.instance(), counts("launches")
    context.device.launch(lambda: [call() for call in context.calls()])
    (number,) = counts("launches") - before
    context.device.memory.wait()
    return number


@pytest.mark.slow
@pytest.mark.standins
def test_resnet50():
    with workshop("workload:resnet50", BACKENDS, precision="fp16") as shop:
        chosen = fewest_launches(shop)
        built = shop.whole("ResNet-50", chosen)
    counted = count(built.contents.program)
    assert counted.total <= 62 and counted.casts <= 4
    forms = [set(c.layouts) for c in chosen if c.match.pattern.startswith("conv")]
    assert forms == [{"channels_last float16"}] * 53
    matrices = (w for w in built.contents.program.weights if np.prod(w.shape) > max(w.shape))
    assert {weight.dtype for weight in matrices} == {"float16"}
    assert 1e-5 < worst_error(built) < 1e-2


@pytest.fixture
def minilm_path():
    return minilm()


@pytest.mark.slow
@pytest.mark.standins
def test_minilm(minilm_path):
    settings = {"dims": {"batch_size": 2, "sequence_length": 5}, "precision": "fp16"}
    with workshop(minilm_path, BACKENDS, **settings) as shop:
        chosen = fewest_launches(shop)
        built = shop.whole("MiniLM", chosen)
    patterns = Counter(c.match.pattern for c in chosen)
    assert (patterns["embedding"], patterns["parallel_products"], patterns["attention"]) == (
        1,
        6,
        6,
    )
    counted = count(built.contents.program)
    assert (counted.total, counted.casts) == (3 + 6 * 8, 1)  # the layers share one narrow mask
    module = RuntimeModule(built.contents)
    assert 1e-5 < worst_error(built, module) < 2e-3 and launched(module) == counted.total


@pytest.mark.slow
@pytest.mark.standins
def test_the_count_is_what_the_device_is_asked_to_launch():
    s = Sketch()
    s.op("CumSum", s.op("MatMul", s.x(6, 8), s.w(8, 50)), s.constant(1))
    with workshop(s.model(), ["cublas"]) as shop:
        built = shop.whole("scan", largest_first(shop, ["cublas", "tvm"]))
    program = built.contents.program
    assert count(program).total == launched(RuntimeModule(built.contents))
    assert count(program).total > 2 * 6  # its two loops have a launch for each bit of 50


def _reciprocal_norm(s, x, width):
    last = s.constant([-1])
    centred = s.op("Sub", x, s.op("ReduceMean", x, last))
    variance = s.op("ReduceMean", s.op("Mul", centred, centred), last)
    factor = s.op("Reciprocal", s.op("Sqrt", s.op("Add", variance, s.constant(1e-5))))
    return s.op("Add", s.op("Mul", s.op("Mul", centred, factor), s.w(width)), s.w(width))


def _keras_norm(s, x, width):
    last = s.constant([-1])
    mean = s.op("ReduceMean", x, last)
    centred = s.op("Sub", x, mean)
    variance = s.op("ReduceMean", s.op("Mul", centred, centred), last)
    factor = s.op("Reciprocal", s.op("Sqrt", s.op("Add", variance, s.constant(1e-5))))
    factor = s.op("Mul", factor, s.w(width))
    return s.op("Add", s.op("Mul", x, factor), s.op("Sub", s.w(width), s.op("Mul", mean, factor)))


def _rms_norm(s, x, width):
    power = s.op("ReduceMean", s.op("Pow", x, s.constant(2.0)), s.constant([-1]))
    root = s.op("Sqrt", s.op("Add", power, s.constant(1e-6)))
    return s.op("Mul", s.w(width), s.op("Mul", x, s.op("Div", s.constant(1.0), root)))


SPELLINGS = {
    "operator": lambda s, x, width: s.op("LayerNormalization", x, s.w(width), s.w(width)),
    "no shift": lambda s, x, width: s.op("LayerNormalization", x, s.w(width)),
    "power": spelled_norm,
    "reciprocal": _reciprocal_norm,
    "keras": _keras_norm,
    "rms": _rms_norm,
    "gelu": lambda s, x, width: s.op("Gelu", x),
    "erf": lambda s, x, width: spelled_gelu(s, x),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_bias_a_residual_and_what_follows_are_one_kernel(spelling):
    s = Sketch()
    x = s.op("MatMul", s.x(2, 3, 4), s.w(4, 16))
    summed = s.op("Add", s.op("Add", s.w(16), s.op("MatMul", x, s.w(16, 16))), x)
    s.op("MatMul", SPELLINGS[spelling](s, summed, 16), s.w(16, 4))
    with workshop(s.model(), BACKENDS, precision="fp16") as shop:
        shop.catalog.add_usual()
        between = {node.index for node in shop.graph.nodes if node.op != "MatMul"}
        assert any(
            (c.group.members, c.variant.name) == (between, "by rows")
            and set(c.layouts) == {"plain float16"}
            for c in shop.catalog.candidates
        )


def layers(gain):
    """The results of `up` are `gain` times its inputs, and `down` takes that back."""
    s, rng = Sketch(), np.random.default_rng(1)
    x = s.x(4, 16)
    for name, scale in (("up", gain), ("down", 1 / gain), ("next", 1), ("last", 1)):
        x = s.op("MatMul", x, s.constant(rng.standard_normal((16, 16)) * scale / 4), name=name)
    return s.model()


def narrow_values(candidates):
    ports = (port for c in candidates for port in (*c.inputs, *c.outputs))
    return {(name, dtype) for name, form in ports if (dtype := Form(form).dtype)}


@pytest.mark.parametrize(
    ("gain", "precision", "fits"),
    [(1, "fp16", True), (1e5, "fp16", False), (1e-6, "fp16", False), (1e5, "bf16", True)],
)
def test_a_value_out_of_range_stays_wide(gain, precision, fits):
    with workshop(layers(gain), BACKENDS, precision=precision) as shop:
        shop.catalog.add_usual()
        narrow = {name for name, _ in narrow_values(shop.catalog.candidates)}
    assert ("up" in narrow) == fits and "next" in narrow


def test_a_budget_is_offered_fp16_and_else_bf16():
    def offered(model):
        with workshop(model, BACKENDS, precision="fp16") as measured:
            beyond = measured.graph.beyond_float16
        with workshop(model, BACKENDS) as shop:
            shop.graph.beyond_float16, reference = beyond, OnnxRuntimeReference(shop.job.model, 1)
            shop.catalog.add_usual()
            assert not narrow_values(shop.catalog.candidates)
            formats = ["fp16", "bf16"]
            shop.catalog.add_narrow(Calibrator(shop.graph, reference, shop.job.samples, formats))
            return [c for c in shop.catalog.candidates if c.precision]

    found = offered(layers(1e5))
    by_layer = {(c.group.nodes[0].name, c.precision) for c in found if c.backend.name == "cublas"}
    assert by_layer == {("up", "bf16"), ("down", "bf16"), ("next", "fp16"), ("last", "fp16")}
    attention(sketch := Sketch())
    assert "attention" in {c.match.pattern for c in offered(sketch.model())}


@pytest.mark.slow
def test_the_search_narrows_what_fits_the_range_and_the_budget(standins, tmp_path):
    (tmp_path / "m.onnx").write_bytes(layers(1e5).SerializeToString())
    (tmp_path / "calls").mkdir()
    for number, x in enumerate(np.random.default_rng(0).standard_normal((16, 4, 16), np.float32)):
        np.savez(tmp_path / "calls" / f"{number}.npz", x0=x)

    def optimize(flags):
        line = f"optimize m.onnx --backends cublas --search op --report r.json {flags}"
        env = standins | {"STANDIN_SLOW_FP32": "1"}
        done = python("-m", "collage", *line.split(), env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        report = json.loads((tmp_path / "r.json").read_text())
        assert not [row for row in report["rejected"] if "variant" in row]
        return report, [group["precision"] for group in report["groups"]]

    report, formats = optimize("--precision fp16")
    assert formats == ["tf32", "tf32", "fp16", "fp16"]
    assert [(c["value"], c["to"]) for c in report["conversions"]] == [("down", "plain float16")]
    report, formats = optimize("--max-error 0.05 --inputs calls")
    assert formats == ["bf16", "bf16", "fp16", "fp16"] and 1e-3 < report["budget"]["error"] < 0.05
    report, formats = optimize("--max-error 0.0012 --inputs calls")
    assert formats == ["fp32", "fp32", "fp16", "fp16"] and 1e-5 < report["budget"]["error"] < 0.0012
