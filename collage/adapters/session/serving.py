"""The methods of ONNX Runtime's session, over a loaded module."""

import copy
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from collage.adapters.session import given, values
from collage.adapters.session.binding import IOBinding
from collage.adapters.session.providers import CPU, Provider
from collage.api.module import Module
from collage.errors import InputError, UnavailableError
from collage.runtime import host
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.spec import NATIVE_DTYPES, Arrays

Source = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the ONNX file declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class ModuleSession:
    module: Module
    """For the user alone, so a subclass may have its own of that name."""

    def __init__(self, module: Module, source: Source, options: Any, provider: Provider) -> None:
        self._module, self._metadata, self._provider = module, module.contents.metadata, provider
        self._outputs = [output["name"] for output in self._metadata["outputs"]]
        self._dtypes = {s.name: s.dtype for s in module.contents.inputs if s.dtype in NATIVE_DTYPES}
        self._on_gpu = provider.target == "cuda"
        vars(self).setdefault("module", module)
        vars(self).update(self.peeked(source, options))

    def peeked(self, source: Source, options: Any) -> dict[str, object]:
        """The attributes that clients read of ONNX Runtime's sessions, though they are private."""
        return {
            "_model_path": None if isinstance(source, bytes) else os.fspath(source),
            "_model_bytes": source if isinstance(source, bytes) else None,
            "_sess_options": options,
            "_providers": ModuleSession.get_providers(self),
            "_provider_options": ModuleSession.get_provider_options(self),
            "_inputs_meta": self._ports("inputs"),
            "_outputs_meta": self._ports("outputs"),
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return self._run(output_names or self._outputs, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """On another thread, `callback` gets the outputs, `user_data`, and any error's text."""
        names, feed = output_names or self._outputs, dict(input_feed)

        def call() -> None:
            try:
                outputs, fault = self._run(names, feed, run_options), ""
            except Exception as error:
                outputs, fault = [], str(error) or type(error).__name__
            callback(outputs, user_data, fault)

        _callers(os.getpid()).submit(call).add_done_callback(_raise_what_it_raised)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        outputs = self._run(output_names or self._outputs, input_dict_ort_values, run_options)
        return list(map(values.wrapped, outputs))

    def io_binding(self) -> IOBinding:
        return IOBinding(*self.binding_arguments())

    def binding_arguments(self) -> tuple[list[str], list[str], Callable[[], None]]:
        ports = (*self._ports("inputs"), *self._ports("optional_inputs"))
        return [port.name for port in ports], self._outputs, self._wait

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding.outputs:
            raise values.as_theirs(
                InputError("Bind an output first, on this session's io_binding().")
            )
        into = {name: values.unwrapped(own) for name, own in iobinding.destinations().items()}
        places = {name: own for name, own in iobinding.outputs.items() if name not in into}
        resident = {name for name, (device, _) in places.items() if device != "cpu"}
        for name in resident:
            if places[name] != (self._provider.target, self._provider.index):
                raise values.as_theirs(
                    InputError(
                        f"Output {name!r} is bound to GPU {places[name][1]}, where this session "
                        "does not run. Bind it to the session's own device, or to the CPU."
                    )
                )
        names = list(iobinding.outputs)
        iobinding.finish(self._run(names, iobinding.inputs, run_options, into, resident))

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> Any:
        return engine.library().OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def get_inputs(self) -> list[NodeArg]:
        return self._ports("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._ports("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._ports("optional_inputs")

    def get_input_memory_infos(self) -> list[Any]:
        return [self._memory_info() for _ in self._metadata["inputs"]]

    def get_output_memory_infos(self) -> list[Any]:
        return [self._memory_info() for _ in self._outputs]

    def get_input_epdevices(self) -> list[Any]:
        """None for each, if ONNX Runtime does not list the device."""
        listed = [d for d in engine.library().get_ep_devices() if d.ep_name == self._provider.name]
        index = str(self._provider.index)
        own = next((d for d in listed if d.ep_options.get("device_id", "0") == index), None)
        return [own] * len(self._metadata["inputs"])

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider.name, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        own = {**self._provider.options, "device_id": self._provider.index} if self._on_gpu else {}
        return {CPU: {}, self._provider.name: {key: str(value) for key, value in own.items()}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """It has no effect, since a module is built for one kind of device."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No file, as when ONNX Runtime's profiling is off. `collage benchmark` makes profiles."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def get_tuning_results(self) -> list[Any]:
        return []

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """A module sees to its own graphs."""

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**copy.deepcopy(self._metadata["model"]))

    def get_session_options(self) -> Any:
        if vars(self)["_sess_options"] is None:
            try:
                self._sess_options = engine.library().SessionOptions()
            except UnavailableError:
                self._sess_options = SimpleNamespace(intra_op_num_threads=0)
        return self._sess_options

    def _memory_info(self) -> Any:
        ort, name = engine.library(), "Cuda" if self._on_gpu else "Cpu"
        arena, usual = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
        return ort.OrtMemoryInfo(name, arena, self._provider.index, usual)

    def _ports(self, side: str) -> list[NodeArg]:
        return [NodeArg(**value) for value in copy.deepcopy(self._metadata.get(side, ()))]

    def _wait(self) -> None:
        if self._on_gpu:
            from collage.adapters.session import gpu

            gpu.wait(self._provider.index)

    def _run(
        self,
        names: Sequence[str],
        feed: Any,
        options: Any,
        into: Arrays | None = None,
        resident: Collection[str] = (),
    ) -> list[Any]:
        """Outputs arrive on the host, but for those in `into`, and the `resident` ones."""
        try:
            if names is not self._outputs and (unknown := set(names).difference(self._outputs)):
                raise InputError(
                    f"{min(unknown)!r} is not an output. Pass None for all, or a list of these: "
                    f"{', '.join(self._outputs)}."
                )
            if options is not None:
                _check(options)
            if self._on_gpu:
                return self._run_on_gpu(names, self._arrays(feed), into or {}, resident)
            outputs = self._module.run(self._arrays(feed), into=into or None)
        except InputError as error:
            raise values.as_theirs(error) from error.__cause__
        return [outputs[name] for name in names]

    def _run_on_gpu(
        self, names: Sequence[str], arrays: Arrays, into: Arrays, resident: Collection[str]
    ) -> list[Any]:
        from collage.adapters.session import gpu

        index, stream = self._provider.index, self._provider.stream
        if resident and not stream:  # a call that has a stream leaves its outputs on the GPU
            stream = gpu.own_stream(index)
        outputs = self._module.run(arrays, into=into or None, cuda_stream=stream)
        if stream:
            gpu.wait(index, stream)
        for name in set(names) - into.keys():
            if values.is_on_gpu(outputs[name]):
                made = gpu.GpuArray(outputs[name])
                outputs[name] = made if name in resident else np.asarray(made)
        return [outputs[name] for name in names]

    def _arrays(self, feed: Any) -> Any:
        """As there, a list takes the input's own type, and None leaves an input out."""
        if not isinstance(feed, dict | Mapping):
            return feed
        arrays = {}
        for name, value in feed.items():
            if isinstance(value, list) and name in self._dtypes:
                try:
                    value = np.array(value, self._dtypes[name])
                except (OverflowError, TypeError, ValueError) as error:
                    raise InputError(
                        f"Input {name!r} is no array of {self._dtypes[name]}: {error}"
                    ) from None
            if value is not None or name in self._dtypes:
                arrays[name] = value if type(value) is np.ndarray else values.unwrapped(value)
        return arrays


def threads_of(options: Any) -> int | None:
    return max(getattr(options, "intra_op_num_threads", 0), 0) or None


def _check(run_options: Any) -> None:
    if getattr(run_options, "terminate", False):
        raise values.as_theirs(InputError("The run's terminate flag is set."), "Fail")
    if given.ADAPTER in given.doubts_of_run(run_options):
        raise InputError(
            "A module cannot read a LoRA adapter. Pass its weights as inputs, or open the ONNX "
            "file under collage.install, which leaves such calls to ONNX Runtime."
        )


@functools.cache
def _callers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(host.cores(), "collage")


def _raise_what_it_raised(future: Any) -> None:
    """So that an error in a callback is logged, and not lost."""
    future.result()
