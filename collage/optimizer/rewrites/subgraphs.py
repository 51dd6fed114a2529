"""The subgraphs of an `If`, a `Loop` or a `Scan`, cleaned as models. They give it its types.

The node itself stays as it is, for engines. `model.control` has what the executor needs instead.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.errors import ModelError
from collage.graph import sizes
from collage.graph.control import Body, Branches, Turns
from collage.graph.model import Model, captures, renamed
from collage.graph.operators import Trait
from collage.graph.randomness import is_random
from collage.graph.site import UNKNOWN, Rewrite
from collage.graph.sizes import Dim, Size, Symbol
from collage.optimizer.rewrites.clean import clean
from collage.optimizer.rewrites.rule import Rule, Stage

_ENDLESS = 2**31  # turns, which is how PyTorch says that there is no limit


class Subgraphs(Rule):
    stage, pattern = Stage.SPELL, Trait.CONTROL

    def rewrite(self, r: Rewrite) -> None:
        model, node, symbols = r.model, r.node, list(r.model.symbols)
        try:
            r.require(not is_random(node, model), "it draws random numbers")
            for name in filter(None, (*node.input, *captures(node))):
                r.require(not model.spec(name).opaque, f"{name!r} is {model.spec(name).describe()}")
            if not all(node.output):
                r.nodes = [renamed(node, {})]
                r.nodes[0].output[:] = [
                    n or model.fresh(f"{node.name}/unread") for n in node.output
                ]
                return model.replace(node, *r.nodes)
            control = _branches(r) if node.op_type == "If" else _turns(r)
            if any(r.setting("scan_output_axes", ())):
                model.symbols[:] = symbols
                return r.replace(*_stacked_first(r))
            model.control[node.name] = control
        except (*UNKNOWN, ModelError) as error:
            model.symbols[:], model.left_whole[node.name] = symbols, str(error)
            for name in node.output:
                model.types.pop(name, None)
            raise NotImplementedError(error) from None


def _stacked_first(r: Rewrite) -> list[str]:
    """A `Scan` that stacks its outputs along their first axes, and then transposes them."""
    axes = r.settings.pop("scan_output_axes")
    results = r.several("Scan", r.node.input, len(r.node.output), **r.settings)
    for at, axis in enumerate(axes, len(results) - len(axes)):
        order = list(range(1, len(r.shape(r.node.output[at]))))
        order.insert(axis % (len(order) + 1), 0)
        results[at] = r.op("Transpose", results[at], perm=order)
        del r.model.types[r.node.output[at]]
    return results


def _begun(r: Rewrite, graph: onnx.GraphProto) -> Body:
    """With what it takes from outside, and with no nodes yet."""
    outer = r.model
    r.require(not graph.sparse_initializer, "it has sparse weights")
    model = Model([], [], [], {}, {}, outer.opsets, outer.ir_version, dims=dict(outer.dims))
    model.symbols, model.scope = list(outer.symbols), f"{outer.scope}body{len(outer.control)}_"
    scanned = r.node.input[-r.setting("num_scan_inputs") :] if r.node.op_type == "Scan" else ()
    for name in dict.fromkeys([*captures(r.node), *scanned]):
        if name in outer.constants:
            model.constants[name] = outer.constants[name]
        elif (known := outer.sized.get(f"collage/known/{name}", outer.sized.get(name))) is not None:
            model.sized[name], model.types[name] = known, outer.types[name]
        else:
            _add_input(model, name, outer.types[name])
    used = outer.mentions(r.node.input) | model.mentions([*model.inputs, *model.sized])
    for symbol in reversed(outer.symbols):  # an anchor has only its own symbols, and earlier ones
        if symbol in used and not symbol.given and symbol.anchor not in model.inputs:
            _add_input(model, symbol.anchor, outer.types[symbol.anchor])
            used |= outer.mentions([symbol.anchor])
    captured = tuple(model.inputs)
    for symbol in outer.symbols:  # only the reference reads these
        if symbol.given and symbol.anchor not in model.inputs:
            _add_input(model, symbol.anchor, outer.types[symbol.anchor])
    model.constants |= {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    return Body(model, captured)


def _add_input(model: Model, name: str, kind: onnx.TypeProto) -> None:
    model.inputs.append(name)
    model.types[name] = kind


def _fill(
    r: Rewrite, model: Model, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> None:
    """Give a body its nodes, and clean it. Each output gets a node of its own."""
    model.nodes = list(nodes)  # so that new names are none of theirs
    named = [renamed(node, {}) for node in nodes]
    for at, node in enumerate(named):
        node.name = model.fresh(f"{r.node.name}/{node.name or f'{node.op_type}_{at}'}")
    model.outputs = [model.fresh(f"{r.node.name}/result_{at}") for at in range(len(outputs))]
    pairs = zip(outputs, model.outputs, strict=True)
    model.nodes = named + [helper.make_node("Identity", [a], [b], b) for a, b in pairs]
    clean(model, symbolic=True)
    for spec in map(model.spec, model.outputs):
        r.require(not spec.opaque, f"it gives {spec.describe()}, not numbers of a fixed rank")


def _set_type(model: Model, name: str, dtype: str, shape: Sequence[Size]) -> None:
    model.set_shape(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _branches(r: Rewrite) -> Branches:
    bodies, outer = [], set(r.model.symbols)
    for side in ("then", "else"):
        body = _begun(r, graph := r.setting(f"{side}_branch"))
        body.model.scope += f"{side}_"
        _fill(r, body.model, graph.node, [value.name for value in graph.output])
        bodies.append(body)
    found: dict[tuple[Size, Size], Dim] = {}
    for at, name in enumerate(r.node.output):
        one, other = (body.model.spec(body.model.outputs[at]) for body in bodies)
        alike = (one.dtype, len(one.dims)) == (other.dtype, len(other.dims))
        r.require(alike, f"its branches give {one.describe()} and {other.describe()}")
        shape = list(one.dims)
        for axis, pair in enumerate(zip(one.dims, other.dims, strict=True)):
            if pair[0] != pair[1] or not outer >= sizes.symbols_in(pair):
                low = int(max(min(sizes.bounds(size)[0] for size in pair), 0))
                shape[axis] = found[pair] = found.get(pair) or r.model.found_size(name, axis, low)
        _set_type(r.model, name, one.dtype, shape)
    return Branches((bodies[0], bodies[1]), r.input(0))


def _turns(r: Rewrite) -> Turns:
    model, is_scan = r.model, r.node.op_type == "Scan"
    r.require(r.opset >= 9, "it scans a batch")
    starts = tuple(r.node.input[: -r.setting("num_scan_inputs")] if is_scan else r.node.input[2:])
    most = _length(r, len(starts)) if is_scan else _limit(r)
    shapes, outer = [list(r.shape(name)) for name in starts], set(model.symbols)
    while True:  # until each size that a turn changes is a symbol
        for name, start, shape in zip(r.node.output, starts, shapes, strict=False):
            _set_type(model, name, r.dtype(start), shape)
        body, turn = _turn(r, most, len(starts))
        _, *results = map(body.model.spec, body.model.outputs)
        found, own = dict[tuple[Size, Size], Dim](), set(model.symbols) - outer
        for name, shape, spec in zip(r.node.output, shapes, results, strict=False):
            alike = (spec.dtype, len(spec.dims)) == (r.dtype(name), len(shape))
            r.require(alike, f"a value that it carries becomes {spec.describe()}")
            for axis, pair in enumerate(zip(shape, spec.dims, strict=True)):
                if pair[0] != pair[1] and not own & sizes.symbols_in(pair[:1]):
                    shape[axis] = found[pair] = found.get(pair) or model.found_size(name, axis)
        if not found:
            break
    first = "" if is_scan or _holds(model, r.input(1)) else r.input(1)
    counted = not first and _holds(body.model, body.model.outputs[0]) and not isinstance(most, str)
    stacked, rows = r.node.output[len(starts) :], most
    if stacked and not counted:
        rows = model.found_size(stacked[0], 0)
    for name, spec in zip(stacked, results[len(starts) :], strict=True):
        r.require(outer >= sizes.symbols_in(spec.dims), "the rows that it stacks may differ")
        assert not isinstance(rows, str)
        _set_type(model, name, spec.dtype, [rows, *spec.dims])
    backwards = tuple(map(bool, r.setting("scan_output_directions", [0] * len(stacked))))
    return Turns((body,), turn, most, first, starts, backwards, counted)


def _holds(model: Model, name: str) -> bool:
    return not name or (name in model.constants and bool(model.constants[name].all()))


def _limit(r: Rewrite) -> Size | str:
    if (known := r.model.known(r.input(0))) is None:
        return r.input(0)
    return "" if sizes.surely(_ENDLESS, known.item()) else sizes.greatest(known.item(), 0)


def _scanned(r: Rewrite, carried: int) -> list[tuple[str, int, bool]]:
    """Each input that a `Scan` goes through, with the axis, and whether from the end."""
    names = r.node.input[carried:]
    more = (r.setting(f"scan_input_{key}", [0] * len(names)) for key in ("axes", "directions"))
    return list(zip(names, *more, strict=True))


def _length(r: Rewrite, carried: int) -> Size:
    lengths: set[Size] = {r.shape(name)[axis] for name, axis, _ in _scanned(r, carried)}
    r.require(len(lengths) == 1, "its inputs may differ in length")
    return lengths.pop()


def _turn(r: Rewrite, most: Size | str, carried: int) -> tuple[Body, Symbol]:
    """A loop's body, whose carried values have the types that the node's outputs now have."""
    body = _begun(r, graph := r.setting("body"))
    model, formal = body.model, [value.name for value in graph.input]
    turn = Symbol(f"{model.scope}turn", f"{r.node.name}/turn", 0, given=True, high=_ENDLESS - 1)
    if not isinstance(most, str):
        turn.high = max(min(sizes.bounds(most)[1] - 1, turn.high), 0)
        turn.ceilings = ((gap, -1),) if isinstance(gap := turn.dim - most, Dim) else ()
    model.symbols.append(turn)
    model.inputs.append(turn.anchor)
    _set_type(model, turn.anchor, "bool", [turn.dim, 0])
    for name in r.node.output[:carried]:
        _add_input(model, name, r.model.types[name])
    model.nodes = list(graph.node)
    first, outputs = Rewrite(r.node, model), [value.name for value in graph.output]
    if r.node.op_type == "Loop":
        given = [first.sizes(turn.dim), first.constant(True, "bool"), *r.node.output[:carried]]
    else:
        given, outputs = list(r.node.output[:carried]), [first.constant(True, "bool"), *outputs]
        for name, axis, backwards in _scanned(r, carried):
            place = first.sizes(r.shape(name)[axis] - 1 - turn.dim if backwards else turn.dim)
            given.append(first.op("Gather", name, place, axis=axis))
    names = dict(zip(formal, given, strict=True))
    nodes = [*first.nodes, *(renamed(node, names) for node in graph.node)]
    _fill(r, model, nodes, [names.get(name, name) for name in outputs])
    return body, turn
