"""A loaded module: checked inputs in, the caller's own arrays out."""

import contextlib
import functools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from collage.errors import (
    CollageError,
    GuardFailed,
    InputError,
    ModuleFileError,
    OptionError,
    RangeError,
    first_line,
)
from collage.runtime import forks, host
from collage.runtime.context import Context
from collage.runtime.device import CUDA_GRAPHS, device_class
from collage.runtime.format import archive
from collage.runtime.inputs import InputChecker, sizes_of
from collage.runtime.loading import BaseLoaded, Held, Loaded
from collage.runtime.outputs import check_fit, destinations
from collage.runtime.pool import ContextPool
from collage.runtime.program import Program
from collage.runtime.route import Route
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays, TensorSpec
from collage.runtime.stream import Memory, Stream

T = TypeVar("T")

_CONTEXTS_A_CORE, _LEAST_CONTEXTS = 2, 4
_AT_ONCE = contextlib.nullcontext()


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
    ) -> None:
        """Without `start` it is loaded by its first call, and can be saved where it cannot run."""
        self.contents, self._index = contents, _device_index(device, contents.target)
        if cuda_graphs not in CUDA_GRAPHS:
            raise OptionError(f"cuda_graphs must be one of {CUDA_GRAPHS}, not {cuda_graphs!r}.")
        self._cuda_graphs = cuda_graphs
        usual = min(contents.threads, host.cores())
        self.threads = usual if threads is None else host.thread_count(threads)
        specs, levels, kind = contents.inputs, contents.levels, device_class(contents.target)
        self._needs = next(
            (own for own in levels[:-1] if not kind.lacks(own, self._index)), levels[-1]
        )
        self._routes = [Route(each) for each in contents.routes if each.needs == self._needs]
        self._names = frozenset(spec.name for spec in specs)
        self._direct = not (contents.when or contents.fixed)
        self.spare_memory: deque[Memory] = deque(maxlen=host.cores())
        self._defaults = {
            spec.name: contents.weights[contents.defaults[spec.name]]
            for spec in specs
            if spec.name in contents.defaults
        }
        self._held: Held = {}
        self._loaded: list[BaseLoaded] = []
        self._pools: list[ContextPool] = []
        self._offers: list[Callable[[Any], Arrays | None]] = []
        self._lock, self._turn = forks.Lock(), forks.Lock()
        self._earlier_calls = self._fallback_calls = self._guarded_calls = 0
        self._last = self._routes[0], 0
        self._engine: Any = None
        forks.tell_of_forks(self)
        self._unfit = fallback and self._lacks()
        if self._unfit:
            if not forks.call(self._fallback().start):
                raise ModuleFileError(
                    f"The module cannot run here: {self._unfit}. There is no engine to fall back "
                    "on: run `pip install onnxruntime`, or optimize the model on this machine."
                )
            self._fallback().warn(f"The module cannot run here: {self._unfit}.")
        elif start:
            self.loaded()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a call must give. A size that varies is text."""
        specs = self.contents.inputs
        return tuple(_in_words(spec) for spec in specs if spec.name not in self._defaults)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_in_words, self.contents.program.outputs))

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The least and the greatest size of each dimension that has a range."""
        every = (pair for route in self._routes[::-1] for pair in route.branch.ranges.items())
        return {name: (given.low, given.high) for name, given in every}

    @property
    def report(self) -> dict[str, Any]:
        return self.contents.report

    @property
    def stats(self) -> dict[str, int]:
        """How many calls it has served, and how many of them an engine or a plain program took."""
        placed = self._earlier_calls + sum(pool.served for pool in self._pools)
        return {
            "calls": placed + self._fallback_calls,
            "fallback_calls": self._fallback_calls,
            "guarded_calls": self._guarded_calls,
        }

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
        try:
            if into is not None or cuda_stream is not None:
                return self._run_as_asked(inputs, {} if into is None else into, cuda_stream)
            try:
                try:
                    for offer in self._offers:
                        if (outputs := offer(inputs)) is not None:
                            return outputs
                except GuardFailed:
                    return self.guarded(inputs, self._run_routed, self._routes[0])
                return self.guarded(inputs, self._run_routed)
            except RangeError as error:
                cause = str(error)
            return forks.call(self._run_on_engine, self._less_fixed(inputs), cause)
        except Exception as error:
            _explain(error)

    def run_into(self, inputs: Mapping[str, Any], into: Mapping[str, np.ndarray]) -> Arrays:
        """As `run`, with the caller's own arrays for some outputs, which kernels write to."""
        given = [value for value in inputs.values() if isinstance(value, np.ndarray)]
        apart = {n: a for n, a in into.items() if not any(np.may_share_memory(a, b) for b in given)}
        try:
            outputs = self.guarded(
                inputs, lambda route, own: self.run_placed(route, dict(own), apart, {})
            )
        except RangeError:
            outputs = self.run(inputs)
        for name, array in into.items():
            if (made := outputs[name]) is not array:
                check_fit(name, made.shape, made.dtype, array)
                array[...] = made
        return outputs | dict(into)

    def warm_up(self, calls: Iterable[Mapping[str, Any]], callers: int = 1) -> None:
        """Make these calls now, so that later ones of their sizes find everything set up.

        On a GPU that records their CUDA graphs, on a stream for each of `callers`.
        """
        if isinstance(calls, Mapping) or not isinstance(callers, int) or callers < 1:
            raise InputError("Give a list of calls and 1 or more callers: warm_up([feed], 4).")
        admitted: dict[Any, list[tuple[Arrays, Sizes]]] = {}
        for inputs in calls:
            self.run(inputs)
            if not device_class(self.target).is_host:
                with contextlib.suppress(RangeError):  # an engine has run it
                    route, own = self.routed(inputs)
                    checked, sizes = self._admit(route, own)
                    pool = route.pools[route.number(sizes)]
                    admitted.setdefault(pool, []).append((checked, sizes))
        for each, own_calls in admitted.items():
            forks.call(each.warm_up, own_calls, callers)

    def stream(self, last: bool = False) -> Stream:
        """One conversation or recording, which keeps the model's state from call to call.

        With `last`, its outputs have only the last position, and the others' may not be computed.
        """
        specs = {spec.name: spec for spec in self.contents.inputs}
        return Stream(self, self.contents.kept, specs, last)

    def guarded(
        self, inputs: Any, serve: Callable[[Route, Any], T], failed: Route | None = None
    ) -> T:
        """Serve a call on its first route, after any that has `failed`, whose guards hold."""
        while True:
            route, own = self.routed(inputs, failed)
            try:
                result = serve(route, own)
            except GuardFailed:
                failed = route
                continue
            self._guarded_calls += failed is not None
            return result

    def routed(self, inputs: Any, after: Route | None = None) -> tuple[Route, Any]:
        """The programs for the branch that a call takes, and those of its inputs that they read."""
        inputs = self._less_fixed(inputs)
        if after is not None:
            for route in self._routes[self._routes.index(after) + 1 :]:
                if route.takes(inputs):
                    if not route.pools:
                        forks.call(self._load_routes, [route])
                    return route, {name: inputs[name] for name in route.names & inputs.keys()}
            raise RangeError("The call's values are not such as the module's kernels assume.")
        if not self.contents.when:
            return self._routes[0], inputs
        if not isinstance(inputs, Mapping) or inputs.keys() != self._names:
            InputChecker(self.contents.inputs, {})(inputs)
        for route in self._routes:
            if route.takes(inputs):
                return route, {name: inputs[name] for name in route.names}
        placed = "; ".join(
            choice.describe(name) for r in self._routes for name, choice in r.branch.when.items()
        )
        raise RangeError(
            f"The call takes a branch that was not placed. The module is for: {placed}."
        )

    def run_placed(self, route: Route, inputs: Arrays, into: Arrays, symbols: Sizes) -> Arrays:
        """Run with no engine to fall back on, and write outputs to arrays of `into` that fit."""
        try:
            if self._unfit:
                return self.run(inputs)
            if not self.loaded()[0].concurrent:
                return self._run_checked(route, inputs)
            safe = all(each.fork_safe for each in self._loaded)
            serve = functools.partial(self._serve_into, route, inputs, into, symbols)
            return serve() if safe else forks.call(serve)
        except Exception as error:
            _explain(error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module. If that fails, a file already at `path` stays as it was."""
        archive.write(self.contents, Path(path))

    def loaded(self) -> list[BaseLoaded]:
        """Its programs, which the first to ask loads."""
        if not self._pools:
            forks.call(self._load)
        return self._loaded

    def instance(self, inputs: Mapping[str, Any] | None = None) -> Context:
        """A context that has just run these inputs, or else the one that last had some checked.

        It is for a lone caller that times or inspects the module.
        """
        self.loaded()
        if inputs is not None:
            checked, sizes = self._admit(*self.routed(inputs))
            self._last[0].pools[self._last[1]].first.run(checked, sizes)
        return self._last[0].pools[self._last[1]].first

    def after_fork(self) -> None:
        """A child keeps the weights' pages. It loads again only what has lost its threads."""
        forks.abandon(self._engine)
        self._engine = None
        if self._pools and all(loaded.survives_fork for loaded in self._loaded):
            for pool in self._pools:
                pool.after_fork()
            return
        forks.abandon(self._loaded, self._pools, self._held)
        self._earlier_calls += sum(pool.served for pool in self._pools)
        self._loaded, self._pools, self._offers = [], [], []
        for route in self._routes:
            route.pools, route.offers = [], []

    def _lacks(self) -> str | None:
        return device_class(self.contents.target).lacks(self._needs, self._index)

    def _load(self) -> None:
        contents = self.contents
        with self._lock:
            if self._pools:
                return
            if cause := self._lacks():
                raise ModuleFileError(
                    f"The module cannot run here: {cause}. Optimize the model on this machine, "
                    "or load it with fallback=True to run it on an engine."
                )
            cases = [route.branch.when for route in self._routes]
            due = [route for at, route in enumerate(self._routes) if cases[at] not in cases[:at]]
            used = {name for r in due for program in r.branch.programs for name in program.sources}
            if not device_class(contents.target).is_host:
                self._held = {}  # a fork, or a load that failed, has lost that memory
            for name in () if self._held else contents.weights.keys() - used:
                contents.weights[name]  # reading it checks it, so that damage shows now
            self._load_routes(due)
            self._offers = [] if contents.when else self._routes[0].offers

    def _load_routes(self, routes: list[Route]) -> None:
        with self._lock:
            loaded = {
                route: [self._load_one(route, number) for number in range(len(route.switches) + 1)]
                for route in routes
                if not route.pools
            }
            pools = {route: list(map(_pool, own)) for route, own in loaded.items()}
            for route, own in loaded.items():
                self._loaded += own
                route.offers = [
                    pool.offer if each.fork_safe else functools.partial(forks.call, pool.offer)
                    for each, pool in zip(own, pools[route], strict=True)
                    if each.concurrent
                ]
                route.pools = pools[route]
            self._pools += [pool for own in pools.values() for pool in own]

    def _load_one(self, route: Route, number: int) -> BaseLoaded:
        contents, branch = self.contents, route.branch
        kind = device_class(contents.target)
        device = kind(self.threads, self._index, shared=True, cuda_graphs=self._cuda_graphs)
        if not isinstance(program := branch.programs[number], Program):
            from collage.runtime.format.version1.loading import VmLoaded

            return VmLoaded(program, contents.weights, device, self._held)
        admission = route.admission(number, self._defaults)
        return Loaded(program, contents.weights, device, self._held, admission)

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

    def _run_as_asked(self, inputs: Any, into: Any, cuda_stream: Any) -> Arrays:
        specs = self.contents.program.outputs
        if not isinstance(inputs, Mapping):
            InputChecker(self.contents.inputs, {})(inputs)
        if device_class(self.target).is_host:
            if cuda_stream is not None:
                raise InputError(
                    "cuda_stream is for a GPU, and this module runs on the CPU. Leave it out."
                )
            return self.run_into(inputs, destinations(into, specs))
        from collage.runtime.cuda.caller import Caller

        self.loaded()
        caller = Caller(self._index, cuda_stream)
        caller.into = destinations(into, specs, caller.accept_output)
        return forks.call(self._serve_caller, inputs, caller) | dict(into)

    def _serve_caller(self, inputs: Mapping[str, Any], caller: Any) -> Arrays:
        def serve(route: Route, own: Any) -> Arrays:
            checked, sizes = self._admit(route, own, caller.accept)
            pool: Any = route.pools[route.number(sizes)]
            return dict(pool.serve(checked, sizes, caller))

        try:
            return self.guarded(inputs, serve)
        except RangeError as error:
            cause = str(error)
        return self._run_on_engine(self._less_fixed(inputs), cause, caller)

    def _run_routed(self, route: Route, inputs: Any) -> Arrays:
        for offer in () if self._direct and route is self._routes[0] else route.offers:
            if (outputs := offer(inputs)) is not None:
                return outputs
        return self._run_checked(route, inputs)

    def _run_checked(self, route: Route, inputs: Any) -> Arrays:
        """For inputs that the executor does not take as they are, and for any on a GPU."""
        if self._unfit:
            raise RangeError(f"The module cannot run here: {self._unfit}.")
        first = self.loaded()[0]
        if first.concurrent and all(each.fork_safe for each in self._loaded):
            return self._serve(route, inputs)
        return forks.call(self._serve, route, inputs)

    def _serve(self, route: Route, inputs: Any) -> Arrays:
        first = self._loaded[0]
        with self._turn if first.device.is_host and not first.concurrent else _AT_ONCE:
            checked, sizes = self._admit(route, inputs)
            return route.pools[route.number(sizes)].serve(checked, sizes)

    def _serve_into(self, route: Route, inputs: Arrays, into: Arrays, symbols: Sizes) -> Arrays:
        for pool in route.pools:
            if (outputs := pool.offer_into(inputs, into, symbols)) is not None:
                return outputs
        checked, sizes = self._admit(route, inputs)
        for spec in (spec for spec in route.specs if not spec.opaque):
            checked[spec.name] = np.asarray(checked[spec.name], spec.dtype, order="C")
        outputs = route.pools[route.number(sizes)].offer_into(checked, into, symbols)
        assert outputs is not None
        return outputs

    def _admit(
        self, route: Route, inputs: Any, accept: Callable[[str, Any], Any] | None = None
    ) -> tuple[Arrays, Sizes]:
        if self.contents.defaults and isinstance(inputs, Mapping):
            for name in (self.contents.defaults.keys() - self._defaults.keys()) & inputs.keys():
                raise RangeError(
                    f"Input {name!r} has its default value built into the module. Give it in "
                    "--inputs when optimizing, to keep it an input."
                )
            inputs = {**self._defaults, **inputs}
        checked = route.check(inputs, accept or self._loaded[0].device.accept)
        sizes = sizes_of(checked, route.specs, route.branch.ranges)
        self._last = route, route.number(sizes)
        return checked, sizes

    def _run_on_engine(self, inputs: Mapping[str, Any], cause: str, caller: Any = None) -> Arrays:
        run = functools.partial(self._fallback().run, cause=cause)
        with self._turn:
            outputs: Arrays = (
                run(inputs)
                if self._unfit
                else self.loaded()[0].device.through_host(run, inputs, caller)
            )
            self._fallback_calls += 1
        return outputs

    def _fallback(self) -> Any:
        from collage.runtime.engine_fallback import EngineFallback

        with self._lock:
            if self._engine is None:
                self._engine = EngineFallback(self.contents, self.target, self.threads, self._index)
        return self._engine


def _pool(loaded: BaseLoaded) -> ContextPool:
    if not loaded.device.is_host:
        from collage.runtime.cuda.pool import CudaPool

        return CudaPool(loaded.context, loaded.many_streams)
    most = max(_CONTEXTS_A_CORE * host.cores(), _LEAST_CONTEXTS)
    return ContextPool(loaded.context, most if loaded.concurrent else 1)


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
