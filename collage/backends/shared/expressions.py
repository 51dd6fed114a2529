"""A group's elementwise bindings, and its reductions over the last axis, as one expression."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from collage.backends.api import Argument, Refusal
from collage.graph.graph import Expr, dtype_of, op_name, shape_of
from collage.graph.group import Group
from collage.graph.sizes import Dim

_LARGEST = 3.4028234663852886e38
REDUCTIONS = ("sum", "max")
FUNCTIONS = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs"]
FUNCTIONS += ["sqrt", "exp", "erf", "tanh", "sigmoid", "sin", "cos", "where", "isnan"]
"""Relax operators that are terms of the same name. "leaky", of a value and a slope, is one too."""


@dataclass(frozen=True, eq=False)
class Term:
    """A function of other terms, a reduction of one, or a leaf.

    A leaf is a "constant", a "load", the "anchor", or a "size" that varies.
    """

    op: str
    operands: tuple["Term", ...] = ()
    value: float = 0.0
    argument: Argument | None = None
    shape: tuple[Any, ...] = ()
    """The shape in which a load sees its argument, or whose elements a size counts."""

    def walk(self, stop: Callable[["Term"], bool] = lambda term: False) -> Iterator["Term"]:
        """Each term once, operands first, without looking inside those for which `stop` holds."""
        seen: set[Term] = set()

        def visit(term: Term) -> Iterator[Term]:
            if term not in seen:
                seen.add(term)
                for operand in () if stop(term) else term.operands:
                    yield from visit(operand)
                yield term

        return visit(self)

    @property
    def uniform(self) -> bool:
        """Whether it is the same along the model's last axis, the only one that is reduced."""
        leaves = self.walk(stop=lambda term: term.op in REDUCTIONS)
        return not any(
            t.op == "anchor" or (t.op == "load" and t.shape[-1:] not in ((), (1,))) for t in leaves
        )


ANCHOR = Term("anchor")
"""The value that the kernel itself computes, such as a convolution's sum."""


def term(op: str, *operands: Term | float) -> Term:
    return Term(
        op, tuple(x if isinstance(x, Term) else Term("constant", value=x) for x in operands)
    )


def softmax(x: Term) -> Term:
    powers = term("exp", term("subtract", x, term("max", x)))
    return _divide(powers, term("sum", powers))


def _divide(a: Term, b: Term) -> Term:
    if b.op == "constant" and 1e-30 < abs(b.value) < 1e30:
        return term("multiply", a, 1 / b.value)
    if any(inner.op in REDUCTIONS for inner in b.walk()) and b.uniform and not a.uniform:
        return term("multiply", a, term("divide", 1.0, b))  # one division a row
    return term("divide", a, b)


def _power(call: Expr, x: Term, exponent: Term) -> Term:
    square = term("multiply", x, x)
    # The square root of minus infinity is NaN, where its power of 0.5 is infinity.
    root = term("sqrt", term("where", term("subtract", -_LARGEST, x), math.inf, x))
    forms = {1: x, 2: square, 3: term("multiply", square, x), 0.5: root}
    if exponent.op != "constant" or exponent.value not in forms:
        raise Refusal("it takes a power only if its exponent is one constant: 0.5, 1, 2 or 3")
    return forms[exponent.value]


def _gelu(x: Term, gate: Term) -> Term:
    return term("multiply", x, term("add", term("multiply", gate, 0.5), 0.5))


def _gelu_tanh(call: Expr, x: Term) -> Term:
    scale = math.sqrt(2 / math.pi)
    slope = term("add", term("multiply", term("multiply", x, x), 0.044715 * scale), scale)
    return _gelu(x, term("tanh", term("multiply", x, slope)))


def _mean(call: Expr, x: Term) -> Term:
    if isinstance(width := shape_of(call.args[0])[-1], Dim):
        return term("divide", term("sum", x), Term("size", shape=(width,)))
    return term("multiply", term("sum", x), 1 / width)


def _scaled_to_unit(call: Expr, x: Term, scale: Term) -> Term:
    variance = term("add", _mean(call, term("multiply", x, x)), float(call.attrs.epsilon))
    return term("multiply", _divide(x, term("sqrt", variance)), scale)


def _layer_norm(call: Expr, x: Term, scale: Term, shift: Term) -> Term:
    return term("add", _scaled_to_unit(call, term("subtract", x, _mean(call, x)), scale), shift)


_COMPOSED: dict[str, Callable[..., Term]] = {
    "divide": lambda call, a, b: _divide(a, b),
    "power": _power,
    "square": lambda call, x: term("multiply", x, x),
    "rsqrt": lambda call, x: term("divide", 1.0, term("sqrt", x)),
    "clip": lambda call, x, low, high: term("minimum", high, term("maximum", low, x)),
    "nn.relu": lambda call, x: term("maximum", 0.0, x),
    "nn.leakyrelu": lambda call, x: term("leaky", x, float(call.attrs.alpha)),
    "nn.silu": lambda call, x: term("multiply", x, term("sigmoid", x)),
    "nn.gelu": lambda call, x: _gelu(x, term("erf", term("multiply", x, math.sqrt(0.5)))),
    "nn.gelu_tanh": _gelu_tanh,
}
_ALONG_ROWS: dict[str, Callable[..., Term]] = {
    "sum": lambda call, x: term("sum", x),
    "max": lambda call, x: term("max", x),
    "mean": _mean,
    "nn.softmax": lambda call, x: softmax(x),
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _scaled_to_unit,
}
ELEMENTWISE = frozenset(f"relax.{name}" for name in (*FUNCTIONS, *_COMPOSED))
ALONG_ROWS = frozenset(f"relax.{name}" for name in _ALONG_ROWS)


Reader = Callable[[Expr, Callable[[Expr], Term]], Term | None]
"""Gives the term for a value, if it knows one, with the means to read that value's operands."""


def read(
    group: Group,
    result: Expr,
    known: Mapping[Any, Term],
    rows: bool = False,
    first: Reader | None = None,
) -> Term:
    """The expression for `result`, down to the `known` variables and the group's arguments."""
    terms, width = dict(known), shape_of(result)[-1:]

    def visit(value: Expr) -> Term:
        if value not in terms:
            terms[value] = (first(value, visit) if first else None) or parse(value)
        return terms[value]

    def parse(value: Expr) -> Term:
        if (literal := group.literal(value)) is not None and literal.size == 1:
            return Term("constant", value=float(literal.item()))
        argument = group.argument(value)
        is_mask = argument is not None or op_name(group.bindings.get(value)) == "relax.isnan"
        if dtype_of(value) != "float32" and not (dtype_of(value) == "bool" and is_mask):
            raise Refusal(f"it works on float32, not {dtype_of(value)}")
        if argument is not None:  # a mask reads as zeros and ones
            return Term("load", argument=argument, shape=shape_of(value))
        call = group.bindings[value]
        name = op_name(call).removeprefix("relax.")
        if name == "reshape" and (argument := group.argument(call.args[0])) is not None:
            if len(shape_of(call.args[0])) < 3:  # and so has only one layout
                return Term("load", argument=argument, shape=shape_of(value))
        if name == "astype" and dtype_of(call.args[0]) == "float32":
            return visit(call.args[0])
        if name in _COMPOSED:
            return _COMPOSED[name](call, *map(visit, call.args))
        if name in FUNCTIONS:
            return term(name, *map(visit, call.args))
        if rows and name in _ALONG_ROWS:
            _check_along_rows(call, name.removeprefix("nn."), width)
            return _ALONG_ROWS[name](call, *map(visit, call.args))
        raise Refusal(f"it cannot fuse {name} here")

    if dtype_of(result) != "float32" and not first:
        raise Refusal(f"it works on float32, not {dtype_of(result)}")
    return visit(result)


def _check_along_rows(call: Expr, name: str, width: tuple[Any, ...]) -> None:
    """Refuse a reduction that a kernel cannot do while it writes rows of this `width`."""
    shape = shape_of(call.args[0])
    if not (rank := len(shape)):
        raise Refusal(f"this {name} is of a scalar, which has no rows")
    axes = call.attrs.axes if hasattr(call.attrs, "axes") else call.attrs.axis
    if axes is None:
        axes = range(rank)
    listed = [axes] if isinstance(axes, int) else [int(axis) for axis in axes]
    if (reduced := [axis % rank for axis in listed]) != [rank - 1]:
        raise Refusal(
            f"it takes a {name} only over the last axis alone, and this one is over {reduced} "
            f"of {rank} axes"
        )
    if not getattr(call.attrs, "keepdims", True):
        raise Refusal(f"this {name} drops its axis (keepdims=0), and it takes only one that stays")
    if shape[-1:] != width:
        raise Refusal(
            f"it takes a {name} only inside a group that ends in whole rows, as a normalization "
            f"does: here rows of {shape[-1]} end as rows of {width[0] if width else 1}"
        )
