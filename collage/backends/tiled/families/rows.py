"""Elementwise work and reductions along rows, in one kernel: softmax, GELU, layer normalization.

Any mix of them is one expression, so a normalization fuses however its exporter spelled it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

from collage.backends.api import Family, FusionRule, Match, Refusal, Variant
from collage.backends.shared.expressions import ALONG_ROWS, ELEMENTWISE, REDUCTIONS, Term
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import Epilogue, Frame, KernelWriter
from collage.backends.tiled.codegen.reductions import along_row
from collage.backends.tiled.codegen.writer import Pointer, ceil_div, least
from collage.backends.tiled.families import window
from collage.backends.tiled.offering import in_float32
from collage.graph import layout
from collage.graph.group import Group
from collage.graph.sizes import samples
from collage.targets.cpu.target import CpuTarget

_TASK = 2048  # elements; less is not worth a thread


def variants(match: Match, cpu: CpuTarget, framed: type[Frame] = Frame) -> Iterator[Variant]:
    group = match.group
    if len(group.outputs) > 1:
        raise Refusal("it has several outputs")
    for form in (layout.PLAIN, layout.CHANNELS_LAST):
        frame = framed(group, form)
        fused = Epilogue(frame, frame.written({}, rows=True), frame.shape)
        reduces = any(term.op in REDUCTIONS for term in fused.root.walk())
        if form != frame.layouts[frame.output] or (reduces and form != layout.PLAIN):
            continue
        write = _flat if not reduces and _is_flat(fused) else _by_rows
        yield frame.variant("", fused.arguments, functools.partial(write, fused, cpu.lanes))


def _is_flat(fused: Epilogue) -> bool:
    """Whether every operand is a scalar or lies just as the result does."""
    frame, own = fused.frame, layout.strides(fused.shape, fused.frame.form)
    return all(
        math.prod(t.shape) == 1
        or (t.shape == fused.shape and frame.strides(t.argument, t.shape) == own)
        for t in fused.root.walk()
        if t.argument is not None
    )


def _flat(fused: Epilogue, lanes: int, k: KernelWriter) -> None:
    if fused.frame.output in k.sinks:  # its rows are then not side by side
        _by_rows(fused, lanes, k)
        return
    size = math.prod(fused.shape)
    fused = dataclasses.replace(fused, width=size)
    with k.parallel(ceil_div(size, _TASK)) as task:

        def vector(at: Expr, count: int) -> None:
            column = task * _TASK + at
            k.store(
                k[fused.frame.output] + column,
                fused.evaluate(k, fused.root, 0, column, count, {}),
            )

        k.clipped(task, size, _TASK, lambda count: k.tiles(count, lanes, vector))


def _by_rows(fused: Epilogue, lanes: int, k: KernelWriter) -> None:
    width = fused.columns
    rows, block = math.prod(fused.shape) // width, ceil_div(_TASK, samples(width)[0])
    with k.parallel(ceil_div(rows, block)) as task:
        saved = {term: k.scratch(width) for term in _worth_saving(fused.root)}
        with k.loop(least(block, rows - task * block) if rows % block else block) as at:
            row = k.let(task * block + at)
            scalars: dict[Term, Expr] = {}
            ready: dict[Term, Pointer] = {}

            def evaluate(term: Term, column: Expr, count: int) -> Expr:
                known = {done: splat(value, count) for done, value in scalars.items()}
                known |= {
                    done: k.let((place + column).load(count)) for done, place in ready.items()
                }
                value = fused.evaluate(k, term, row, column, count, known)
                if term in saved and term not in ready:
                    k.store(saved[term] + column, value)
                return value

            for term in fused.root.walk():
                if term.op in REDUCTIONS:
                    (operand,) = term.operands
                    scalars[term] = along_row(
                        k, term.op, width, lanes, functools.partial(evaluate, operand)
                    )
                    ready |= {operand: saved[operand]} if operand in saved else {}
                elif scalars and term.operands and term.uniform:
                    scalars[term] = fused.evaluate(k, term, row, 0, 1, dict(scalars))
            k.tiles(
                width,
                lanes,
                lambda c, count: fused.put(k, row, c, evaluate(fused.root, c, count)),
            )


def _worth_saving(root: Term) -> list[Term]:
    """The computed operands of reductions that are needed again afterwards."""
    everything = list(root.walk())
    reused = {operand for t in everything if t.op not in REDUCTIONS for operand in t.operands}
    reduced = [term.operands[0] for term in everything if term.op in REDUCTIONS]
    return [term for term in reduced if term.operands and term in reused and not term.uniform]


def _is_row_work(group: Group) -> bool:
    if any(map(window.is_global_average, group.bindings.values())):
        return False
    return all(op in ELEMENTWISE or op in ALONG_ROWS for node in group.nodes for op in node.ops)


FAMILY = Family(in_float32(variants), rules=[FusionRule("rows", _is_row_work, _is_row_work)])
