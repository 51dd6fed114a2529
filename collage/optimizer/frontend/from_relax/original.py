"""The answers of the user's own function, as stock TVM builds it with its calls out stubbed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from collage.graph.model import Model
from collage.optimizer.frontend.from_relax import calls
from collage.optimizer.frontend.from_relax.writer import nested
from collage.runtime.externals.packed_call import stand_in
from collage.runtime.spec import Arrays


@relax.expr_functor.mutator
class _Stubber(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if not calls.kind_of(call):
            return self.visit_expr_post_order(call)
        if not (kinds := calls.result_types(call)):
            return relax.Tuple([])
        values = (stand_in(tuple(map(int, k.shape)), str(k.dtype.dtype)) for k in kinds)
        return nested(call.ty, map(relax.const, values), relax.Tuple)


def answers(model: Model, samples: Sequence[Arrays]) -> list[Arrays]:
    """To be run in a process of its own: TVM checks no index."""
    assert model.origin is not None
    module = model.origin.clone()
    module["main"] = _Stubber(module).visit_expr(module["main"])
    target = tvm.target.Target("llvm")
    with target:
        executable = relax.build(module, target, relax_pipeline=relax.get_default_pipeline(target))
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    results = (main(*(tvm.runtime.tensor(s[name]) for name in model.inputs)) for s in samples)
    return [dict(zip(model.outputs, _arrays(result), strict=True)) for result in results]


def _arrays(result: Any) -> list[np.ndarray]:
    if hasattr(result, "numpy"):
        return [result.numpy()]
    return [array for item in result for array in _arrays(item)]
