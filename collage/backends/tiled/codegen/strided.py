"""Tensors seen through reshapes and transposes, which then cost no copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collage.backends.api import Argument, Refusal
from collage.backends.shared.numbers import Expr, splat
from collage.backends.tiled.codegen.frame import Frame, KernelWriter
from collage.backends.tiled.codegen.writer import Pointer, Writer, div, shuffle, unravel
from collage.graph import layout
from collage.graph.graph import Var, op_name, permutation, shape_of
from collage.graph.sizes import quotient


@dataclass(frozen=True)
class Strided:
    argument: Argument
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    repeats: int = 1
    """Along the last axis before the matrices, how many times in a row each is there."""
    rows: Any = None
    """If the argument is a cache, its own count of rows."""

    @property
    def takes_room(self) -> bool:
        """Whether only the steps between its matrices depend on a cache's length."""
        outer = (
            step for size, step in zip(self.shape[:-2], self.strides, strict=False) if size != 1
        )
        apart = all(quotient(step, self.rows or 1) is not None for step in outer)
        return bool(self.rows) and apart and all(isinstance(n, int) for n in self.strides[-2:])

    def matrix(self, k: KernelWriter, index: Expr, batch: Sequence[int]) -> Pointer:
        """The last two axes at one position of `batch`, over which the others broadcast."""
        own = list(zip(self.shape[:-2], self.strides[:-2], strict=True))
        position = unravel(index, batch)[len(batch) - len(own) :]
        position[-1:] = [div(at, self.repeats) for at in position[-1:]]
        pairs = [(at, step) for at, (size, step) in zip(position, own, strict=True) if size != 1]
        if self.argument not in k.rooms:
            return k.pin(k[self.argument] + sum(at * step for at, step in pairs))
        offset = sum(at * quotient(step, self.rows) for at, step in pairs)
        return k.pin(k[self.argument] + k.room(self.argument, self.rows) * offset)

    def reshape(self, shape: Sequence[int]) -> "Strided":
        strides = layout.reshaped(self.shape, self.strides, shape)
        if self.repeats > 1 or strides is None:
            raise Refusal("a reshape next to it needs a copy")
        return replace(self, shape=tuple(shape), strides=strides)

    def transpose(self, axes: Sequence[int]) -> "Strided":
        shape, strides = (tuple(values[a] for a in axes) for values in (self.shape, self.strides))
        if self.repeats > 1 and axes[-3] != len(axes) - 3:
            raise Refusal("a transpose next to it needs a copy")
        return replace(self, shape=shape, strides=strides)


def source(frame: Frame, value: Var) -> Strided:
    """Where the elements of `value` lie in the argument that it rearranges."""
    call: Expr = frame.group.bindings.get(value)
    if op_name(call) == "relax.reshape":
        inner: Expr = frame.group.bindings.get(call.args[0])
        if op_name(inner) == "relax.broadcast_to":
            return _repeated(source(frame, inner.args[0]), shape_of(inner), shape_of(value))
        return source(frame, call.args[0]).reshape(shape_of(value))
    if op_name(call) == "relax.permute_dims":
        return source(frame, call.args[0]).transpose(permutation(call))
    argument = frame.operand(value)
    shape, is_cache = shape_of(value), argument in frame.group.graph.caches
    return Strided(argument, shape, frame.strides(argument, shape), 1, is_cache and shape[-2])


def _repeated(view: Strided, spread: tuple[Any, ...], shape: tuple[Any, ...]) -> Strided:
    """Heads of keys or values, each of which serves several heads of queries."""
    if len(spread) == 5 and isinstance(count := spread[2], int):
        batch, heads, _, *matrix = spread
        if (view.shape, shape) == ((batch, heads, 1, *matrix), (batch, heads * count, *matrix)):
            strides = (*view.strides[:2], *view.strides[3:])
            return replace(
                view,
                shape=shape,
                strides=(strides[0], strides[1] * (heads > 1), *strides[2:]),
                repeats=count,
            )
    raise Refusal("it repeats something other than whole heads")


def destination(frame: Frame, value: Var) -> Strided:
    """Where the elements of `value` go in the group's output, which rearranges it."""
    at, view = (
        frame.result,
        Strided(frame.output, frame.shape, layout.strides(frame.shape, layout.PLAIN)),
    )
    while not at.same_as(value):
        call = frame.group.bindings[at]
        at = call.args[0]
        reshapes = op_name(call) == "relax.reshape"
        view = (
            view.reshape(shape_of(at))
            if reshapes
            else view.transpose(np.argsort(permutation(call)).tolist())
        )
    return view


def pack_panel(
    k: Writer,
    into: Pointer,
    width: int,
    matrix: Pointer,
    steps: Sequence[int],
    shape: Sequence[int],
    lanes: int,
) -> None:
    """Copy a [depth, columns] matrix into rows of `width`, padding the last vector with zeros."""
    (down, across), (depth, columns) = steps, shape

    def copy(row: Expr, column: int, count: int) -> None:
        target = into + (row * width + column)
        if count < lanes:
            k.store(target, splat(0, lanes))
        k.store(target, (matrix + (row * down + column * across)).load(count, across))

    for column in range(0, columns, lanes):
        count = min(lanes, columns - column)
        blocks = depth // lanes if down == 1 and across != 1 and count == lanes else 0
        if blocks:
            with k.loop(blocks) as block:
                start = matrix + (block * lanes + column * across)
                square = [k.let((start + i * across).load(lanes)) for i in range(lanes)]
                for i, vector in enumerate(transpose(k, square)):
                    k.store(into + ((block * lanes + i) * width + column), vector)
        if depth != blocks * lanes:
            with k.loop(depth - blocks * lanes) as row:
                copy(row + blocks * lanes, column, count)


def transpose(k: Writer, square: list[Expr]) -> list[Expr]:
    """Transpose n vectors of n lanes in registers, by interleaving halves log2(n) times."""
    size, half = len(square), len(square) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    for _ in range(size.bit_length() - 1):
        square = [
            k.let(shuffle([square[i], square[i + half]], [lane + start for lane in low]))
            for i in range(half)
            for start in (0, half)
        ]
    return square
