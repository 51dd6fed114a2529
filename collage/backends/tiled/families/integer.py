"""The products of a quantized model, by a weight: dense ones and convolutions, summed exactly.

The microkernels read the left operand a and the weights w as their own types, which moves both by a
constant. With zero points p and q, moved likewise, the result is then put right from two sums:

    sum((a - p) * (w - q)) = sum(a * w) - p * sum(w) - q * sum(a - p)

With no VNNI, bytes are multiplied in pairs whose sum has 16 bits. Where the weights are too large
for that, the left operand's top bits are taken apart from the rest. After a ReLU few are set.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from collage.backends.api import Refusal, Variant
from collage.backends.shared.expressions import ANCHOR, Term, term
from collage.backends.shared.numbers import Expr, cast, lanes_of, splat
from collage.backends.tiled.codegen import patches
from collage.backends.tiled.codegen.frame import Epilogue, KernelWriter
from collage.backends.tiled.codegen.geometry import Axis, Geometry
from collage.backends.tiled.codegen.product import Product, TileWork
from collage.backends.tiled.codegen.quantized_frame import QUANTIZE, QuantizedFrame, worked_out
from collage.backends.tiled.codegen.rounding import Image
from collage.backends.tiled.codegen.tile import panels
from collage.backends.tiled.codegen.writer import Pointer, index, round_up
from collage.backends.tiled.families import convolution, window, winograd
from collage.backends.tiled.families.integer_operands import OPERATORS, Operands, operands_of
from collage.backends.tiled.formats import table
from collage.backends.tiled.formats.base import FEW_CHANNELS
from collage.backends.tiled.formats.fitting.weights import holds
from collage.backends.tiled.formats.integers import IntegerFormat
from collage.graph import layout
from collage.graph.graph import Node, Var, op_name
from collage.graph.group import Group
from collage.graph.operators import Trait, has
from collage.runtime.packing import Weight
from collage.targets.cpu.target import CpuTarget

__all__ = ["OPERATORS", "variants"]

_LOWEST = {"uint8": 0, "int8": -128}


def variants(group: Group, node: Node, cpu: CpuTarget) -> Iterator[Variant]:
    operands, specs = operands_of(group, node), group.graph.specs
    filters, channels, *_ = operands.weight.shape
    if not has(node.source, Trait.CONVOLUTION):
        rows = math.prod(specs[operands.source].dims[:-1])
        geometry = Geometry(1, channels, filters, 1, (Axis(rows, rows, 1, 1, 1, 0, 0),))
        frame = QuantizedFrame(group, integers=node.outputs)
        yield from _in_integers(frame, node, operands, geometry, False, cpu)
        return
    frame = QuantizedFrame(group, layout.CHANNELS_LAST, integers=node.outputs)
    geometry = Geometry.of(frame.find(*convolution.OPERATORS)[1])
    if window.suits(geometry, cpu):
        yield from _in_floats(frame, node, operands, geometry, cpu)
        return
    if geometry.channels < FEW_CHANNELS and geometry.window[-1] > 1:
        frame = QuantizedFrame(group, frame.form, [operands.source], node.outputs)
    plain = frame.layouts[operands.source] == layout.PLAIN
    planar = plain and layout.differ(specs[operands.source].dims)
    exact = _in_integers(frame, node, operands, geometry, planar, cpu)
    yield from exact
    is_slow = any(variant.settings.microkernel.run < 4 for variant in exact)
    if has(node.source, Trait.PRODUCT) and operands.point == 0 and is_slow and not planar:
        yield from _in_floats(frame, node, operands, geometry, cpu)


def _epilogue(
    frame: QuantizedFrame, node: Node, operands: Operands, anchor: Var
) -> Epilogue | None:
    """From the sums, as floats, to the output. None if the output is the sums themselves."""
    graph, result = frame.group.graph, frame.group.graph.variables[node.outputs[0]]
    if operands.scale is None:
        if len(frame.group.nodes) == 1:
            return None
        frame.given[graph.variables[frame.group.nodes[1].outputs[0]]] = lambda _: ANCHOR
        return frame.epilogue(anchor)

    def load(label: str, array: np.ndarray) -> Term:
        weight = worked_out(graph, f"{node.index}/{label}", array.astype(np.float32))
        trailing = [1] * (len(frame.shape) - 2) if has(node.source, Trait.CONVOLUTION) else []
        return Term("load", argument=weight, shape=(len(array), *trailing))

    value = ANCHOR
    if operands.steps_added is not None:
        value = term("add", value, load("steps", operands.steps_added))
    value = term("multiply", value, load("scale", operands.scale))
    if operands.added is not None:
        value = term("add", value, load("bias", operands.added))
    if op_name(call := frame.group.bindings[result]) == QUANTIZE:
        result = call.args[0]
    frame.given[result] = lambda _: value
    return frame.epilogue(anchor)


def _in_floats(
    frame: QuantizedFrame, node: Node, operands: Operands, geometry: Geometry, cpu: CpuTarget
) -> Iterator[Variant]:
    """Depthwise, whose short sums of whole numbers are exact in float32, or else Winograd's."""
    anchor, call = frame.find(*convolution.OPERATORS)
    epilogue, point = _epilogue(frame, node, operands, anchor), operands.point
    if epilogue is None or isinstance(point, str):
        raise Refusal("it has groups of channels, and no constant zero point and scale")
    weight = operands.weight.astype("float32").less(operands.weight_points.tolist())
    if not window.suits(geometry, cpu):
        yield from winograd.variants(frame, operands.source, geometry, weight, epilogue, cpu)
        return
    source = frame.group.graph.variables[operands.source]
    frame.given[call.args[0]] = lambda visit: term("subtract", visit(source), point)
    yield from window.convolutions(frame, anchor, call, geometry, weight, cpu)


def _in_integers(
    frame: QuantizedFrame,
    node: Node,
    operands: Operands,
    geometry: Geometry,
    planar: bool,
    cpu: CpuTarget,
) -> list[Variant]:
    graph, groups, found = frame.group.graph, geometry.groups, list[Variant]()
    anchor = frame.find("relax.matmul", *convolution.OPERATORS)[0]
    epilogue = _epilogue(frame, node, operands, anchor)
    columns, channels = geometry.filters // groups, geometry.channels // groups
    points = operands.weight_points - (_LOWEST[operands.weight.dtype] + 128)
    offsets = worked_out(graph, f"{node.index}/points", points) if points.any() else None
    for microkernel in table.integer(cpu):
        width, weight = round_up(channels, microkernel.unit), operands.weight.signed()
        wide, suffix = microkernel.left == "int16", ", off centre" * bool(offsets)
        if offsets and wide:
            weight, offsets = weight.astype("int16").less(points.tolist()), None
        elif offsets and (geometry.taps > 1 or groups > 1):
            continue
        if width > channels and (groups > 1 or (microkernel.words > 1 and width > 2 * channels)):
            continue
        matrix = weight.reshape(groups, columns, channels, geometry.taps).transpose(0, 3, 2, 1)
        matrix = matrix.pad(2, width).reshape(groups, geometry.taps * width, columns)
        split = not _is_safe(matrix, microkernel, frame)
        from_zero = operands.point == _LOWEST[graph.specs[operands.source].dtype]
        if split and (microkernel.words > 1 or offsets or not from_zero):
            continue
        totals, suffix = None if wide else matrix.sum(1), suffix + ", top bits apart" * split
        rows, depth = math.prod(geometry.outs), geometry.taps * width
        sizes = groups, rows, depth, columns, cpu, geometry.row_bytes
        for product in microkernel.products(*sizes)[: 1 if found else None]:
            packed = panels(matrix, product.tile)
            kernel = _Integer(
                product, geometry, operands, planar, packed, totals, offsets, split, epilogue
            )
            given = [operands.source, packed, totals, offsets, operands.point]
            arguments = [each for each in given if isinstance(each, str | Weight)]
            arguments += epilogue.arguments if epilogue else []
            write = functools.partial(kernel.write, frame.output)
            found.append(frame.variant(product.name + suffix, arguments, write, microkernel))
        if not split:  # whose time depends on the data
            return found
    raise Refusal("this CPU has no dot product of integers that fits its groups of channels")


def _is_safe(matrix: Weight, microkernel: IntegerFormat, frame: QuantizedFrame) -> bool:
    if not (microkernel.limits and microkernel.limits.most):
        return True
    array = matrix.pack(frame.group.graph.weight(matrix.source))
    return all(holds(part, microkernel.limits) for part in array)


@dataclass(frozen=True)
class _Integer:
    product: Product
    geometry: Geometry
    operands: Operands
    planar: bool
    packed: Weight
    column_sums: Weight | None
    """None where the left operand is wide enough to have its zero point taken off."""
    weight_points: Weight | None
    split: bool
    """Whether the left operand's top bits are multiplied apart from the others."""
    epilogue: Epilogue | None

    def write(self, output: str, k: KernelWriter) -> None:
        product, dtype = self.product, self.product.tile.microkernel.left
        source, point = k[self.operands.source], self.operands.point
        point = k.let(cast("int32", k[point].raw())) if isinstance(point, str) else point
        move = _LOWEST[dtype] - _LOWEST[source.dtype] if self.column_sums else 0 - point
        zero = point + move if self.column_sums else 0

        def copied(mask: int = -1) -> tuple[Geometry, Pointer]:
            def convert(vector: Expr, *_: Expr) -> Expr:
                moved = cast("int32", vector) + splat(index(move), lanes_of(vector))
                return cast(dtype, moved & splat(index(mask), lanes_of(vector)))

            given = Image(self.geometry, source, self.planar, convert, cast(dtype, index(zero)))
            return given.copy(k, product.tile)

        geometry, image, top_bits = self.geometry, source, None
        in_steps = geometry.channels % product.tile.microkernel.unit == 0
        padded = any(axis.padded for axis in geometry.axes)
        skips = geometry.taps == 1 and not geometry.pointwise
        if self.split:
            (geometry, image), (_, top_bits) = copied(0x7F), copied(0x80)
        elif padded or skips or self.planar or not in_steps or dtype != source.dtype:
            geometry, image = copied()
        row_sums = self._row_sums(k, geometry, image, zero) if self.weight_points else None

        def finish(group: Expr, row: Expr, column: Expr, total: Expr) -> None:
            lanes, column = lanes_of(total), group * product.columns + column
            if self.column_sums and not (isinstance(zero, int) and zero == 0):
                total -= splat(index(zero), lanes) * (k[self.column_sums] + column).raw(lanes)
            if row_sums and self.weight_points:
                own = (k[self.weight_points] + column).raw(lanes)
                total -= own * splat((row_sums + row).raw(), lanes)
            if self.epilogue:
                self.epilogue.store(k, row, column, cast("float32", total))
            else:
                k.store(k[output] + (row * geometry.filters + column), total)

        def expect(group: Expr, row: Expr, column: Expr) -> None:
            if self.epilogue:
                self.epilogue.prefetch(k, row, group * product.columns + column)

        def tile(work: TileWork) -> None:
            patches.accumulate(k, product, geometry, image, None, work)
            if top_bits:
                patches.accumulate(k, product, geometry, top_bits, None, work, sparse=True)

        product.write(k, k[self.packed], tile, finish, expect=expect)

    def _row_sums(self, k: KernelWriter, geometry: Geometry, image: Pointer, zero: Expr) -> Pointer:
        sums, depth = k.scratch(self.product.rows, "int32"), self.geometry.channels
        with k.parallel(self.product.rows) as row:
            line, total = (
                k.pin(image + row * geometry.channels),
                k.register(index(0 - zero * depth)),
            )
            with k.loop(depth) as at:
                total.set(total.get() + cast("int32", (line + at).raw()))
            k.store(sums + row, total.get())
        return sums
