"""Seeded samples of the long checks in `scripts/`, and the model-zoo graphs of the onnx package."""

import random
from pathlib import Path

import onnx
import pytest
from tvm import te, topi

import collage
from collage.backends.api import TirKernel, Variant
from collage.backends.untuned import Untuned

pytest.importorskip("onnxruntime")
from scripts.conformance import hard_cases, hard_sweep, node_cases, random_placements

ZOO = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.mark.slow
def test_a_sample_of_the_node_cases_passes():
    draw, verdicts = random.Random(0), {}
    for family in draw.sample(node_cases.families(), 30):
        if cases := node_cases.cases(family):
            case = draw.choice(cases)
            verdicts[case.name] = node_cases.judge(case)
    assert {n: v for n, v in verdicts.items() if v["verdict"] in ("failed", "caught")} == {}
    assert sum(row["verdict"] == "kernels" for row in verdicts.values()) >= 15


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_a_random_placement_gives_the_references_values(seed):
    assert random_placements.check(seed)


@pytest.mark.parametrize("backend", hard_sweep.BACKENDS)
def test_a_sample_of_the_hard_sweep_has_only_stated_differences(backend):
    cases = hard_cases.cases()
    sample = random.Random(0).sample(cases, 12)
    sample += [case for case in cases if case.name == "MatMul" and case not in sample]
    try:
        taken, found = hard_sweep.run(sample, [backend])
    except collage.UnavailableError as error:
        pytest.skip(str(error))
    assert taken[backend] and hard_sweep.unstated(found) == []


class Careless(Untuned):
    """Beside each right kernel it offers one that gives zeros."""

    def variants(self, match, target):
        yield from super().variants(match, target)
        yield Variant("zeros")

    def lower(self, match, variant, target):
        if variant.name != "zeros":
            return super().lower(match, variant, target)
        specs = [match.group.graph.specs[name] for name in match.group.outputs]
        zeros = [topi.full(spec.dims, spec.dtype, 0) for spec in specs]
        return TirKernel([], lambda: te.create_prim_func(zeros))


def test_a_wrong_kernel_is_a_failure_though_the_search_goes_round_it():
    with pytest.raises(AssertionError, match=r"was rejected.*zeros.*wrong values"):
        random_placements.check(0, backends=[Careless()])


def zoo_graph(name):
    return ZOO / f"light_{name}.onnx"


@pytest.mark.parametrize("name", ["inception_v1", "shufflenet"])
def test_a_zoo_graph_needs_no_engine(name):
    listing = collage.optimize(zoo_graph(name), backends="tvm", dry_run=True)
    assert listing["supports"] and listing["engine_only"] == []
