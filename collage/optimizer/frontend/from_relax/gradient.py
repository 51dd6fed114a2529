"""A loss and its gradients as one function, by Relax's `Gradient` pass."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping

import tvm
from tvm import relax

from collage.errors import ModelError
from collage.graph.graph import Expr, dtype_of, op_name, shape_of

op = relax.op
LOSS = "loss"
_RULE = "FPrimalGradient"
_LENDING = threading.Lock()


def gradient_name(parameter: str) -> str:
    return f"{parameter}.grad"


def differentiate(module: tvm.IRModule, owners: Mapping[str, str]) -> tvm.IRModule:
    """`main` of a `function.standalone` module, giving the loss and then the gradients.

    `owners` maps each parameter to itself, or to the one whose storage it shares.
    """
    function = module["main"]
    if not function.is_pure:
        raise ModelError("A function with side effects has no gradient. Take its prints out.")
    loss = function.body.ty
    if not isinstance(loss, relax.TensorType) or loss.ndim or "float" not in str(loss.dtype):
        raise ModelError(f"The function returns {loss}. Make it return the loss, as one float.")
    module = module.clone()
    module["main"] = _tied(function, owners)
    module = relax.transform.ConvertToDataflow(1)(relax.transform.Normalize()(module))
    module["main"] = _Simplifier(module).visit_expr(module["main"])
    wanted = [p for p in module["main"].params if owners.get(p.name) == p.name]
    with _lent_rules():
        try:
            both = relax.transform.Gradient("main", wanted)(module)["main_adjoint"]
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(
                f"Relax cannot differentiate the function: {str(error).strip().splitlines()[-1]}. "
                "It needs one block with no branch, and a gradient for each operator: see "
                "relax.op.register_gradient."
            ) from error
    module["main"] = _named(both, [LOSS, *(gradient_name(p.name) for p in wanted)])
    return module


def _tied(function: relax.Function, owners: Mapping[str, str]) -> relax.Function:
    by_name = {parameter.name: parameter for parameter in function.params}
    twins = {name: owner for name, owner in owners.items() if owner != name}
    aliases = [relax.VarBinding(by_name[name], by_name[owner]) for name, owner in twins.items()]
    body = relax.SeqExpr([relax.DataflowBlock(aliases), *function.body.blocks], function.body.body)
    kept = [parameter for parameter in function.params if parameter.name not in twins]
    return relax.Function(kept, body, function.ret_ty, attrs=function.attrs)


def _named(function: relax.Function, names: list[str]) -> relax.Function:
    """It returns `(loss, (gradients))`. This gives them flat, and with these names."""
    loss, gradients = function.body.body.fields[0], function.body.body.fields[1]
    values = [loss, *gradients.fields]
    results = [relax.Var(name, value.ty) for name, value in zip(names, values, strict=True)]
    block = relax.BindingBlock(list(map(relax.VarBinding, results, values)))
    body = relax.SeqExpr([*function.body.blocks, block], relax.Tuple(results))
    return relax.Function(function.params, relax.BlockBuilder().normalize(body))


@relax.expr_functor.mutator
class _Simplifier(relax.PyExprMutator):
    """Writes operators that have no gradient in terms of those that have."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name = op_name(call).removeprefix("relax.")
        return _FORMS[name](call, *call.args) if name in _FORMS else call


def _number(value: float, like: Expr) -> Expr:
    return relax.const(value, dtype_of(like))


def _standardized(call: Expr, x: Expr, axes: list[int]) -> Expr:
    centred = x - op.mean(x, axes, True)
    return centred / op.sqrt(
        op.mean(centred * centred, axes, True) + _number(call.attrs.epsilon, call)
    )


def _layer_norm(call: Expr, x: Expr, scale: Expr, shift: Expr) -> Expr:
    return _standardized(call, x, list(call.attrs.axes)) * scale + shift


def _gelu(call: Expr, x: Expr) -> Expr:
    half = _number(0.5, x)
    return x * (op.erf(x * _number(math.sqrt(0.5), x)) * half + half)


def _global_pool(call: Expr, x: Expr) -> Expr:
    whole = call.attrs.layout == "NCHW" and shape_of(call)[2:] == (1, 1)
    return op.mean(x, [2, 3], True) if whole else call


_FORMS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(
        ("flatten", "nn.batch_flatten", "squeeze"), lambda call, x: op.reshape(x, shape_of(call))
    ),
    "nn.adaptive_avg_pool2d": _global_pool,
    "nn.gelu": _gelu,
    "nn.layer_norm": _layer_norm,
    "nn.leakyrelu": lambda c, x: op.where(x > _number(0, x), x, x * _number(c.attrs.alpha, x)),
    "rsqrt": lambda call, x: _number(1, x) / op.sqrt(x),
    "square": lambda call, x: x * x,
}


def _relu(result: Expr, call: Expr, slope: Expr, builder: relax.BlockBuilder) -> list[Expr]:
    """At 0 it is 0, as in PyTorch. TVM's is 1 there, and zeros are common."""
    zero = _number(0, result)
    return [op.where(result > zero, slope, zero)]


def _erf(result: Expr, call: Expr, slope: Expr, builder: relax.BlockBuilder) -> list[Expr]:
    (x,) = call.args
    return [slope * op.exp(-(x * x)) * _number(2 / math.sqrt(math.pi), x)]


def _scatter(result: Expr, call: Expr, slope: Expr, builder: relax.BlockBuilder) -> list[Expr]:
    if call.attrs.reduction != "add":
        raise ValueError("only a scatter that adds has a gradient")
    indices = call.args[1]
    if op_name(call) == "relax.scatter_elements":
        taken = op.gather_elements(slope, indices, int(call.attrs.axis))
    elif shape_of(indices)[1:] == (1,):
        taken = op.take(slope, op.reshape(indices, (-1,)), 0)
    else:
        taken = op.gather_nd(slope, indices)
    return [slope, op.grad.no_grad(indices), taken]


_RULES = {"erf": _erf, "nn.relu": _relu, "scatter_elements": _scatter, "scatter_nd": _scatter}


@contextlib.contextmanager
def _lent_rules() -> Iterator[None]:
    """TVM keeps its rules for the whole process, so ours are there only while they are needed."""
    with _LENDING, contextlib.ExitStack() as stack:
        for name, rule in _RULES.items():
            operator = tvm.ir.Op.get(f"relax.{name}")
            stack.callback(_set_rule, operator, operator.get_attr(_RULE))
            _set_rule(operator, rule)
        yield


def _set_rule(operator: tvm.ir.Op, rule: object) -> None:
    operator.reset_attr(_RULE)
    if rule is not None:
        operator.set_attr(_RULE, rule)
