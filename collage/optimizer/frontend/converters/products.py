"""Matrix products."""

from collage.graph.graph import Expr
from collage.optimizer.frontend.converters.site import Converter, Site, filled, op


def _matmul(site: Site) -> Expr | None:
    return filled(site.result_shape, 0, site.dtype) if 0 in site.shape else None


def _gemm(site: Site) -> Expr:
    a, b = (
        op.permute_dims(value, [1, 0]) if site.setting(flag, 0) else value
        for value, flag in zip(site.inputs, ("transA", "transB"), strict=False)
    )
    result, addend = _matmul(site) if 0 in site.shape else op.matmul(a, b), site.input(2)
    alpha, beta = site.setting("alpha", 1.0), site.setting("beta", 1.0)
    if alpha != 1:
        result = op.multiply(result, site.scalar(alpha))
    if addend is None or beta == 0:
        return result
    return op.add(result, addend if beta == 1 else op.multiply(addend, site.scalar(beta)))


CONVERTERS: dict[str, Converter] = {"Gemm": _gemm, "MatMul": _matmul}
