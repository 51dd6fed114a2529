"""Which axis of each output runs over a step's positions, for a stream that gives only the last."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from collage.errors import OptionError
from collage.runtime.program import BaseProgram
from collage.runtime.sizes import evaluate, symbols_in
from collage.runtime.spec import Size

Test = Callable[[Size], bool]


def axes(programs: Sequence[BaseProgram], pairs: Mapping[str, str]) -> dict[str, int]:
    """For the outputs that have one. `pairs` are the state's outputs, each with its input."""
    is_positions = _by_growth(programs, pairs) or _by_inputs(programs, pairs)
    found: dict[str, int] = {}
    for spec in (spec for program in programs for spec in program.outputs):
        if spec.opaque or spec.name in pairs or spec.name in found:
            continue
        own = [axis for axis, size in enumerate(spec.dims) if size != 1 and is_positions(size)]
        if varying := [axis for axis in own if not isinstance(spec.dims[axis], int)]:
            own = varying[:1]
        elif len(spec.dims) - 1 in own:  # a fixed last axis has features
            own.pop()
        if len(own) > 1:
            raise OptionError(
                f"Output {spec.name!r} is {spec.describe()}, which does not tell which axis has "
                "the positions. Give their number a range with --dim, or leave `last` out."
            )
        if own:
            found[spec.name] = own[0]
    return found


def _by_growth(programs: Sequence[BaseProgram], pairs: Mapping[str, str]) -> Test | None:
    """A step has as many positions as it adds to a cache."""
    growths = set()
    for program in programs:
        shapes = {spec.name: spec.shape for spec in program.inputs if not spec.opaque}
        for spec in (spec for spec in program.outputs if not spec.opaque):
            before = shapes.get(pairs.get(spec.name, "")) or ()
            growths |= {_probed(b) - _probed(a) for a, b in zip(before, spec.dims, strict=False)}
    added = {growth for growth in growths if growth > 0}
    return (lambda size: _probed(size) in added) if added else None


def _by_inputs(programs: Sequence[BaseProgram], pairs: Mapping[str, str]) -> Test:
    """Their number is a size that the inputs have and the state has not, unlike the batch."""
    specs = [spec for program in programs for spec in program.inputs if not spec.opaque]
    fed = [size for spec in specs if spec.name not in pairs.values() for size in spec.dims]
    held = [size for spec in specs if spec.name in pairs.values() for size in spec.dims]
    held = held or [spec.dims[0] for spec in specs if len(spec.dims) > 1]
    if moving := set(symbols_in(fed)).difference(symbols_in(held)):
        return lambda size: not moving.isdisjoint(symbols_in([size]))
    steps = Counter(fed) - Counter(dict.fromkeys(held, 1))
    return lambda size: isinstance(size, int) and size in steps


def _probed(size: Size) -> int:
    """Its value with a large and arbitrary number for each symbol, so that only equals agree."""
    return evaluate([size], {name: zlib.crc32(name.encode()) for name in symbols_in([size])})[0]
