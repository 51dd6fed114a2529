"""Matrix products."""

import math
import string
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
    if 0 in site.shape():
        return filled(site.result_shape, 0, site.dtype())
    shape = list(site.shape(1))
    if site.node.op_type == "Gemm" or shape[-2:][0] == depth(site):
        return None
    shape[-min(len(shape), 2)] = depth(site)
    return op.matmul(site.operands[0], site.fitted(1, shape))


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


def _terms(r: Rewrite) -> tuple[list[str], str]:
    """The letters of an `Einsum`'s operands and of its result. Digits stand for an ellipsis."""
    given, arrow, result = r.setting("equation").decode().replace(" ", "").partition("->")
    pairs = zip(given.split(","), r.node.input, strict=True)
    counts = [(term, len(r.shape(name)) - len(term.replace("...", ""))) for term, name in pairs]
    digits = string.digits[: max(count for _, count in counts)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    terms = [term.replace("...", digits[len(digits) - count :]) for term, count in counts]
    return terms, result.replace("...", digits) if arrow else digits + "".join(once)


def _einsum(r: Rewrite) -> list[str] | None:
    """Of floats, as matrix products from left to right. TVM's own takes any other."""
    (terms, result), sizes = _terms(r), dict[str, Size]()
    for term, name in zip(terms, r.node.input, strict=True):
        alike = (sizes.setdefault(a, n) == n for a, n in zip(term, r.shape(name), strict=True))
        if len(set(term)) < len(term) or not all(alike) or r.dtype() != "float32":
            return None

    def arranged(value: str, term: str, *parts: str) -> str:
        """With an axis for each part's letters, and summed over any others."""
        rest = [letter for letter in term if letter not in "".join(parts)]
        order = [term.index(letter) for letter in (*"".join(parts), *rest)]
        value = value if order == sorted(order) else r.op("Transpose", value, perm=order)
        shape = [math.prod(sizes[n] for n in part) for part in (*parts, *[rest] * bool(rest))]
        value = value if shape == [sizes[term[at]] for at in order] else r.reshape(value, shape)
        return r.along("ReduceSum", value, -1, keepdims=0) if rest else value

    left, own = r.input(0), terms[0]
    for at, term in enumerate(terms[1:], 1):
        later = result + "".join(terms[at + 1 :])
        batch = [a for a in own if a in term and a in later]
        summed = "".join(a for a in own if a in term and a not in later)
        rows, columns = (
            "".join(a for a in one if a not in other and a in later)
            for one, other in ((own, term), (term, own))
        )
        right = arranged(r.input(at), term, *batch, summed, columns)
        left = r.op("MatMul", arranged(left, own, *batch, rows, summed), right)
        own = "".join(batch) + rows + columns
        if len(rows) != 1 or len(columns) != 1:
            left = r.reshape(left, [sizes[letter] for letter in own])
    return [arranged(left, own, *result)]


_PRODUCT = Trait.PRODUCT | Trait.ALL_DATA
_MATRICES: dict[str, Any] = {"weights": 1, "requires": _requires, "work": product_work}
_MATRICES["any_size"] = lambda site: site.equate(*next(_requires(site))[1:])

OPERATORS = [
    Operator("MatMul", _PRODUCT, along=_matmul_along, bounds=_bounds, relax=_matmul, **_MATRICES),
    Operator("Gemm", _PRODUCT | Trait.MAY_WRAP, along=_gemm_along, relax=_gemm, **_MATRICES),
    Operator("Einsum", _PRODUCT | Trait.MAY_WRAP, spelling=_einsum),
    fused("com.microsoft.FusedGemm", _fused_gemm),
    fused("com.microsoft.FusedMatMul", _fused_matmul),
]
