"""The orders in which a tensor's axes can lie in memory."""

from collections.abc import Sequence

from collage.graph.sizes import Size, quotient

PLAIN = "plain"
CHANNELS_LAST = "channels_last"


def axes(layout: str, rank: int) -> tuple[int, ...]:
    """The model's axes, from outermost in memory to innermost."""
    if layout == CHANNELS_LAST and rank > 2:
        return (0, *range(2, rank), 1)
    return tuple(range(rank))


def physical(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in axes(layout, len(shape)))


def strides(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """The step in elements along each of the model's axes."""
    steps, step = [0] * len(shape), 1
    for axis in reversed(axes(layout, len(shape))):
        steps[axis] = step
        step *= shape[axis]
    return tuple(steps)


def reshaped(
    shape: Sequence[int], steps: Sequence[int], new: Sequence[int]
) -> tuple[int, ...] | None:
    """The strides that give the same elements a new shape, or None if they would have to move."""
    runs: list[tuple[Size, int]] = []  # of evenly spaced elements, innermost last
    for size, stride in zip(shape, steps, strict=True):
        if size != 1:
            outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
            runs.append((outer * size, stride))
    found = []
    for size in reversed(new):
        count, stride = runs.pop() if size != 1 and runs else (1, 1)
        if (rest := quotient(count, size)) is None:
            return None
        runs += [(rest, stride * size)] if rest != 1 else []
        found.append(stride)
    return tuple(reversed(found))


def differ(shape: Sequence[int]) -> bool:
    """Whether the layouts put a tensor's elements in different orders at all."""
    return len(shape) > 2 and shape[1] not in (0, 1) and any(n not in (0, 1) for n in shape[2:])
