"""A plug-in whose products round their weights, at costs that are fixed, so tests are not timed."""

import numpy as np
from models import normal, parse

import collage
from collage import Backend, Narrow, Pattern, PythonKernel, Variant, anything, op

LEVELS = {"int16": 32767, "int8": 127, "int4": 7}
COSTS = {"": 10.0, "int16": 8.0, "int8": 4.0, "int4": 2.0}


def product(x, w, y):
    y[...] = x @ w


def rounded_product(x, steps, scale, y, off=1.0):
    y[...] = x @ (steps * scale * off)


class Rounding(Backend):
    name, symbolic = "rounding", False
    patterns = (Pattern("product", op("matmul")(anything().named("x"), anything().named("w"))),)
    emulates, off = True, 1.0

    def narrow_variants(self, match, target, calibration):
        (node,), graph = match.group.nodes, match.group.graph
        weight = graph.constants[name := node.inputs[1]]
        for precision, levels in LEVELS.items():
            step = np.abs(weight).max(0) / np.float32(levels)
            dtype = "int16" if levels > 127 else "int8"
            made = (weight / step).round().astype(dtype)
            factors = (
                calibration.weight(f"{name} {precision}", made.shape, dtype, made.copy),
                calibration.weight(f"{name} {precision} step", step.shape, "float32", step.copy),
            )
            emulations = {node.index: lambda exact, x, w, own=made * step: exact(x, own)}
            narrow = Narrow(precision, "", emulations if self.emulates else {}, {name: factors})
            yield Variant(precision, settings=factors, narrow=narrow)

    def lower(self, match, variant, target):
        if variant.narrow:
            arguments = [match.argument("x"), *variant.settings]
            return PythonKernel(arguments, rounded_product, {"off": self.off})
        return PythonKernel([match.argument("x"), match.argument("w")], product)

    def cost(self, match, variant, measured_ms):
        return COSTS[variant.name]


def branches(rows=8, width=64):
    """Three equal products, whose errors reach the output very unequally, and one more."""
    text = f"""g (float[{rows},{width}] x) => (float[{rows},{width}] y) {{
        loud = MatMul(x, a)  middling = MatMul(x, b)  faint = MatMul(x, c)
        tenth = Mul(middling, k)  thousandth = Mul(faint, m)  two = Add(loud, tenth)
        three = Add(two, thousandth)  bent = Tanh(three)  y = MatMul(bent, d) }}"""
    weights = {name: normal(width, width, seed=i) / 8 for i, name in enumerate("abcd")}
    return parse(text, **weights, k=np.float32(0.1), m=np.float32(0.001))


def calls(count=16, first=0, rows=8, width=64):
    return [{"x": normal(rows, width, seed=100 + first + seed)} for seed in range(count)]


def within(max_error, model=None, backend=None, **options):
    usual = {"inputs": calls(), "search": "op", "threads": 1, "backends": [backend or Rounding()]}
    return collage.optimize(model or branches(), max_error=max_error, **usual | options)


def formats(module):
    groups = module.report["groups"]
    return {g["nodes"][0]: g["precision"] for g in groups if g["backend"] == "rounding"}
