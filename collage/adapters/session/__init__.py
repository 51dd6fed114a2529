"""A module behind ONNX Runtime's session interface. It needs only the runtime half."""

import copy
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from collage.adapters.session import values
from collage.adapters.session.binding import IOBinding
from collage.api.module import Module, load
from collage.errors import InputError, OptionError
from collage.runtime import host
from collage.runtime.spec import NATIVE_DTYPES, Arrays

_PROVIDERS = {"cpu": ["CPUExecutionProvider"], "cuda": ["CUDAExecutionProvider"]}

Source = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the ONNX file declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """In place of `onnxruntime.InferenceSession`, given a module's path instead of the model's.

    Of `sess_options` only `intra_op_num_threads` applies. `providers` is accepted and has no
    effect, since a module is built for one kind of device. `device` is the index of the GPU.
    """

    _record: Callable[[Arrays], None] | None = None

    def __init__(
        self,
        path: Source | None = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        fallback: bool = False,
        device: int = 0,
        path_or_bytes: Source | None = None,
        **ignored: Any,
    ) -> None:
        if (source := path if path_or_bytes is None else path_or_bytes) is None:
            raise OptionError("Give the session a module's path, or its bytes.")
        if isinstance(source, bytes):
            with tempfile.NamedTemporaryFile(prefix="collage-") as file:
                Path(file.name).write_bytes(source)
                module = load(file.name, threads_of(sess_options), fallback, device)
        else:
            module = load(source, threads_of(sess_options), fallback, device)
        self._serve(module, source, sess_options)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """If ONNX Runtime has been imported, the session is one of its own kind too."""
        ours: Any = cls
        if engine := sys.modules.get("onnxruntime"):
            ours = joined(ours, engine.InferenceSession)
            share_bindings(engine.IOBinding)
        made: Self = object.__new__(ours)
        return made

    functools.update_wrapper(__new__, __init__, assigned=())  # for the signature

    def _serve(self, module: Module, source: Source, options: Any) -> None:
        self.module, self._metadata = module, module.contents.metadata
        self._outputs = [output["name"] for output in self._metadata["outputs"]]
        self._dtypes = {s.name: s.dtype for s in module.contents.inputs if s.dtype in NATIVE_DTYPES}
        # Clients read these of ONNX Runtime's sessions, though they are private.
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options, self._providers = options, _PROVIDERS[module.target]
        self._inputs_meta, self._outputs_meta = self._ports("inputs"), self._ports("outputs")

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
        return IOBinding(self._bindable, self._outputs)

    def _start_binding(self, binding: Any, construct: Any) -> None:
        binding.__class__ = joined(IOBinding, binding.__class__)
        IOBinding.__init__(binding, self._bindable, self._outputs)

    @property
    def _bindable(self) -> list[str]:
        return [port["name"] for port in (*self._metadata["inputs"], *self._optional)]

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding.outputs:
            raise values.as_theirs(
                InputError("Bind an output first, on this session's io_binding().")
            )
        names, into = list(iobinding.outputs), iobinding.destinations()
        iobinding.finish(self._run(names, iobinding.inputs, run_options, into))

    def get_inputs(self) -> list[NodeArg]:
        return self._ports("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._ports("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(**value) for value in copy.deepcopy(self._optional)]

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._providers}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """It has no effect, as `providers` has none."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No file, as when ONNX Runtime's profiling is off. `collage benchmark` makes profiles."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**copy.deepcopy(self._metadata["model"]))

    def get_session_options(self) -> Any:
        return self._sess_options

    @property
    def _optional(self) -> list[dict[str, Any]]:
        return list(self._metadata.get("optional_inputs", ()))

    def _ports(self, side: str) -> list[NodeArg]:
        return [NodeArg(**value) for value in copy.deepcopy(self._metadata[side])]

    def _run(
        self, names: Sequence[str], feed: Any, options: Any, into: Arrays | None = None
    ) -> list[Any]:
        try:
            if names is not self._outputs and (unknown := set(names).difference(self._outputs)):
                raise InputError(
                    f"{min(unknown)!r} is not an output. Pass None for all, or a list of these: "
                    f"{', '.join(self._outputs)}."
                )
            if getattr(options, "terminate", False):
                raise values.as_theirs(InputError("The run's terminate flag is set."), "Fail")
            arrays = self._arrays(feed)
            outputs = self.module.run_into(arrays, into) if into else self.module.run(arrays)
        except InputError as error:
            raise values.as_theirs(error) from error.__cause__
        if self._record:
            self._record(arrays)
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


@functools.cache
def joined(first: type, second: type) -> type:
    """A class that is both, under the name of the first."""
    if issubclass(first, second):
        return first
    return type(first.__name__, (first, second), {"__module__": first.__module__})


@functools.cache
def share_bindings(kind: Any) -> None:
    """Clients also call `onnxruntime.IOBinding(session)` themselves. Ours then set it up."""
    construct = kind.__init__

    @functools.wraps(construct)
    def __init__(binding: Any, session: Any) -> None:
        if start := getattr(session, "_start_binding", None):
            start(binding, construct)
        else:
            construct(binding, session)

    kind.__init__ = __init__


@functools.cache
def _callers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(host.cores(), "collage")


def _raise_what_it_raised(future: Any) -> None:
    """So that an error in a callback is logged, and not lost."""
    future.result()
