"""Matrix products, and the recurrent layers that repeat them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from collage.graph import dependence
from collage.graph.intervals import Interval, product
from collage.graph.operators import Operator, Requirement, Trait, fused
from collage.graph.operators.activations import activated
from collage.graph.operators.elementwise import broadcast
from collage.graph.operators.reductions import axis_sizes
from collage.graph.relax import Expr, Import, filled, op
from collage.graph.site import Rewrite, Site
from collage.graph.sizes import Size


def depth(site: Site) -> Size:
    """How many terms each sum has."""
    size: Size = site.shape()[-1 - site.setting("transA", 0)]
    return size


def product_work(site: Site, results: Size) -> Size:
    return 2 * results * depth(site)


def _requires(site: Site) -> Iterator[Requirement]:
    yield np.equal, depth(site), site.shape(1)[-2:][site.setting("transB", 0)]
    yield from broadcast([site.shape()[:-2], site.shape(1)[:-2]])


def _bounds(site: Site, x: list[Interval]) -> Interval | None:
    terms = Interval(0, axis_sizes(site)[-1].high)
    return None if "float" in site.dtype() else product(product(*x), terms)


def _matmul_along(site: Site) -> dependence.Along:
    site.require(min(len(site.shape(at)) for at in (0, 1)) > 1)
    *batch, (rows, _), _ = dependence.broadcasting(site).values()
    return dict(enumerate([*batch, (rows, None)]))


def _gemm_along(site: Site) -> dependence.Along:
    added = 0 if site.input(2) and len(site.shape(2)) == 2 else None
    return {0: (site.setting("transA", 0), None, added)}


def _matmul(site: Import) -> Expr | None:
    return filled(site.result_shape, 0, site.dtype()) if 0 in site.shape() else None


def _gemm(site: Import) -> Expr:
    a, b = (
        op.permute_dims(value, [1, 0]) if site.setting(flag, 0) else value
        for value, flag in zip(site.operands, ("transA", "transB"), strict=False)
    )
    result, addend = _matmul(site) if 0 in site.shape() else op.matmul(a, b), site.operand(2)
    alpha, beta = site.setting("alpha", 1.0), site.setting("beta", 1.0)
    if alpha != 1:
        result = op.multiply(result, site.scalar(alpha))
    if addend is None or beta == 0:
        return result
    return op.add(result, addend if beta == 1 else op.multiply(addend, site.scalar(beta)))


def _fused_matmul(r: Rewrite) -> list[str]:
    r.only("alpha", "transA", "transB", "transBatchA", "transBatchB")

    def operand(name: str, letter: str) -> str:
        axes = list(range(rank := len(r.shape(name))))
        if r.setting(f"transBatch{letter}") and rank > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if r.setting(f"trans{letter}") and rank > 1:
            axes[-2:] = axes[:-3:-1]
        return name if axes == sorted(axes) else r.op("Transpose", name, perm=axes)

    product, alpha = r.op("MatMul", *map(operand, r.node.input, "AB")), r.setting("alpha", 1)
    return [product if alpha == 1 else r.op("Mul", product, r.constant(alpha))]


def _fused_gemm(r: Rewrite) -> list[str]:
    own = {name: value for name, value in r.settings.items() if not name.startswith("activation")}
    keys = (f"activation_{name}" for name in ("alpha", "beta"))
    numbers = [r.settings[key] for key in keys if key in r.settings]
    return activated(r, r.op("Gemm", *r.node.input, **own), numbers)


def _recurrent_work(site: Site, results: Size) -> Size:
    return 2 * math.prod(site.shape()[:2]) * sum(math.prod(site.shape(at)) for at in (1, 2))


_PRODUCT = Trait.PRODUCT | Trait.ALL_DATA
_MATRICES: dict[str, Any] = {"weights": 1, "requires": _requires, "work": product_work}
_MATRICES["any_size"] = lambda site: len(set(next(_requires(site))[1:])) == 1

OPERATORS = [
    Operator("MatMul", _PRODUCT, along=_matmul_along, bounds=_bounds, relax=_matmul, **_MATRICES),
    Operator("Gemm", _PRODUCT | Trait.MAY_WRAP, along=_gemm_along, relax=_gemm, **_MATRICES),
    Operator("Einsum", _PRODUCT | Trait.MAY_WRAP),
    Operator("GRU LSTM RNN", Trait.RECURRENT, work=_recurrent_work),
    fused("com.microsoft.FusedGemm", _fused_gemm),
    fused("com.microsoft.FusedMatMul", _fused_matmul),
]
