"""A loaded module: checked inputs in, the caller's own arrays out."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from collage.errors import (
    CollageError,
    InputError,
    ModuleFileError,
    OptionError,
    RangeError,
    UnavailableError,
    first_line,
)
from collage.runtime import forks, host, outputs
from collage.runtime.context import Context
from collage.runtime.device import CUDA_GRAPHS, device_class
from collage.runtime.format import archive
from collage.runtime.inputs import converted
from collage.runtime.loading import BaseLoaded
from collage.runtime.native.arrays import Resident
from collage.runtime.native.library import native
from collage.runtime.routing import Routing
from collage.runtime.serving import NativeModule, Programs, Seat
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays, TensorSpec
from collage.runtime.stream import Stream

if TYPE_CHECKING:
    from collage.runtime.cuda.caller import Caller
    from collage.runtime.engine_fallback import EngineFallback

_NO_LIMIT = 1 << 30


class RuntimeModule:
    """Threads can share it, and their calls run at once. It works after a fork too."""

    def __init__(
        self,
        contents: archive.Contents,
        threads: int | None = None,
        start: bool = True,
        fallback: bool = False,
        device: int = 0,
        cuda_graphs: str = "auto",
        path: object = None,
    ) -> None:
        """Without `start` it is loaded by its first call, and can be saved where it cannot run.

        `path` is what the user has opened, for warnings.
        """
        model = contents.metadata.get("file") or "The model"
        self._name = f"{model} ({path})" if isinstance(path, str | os.PathLike) else model
        self.contents, self._index = contents, _device_index(device, contents.target)
        if cuda_graphs not in CUDA_GRAPHS:
            raise OptionError(f"cuda_graphs must be one of {CUDA_GRAPHS}, not {cuda_graphs!r}.")
        usual = min(usual_threads(contents) or host.cores(), host.cores())
        self.threads = usual if threads is None else host.thread_count(threads)
        (*better, last), kind = contents.levels, device_class(contents.target)
        needs = next((own for own in better if not kind.lacks(own, self._index)), last)
        code = (program.library for program in contents.every_program)
        index, old = self._index, host.glibc_lacks(code)
        self._lacks = lambda: kind.lacks(needs, index) or old
        self._unfit = self._lacks() if fallback else None
        self._on_host = kind.is_host or bool(self._unfit)
        # On a GPU a pool of streams says who has to wait.
        self._routing = Routing(contents, needs, 0 if kind.is_host else _NO_LIMIT, self.threads)
        self._outputs = contents.program.outputs
        new_device = functools.partial(kind, self.threads, self._index, True, cuda_graphs)
        self._programs = Programs(contents, self._routing, new_device)
        self._defaults = {
            spec.name: contents.weights[contents.defaults[spec.name]]
            for spec in contents.inputs
            if spec.name in contents.defaults
        }
        self._lock, self._turn = forks.Lock(), forks.Lock()
        self._engine: EngineFallback | None = None
        seat = self._engines_seat() if self._unfit else self._programs.seat
        self._native = NativeModule(self._routing, self._defaults, seat)
        self._serve: Callable[..., Arrays | None] = _not_started
        forks.tell_of_forks(self)
        if start:
            self.loaded()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a call must give. A size that varies is text."""
        specs = self.contents.inputs
        return tuple(_in_words(spec) for spec in specs if spec.name not in self._defaults)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_in_words, self._outputs))

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The least and the greatest size of each dimension that has a range."""
        every = (pair for route in self._routing.routes[::-1] for pair in route.ranges.items())
        return {name: (given.low, given.high) for name, given in every}

    @property
    def report(self) -> dict[str, Any]:
        return self.contents.report

    @property
    def stats(self) -> dict[str, int]:
        """How many calls it has served, and how many of them an engine or a plain program took."""
        placed, guarded, _ = (0, 0, 0) if self._unfit else native().counts(self._native.address)
        others = self._engine.calls if self._engine else 0
        return {"calls": placed + others, "fallback_calls": others, "guarded_calls": guarded}

    def _cut_at(self, elements: int) -> None:
        """To try another size of piece, as in `Pieces`."""
        native().cut_at(self._native.address, elements * self.threads)

    @property
    def batched_calls(self) -> int:
        """How many of its calls and steps have shared a pass over the weights with another."""
        return int(native().counts(self._native.address)[2])

    @property
    def target(self) -> str:
        """The device that its calls run on."""
        return "cpu" if self._unfit else self.contents.target

    @property
    def runs_here(self) -> bool:
        """False if it was loaded with `fallback`, and an engine takes all its calls."""
        return not self._unfit

    def run(
        self,
        inputs: Mapping[str, Any],
        *more: Any,
        into: Mapping[str, Any] | None = None,
        cuda_stream: Any = None,
    ) -> Arrays:
        """Run the model. The results are by output name, and no later call changes them.

        `into` has the caller's own arrays for some outputs, on the host or on the module's GPU.
        With `cuda_stream`, the call is in that stream's order, and may return before it has ended.
        """
        if more:
            raise InputError(
                "module.run takes only the inputs, and gives a dict: module.run(feed). To call it "
                "as ONNX Runtime's session is called, open the file with collage.InferenceSession."
            )
        caller = None
        try:
            try:
                if into is None and cuda_stream is None:
                    if (made := self._serve(inputs)) is not None:
                        return made
                caller = self._caller(cuda_stream, into)
                own = None if caller or into is None else outputs.destinations(into, self._outputs)
                made = self._call(inputs, own, caller)
            except RangeError as error:
                made = forks.call(self._run_on_engine, inputs, str(error), caller)
            if not into:
                return made
            return made | dict(into) if caller else outputs.deliver(made, into)
        except Exception as error:
            _explain(error)

    def warm_up(self, calls: Iterable[Mapping[str, Any]], callers: int = 1) -> None:
        """Make these calls now, so that later ones of their sizes find everything set up.

        On a GPU that records their CUDA graphs, on a stream for each of `callers`.
        """
        if isinstance(calls, Mapping) or not isinstance(callers, int) or callers < 1:
            raise InputError("Give a list of calls and 1 or more callers: warm_up([feed], 4).")
        admitted: dict[int, list[tuple[Arrays, Sizes]]] = {}
        for inputs in calls:
            self.run(inputs)
            if not self._on_host:
                with contextlib.suppress(RangeError):  # an engine has run it
                    number, plain, sizes = self._chosen(inputs)
                    admitted.setdefault(number, []).append((plain, sizes))
        for number, own in admitted.items():
            forks.call(self._programs.pools[number].warm_up, own, callers)

    def start_engine(self) -> None:
        """Start the engine for fallback calls now, so that the first need not wait for that."""
        engine = self._fallback()
        with contextlib.nullcontext() if self._on_host else self.loaded()[0].device.selected():
            if not forks.call(engine.start):
                raise UnavailableError("There is no engine to start. Run: pip install onnxruntime")

    def stream(self, last: bool = False) -> Stream:
        """One conversation or recording, which keeps the model's state from call to call.

        With `last`, its outputs have only the last position, and the others' may not be computed.
        """
        if last and self._routing.no_axes:
            raise OptionError(self._routing.no_axes)
        step = functools.partial(self._step, self._routing.axes if last else {})
        return Stream(self._native, step, list(self._routing.pairs.values()), last)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module. If that fails, a file already at `path` stays as it was."""
        archive.write(self.contents, Path(path))

    def loaded(self) -> list[BaseLoaded]:
        """Its programs, which the first to ask loads."""
        if self._serve is _not_started:
            if not self._unfit:
                forks.call(self._programs.start, self._lacks())
            serve, safe = self._native.serve, self._programs.fork_safe and not self._unfit
            self._serve = serve if safe else functools.partial(forks.call, serve)
        return list(self._programs.loaded.values())

    def instance(self, inputs: Mapping[str, Any] | None = None) -> Context:
        """A context that has just run these inputs, or else that of the program which ran last.

        It is for a lone caller that times or inspects the module.
        """
        self.loaded()
        if inputs is None:
            pools = self._programs.pools
            return self._programs.first(max(pools, key=lambda n: pools[n].used_at, default=0))
        number, plain, sizes = self._chosen(inputs)
        if self._on_host:  # a stream may have been the last to use it
            sizes = dict.fromkeys(self._routing.stream_symbols, 0) | dict(sizes)
        (context := self._programs.first(number)).run(plain, sizes)
        return context

    def after_fork(self) -> None:
        if not self._programs.after_fork():
            native().forget_seats(self._native.address)
            self._serve = _not_started

    def _step(self, axes: Mapping[str, int], inputs: Mapping[str, Any], stream: int) -> Arrays:
        try:
            if caller := self._caller(None, None):
                caller.kept, caller.last = self._routing.pairs, axes
            return self._call(inputs, None, caller, stream)
        except Exception as error:
            _explain(error)

    def _call(
        self, inputs: Any, into: Arrays | None, caller: "Caller | None", stream: int | None = None
    ) -> Arrays:
        """For any call but the plainest."""
        if self._serve is _not_started:
            self.loaded()
        inputs = self._less_fixed(inputs)
        if (made := self._serve(inputs, into, caller, stream)) is None:
            made = self._serve(self._converted(inputs, caller, stream), into, caller, stream)
        assert made is not None
        return made

    def _chosen(self, inputs: Any) -> tuple[int, Arrays, Sizes]:
        """A call's program, its inputs as a context takes them, and its sizes."""
        plain = self._converted(self._less_fixed(inputs), self._caller(None, None))
        number, sizes = native().choose(self._native.address, plain)
        own = {name: Resident.behind(value) for name, value in plain.items()}
        ranges = self._routing.programs[number][0].ranges
        return number, self._defaults | own, dict(zip(ranges, sizes, strict=True))

    def _converted(self, inputs: Any, caller: "Caller | None", stream: int | None = None) -> Arrays:
        optional = {*self._defaults, *(self._routing.kept_inputs if stream else ())}
        built_in = self.contents.defaults.keys() - self._defaults.keys()
        if given := sorted(built_in.intersection(inputs)) if isinstance(inputs, Mapping) else ():
            with contextlib.suppress(RangeError):  # not every engine checks indices
                self._chosen({name: inputs[name] for name in inputs.keys() - built_in})
            raise RangeError(
                f"Input {given[0]!r} has its default value built into the module. Give it in "
                "--inputs when optimizing, to keep it an input."
            )
        accept = functools.partial(caller.stand_in, self._routing.inspected) if caller else None
        return converted(inputs, self.contents.inputs, optional, accept)

    def _less_fixed(self, inputs: Any) -> Any:
        fixed = self.contents.fixed
        if not (fixed and isinstance(inputs, Mapping)):
            return inputs
        for name in fixed.keys() & inputs.keys():
            if np.ravel(inputs[name]).tolist() != np.ravel(fixed[name]).tolist():
                raise InputError(
                    f"Input {name!r} is {np.asarray(inputs[name])}, but the module was optimized "
                    f"with it fixed at {fixed[name]}. Leave it out, or optimize without that --fix."
                )
        return {name: value for name, value in inputs.items() if name not in fixed}

    def _caller(self, cuda_stream: Any, into: Any) -> "Caller | None":
        """None on a CPU."""
        if self._on_host:
            if cuda_stream is not None:
                raise InputError(
                    "cuda_stream is for a GPU, and this module runs on the CPU. Leave it out."
                )
            return None
        from collage.runtime.cuda.caller import Caller

        self.loaded()
        caller = Caller(self._index, cuda_stream)
        if into is not None:
            caller.into = outputs.destinations(into, self._outputs, caller.accept_output)
            caller.check_apart()
        return caller

    def _run_on_engine(self, inputs: Any, cause: str, caller: "Caller | None") -> Arrays:
        run = functools.partial(self._fallback().run, cause=cause)
        if self._on_host:
            return run(self._less_fixed(inputs))

        def beside_others(arrays: Arrays) -> Arrays:  # only the copies take turns
            with self._turn.released():
                return run(arrays)

        with self._turn:
            device = self.loaded()[0].device
            return device.through_host(beside_others, self._less_fixed(inputs), caller)

    def _engines_seat(self) -> Callable[[int], Seat]:
        """An engine stands in for every program."""
        engine, cause = self._fallback(), f"The module cannot run here: {self._unfit}."
        if not forks.call(engine.start):
            raise ModuleFileError(
                f"{cause} There is no engine to fall back on: run `pip install onnxruntime`, or "
                "optimize the model on this machine."
            )
        engine.warn(cause)
        seat: Seat = 0, lambda inputs, *_: engine.run(inputs, cause)
        return lambda _: seat

    def _fallback(self) -> "EngineFallback":
        from collage.runtime.engine_fallback import EngineFallback

        with self._lock:
            if self._engine is None:
                self._engine = EngineFallback(
                    self.contents, self.target, self.threads, self._index, self._name
                )
            return self._engine


def usual_threads(contents: archive.Contents) -> int | None:
    """None for one on each core of the machine that serves."""
    return None if contents.metadata.get("all_cores") else contents.threads


def _not_started(*_: object) -> None:
    """In place of the native module's own function, until the programs are loaded."""


def _explain(error: Exception) -> NoReturn:
    """Raise what went wrong on a call, in Collage's terms."""
    if isinstance(error, CollageError | MemoryError | Warning):  # a caller may make those errors
        raise error
    if isinstance(error, IndexError):
        raise InputError(f"{first_line(error)} Check the inputs.") from None
    raise InputError(
        f"The model failed on these inputs: {first_line(error)}. "
        "Check that their values are valid for it."
    ) from error


def _device_index(device: Any, target: str) -> int:
    if isinstance(device, bool) or not hasattr(device, "__index__") or device < 0:
        raise OptionError(f"device must be a GPU's index, such as 0, not {device!r}.")
    if device and device_class(target).is_host:
        raise OptionError(
            f"device={device} names a GPU, and this module is for the {target}. Leave it out, or "
            "optimize the model with --target cuda."
        )
    return operator.index(device)


def _in_words(spec: TensorSpec) -> TensorSpec:
    if not spec.symbolic:
        return spec
    return replace(spec, shape=tuple(n if isinstance(n, int) else str(n) for n in spec.dims))
