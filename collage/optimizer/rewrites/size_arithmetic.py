"""A model's arithmetic on its own sizes, as constants, in which a size may be a symbol."""

import functools
import math
from collections.abc import Mapping

import numpy as np
import onnx

from collage.graph import float_sizes
from collage.graph.model import Model
from collage.graph.operators import Trait, has, record
from collage.graph.operators.generators import measured
from collage.graph.site import Rewrite
from collage.graph.sizes import plainest
from collage.optimizer.rewrites.inference import evaluate
from collage.optimizer.rewrites.rule import Rule, Stage

_MOST_ELEMENTS = 64


class SizeArithmetic(Rule):
    stage = Stage.FOLD

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._floats: dict[str, np.ndarray] = {}
        """Values that sizes alone decide, and that may yet turn into whole sizes again."""
        self._first: dict[object, str] = {}

    def matches(self, node: onnx.NodeProto) -> bool:
        reads_sizes = any(name in self._floats or name in self.model.sized for name in node.input)
        return has(node, Trait.MEASURES) or (reads_sizes and not node.domain)

    def rewrite(self, r: Rewrite) -> None:
        model, outputs = r.model, [name for name in r.node.output if name]
        results = [measured(r)] if has(r.node, Trait.MEASURES) else self._computed(r, outputs)
        if any(
            n is None or isinstance(n, float_sizes.Curve) for each in results for n in each.flat
        ):
            self._floats.update(zip(outputs, results, strict=True))
            raise NotImplementedError("no formula gives it")
        values = {n: plainest(each, r.dtype(n)) for n, each in zip(outputs, results, strict=True)}
        symbolic = [name for name in outputs if values[name].dtype == object]
        r.require(all("int" in r.dtype(name) for name in symbolic), "it is no size")
        # The caller, or a subgraph, gets a tensor, which the node stays to make.
        stays = symbolic and any(map(model.is_fixed, outputs))
        for name, value in values.items():
            own = f"collage/known/{name}" if stays else name
            model.types[own] = model.types[name]
            if name in symbolic:
                model.sized |= {own: value} if stays else {}  # where a subgraph's body looks for it
                own = self._first.setdefault((model.spec(name).describe(), *value.flat), own)
            (model.sized if name in symbolic else model.constants)[own] = value
            model.redirect(name, own)
        if not stays:
            model.replace(r.node)

    def _computed(self, r: Rewrite, outputs: list[str]) -> list[np.ndarray]:
        own, names = record(r.node), [name for name in r.node.input if name]
        known = {name: self._floats.get(name, r.model.known(name)) for name in names}
        r.require(all(value is not None for value in known.values()), "it reads data")
        r.require(
            sum(math.prod(r.shape(name)) for name in outputs) <= _MOST_ELEMENTS, "it is large"
        )
        dtypes = {r.dtype(name) for name in (*names, *outputs)} - {"int32", "int64"}
        whole = dtypes <= {"bool"} and self._floats.keys().isdisjoint(names)
        r.require(whole or dtypes <= {"float32", "float64"})
        values = {name: np.asarray(value, object) for name, value in known.items()}
        if has(r.node, Trait.MOVES):
            return _moved(r, values)
        function, operands = own.on_sizes if whole else own.on_floats, list(map(values.get, names))
        if function is None:
            raise NotImplementedError("it has no form for sizes")
        if not whole:
            function = functools.partial(float_sizes.apply, function, r.dtype(), r.result_dtype)
        if has(r.node, Trait.REDUCES):
            r.require(len(r.shape()) == 1 and not r.setting("noop_with_empty_axes"))
            return [np.full(r.result_shape, functools.reduce(function, values[names[0]]), object)]
        return [np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)]


def _moved(r: Rewrite, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The operator moves each element's number instead, and that says where the element goes."""
    data = dict.fromkeys(r.node.input[record(r.node).copies or slice(0)])
    r.require(values.keys() - data.keys() <= r.model.constants.keys(), "its settings vary")
    feed = {name: r.model.constants[name] for name in values if name not in data}
    elements: list[object] = []
    for name in data:
        numbers = np.arange(values[name].size, dtype=r.dtype(name)) + len(elements)
        feed[name] = numbers.reshape(values[name].shape)
        elements += values[name].flat
    table, places = np.array(elements, object), evaluate(r.node, r.model, feed)
    return [np.asarray(table[each.astype(int)], object) for each in places]
