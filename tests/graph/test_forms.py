"""A value can pass from one group to the next in a narrow type."""

import contextlib

import kernel_support
import numpy as np
import pytest
from models import normal, parse

from collage.cache import Cache
from collage.graph.form import Form, arranged
from collage.optimizer.lower.build import Builder
from collage.optimizer.lower.steps import Lowering
from collage.runtime.loading import instantiate

NARROW = Form("plain", "bfloat16")


def rounded(array):
    return arranged(array, NARROW).astype(np.float32)


@pytest.mark.parametrize(("read_as", "steps"), [(NARROW, 2), ("plain", 3)])
def test_bfloat16_stays_narrow_between_groups_or_is_converted(tmp_path, read_as, steps):
    x, w, v = normal(9, 40), normal(40, 24), normal(24, 10)
    text = "g (float[9,40] x) => (y) { a = MatMul(x, w)  h = Relu(a)  y = MatMul(h, v) }"
    catalog, candidates = kernel_support.offered(parse(text, w=w, v=v), precision="bf16")
    candidates = [each for each in candidates if "bf16" in each.variant.name]
    first = next(each for each in candidates if each.outputs == (("h", NARROW),))
    second = next(each for each in candidates if each.inputs == (("h", read_as),))
    with contextlib.closing(Cache(tmp_path / "cache")) as cache:
        lowering = Lowering(catalog.graph, catalog.lineup, catalog.target)
        program = Builder(lowering, cache, tmp_path).model([first, second])

    assert len(program.instructions) == steps
    between = program.operands[program.instructions[0].operands[-1]]
    assert (between.shape, between.dtype) == ((9, 24), "uint16")
    got = instantiate(program, {"w": w, "v": v}, "cpu", 1).run({"x": x})["y"]
    want = rounded(np.maximum(rounded(x) @ rounded(w), 0)) @ rounded(v)
    exact = np.maximum(x @ w, 0) @ v
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(exact - want)
