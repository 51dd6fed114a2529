"""The ways to run a region in 16 bits, and its ONNX model in each."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from collage.backends.api import Variant
from collage.backends.shared import onnx_precision
from collage.backends.shared.precision import NARROW_TYPES
from collage.backends.tensorrt.widths import Widths, floats
from collage.graph import layout
from collage.graph.form import Form
from collage.graph.group import Group


@dataclass(frozen=True)
class Narrowing:
    """The settings of a narrow variant."""

    precision: str
    nodes: frozenset[int]
    method: str
    masks: frozenset[str] | None = None
    """If it is in a converter's form, which has no fp32 sums: the masks that it narrows."""


def variants(group: Group, widths: Widths, precision: str) -> Iterator[Variant]:
    """Narrow throughout, the same with narrow edges, the most cautious, and as the rival has it.

    There may be none.
    """
    graph, nodes = group.graph, widths.nodes & group.members
    if not nodes:
        return
    yield Variant(precision, settings=Narrowing(precision, nodes, "throughout"))
    # The model's outputs are fp32, and TensorRT casts them for less than a kernel would.
    if names := widths.values.intersection([*group.inputs, *group.outputs]) - graph.results:
        dtype = NARROW_TYPES[precision]
        forms = {name: Form(graph.layout(name, layout.CHANNELS_LAST), dtype) for name in names}
        yield Variant(f"{precision} edges", forms, Narrowing(precision, nodes, "with its edges"))
    if (few := _around_products(group, widths)) != nodes:
        name = f"{precision} products" if few else ""
        yield Variant(name, settings=Narrowing(precision, few, "products only") if few else None)
    # Our casts around products and softmax may keep it from fusing attention. Each variant is a
    # slow build, so this one is only for attention, and for the whole model, which the rival runs.
    own = widths.converted & group.members
    if len(group.nodes) == len(graph.nodes) or "Softmax" in (graph.nodes[i].op for i in own):
        sums = precision == "fp16" and any(graph.nodes[i].op in ("Gemm", "MatMul") for i in own)
        if own and (sums or own != nodes):
            settings = Narrowing(precision, own, "sums and softmax too", widths.masks)
            yield Variant(f"{precision} sums", settings=settings)


def apply(proto: onnx.ModelProto, group: Group, variant: Variant) -> dict[str, str]:
    """Rewrite the group's model for this variant. Gives the new name of each narrow edge."""
    graph, precision = group.graph, variant.settings.precision
    chosen = {name for index in variant.settings.nodes for name in graph.nodes[index].outputs}
    wide = {name for node in group.nodes for name in floats(graph, node.inputs)}
    axes = {
        name: layout.axes(Form(form).layout, len(graph.specs[name].dims))
        for name, form in variant.layouts.items()
    }
    masks = variant.settings.masks
    wide_sums = precision == "fp16" and masks is None  # bfloat16 is always summed in fp32
    return onnx_precision.narrow_nodes(
        proto, precision, wide, chosen, axes, wide_sums, masks or set()
    )


def _around_products(group: Group, widths: Widths) -> frozenset[int]:
    """Its narrow products, and the nodes after them that round nothing."""
    found = set(widths.products & group.members)
    for node in group.nodes:
        follows = not found.isdisjoint(group.graph.predecessors[node.index])
        if follows and node.op in onnx_precision.EXACT and node.index in widths.nodes:
            found.add(node.index)
    return frozenset(found)
