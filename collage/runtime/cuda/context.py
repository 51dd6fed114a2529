"""Running a program on a GPU, where a call at a size that comes again is one CUDA graph.

No engine on a GPU finds out sizes, so the inputs decide every shape. A context's calls are on one
stream, so all sizes lay their values out in the same block of memory.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from collage.runtime import Cell
from collage.runtime.context import Action, Context, Stopwatch
from collage.runtime.cuda.caller import Caller
from collage.runtime.cuda.device import CudaDevice
from collage.runtime.cuda.memory import Growing, span
from collage.runtime.cuda.plans import Recent
from collage.runtime.cuda.profile import EventStopwatch
from collage.runtime.cuda.replay import Replay
from collage.runtime.device import Device
from collage.runtime.native.frame import Frame
from collage.runtime.program import BaseProgram
from collage.runtime.sizes import Sizes, evaluate
from collage.runtime.spec import Arrays

MOST_GRAPHS = 64
_SIZES_COUNTED = 1024
# Recording costs more than a call. Once the cache is full it also costs another size its graph.
_CALLS_TO_RECORD, _CALLS_TO_REPLACE = 2, 8

Launch = Callable[[], Sequence[Any]]
"""Enqueues a program's work, and gives a tensor or a cell for each output."""


class Layout(Protocol):
    def at(self, sizes: Sizes, block: Growing) -> tuple[Sequence[Any], Launch]:
        """A tensor or a cell for each input, and the launch that reads them."""

    def calls(self) -> list[Action]:
        """As `Context.calls`, at the sizes that were last asked for."""


class FrameLayout:
    """The executor places the values, and makes the launches."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self.calls = frame, frame.calls

    def at(self, sizes: Sizes, block: Growing) -> tuple[Sequence[Any], Launch]:
        frame, program = self._frame, self._frame.code.program
        base = block.fit(frame.lay_out(sizes, 0))
        frame.lay_out(sizes, base)

        def edge(at: int) -> Any:
            operand = program.operands[at]
            if operand.kind == "cell":
                return frame.cells[operand.index]
            shape = evaluate(operand.shape, sizes)
            return frame.code.device.view(frame.address(at), shape, operand.dtype)

        outputs = list(map(edge, program.results))

        def launch() -> Sequence[Any]:
            frame.lay_out(sizes, base)  # another size may have run since
            frame.run(0, len(program.instructions))
            return outputs

        return list(map(edge, range(len(program.inputs)))), launch


@dataclass
class _Bound:
    """The program at one size."""

    key: Hashable
    inputs: Sequence[Any]
    launch: Launch
    kept: dict[object, Any]
    replay: Replay | None = None

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The address and the length of each input that is a tensor."""
        return [span(place) for place in self.inputs if not isinstance(place, Cell)]


class CudaContext(Context):
    def __init__(self, program: BaseProgram, device: Device, layout: Layout) -> None:
        """It is made with the device selected."""
        assert isinstance(device, CudaDevice)
        self.program, self.device, self._layout = program, device, layout
        self._block, self._unrecorded = Growing(device.memory), device.kept
        self._recorded, self._counts = Recent(MOST_GRAPHS), Recent(_SIZES_COUNTED)
        self._last: _Bound | None = None
        self._launched: Hashable = None
        """The last size that ran with no graph."""
        device.workspace(0)
        fixed = not any(spec.symbolic for spec in (*program.inputs, *program.outputs))
        if fixed and device.memory.may_record:
            bound = self._find({})
            for address, size in bound.spans:  # it warms up on these, and 0 is inside every table
                device.memory.api.cudaMemsetAsync(address, 0, size, device.stream)
            self._record(bound)
        device.memory.wait()  # the module's other programs read these weights on other streams

    @property
    def captured(self) -> bool:  # type: ignore[override]
        return bool(self._last and self._last.replay and self._last.replay.captured)

    def serve(
        self, inputs: Mapping[str, Any], sizes: Sizes, caller: Caller | None = None
    ) -> Arrays:
        device, caller = self.device, caller or Caller(self.device.index)
        with device.selected(), device.transfers.call(caller, inputs) as on_device:
            bound, copies = self._find(sizes), []
            for spec, place in zip(self.program.inputs, bound.inputs, strict=True):
                if isinstance(place, Cell):
                    place.value = inputs[spec.name]
                else:
                    copies.append((place, inputs[spec.name]))
            if not self.captured and bound.key != self._launched:
                device.memory.settle()  # a library's state must not change under an earlier call
            device.transfers.fill(copies)
            names = (spec.name for spec in self.program.outputs)
            results = dict(zip(names, self._enqueue(bound), strict=True))
            tensors = {name: x for name, x in results.items() if not isinstance(x, Cell)}
            if device.has_flags and caller.overwrites(inputs):  # the plain path may need them
                device.memory.wait()
                device.check_flags()
            read = device.transfers.read(tensors, caller, on_device, wait=device.has_flags)
            device.check_flags()
            return {n: read[n] if n in read else copy.deepcopy(x.value) for n, x in results.items()}

    def record_last(self) -> None:
        """Make a graph of the last call now, if it has none and one may be made."""
        if self._last and not self._last.replay and self.device.memory.may_record:
            with self.device.selected():
                self._record(self._last)

    def time(self, cold: bool) -> float:
        """As a size that keeps coming is served."""
        assert self._last is not None
        with self.device.selected():
            return (self._last.replay or self._record(self._last)).seconds(cold, self._last.spans)

    def calls(self) -> list[Action]:
        with self.device.selected():
            self._layout.at(self.device.sizes, self._block)
            return self._layout.calls()

    def stopwatch(self, steps: list[list[Action]]) -> Stopwatch:
        return EventStopwatch(self.device, steps)

    def _enqueue(self, bound: _Bound) -> Any:
        if bound.replay:
            return bound.replay()
        if self._is_due(bound.key) and self.device.memory.may_record:
            return self._record(bound).results
        self._launched = bound.key
        return self.device.launch(bound.launch)

    def _find(self, sizes: Sizes) -> _Bound:
        key = frozenset(sizes.items())
        bound: _Bound | None = self._recorded.use(key)
        if bound is None or bound.replay is None or bound.replay.released:
            self._last = None
            bound = _Bound(key, *self._layout.at(dict(sizes), self._block), self._unrecorded)
        self._last, self.device.sizes, self.device.kept = bound, dict(sizes), bound.kept
        return bound

    def _is_due(self, key: Hashable) -> bool:
        """Count a call that has no graph, and say whether its size has earned one."""
        for lost in [k for k, bound in self._recorded.items() if bound.replay.released]:
            del self._recorded[lost]
        calls = self._counts.put(key, self._counts.get(key, 0) + 1)
        full = len(self._recorded) == self._recorded.most
        return bool(calls >= (_CALLS_TO_REPLACE if full else _CALLS_TO_RECORD))

    def _record(self, bound: _Bound) -> Replay:
        """Run the call, and then capture it."""
        self.device.kept = bound.kept = {}
        bound.replay = replay = self.device.record(bound.launch)
        self._counts.pop(bound.key, None)
        self._recorded.put(bound.key, bound)
        return replay
