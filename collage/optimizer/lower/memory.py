"""Sharing one piece of memory among a program's values, at whatever sizes a call has."""

from collections.abc import Sequence
from dataclasses import dataclass

from collage.runtime.program import Block


@dataclass
class Life:
    """A value's memory, from the instruction that writes it to the last that reads it."""

    number: int
    typical_bytes: int
    first: int
    last: int
    any_address: bool = True


def plan(lives: Sequence[Life]) -> tuple[Block, ...]:
    """Largest first, each at the lowest offset that is free for the whole of its life.

    That is worked out at the typical sizes, and only the order is kept: each block lies above those
    that were lower and in use beside it. So the plan holds at any size, and is tight at that one.
    """
    beside: dict[int, list[Life]] = {life.number: [] for life in lives}
    alive: list[Life] = []
    for life in sorted(lives, key=lambda life: life.first):
        alive = [other for other in alive if other.last >= life.first]
        for other in alive:
            beside[life.number].append(other)
            beside[other.number].append(life)
        alive.append(life)
    offsets: dict[int, int] = {}
    for life in sorted(lives, key=lambda life: -life.typical_bytes):
        offset = 0
        placed = (other for other in beside[life.number] if other.number in offsets)
        for start, size in sorted((offsets[o.number], _bytes(o)) for o in placed):
            if offset + _bytes(life) <= start:
                break
            offset = max(offset, start + size)
        offsets[life.number] = offset

    blocks, under = [], dict[int, int]()  # as bits, all that lie below each, directly or not
    for life in sorted(lives, key=lambda life: offsets[life.number]):
        nearest, under[life.number] = [], 0
        lower = (other.number for other in beside[life.number] if other.number in under)
        for below in sorted(lower, key=offsets.__getitem__, reverse=True):
            if not under[life.number] >> below & 1:  # the executor goes through these on each call
                nearest.append(below)
                under[life.number] |= under[below] | 1 << below
        blocks.append(Block(life.number, tuple(nearest), life.any_address))
    return tuple(blocks)


def _bytes(life: Life) -> int:
    return max(life.typical_bytes, 1)  # so that no two that are in use together have one offset
