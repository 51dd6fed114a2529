"""Some nodes as the steps that the reference takes: ONNX Runtime's, and those of records."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from collage.graph import sizes
from collage.graph.model import OWN_DOMAIN, Model
from collage.graph.operators import record
from collage.graph.randomness import is_random
from collage.graph.site import Rewrite, Site
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.externals.region import size_name
from collage.runtime.spec import Arrays

Stage = Callable[[Arrays], Arrays]
"""Gives more values, from those that are known."""


def stages(
    model: Model, nodes: list[onnx.NodeProto], wanted: Sequence[str], threads: int, optimize: bool
) -> Iterator[Stage]:
    """One, unless an operator of Collage's own is computed by its record."""
    if any(node.domain == OWN_DOMAIN for node in nodes):
        model = dataclasses.replace(model, nodes=nodes).copy()
        for node in [node for node in model.nodes if node.domain == OWN_DOMAIN]:
            if (spelling := record(node).spelling) and (
                results := spelling(r := Rewrite(node, model))
            ):
                r.replace(*results)
        nodes = model.nodes
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda n: record(n).compute and id(n))]
    inputs = list(model.inputs)
    for at, run in enumerate(runs):
        made = {name for node in run for name in node.output}
        later = [name for each in runs[at + 1 :] for node in each for name in model.needs(node)]
        later += [symbol.anchor for symbol in model.symbols] * bool(runs[at + 1 :])
        outputs = [name for name in dict.fromkeys([*wanted, *later]) if name in made]
        if record(run[0]).compute:
            yield functools.partial(_computed, Site(run[0], model))
        else:
            yield _Session(model, run, tuple(inputs), outputs, threads, optimize)
        inputs += outputs


@dataclasses.dataclass
class _Session:
    model: Model
    nodes: list[onnx.NodeProto]
    inputs: Sequence[str]
    outputs: list[str]
    threads: int
    optimize: bool

    def __post_init__(self) -> None:
        self._region, self._weights = self.model.region(self.nodes, self.inputs, self.outputs)
        self._random = any(is_random(node, self.model) for node in self.nodes)
        self._session = None

    def __call__(self, known: Arrays) -> Arrays:
        if self._session is None or self._random:  # so that each call draws the same numbers
            with self._region.whole(self.model.constants[n] for n in self._weights) as whole:
                self._session = engine.open_session(whole, self.threads, self.optimize)
        feed = {name: known[name] for name in self.inputs}
        fed = (symbol for symbol in self.model.symbols if symbol.name in self._region.fed)
        feed |= {size_name(symbol.name): np.array([_size(symbol, known)]) for symbol in fed}
        return dict(zip(self.outputs, engine.run(self._session, feed, self.outputs), strict=True))


def _computed(site: Site, known: Arrays) -> Arrays:
    def value(name: str) -> np.ndarray | None:
        if (array := site.model.sized.get(name)) is None:
            return known[name] if name else None
        given = {symbol: _size(symbol, known) for symbol in sizes.symbols_in(array.flat)}
        numbers = [sizes.over(size, given) for size in array.flat]
        return np.array(numbers, site.dtype(name)).reshape(array.shape)

    compute = record(site.node).compute
    assert compute is not None
    return dict(zip(site.node.output, compute(site, *map(value, site.node.input)), strict=True))


def _size(symbol: sizes.Symbol, known: Arrays) -> int:
    if (fed := known.get(size_name(symbol.name))) is not None:
        return int(fed[0])
    return int(known[symbol.anchor].shape[symbol.axis])
