"""Which axis `stream(last=True)` cuts."""

import numpy as np
import pytest
from models import assert_same, expected, normal, parse

import collage
from collage.graph import sizes
from collage.graph.sizes import Symbol
from collage.runtime import positions
from collage.runtime.program import BaseProgram
from collage.runtime.spec import TensorSpec

B, S, P, E = (Symbol(name, "", 0).dim for name in "bspe")


def axis(output, given, before=None, after=None):
    def specs(**shapes):
        own = {name: shape for name, shape in shapes.items() if shape}
        return tuple(TensorSpec(n, tuple(map(sizes.stored, s)), "float32") for n, s in own.items())

    edges = specs(x=given, past=before), specs(y=output, present=after or before)
    pairs = {"present": "past"} if before else {}
    return positions.axes([BaseProgram(b"", *edges, (), (), 0)], pairs).get("y")


@pytest.mark.parametrize(
    ("output", "others", "wanted"),
    [
        ((B, S, 50), [(B, S), (B, 4, P, 8), (B, 4, P + S, 8)], 1),
        ((B, 4, S, P + S), [(B, S), (B, 4, P, 8), (B, 4, P + S, 8)], 2),
        ((S, 50), [(S,), (4, P, 8), (4, P + S, 8)], 0),
        ((B, E, 8), [(B, S, E), (B, P, 8), (B, P + S, 8)], None),
        ((B, 4, 1, E), [(B, 1, E), (B, P, 8), (B, P + 1, 8)], None),
        ((1, 4, 5, 5), [(1, 5), (1, P, 8), (1, P + 5, 8)], 2),
        ((S, 1, B, 20), [(S, B, 8), (1, B, 20)], 0),
        ((B, S, 20), [(B, S, 8), (1, B, 20)], 1),
        ((5, 1, 3, 20), [(5, 3, 8), (1, 3, 20)], 0),
        ((3, 1, 20), [(3, 1, 8), (1, 3, 20)], None),
        ((B, S, 50), [(B, S)], 1),
        ((B, 5, 50), [(B, 5)], 1),
    ],
)
def test_it_is_the_one_with_the_steps_positions(output, others, wanted):
    assert axis(output, *others) == wanted


def test_it_is_refused_where_nothing_tells():
    with pytest.raises(collage.OptionError, match="which axis"):
        axis((1, 4, 4, 8), (1, 4), (1, P, 8), (1, P + 4, 8))


@pytest.mark.parametrize("backend", ["tvm", "onnxruntime"])
def test_a_stream_cuts_that_axis(backend):
    text = """g (float[2,3,seq,8] x, float[2,3,past,8] past_k) => (y, present_k) {
        present_k = Concat<axis=2>(past_k, x)  t = Transpose<perm=[0,1,3,2]>(present_k)
        y = MatMul(x, t) }"""
    model, past = parse(text), np.zeros((2, 3, 0, 8), "f")
    module = collage.optimize(model, dims="seq=1..8 past=0..15", backends=backend, search="op")
    stream = module.stream(last=True)
    for count in (5, 1, 3):
        want = expected(model, (step := {"x": normal(2, 3, count, 8)}) | {"past_k": past})
        assert_same(stream.run(step), {"y": want["y"][:, :, -1:]})
        assert_same(stream.state, {"past_k": (past := want["present_k"])})
