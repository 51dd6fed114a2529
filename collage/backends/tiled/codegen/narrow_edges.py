"""Variants that read or write narrow values, so that a chain of kernels needs no casts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from collage.backends.api import Variant
from collage.backends.shared.precision import is_product
from collage.backends.tiled.codegen.frame import Recipe
from collage.graph.form import Form
from collage.graph.graph import Graph
from collage.graph.group import Group


def narrowed(group: Group, variants: Sequence[Variant], dtype: str) -> Iterator[Variant]:
    """The most promising variants again: with narrow inputs, with narrow outputs, and with both."""
    inputs, outputs = (
        [name for name in side if _is_activation(group.graph, name)]
        for side in (group.inputs, group.outputs)
    )
    firsts: dict[object, Variant] = {}
    for variant in variants:
        firsts.setdefault((variant.settings.microkernel, *variant.layouts.values()), variant)
    has_narrow_product = any(_run(variant) > 1 for variant in variants)
    for variant in firsts.values():
        recipe: Recipe = variant.settings
        if variant.roomy or (has_narrow_product and _run(variant) == 1):
            continue
        written = [] if recipe.sums_in_output else outputs
        for names in filter(None, dict.fromkeys(map(tuple, (inputs + written, inputs, written)))):
            forms = {**variant.layouts, **{n: Form(variant.layout(n), dtype) for n in names}}
            yield replace(variant, layouts=forms, settings=replace(recipe, forms=forms))


def _run(variant: Variant) -> int:
    return int(variant.settings.microkernel.run) if variant.settings.microkernel else 0


def _is_activation(graph: Graph, name: str) -> bool:
    """Whether a product leads to it. What comes before all of them may be an id, or a mask."""
    if graph.specs[name].dtype != "float32" or name in graph.results or name not in graph.producers:
        return False
    waiting = [graph.producers[name]]
    seen = set(waiting)
    while waiting:
        index = waiting.pop()
        if any(is_product(value) for _, value in graph.nodes[index].bindings):
            return True
        waiting += [before for before in graph.predecessors[index] if before not in seen]
        seen.update(graph.predecessors[index])
    return False
