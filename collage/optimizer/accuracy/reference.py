"""The answers that every candidate and module must give."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from collage.errors import ModelError, first_line
from collage.graph.graph import Graph, Node
from collage.graph.model import Model
from collage.graph.randomness import seeded
from collage.optimizer.accuracy.long_sums import in_float64
from collage.optimizer.accuracy.stages import stages
from collage.optimizer.accuracy.unsaturated import unsaturated
from collage.runtime import host
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.externals.region import size_name
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays


class Reference(Protocol):
    description: str

    def each(self, calls: Sequence[Arrays], names: Sequence[str]) -> Iterator[Arrays]:
        """Any of the model's values, on each call. Every call draws the same random numbers."""

    def values(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        (values,) = self.each([inputs], names)
        return values


class OnnxRuntimeReference(Reference):
    """It runs the model as it was before it had sizes, so a fault in working those out shows."""

    description = "ONNX Runtime with its optimizations off"

    def __init__(self, model: Model, threads: int, optimize: bool = False) -> None:
        engine.library()
        self._model, self._threads, self._optimize = model, threads, optimize

    def each(self, calls: Iterable[Arrays], names: Sequence[str]) -> Iterator[Arrays]:
        for result in self.attempts(calls, names):
            if isinstance(result, Exception):
                raise ModelError(
                    f"ONNX Runtime, the reference, cannot run the model: {first_line(result, 400)} "
                    "Check the sizes given. If it needs particular data, pass that with --inputs."
                ) from result
            yield result

    def runs(self, calls: Sequence[Arrays]) -> list[bool]:
        return [isinstance(result, dict) for result in self.attempts(calls, self._model.outputs)]

    def attempts(self, calls: Iterable[Arrays], names: Sequence[str]) -> Iterator[Any]:
        """Each call's values, or its exception.

        A call also holds each symbol that is in no input's shape, under its `size_name`.
        """
        model = self._model
        if general := model.general:  # it lacks the values of a branch that sizes have decided
            made = {name for node in general.nodes for name in node.output}
            model = (
                general
                if made.union(general.inputs, general.constants).issuperset(names)
                else model
            )
        wanted = [
            n for n in dict.fromkeys(names) if n not in model.constants and n not in model.inputs
        ]
        needed, nodes = set(wanted), []
        for node in reversed(model.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(model.needs(node))
        nodes = seeded(nodes[::-1], model)
        nodes = nodes if self._optimize else unsaturated(nodes, model)  # or the session sees to it
        nodes = nodes if self._optimize else in_float64(nodes, self._model)
        steps = list(stages(model, nodes, wanted, self._threads, self._optimize))
        for call in calls:
            known = model.constants | call
            try:
                known = functools.reduce(lambda known, step: known | step(known), steps, known)
            except Exception as error:
                yield error
            else:
                yield {name: known[name] for name in names}
        steps.clear()
        host.release_memory()


def of_nodes(
    graph: Graph, nodes: Sequence[Node], threads: int, constants: Arrays | None = None
) -> tuple[OnnxRuntimeReference, list[str]]:
    """The reference for some nodes alone, perhaps with other `constants`, and their inputs."""
    made = {name for node in nodes for name in node.outputs}
    read = dict.fromkeys(name for node in nodes for name in node.inputs)
    inputs = [name for name in read if name not in made and name not in graph.constants]
    part = dataclasses.replace(
        graph.model,
        nodes=[node.source for node in nodes],
        inputs=inputs,
        constants=graph.model.constants | (constants or {}),
        general=None,
    )
    return OnnxRuntimeReference(part, threads), inputs


def size_feed(sizes: Sizes) -> Arrays:
    """What a call to a part of a model holds beside its inputs."""
    return {size_name(name): np.array([size]) for name, size in sizes.items()}
