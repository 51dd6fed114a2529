"""A Relax function as the model: its names, sizes, calls and side effects."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from functions import build, stock
from models import assert_same, normal, placed, python
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import collage
from collage.backends.registry import survey

X = normal(4, 8)
QUICK = {"target": "cpu", "search": "op"}
W = relax.const(normal(8, 8))


@pytest.fixture
def heard(tmp_path):
    """What the packed functions were called with. A file shows calls in a forked process too."""
    log, kept = tmp_path / "calls", []
    log.touch()

    def note(label, tensor):
        kept.append(tensor)
        with open(log, "a") as file:
            print(label, file=file)

    def draw():
        note("draw", None)
        return tvm.runtime.tensor(np.full((8,), len(kept), np.float32))

    functions = {
        "test.note": note,
        "test.draw": draw,
        "test.double": lambda tensor: tensor.copyfrom(2 * tensor.numpy()),
        "test.negate": lambda x, out: (note("negate", x), out.copyfrom(-x.numpy()))[0],
    }
    for name, function in functions.items():
        tvm.register_global_func(name, function, override=True)
    yield lambda: (log.read_text().split(), kept)
    for name in functions:
        tvm_ffi.remove_global_func(name)


@I.ir_module
class Noisy:
    @R.function(pure=False)
    def main(x: R.Tensor((4, 8), "float32")):
        hidden = R.matmul(x, W)
        active = R.nn.relu(hidden)
        R.call_packed("test.note", R.str("late"), active, ty_args=R.Tuple())
        R.call_packed("test.note", R.str("early"), x, ty_args=R.Tuple())
        R.call_packed("test.note", R.str("early"), x, ty_args=R.Tuple())
        dead = R.exp(hidden)
        gone = R.call_dps_packed("test.negate", (x,), R.Tensor((4, 8), "float32"))
        unused = R.call_packed("test.draw", ty_args=R.Tensor((8,), "float32"))
        drawn = R.call_packed("test.draw", ty_args=R.Tensor((8,), "float32"))
        total = R.sum(x)
        R.print(total, format="total {}")
        y = R.add(active, drawn)
        return y


@pytest.mark.parametrize("backends", [None, "onnxruntime", "tvm-tiled"])
def test_effects_run_once_a_call_in_order_and_never_while_optimizing(heard, capfd, backends):
    module = collage.optimize(Noisy, backends=backends, target="cpu", time_budget=2)
    assert heard()[0] == []
    assert "total" not in "".join(capfd.readouterr())
    assert {"dead", "gone"}.isdisjoint(placed(module))
    active, once = np.maximum(X @ normal(8, 8), 0), ["late", "early", "early", "draw", "draw"]
    assert_same(module.run({"x": X}), {"y": active + 5})
    assert heard()[0] == once
    (line,) = capfd.readouterr().out.splitlines()
    assert float(line.removeprefix("total ")) == pytest.approx(X.sum(), 1e-4)
    assert_same(module.run({"x": 0 * X}), {"y": 0 * active + 10})
    assert heard()[0] == 2 * once
    assert_same({"kept": heard()[1][0].numpy()}, {"kept": active})


def test_a_saved_module_names_the_packed_function_that_it_lacks(tmp_path):
    collage.optimize(Noisy, backends="tvm", **QUICK).save(tmp_path / "m.collage")
    np.savez(tmp_path / "x.npz", x=X)
    done = python(
        "-m", "collage", "run", "m.collage", "--inputs", "x.npz", "-o", "y.npz", cwd=tmp_path
    )
    assert done.returncode == 2
    assert "'test.note', which is not registered" in done.stderr


def test_a_packed_function_may_write_to_its_argument(heard):
    @I.ir_module
    class Module:
        @R.function(pure=False)
        def main(x: R.Tensor((4, 8), "float32")):
            y = R.exp(x)
            before = R.negative(y)
            nothing = R.call_packed("test.double", y, ty_args=R.Object)
            after = R.call_dps_packed("test.negate", (y,), R.Tensor((4, 8), "float32"))
            return (before, after)

    got = collage.optimize(Module, backends="tvm", **QUICK).run({"x": X})
    assert_same(got, {"before": -np.exp(X), "after": -2 * np.exp(X)})


def test_only_the_branch_taken_has_effects(heard):
    @I.ir_module
    class Module:
        @R.function(pure=False)
        def main(x: R.Tensor((4, 8), "float32")):
            total = R.sum(x)
            R.assert_op(R.less(total, R.const(1e6, "float32")), total, format="too large: {}")
            if R.greater(total, R.const(0, "float32")):
                R.call_packed("test.note", R.str("yes"), x, ty_args=R.Tuple())
                y = R.exp(x)
            else:
                R.call_packed("test.note", R.str("no"), x, ty_args=R.Tuple())
                y = R.negative(x)
            return y

    module = collage.optimize(Module, backends="tvm,onnxruntime", **QUICK)
    assert_same(module.run({"x": abs(X)}), {"y": np.exp(abs(X))})
    assert_same(module.run({"x": -abs(X)}), {"y": abs(X)})
    with pytest.raises(collage.InputError, match=r"too large: (3\.2e\+07|32000000)"):
        module.run({"x": np.full_like(X, 1e6)})
    assert heard()[0] == ["yes", "no"]


@I.ir_module
class Layered:
    @T.prim_func(private=True, s_tir=True)
    def shift(a: T.Buffer((4, 8), "float32"), b: T.Buffer((4, 8), "float32")):
        for i, j in T.grid(4, 8):
            with T.sblock("shift"):
                row, column = T.axis.remap("SS", [i, j])
                b[row, column] = a[row, (column + 1) % 8]

    @R.function(private=True)
    def layer(x: R.Tensor(("m", 8), "float32")):
        return R.nn.relu(R.matmul(x, W))

    @R.function
    def varying(x: R.Tensor(("n", 8), "float32")):
        once = Layered.layer(x)
        twice = Layered.layer(once)
        return twice

    @R.function
    def main(x: R.Tensor((4, 8), "float32")):
        moved = R.call_tir(Layered.shift, (x,), R.Tensor((4, 8), "float32"))
        y = Layered.layer(moved)
        return (y, x, y)


def layer(x):
    return np.maximum(x @ normal(8, 8), 0)


def test_calls_of_tir_and_of_other_functions(tmp_path):
    collage.optimize(Layered, **QUICK).save(tmp_path / "m.collage")
    y = layer(np.roll(X, -1, 1))
    got = collage.InferenceSession(tmp_path / "m.collage").run(None, {"x": X})
    assert_same(dict(enumerate(got)), dict(enumerate([y, X, y])))


@pytest.mark.parametrize(
    "sizes", [{"dims": {"n": 4}}, {"input_shapes": {"x": (4, 8)}}, {"inputs": {"x": X}}]
)
def test_symbolic_sizes_are_given_as_for_onnx(sizes):
    module = collage.optimize(Layered, function="varying", backends="tvm-tiled", **sizes, **QUICK)
    assert_same(module.run({"x": X}), {"twice": layer(layer(X))})


def test_every_backend_takes_part_of_one_function():
    usable = [row["name"] for row in survey() if row["usable"]]
    names = [
        n for n in ("tvm", "tvm-tiled", "onednn", "mkl", "onnxruntime", "openvino") if n in usable
    ]

    def body(x):
        builder = relax.BlockBuilder.current()
        for name in names:
            x = builder.emit(relax.op.matmul(x, W), name)
        return x

    function = build(body, x=X)
    module = collage.optimize(function, pin={name: name for name in names}, **QUICK)
    assert placed(module) == {name: name for name in names}
    assert_same(module.run({"x": X}), {"gv": stock(function, X)[0]})


def test_weights_that_an_importer_left_as_parameters():
    function = build(relax.op.matmul, x=X, w=normal(8, 8))
    attributes = {"num_input": 1, "params": [tvm.runtime.tensor(normal(8, 8))]}
    function["main"] = function["main"].with_attrs(attributes)
    module = collage.optimize(function, backends="tvm-tiled", **QUICK)
    assert_same(module.run({"x": X}), {"gv": X @ normal(8, 8)})


def test_an_index_outside_its_table_is_refused():
    function = build(lambda x, i: relax.op.take(x, i + i, 0), x=X, i=np.arange(2))
    module = collage.optimize(function, backends="tvm", **QUICK)
    with pytest.raises(collage.InputError, match="outside its table"):
        module.run({"x": X, "i": np.array([0, 2])})


@I.ir_module
class Awkward:
    @R.function
    def shaped(size: R.Shape([2])):
        return R.zeros(size, "float32")

    @R.function
    def found(x: R.Tensor((4,), "float32")):
        distinct = R.unique(x)
        return distinct

    @R.function
    def endless(x: R.Tensor((4,), "float32")) -> R.Tensor((4,), "float32"):
        return Awkward.endless(x)

    @R.function(pure=False)
    def untyped(x: R.Tensor((4,), "float32")):
        state = R.call_packed("test.draw", ty_args=R.Object)
        R.print(state)
        return x


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Awkward, {}, "no Relax function 'main'. Pass function= one of"),
        (Awkward, {"function": "shaped"}, "parameter 'size'"),
        (Awkward, {"function": "found"}, "variable 'distinct' holds"),
        (Awkward, {"function": "endless"}, "must not call itself"),
        (Awkward, {"function": "untyped"}, "uses 'state'"),
        (Layered, {"function": "varying"}, "no size: n"),
        (Layered, {"function": "varying", "dims": {"n": "1..8"}}, "at fixed sizes"),
        ("workload:dcgan", {"function": "main"}, "of a Relax IRModule"),
    ],
)
def test_what_cannot_be_placed_is_refused_with_the_fix(module, options, message):
    with pytest.raises(collage.UsageError, match=message):
        collage.optimize(module, **options, **QUICK)
