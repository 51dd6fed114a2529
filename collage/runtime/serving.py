"""The native module as Python has it, and the loading of the programs that it asks for."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from collage.errors import GuardFailed, ModuleFileError
from collage.runtime import forks
from collage.runtime.context import Context
from collage.runtime.device import Device
from collage.runtime.format.archive import Contents, IndexLimit
from collage.runtime.inputs import converted
from collage.runtime.loading import BaseLoaded, Held, Loaded
from collage.runtime.native.library import native
from collage.runtime.program import Program
from collage.runtime.routing import Routing
from collage.runtime.sizes import Bounds
from collage.runtime.spec import Arrays, TensorSpec

if TYPE_CHECKING:
    from collage.runtime.cuda.pool import CudaPool

Runner = Callable[[Arrays, Sequence[int], object], Arrays | None]
"""Runs a program that the native module cannot: see `delegate` in python_calls.cc."""
Seat = tuple[int, Runner | None]
"""The address of a native context, or else 0 and a runner."""


class NativeModule:
    def __init__(self, routing: Routing, defaults: Arrays, seat: Callable[[int], Seat]) -> None:
        """`seat` makes one for a program, by its number, and keeps it alive."""
        names = (tuple(spec.name for spec in specs) for specs in (routing.inputs, routing.outputs))
        fields = *names, defaults, seat
        self.address: int = native().module(routing.numbers.ctypes.data, fields)
        self._kept = routing, fields
        weakref.finalize(self, native().drop_module, self.address).atexit = False
        self.serve: Callable[..., Arrays | None] = native().server(self.address)
        """See `serve_module` in python_calls.cc. It is valid only while this lives."""


def checker(
    specs: Sequence[TensorSpec], ranges: dict[str, Bounds], limits: dict[str, IndexLimit]
) -> Callable[[Arrays], Arrays]:
    """Converts and checks calls as a module with these inputs would, before there is one."""
    program = Program(b"", tuple(specs), (), (), (), 0, (), (), (), (), ())
    contents = Contents("", 1, {}, program, {}, limits, {}, b"", b"", (), ranges=ranges)
    module = NativeModule(Routing(contents, {}), {}, lambda _: (0, None))

    def check(call: Arrays) -> Arrays:
        native().choose(module.address, plain := converted(call, specs))
        return plain

    return check


class Programs:
    """A module's programs. Those that are kept in reserve cost no memory until they are needed."""

    def __init__(self, contents: Contents, routing: Routing, device: Callable[[], Device]) -> None:
        self._contents, self._routing, self._device = contents, routing, device
        self._held: Held = {}
        self._lock, self._turn = forks.Lock(), forks.Lock()
        self._forget()

    @property
    def fork_safe(self) -> bool:
        """Whether a fork may come at any moment of any call."""
        waiting = (p for n, (_, p) in enumerate(self._routing.programs) if n not in self.loaded)
        safe = all(each.fork_safe for each in self.loaded.values())
        return safe and not any(program.externals for program in waiting)

    def start(self, cause: str | None) -> None:
        """Load all but the reserves, unless there is a `cause` why they cannot run here."""
        if cause:
            raise ModuleFileError(
                f"The module cannot run here: {cause}. Optimize the model on this machine, "
                "or load it with fallback=True to run it on an engine."
            )
        routing, weights = self._routing, self._contents.weights
        due = {n: p for n, (own, p) in enumerate(routing.programs) if not routing.is_reserve(own)}
        with self._lock:
            used = {name for program in due.values() for name in program.sources}
            for name in () if self._held else weights.keys() - used:
                weights[name]  # reading it checks it, so that damage shows now
            for number in due:
                self.first(number)

    def first(self, number: int) -> Context:
        """The context that a program makes as it is loaded, and that its first caller gets."""
        with self._lock:
            if number not in self.loaded:
                forks.call(self._load, number)
            return self._contexts[number][0]

    def seat(self, number: int) -> Seat:
        return forks.call(self._seat, number)

    def after_fork(self) -> bool:
        """A child keeps the weights' pages. False if it has lost the rest, with its threads."""
        if all(each.survives_fork for each in self.loaded.values()):
            return True
        forks.abandon(vars(self).copy())
        self._forget()
        return False

    def _forget(self) -> None:
        self.loaded: dict[int, BaseLoaded] = {}
        self.pools: dict[int, CudaPool] = {}
        self._contexts: dict[int, list[Context]] = {}
        self._seats: dict[int, list[Seat]] = {}

    def _load(self, number: int) -> None:
        (route, program), device = self._routing.programs[number], self._device()
        if not (device.is_host or self.loaded):
            self._held = {}  # a fork, or a load that failed, has lost that memory
        weights, symbols = self._contents.weights, self._routing.symbols(route)
        if isinstance(program, Program):
            loaded: BaseLoaded = Loaded(program, weights, device, self._held, symbols)
        else:
            from collage.runtime.legacy.loading import VmLoaded

            loaded = VmLoaded(program, weights, device, self._held)
        if not device.is_host:
            from collage.runtime.cuda.pool import CudaPool

            self.pools[number] = CudaPool(loaded.context, loaded.many_streams)
        self._contexts[number] = [loaded.context() if device.is_host else self.pools[number].first]
        self._seats[number], self.loaded[number] = [], loaded

    def _seat(self, number: int) -> Seat:
        context, loaded = self.first(number), self.loaded[number]
        with self._lock:
            if self._seats[number] and loaded.concurrent:
                self._contexts[number].append(context := loaded.context())
            seat = (
                (context.address, None) if context.address else (0, self._runner(number, context))
            )
            self._seats[number].append(seat)
        return seat

    def _runner(self, number: int, context: Context) -> Runner:
        route, program = self._routing.programs[number]
        if pool := self.pools.get(number):
            return functools.partial(pool.run, list(route.ranges), self._routing.inspected)
        if (whole := context.whole) and len(program.inputs) == len(self._routing.inputs):
            return lambda inputs, *_: whole(inputs)
        turn = self._turn

        def run(inputs: Arrays, sizes: Sequence[int], _: object) -> Arrays | None:
            try:
                return context.serve(inputs, dict(zip(route.ranges, sizes, strict=False)))
            except GuardFailed:
                return None

        def in_turn(inputs: Arrays, sizes: Sequence[int], _: object) -> Arrays | None:
            with turn:
                return run(inputs, sizes, None)

        return run if self.loaded[number].concurrent else in_turn
