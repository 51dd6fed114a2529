"""A module's inputs, outputs, state and routes, as the list of numbers that module.cc reads."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from collage.errors import OptionError
from collage.runtime import positions, state
from collage.runtime.format.archive import Branch, Contents, Pieces
from collage.runtime.native.arrays import type_number
from collage.runtime.native.table import Places, counted, each, text
from collage.runtime.program import BaseProgram, Program
from collage.runtime.spec import TensorSpec, format_shape


class Routing:
    """For one level of CPU. Its programs are numbered in the order of its routes."""

    def __init__(
        self, contents: Contents, needs: object, most_seats: int = 0, threads: int | None = None
    ) -> None:
        """`most_seats` is how many callers a program takes at once. With 0, that goes by cores.

        So does the size of a batch's pieces, unless there is a number of `threads`.
        """
        self.routes = [route for route in contents.routes if route.needs == needs]
        self.programs = [(route, program) for route in self.routes for program in route.programs]
        self.inputs, self.outputs = contents.inputs, contents.program.outputs
        self.pairs = contents.kept
        self.stream_symbols = [state.LAST, *map(state.room, self.pairs.values())]
        self._at = {spec.name: number for number, spec in enumerate(self.inputs)}
        self.inspected = {name for route in self.routes for name in (*route.when, *route.limits)}
        """The inputs whose values the native module reads for itself."""
        names = [spec.name for spec in self.outputs]
        assert all([spec.name for spec in own.outputs] == names for _, own in self.programs)
        try:
            self.axes, self.no_axes = positions.axes([p for _, p in self.programs], self.pairs), ""
        except OptionError as error:
            self.axes, self.no_axes = {}, str(error)
        flag = next(
            (s for s in self.inputs if (s.name, s.dtype) == (state.USES_CACHE, "bool")), None
        )
        self.kept_inputs = {*self.pairs.values(), *([flag.name] if flag else [])}
        """Those that a stream gives by itself."""
        cases = (c.describe(name) for route in self.routes for name, c in route.when.items())
        numbers = [
            *_ports(self.inputs, list(self.pairs.values())),
            *_ports(self.outputs, list(self.pairs)),
            *each(
                [self._at[name], names.index(output), self._course(name, names.index(output))]
                for output, name in self.pairs.items()
            ),
            self._at[flag.name] if flag else -1,
            *counted([1] * len(flag.shape or ()) if flag else []),
            *counted([self.axes.get(name, -1) for name in names]),
            *text(self.no_axes),
            *text("; ".join(dict.fromkeys(cases))),
            len(self.programs),
            most_seats,
            *self._pieces(contents.pieces or Pieces((), 0)),
            threads or 0,
            *self._buffers(contents.metadata.get(state.BUFFERS, {})),
        ]
        count = iter(range(len(self.programs)))
        numbers += each(self._route(route, count) for route in self.routes)
        self.numbers = np.array(numbers, np.int64)

    def symbols(self, route: Branch) -> list[str]:
        """Those that it sets for its programs, in route.h's order."""
        return [*self.stream_symbols, *route.ranges]

    def is_reserve(self, route: Branch) -> bool:
        """Whether it gets only the calls that an earlier route has passed on."""
        return next(other for other in self.routes if other.when == route.when) is not route

    def _buffers(self, lengths: dict[str, tuple[str, int]]) -> list[int]:
        numbers = counted(range(len(self.pairs)) if lengths else ())
        for name, axis in (lengths.get(key, ("", 0)) for key in ("total", "added")):
            numbers += counted([self._at.get(name, 0), axis])
        return numbers

    def _pieces(self, pieces: Pieces) -> list[int]:
        ranges = (own for route in self.routes for own in route.ranges.values())
        most = min((r.high for r in ranges if r.input in pieces.inputs and not r.axis), default=0)
        return [*counted([self._at[name] for name in pieces.inputs]), pieces.elements, most]

    def _course(self, name: str, output: int) -> int:
        """As `Module::State` has it. A program that does not read the value only starts it."""
        readers = [p for _, p in self.programs if any(spec.name == name for spec in p.inputs)]
        known = [program for program in readers if isinstance(program, Program)]
        if len(known) < len(readers):
            return 0
        if all(p.hands_on(name, output) for p in known):
            return 2
        return int(all(name in (*p.appends, *p.in_place) for p in known))

    def _route(self, route: Branch, count: Iterator[int]) -> list[int]:
        place, at, specs = Places(self.symbols(route)), self._at, route.program.inputs
        body = [place(route.work if route.others else 0)]
        body += each([at[name], c.others, *counted(c.values)] for name, c in route.when.items())
        body += each(
            [at[name], own.size, *text(repr(own.node))] for name, own in route.limits.items()
        )
        body += each(self._range(route, name) for name in route.ranges)
        ceilings = dict(pair for bounds in route.ranges.values() for pair in bounds.ceilings)
        body += each([place(total), most, *text(str(total))] for total, most in ceilings.items())
        body += counted([at[spec.name] for spec in specs])
        body += each(_shape(spec, place) for spec in specs)
        works = [0, *(work for work, _ in route.others)]
        body += each(
            [next(count), work, _stacked(program, place), *self._kept(program, place)]
            for work, program in zip(works, route.programs, strict=True)
        )
        return [*place.numbers, *body]

    def _kept(self, program: BaseProgram, place: Places) -> list[int]:
        """What `Program` in route.h says of the state that it keeps in place."""
        most: Mapping[str, int] = {}
        loose = False
        if isinstance(program, Program):
            most, blocks = program.in_place, program.segments[0].blocks if program.in_place else ()
            own = zip(program.inputs, program.operands, strict=False)
            homes = {operand.index for spec, operand in own if spec.name in most}
            loose = all(block.any_address for block in blocks if block.number in homes)
        outputs = {self.pairs.get(spec.name): spec for spec in program.outputs}
        rows = [place(outputs[n].dims[-2] if n in most else 0) for n in self.pairs.values()]
        return [*counted([most.get(n, 0) for n in self.pairs.values()]), *counted(rows), loose]

    def _range(self, route: Branch, name: str) -> list[int]:
        bounds = route.ranges[name]
        places = [self._at[bounds.input], bounds.axis]
        for spec in route.program.inputs if bounds.input in self.pairs.values() else ():
            axes = (axis for axis, size in enumerate(spec.shape or ()) if str(size) == name)
            places += [number for axis in axes for number in (self._at[spec.name], axis)]
        words = *text(name), *text(str(bounds))
        return [bounds.low, bounds.high, bounds.step, *words, *counted(places)]


def _stacked(program: BaseProgram, place: Places) -> int:
    return place(program.stacking.rows) if isinstance(program, Program) and program.stacking else -1


def _ports(specs: Sequence[TensorSpec], kept: Sequence[str]) -> list[int]:
    return each(
        [*text(repr(s.name)), type_number(s.dtype), kept.index(s.name) if s.name in kept else -1]
        for s in specs
    )


def _shape(spec: TensorSpec, place: Places) -> list[int]:
    dims = () if spec.opaque else spec.dims
    fixed = [size if isinstance(size, int) else -1 for size in dims]
    lists = *counted(fixed), *counted([place(size) for size in dims])
    return [-1 if spec.opaque else len(dims), *lists, *text(format_shape(dims))]
