"""Two plug-ins with made-up costs, each of which is far behind if it runs the whole model."""

from typing import ClassVar

import numpy as np

from collage import Backend, Pattern, PythonKernel, anything, op

X = anything().named("x")


def in_turn(x, y, names):
    for name in names.split("_"):
        x = getattr(np, name)(x)
    y[...] = x


class Priced(Backend):
    symbolic = False
    costs: ClassVar[dict[str, float]]

    def lower(self, match, variant, target):
        return PythonKernel([match.argument("x")], in_turn, {"names": match.pattern})

    def cost(self, match, variant, measured_ms):
        return self.costs[match.pattern]


class Fusing(Priced):
    name = "fusing"
    patterns = (Pattern("tanh_cos", op("cos")(op("tanh")(X))), Pattern("sin", op("sin")(X)))
    costs: ClassVar = {"tanh_cos": 1.0, "sin": 500.0}


class Single(Priced):
    name = "single"
    costs: ClassVar = {"tanh": 200.0, "cos": 300.0, "sin": 1.0}
    patterns = tuple(Pattern(name, op(name)(X)) for name in costs)
