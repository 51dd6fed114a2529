"""Models of many small cases, and modules for them that have no engine."""

import numpy as np
from models import assert_same, expected, failures, parse

import collage

RNG = np.random.default_rng(0)
F = np.float32


def noise(*shape):
    return RNG.standard_normal(shape, F)


def without_engine(model, calls, backends="tvm", **options):
    """A module that is made from the first call, and is right on them all."""
    settings = {"target": "cpu", "search": "op", "threads": 1, "race": False, **options}
    module = collage.optimize(model, inputs=calls[0], backends=backends, **settings)
    assert failures(module) == []
    for call in calls:
        assert_same(module.run(call), expected(model, call))
    assert module.stats["fallback_calls"] == 0
    return module


def side_by_side(inputs, lines, opset=20, **weights):
    """The results of each line are outputs, but for those whose names start with a `t`."""
    names = (name.strip() for line in lines for name in line.split("=")[0].split(","))
    results = ", ".join(name for name in names if not name.startswith("t"))
    arrays = {name: np.asarray(value) for name, value in weights.items()}
    model = parse(f"g ({inputs}) => ({results}) {{ {' '.join(lines)} }}", opset, **arrays)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model
