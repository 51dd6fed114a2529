"""One conversation or recording: a module's state, kept from each call to the next."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from collage.errors import InputError, RangeError
from collage.runtime import forks, state
from collage.runtime.executor.frame import empty_aligned
from collage.runtime.program import Program
from collage.runtime.route import Route
from collage.runtime.sizes import Sizes, evaluate
from collage.runtime.spec import Arrays, TensorSpec

Memory = dict[str, np.ndarray]
"""For each cache that has been kept in place, room for the top of its range."""
Step = tuple[Arrays, dict[str, Any]]
"""A call's outputs, and the state after it."""


class Served(Protocol):
    """What a stream needs of its module."""

    spare_memory: Any

    def guarded(self, inputs: Any, serve: Callable[[Route, Any], Step]) -> Step: ...

    def run_placed(self, route: Route, inputs: Arrays, into: Arrays, symbols: Sizes) -> Arrays: ...


@dataclass(frozen=True)
class _Rows:
    """The first rows of a cache's memory. That holds more if a later step has failed."""

    memory: np.ndarray
    shape: tuple[int, ...]

    def plain(self) -> np.ndarray:
        return self.memory[..., : self.shape[-2], :]


class Stream:
    """`module.stream()` makes one. Its calls take turns, and other streams' run beside them."""

    def __init__(
        self, module: Served, pairs: Mapping[str, str], specs: Mapping[str, TensorSpec], last: bool
    ) -> None:
        self._module, self._pairs, self._specs, self._last = module, pairs, specs, last
        self._held: dict[str, Any] = {}
        self._memory: Memory = {}
        self._lock = forks.Lock()
        weakref.finalize(self, _hand_on, module.spare_memory, self._memory).atexit = False

    @property
    def state(self) -> Arrays:
        """A copy of what the next call will be given, by input. Pass it to `run` to go on there."""
        with self._lock:
            return {name: np.array(_plain(value)) for name, value in self._held.items()}

    def reset(self) -> None:
        """Forget the state. The next call is a first one."""
        with self._lock:
            self._held = {}

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """Run a step, and give the outputs that are not state. One that fails changes nothing."""
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"Inputs must be a dict of arrays by name, not {type(inputs).__name__}."
            )
        with self._lock:
            try:
                outputs, held = self._step(dict(inputs))
            except RangeError as error:
                raise RangeError(f"{error} The stream is as it was.") from None
            self._held = held
        return outputs

    def _step(self, given: Arrays) -> Step:
        held = self._held | {name: given[name] for name in self._pairs.values() if name in given}
        if state.USES_CACHE in self._specs and state.USES_CACHE not in given:
            given[state.USES_CACHE] = np.full(self._specs[state.USES_CACHE].dims, bool(held))
        feed = given | dict.fromkeys(self._pairs.values()) | held
        return self._module.guarded(feed, functools.partial(self._step_on, given, held))

    def _step_on(self, given: Arrays, held: dict[str, Any], route: Route, feed: Arrays) -> Step:
        feed = dict(feed)
        sizes = _sizes(route, feed)
        for name in route.names.intersection(self._pairs.values()).difference(held):
            feed[name] = _initial(next(spec for spec in route.specs if spec.name == name), sizes)
        program, into, symbols = route.branch.programs[route.number(sizes)], {}, {}
        in_place, passed_on = (
            (program.in_place, program.passed_on) if isinstance(program, Program) else ({}, set())
        )
        shapes = {spec.name: spec.shape for spec in program.outputs}
        grown = {}
        for output, name in self._pairs.items():
            if (
                name in in_place
                and name not in given
                and isinstance(feed[name], np.ndarray | _Rows)
            ):
                rows = self._in_memory(name, feed[name], in_place[name])
                grown[name] = _Rows(rows.memory, evaluate(shapes[output] or (), sizes))
                feed[name], into[output] = _lent(rows), _lent(grown[name])
                symbols[state.room(name)] = in_place[name]
            elif name in feed:
                feed[name] = _plain(feed[name])
                if (output, name) in passed_on and name not in given:
                    into[output] = feed[name]
        symbols |= {state.LAST: 1} if self._last else {}
        outputs = self._module.run_placed(route, feed, into, symbols)
        for output, name in self._pairs.items():
            value = outputs.pop(output)
            if name in grown:
                held[name] = grown[name]
            elif math.prod(np.shape(value)[:1]) or name not in held:  # a dummy means "as before"
                held[name] = value
            elif name in given:
                held[name] = np.array(held[name])
        if self._last:
            timed = (s.name for s in program.outputs if s.name in outputs and _has_positions(s))
            outputs |= {name: outputs[name][:, -1:] for name in timed}
        return outputs, held

    def _in_memory(self, name: str, value: np.ndarray | _Rows, room: int) -> _Rows:
        if isinstance(value, _Rows) and value.memory.shape[-2] == room:
            return value
        plain = _plain(value)
        if not self._memory and self._module.spare_memory:
            try:  # pages that have been touched before cost nothing to touch again
                self._memory |= self._module.spare_memory.pop()
            except IndexError:
                self._memory.clear()
        shape, memory = (*plain.shape[:-2], room, plain.shape[-1]), self._memory.get(name)
        if memory is None or (memory.shape, memory.dtype) != (shape, plain.dtype):
            memory = self._memory[name] = empty_aligned(shape, plain.dtype)
        memory[..., : plain.shape[-2], :] = plain
        return _Rows(memory, plain.shape)


def _hand_on(spare: Any, memory: Memory) -> None:
    if memory:
        spare.append(memory)


def _plain(value: Any) -> Any:
    return value.plain() if isinstance(value, _Rows) else value


def _lent(rows: _Rows) -> np.ndarray:
    """Its shape at its address, which is all that a kernel reads that is told of the room."""
    if rows.shape[:-2] != rows.memory.shape[:-2]:
        raise RangeError("The batch has another size than the stream's state. Reset the stream.")
    return np.ndarray(rows.shape, rows.memory.dtype, rows.memory)


def _sizes(route: Route, feed: Arrays) -> Sizes:
    """Each range's size. One that only the state has is at its least on a first call."""
    ranges = route.branch.ranges
    sizes = defaultdict(int, {name: bounds.low for name, bounds in ranges.items()})
    for name, bounds in ranges.items():
        places = [(bounds.input, bounds.axis)]
        if feed.get(bounds.input) is None:
            places = [
                (spec.name, axis)
                for spec in route.specs
                if feed.get(spec.name) is not None
                for axis, size in enumerate(spec.shape or ())
                if str(size) == name
            ]
        for source, axis in places[:1]:
            shape = getattr(feed[source], "shape", None) or np.shape(feed[source])
            if axis < len(shape) and (size := shape[axis]) not in bounds:
                raise RangeError(
                    f"Input {source!r} has {name}={size}, but the module is for {bounds}. "
                    "Keep to that, or optimize with a wider --dim."
                )
            sizes[name] = shape[axis] if axis < len(shape) else bounds.low
    return sizes


def _initial(spec: TensorSpec, sizes: Sizes) -> np.ndarray:
    if spec.opaque:
        raise InputError(f"The state {spec.name!r} is no tensor. Give it on the first call.")
    return np.zeros(evaluate(spec.dims, sizes), spec.dtype)


def _has_positions(spec: TensorSpec) -> bool:
    return not spec.opaque and len(spec.dims) > 2
