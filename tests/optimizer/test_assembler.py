"""Sizes that kernels find, branches and loops, from Python and from C."""

import numpy as np
import pytest
from c_calls import Library
from handmade import compiled, linked
from models import assert_same

import collage
from collage.graph import sizes
from collage.graph.sizes import Symbol
from collage.optimizer.lower.assembler import Assembler, Label
from collage.runtime.format.archive import Contents
from collage.runtime.packing import Weight
from collage.runtime.program import COPY, Buffer, Found, Program
from collage.runtime.sizes import Bounds
from collage.runtime.spec import TensorSpec

EACH = "for (long i = 0; i < TENSOR(0).shape[0]; ++i)"
KERNELS = {
    "positive": f"""long n = 0; {EACH} if (DATA(float, 0)[i] > 0) DATA(float, 1)[n++] =
        DATA(float, 0)[i]; return *DATA(float, 0) == 99 ? 1000 : n;""",
    "add": f"{EACH} DATA(float, 2)[i] = DATA(float, 0)[i] + DATA(float, 1)[i]; return 0;",
    "scale": f"{EACH} DATA(float, 2)[i] = DATA(float, 0)[i] * *DATA(float, 1); return 0;",
}
N, KEPT, CHOSEN, TURN, GROWN = (Symbol(name, "", 0).dim for name in ("n", "k", "c", "t", "g"))
THREE = Weight("three", (1,), "float32")


def floats(*shape):
    return Buffer(shape, "float32")


def found(symbol, most):
    return Found(str(symbol), sizes.stored(most))


def assembled():
    """See `answers`."""
    code, out = Assembler(), {}
    x, flag = code.block(floats(N)), code.block(Buffer((), "bool"))
    for given in (x, flag):
        code.keep(given)

    def made(kernel, first, second, length):
        code.call(kernel, [first, second, result := code.block(floats(length))])
        return result

    code.call("positive", [x, room := code.block(floats(N))], found(KEPT, N))
    out["kept"] = kept = code.view(room, [KEPT])
    out["tail"] = code.view(x, [N - KEPT], KEPT)

    either, other, end = code.variables([floats(CHOSEN)], [found(CHOSEN, N)]), Label(), Label()
    code.jump(other, unless=flag)
    code.assign(either, [made("scale", kept, code.weight(THREE), KEPT)])
    code.jump(end)
    code.place(other)
    code.assign(either, [made("scale", x, code.weight(THREE), N)])
    code.place(end)
    (out["either"],) = either.operands

    out["rows"] = rows = code.block(floats(KEPT, N))
    buffers, top, end = [floats(N), floats(N), floats(GROWN)], Label(), Label()
    carried = code.variables(buffers, [found(GROWN, N * N + N)])
    a, b, grown = out["a"], out["b"], out["grown"] = carried.operands
    code.assign(carried, [x, made("add", x, x, N), x])
    code.set(found(TURN, 0), 0)
    code.place(top)
    code.jump(end, unless=code.size(KEPT - TURN))
    total, longer = made("add", a, b, N), code.block(floats(GROWN + N))
    code.call(COPY, [total, code.view(rows, [N], TURN * N)])
    code.call(COPY, [grown, code.view(longer, [GROWN])])
    code.call(COPY, [total, code.view(longer, [N], GROWN)])
    code.assign(carried, [total, a, longer])
    code.set(found(TURN, N), TURN + 1)
    code.jump(top)
    code.place(end)
    out["late"] = made("add", a, x, N)

    for operand in out.values():
        code.keep(operand)
    segments, objects = code.finish(), compiled(**KERNELS)

    def specs(named):
        own = {name: code.operands[at] for name, at in named.items()}
        return tuple(TensorSpec(name, each.shape, each.dtype) for name, each in own.items())

    edges = specs({"x": x, "flag": flag}), specs(out)
    listed = tuple(code.operands), tuple(code.instructions), segments, tuple(out.values())
    program = Program(linked(objects), *edges, tuple(code.weights), (), 0, (), *listed)
    needs = {"machine": collage.runtime.host.processor().machine, "flags": []}
    report = {"tolerance": {"rtol": 0}, "points": [{"sizes": {"n": 3}}]}
    more = {"ranges": {"n": Bounds(1, 5000, "x", 0)}, "objects": objects}
    weights = {"three": np.float32([3])}
    return Contents("cpu", 1, needs, program, weights, {}, report, b"", b"", (), **more)


def answers(x, flag):
    kept, a, b, rows = x[x > 0], x, x + x, []
    for _ in kept:
        a, b = a + b, a
        rows.append(a)
    return {
        "kept": kept,
        "tail": x[len(kept) :],
        "either": 3 * (kept if flag else x),
        "rows": np.float32(rows).reshape(-1, len(x)),
        "a": a,
        "b": b,
        "grown": np.concatenate([x, *rows]),
        "late": a + x,
    }


def calls():
    rng = np.random.default_rng(0)
    for length, share in [(7, 0.5), (1, 1), (7, 0), (5000, 0.002), (7, 0.5), (7, 0.5), (9, 1)]:
        for flag in (False, True):
            x = rng.random(length, np.float32) - np.float32(1 - share)
            yield {"x": x, "flag": np.array(flag)}


@pytest.mark.parametrize("language", ["Python", pytest.param("C", marks=pytest.mark.slow)])
def test_found_sizes_branches_and_loops(language, tmp_path):
    collage.Module(assembled()).save(tmp_path / "m")
    module = collage.load(tmp_path / "m")
    run = Library(module.contents, tmp_path).run if language == "C" else module.stream().run
    for call in calls():
        assert_same(run(call), answers(**call))
    with pytest.raises(ValueError, match=r"is 1000, outside 0\.\.2"):
        run({"x": np.float32([99, 1]), "flag": np.array(True)})
    assert_same(run(call), answers(**call))
