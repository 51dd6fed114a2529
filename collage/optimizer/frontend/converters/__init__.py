"""Conversions to Relax that replace TVM's own, where those are wrong or too spread out to match."""

import onnx

from collage.graph.graph import Expr
from collage.graph.operators import operator
from collage.optimizer.frontend.converters import (
    attention,
    elementwise,
    fused,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    reductions,
    resize,
    symbolic,
    windows,
)
from collage.optimizer.frontend.converters.site import Site, filled

__all__ = ["Site", "convert", "has_converter"]

_CONVERTERS = {
    name: converter
    for family in (
        attention,
        elementwise,
        fused,
        indexing,
        movement,
        normalization,
        products,
        quantization,
        reductions,
        resize,
        windows,
    )
    for name, converter in family.CONVERTERS.items()
}


def has_converter(node: onnx.NodeProto) -> bool:
    """For an operator that TVM lacks."""
    return operator(node) in quantization.CONVERTERS | fused.CONVERTERS


def convert(site: Site) -> Expr | None:
    """The node's outputs, or None to leave it to TVM's converter."""
    specs = [site.model.spec(name) for name in site.node.output]
    if all(not spec.opaque and 0 in spec.dims for spec in specs):
        # So that no backend meets an empty tensor in a product or a window.
        return [filled(spec.dims, 0, spec.dtype) for spec in specs]
    converter = _CONVERTERS.get(operator(site.node))
    if site.model.mentions([*site.node.input, *site.node.output]):
        if reason := symbolic.refusal(site):
            raise NotImplementedError(reason)
        converter = symbolic.CONVERTERS.get(site.node.op_type, converter)
    return converter(site) if converter else None
