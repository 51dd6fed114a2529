"""Untuned TVM: any node that TVM can import, fused by TVM's own rule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm import relax, s_tir, tirx

from collage.backends.api import (
    Argument,
    Backend,
    Calibration,
    FusionRule,
    Kernel,
    Match,
    Refusal,
    TirKernel,
    Variant,
    View,
)
from collage.backends.shared import precision
from collage.backends.untuned import edges, packed_calls, rows
from collage.errors import first_line
from collage.graph import layout
from collage.graph.form import Form
from collage.graph.graph import Graph, op_name, permutation, shape_of
from collage.graph.group import Group, operands
from collage.graph.model import calls_out
from collage.runtime.ffi import tvm_ffi
from collage.targets import NAMES, legalize
from collage.targets.base import Target


class Kind(IntEnum):
    """TVM's operator patterns."""

    BROADCAST = 1
    INJECTIVE = 2
    REDUCTION = 3
    ANCHOR = 4
    OPAQUE = 8


class _Narrow(NamedTuple):
    """The settings of a variant whose products round their operands."""

    dtype: str


class Untuned(Backend):
    name = "tvm"
    targets = NAMES
    symbolic = True

    def __init__(self) -> None:
        self.rules = (FusionRule("tvm", lambda group: True, self._fuses), rows.RULE)
        self._kinds: dict[tuple[str, str | None], int | str] = {}

    def probe(self) -> str:
        return str(tvm.__version__)

    def sources(self) -> Sequence[Path]:
        return [Path(__file__).parent, Path(__file__).parents[1] / "shared"]

    def matches(self, graph: Graph) -> Iterator[Match]:
        for node in graph.nodes:
            if calls_out(node.source):
                yield Match(Group(graph, (node.index,)), "packed_call")
            if node.index in graph.bodies:
                yield Match(Group(graph, (node.index,)), node.op.lower())

    def merges(self, matches: Sequence[Match]) -> Iterable[tuple[str, Sequence[Match]]]:
        return rows.with_lookups(matches)

    def variants(self, match: Match, target: Target) -> Iterator[Variant]:
        return self._offered(match, target, target.precision)

    def narrow_variants(
        self, match: Match, target: Target, calibration: Calibration
    ) -> list[Variant]:
        if target.name != "cuda":
            return []
        return precision.budgeted(lambda name: self._offered(match, target, name), calibration)

    def _offered(self, match: Match, target: Target, narrowest: str) -> Iterator[Variant]:
        group = match.group
        narrow = precision.NARROW_TYPES.get(narrowest) if target.name == "cuda" else None
        if rows.takes(match):
            yield from rows.variants(group, narrow)
            return
        if group.indices[0] in group.graph.bodies:
            if target.asynchronous:
                raise Refusal("only a CPU's executor runs branches and loops")
            yield Variant()  # the core places its bodies, and makes the variants that run them
            return
        if calls_out(group.nodes[0].source):
            if target.asynchronous:
                raise Refusal('prints, assertions and packed calls need target="cpu"')
            yield Variant()
            return
        for kind in self._node_kinds(group):
            if isinstance(kind, str) and isinstance(self._node_kinds(group, target)[0], str):
                raise Refusal(kind)  # such a node never fuses, so it is the whole group
        yield _in_layout(group, layout.PLAIN)
        yield (last := _in_layout(group, layout.CHANNELS_LAST))
        if narrow:  # channels-last, as the libraries have their 16-bit images
            layouts = dict(last.layouts)
            forms = precision.edge_forms(group, layouts, narrow)
            if edges.can_round_products(group, narrow):
                yield Variant(narrowest, forms, _Narrow(narrow))
            elif forms != layouts and not _only_casts(group, forms):
                yield Variant(layouts=forms)

    def lower(self, match: Match, variant: Variant, target: Target) -> Kernel:
        group = match.group
        if calls_out(group.nodes[0].source):
            return packed_calls.kernel(group)
        if rows.takes(match):
            return rows.kernel(group, variant)
        if _moves_nothing(group, variant):
            return View()
        weights = edges.weights(group, _rounds_to(variant))
        arguments: list[Argument] = [*group.inputs, *weights.values()]
        return TirKernel(arguments, lambda: target.schedule(fuse(group, variant, target)))

    def _fuses(self, group: Group) -> bool:
        if len(group.nodes) == 1 or _moves_nothing(group, _in_layout(group, layout.CHANNELS_LAST)):
            return True
        kinds = [Kind.OPAQUE if isinstance(k, str) else k for k in self._node_kinds(group)]
        if kinds[0] == Kind.ANCHOR:
            return max(kinds[1:]) <= Kind.BROADCAST
        return max(kinds[:-1]) <= Kind.INJECTIVE and kinds[-1] <= Kind.REDUCTION

    def _node_kinds(self, group: Group, target: Target | None = None) -> list[int | str]:
        """Each node's operator pattern, or the reason that TVM has no kernel for it."""
        keys = [(node.signature, target.name if target else None) for node in group.nodes]
        for node, key in zip(group.nodes, keys, strict=True):
            if key not in self._kinds:
                try:
                    dispatch = target.dispatch if target else None
                    module = _legalize(Group(group.graph, (node.index,)), Variant(), dispatch)
                    self._kinds[key] = max(_kinds_called(module))
                except Exception as error:
                    self._kinds[key] = f"TVM has no kernel for it: {first_line(error, 160)}"
        return [self._kinds[key] for key in keys]


def fuse(group: Group, variant: Variant, target: Target | None = None) -> Any:
    """A group as one TIR function, not yet scheduled."""
    dispatch = target.dispatch if target else legalize.apply
    module = relax.transform.ConvertToDataflow(1)(_legalize(group, variant, dispatch))
    function = module["group"]
    del module["group"]
    converts = any(Form(form).dtype for form in variant.layouts.values())
    for name, kernel in list(module.functions_items()):
        module[name] = _fusable(kernel, converts)
    builder = relax.BlockBuilder(module)
    callee = builder.add_func(function.with_attr("Primitive", True), "fused")
    parameters = [relax.Var("p", parameter.ty) for parameter in function.params]
    with builder.function("main", parameters):
        with builder.dataflow():
            result = builder.emit_output(relax.Call(callee, parameters))
        builder.emit_func_output(result)
    fused = relax.transform.FuseTIR()(builder.get())["fused"]
    # It drops the parameters that nothing reads, such as an empty tensor, but callers pass them.
    bindings = (binding for block in function.body.blocks for binding in block.bindings)
    read = {v for binding in bindings for v in operands(binding.value)}
    if read.issuperset(function.params) and not group.symbols:
        return fused
    own = {v.name: v for v in fused.params if isinstance(v.ty, tvm.ir.PrimType)}
    sizes = [own.get(s.variable.name, s.variable) for s in group.symbols]
    kept = (v for v in fused.params if not isinstance(v.ty, tvm.ir.PrimType))
    tensors = function.params[bool(sizes) :]
    buffers = [next(kept) if p in read else tirx.Var("unread", "handle") for p in tensors]
    return tirx.PrimFunc([*sizes, *buffers, *kept], fused.body, fused.ret_type, fused.attrs)


def _fusable(function: Any, converts: bool) -> Any:
    """A handwritten kernel, such as a scatter, with the buffers and the root that others have.

    If the group `converts` its values, the kernel must agree with those casts on alignment too.
    """
    buffers = [v for v in function.params if not isinstance(v.ty, tvm.ir.PrimType)]
    agrees = not converts or len({buffer.ty.data_alignment for buffer in buffers}) == 1
    if agrees and all(isinstance(buffer.ty.elem_offset, tirx.IntImm) for buffer in buffers):
        return function
    plain = {b: tirx.decl_buffer(b.shape, b.dtype, layout=None) for b in buffers}
    body = tvm_ffi.structural_map(function.body, (tvm.ir.Var, lambda v: plain.get(v, v)))
    if not isinstance(body, s_tir.SBlockRealize) or body.block.name_hint != "root":
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    parameters = [plain.get(v, v) for v in function.params]
    return tirx.PrimFunc(parameters, body, function.ret_type, function.attrs)


def _legalize(group: Group, variant: Variant, dispatch: Callable[[Any], Any] | None) -> Any:
    module = edges.module(group, variant.layouts, _rounds_to(variant))
    for value in group.bindings.values():
        if op_name(value) == "relax.call_tir":
            module[value.args[0]] = group.graph.helpers[value.args[0]]
    module = relax.transform.DecomposeOpsForInference()(module)
    if dtype := _rounds_to(variant):
        module = precision.narrow_products(module, dtype)
    return relax.transform.LegalizeOps()(dispatch(module) if dispatch else module)


def _in_layout(group: Group, form: str) -> Variant:
    values = (*group.inputs, *group.outputs)
    return Variant(layouts={name: group.graph.layout(name, form) for name in values})


def _rounds_to(variant: Variant) -> str | None:
    return variant.settings.dtype if isinstance(variant.settings, _Narrow) else None


def _only_casts(group: Group, forms: dict[str, str]) -> bool:
    """Whether it would be a view, but for its types. A conversion does that."""
    layouts = {name: Form(form).layout for name, form in forms.items()}
    differ = len({Form(form).dtype for form in forms.values()}) > 1
    return differ and _moves_nothing(group, Variant(layouts=layouts))


def _kinds_called(module: Any) -> Iterator[int]:
    module = relax.transform.AnnotateTIROpPattern()(module)
    for block in module["group"].body.blocks:
        for binding in block.bindings:
            name = op_name(binding.value)
            if name == "relax.call_tir":
                yield int(module[binding.value.args[0]].attrs["op_pattern"])
            elif isinstance(binding.value, relax.Call):
                raise ValueError(f"{name} has no TIR form")


def _moves_nothing(group: Group, variant: Variant) -> bool:
    """Whether the group only reshapes and transposes, and leaves every element where it was."""
    operators = {op_name(value) for value in group.bindings.values()}
    if not operators <= {"relax.reshape", "relax.permute_dims"} or len(group.inputs) != 1:
        return False
    if group.weights:  # its input then lends only a type or a shape
        return False
    (source,), (result, *others) = group.inputs, group.outputs
    given, made = Form(variant.layout(source)), Form(variant.layout(result))
    if given.dtype != made.dtype:
        return False
    before, after = given.layout, made.layout
    shape = group.graph.specs[source].dims
    if others or (operators == {"relax.reshape"} and before == after == layout.PLAIN):
        return not others
    steps = layout.strides(shape, before)
    for variable, value in group.bindings.items():
        if op_name(value) == "relax.permute_dims":
            steps = tuple(steps[axis] for axis in permutation(value))
        elif (found := layout.reshaped(shape, steps, shape_of(variable))) is None:
            return False
        else:
            steps = found
        shape = shape_of(variable)
    wanted = zip(shape, steps, layout.strides(shape, after), strict=True)
    return all(size == 1 or step == own for size, step, own in wanted)
