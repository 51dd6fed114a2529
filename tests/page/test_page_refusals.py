"""A refusal, which the page quotes, names the one cause that holds."""

import re

import numpy as np
import pytest
from models import normal, parse

import collage

WEIGHTS = {"last": np.array([-1]), "first": np.array([0]), "w": normal(8, 8)}
WEIGHTS |= {"each": normal(4, 8), "taps": normal(2, 2, 3), "gates": normal(1, 12, 8)}
WEIGHTS |= {"again": normal(1, 12, 4)}
ROWS = "(float[4,8] x) => (y)"


@pytest.mark.parametrize(
    ("backend", "ends", "nodes", "cause"),
    [
        ("tvm-tiled", ROWS, "y = ReduceMean(x, last)", "rows of 8 end as rows of 1"),
        ("tvm-tiled", ROWS, "y = ReduceMean<keepdims=0>(x, last)", "mean drops its axis"),
        ("tvm-tiled", ROWS, "y = ReduceSum(x, first)", "this one is over [0] of 2 axes"),
        ("tvm-tiled", ROWS, "y = Softmax<axis=0>(x)", "a softmax only over the last axis"),
        ("tvm-tiled", ROWS, "y = Pow(x, each)", "only if its exponent is one constant"),
        (
            "tvm-tiled",
            "(float[1,2,9] x) => (y)",
            "y = ConvTranspose<dilations=[2]>(x, taps)",
            "dilated",
        ),
        (
            "tvm-tiled",
            "(float[3,1,8] x) => (y)",
            # With Elu it cannot be spelled as a Scan, so the backend is asked.
            'y = GRU<hidden_size=4, clip=1.0, activations=["Sigmoid", "Elu"]>(x, gates, again)',
            "no GRU with clip",
        ),
        ("mkl", ROWS, "m = MatMul(x, w)  y = Add(m, each)", "one value for each column"),
        ("mkl", "(float[8] x) => (y)", "y = MatMul(x, w)", "a vector, not a matrix"),
        ("onednn", ROWS, "m = MatMul(x, w)  y = Sub(each, m)", "only on the left"),
        ("onednn", "(double[4,8] x) => (y)", "y = Softmax(x)", "float32, not float64"),
    ],
)
def test_a_refusal_gives_its_real_cause(backend, ends, nodes, cause):
    weights = {name: array for name, array in WEIGHTS.items() if name in re.findall(r"\w+", nodes)}
    model = parse(f"g {ends} {{ {nodes} }}", **weights)
    listing = collage.optimize(model, backends=backend, target="cpu", dry_run=True)
    (reason,) = {row["reason"] for row in listing["rejected"] if row["backend"] == backend}
    assert cause in reason
