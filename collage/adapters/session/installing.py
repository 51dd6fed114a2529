"""`collage.install`: modules and recording for programs that make their own sessions.

It wraps the constructor of ONNX Runtime's class, so it holds for a library that has imported that
class already, and for subclasses.
"""

import functools
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from collage.adapters.session import InferenceSession, joined, share_bindings, threads_of, values
from collage.adapters.session.recording import Recorder
from collage.api.module import load
from collage.errors import CollageError, ModuleFileError, OptionError
from collage.runtime import source
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.format import archive

PathLike = str | os.PathLike[str]

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ACTIVE: list["Installation"] = []


@dataclass(eq=False)
class Installation:
    """It lasts until `undo`, or the end of its `with` block. Existing sessions do not change."""

    modules: dict[Path, dict[str, Any]]
    """Each file's metadata."""
    record: Path | None
    warned: set[str] = field(default_factory=set)

    def undo(self) -> None:
        if self in _ACTIVE:
            _ACTIVE.remove(self)
            kind = engine.library().InferenceSession
            if not _ACTIVE:
                kind.__init__ = getattr(kind.__init__, "__wrapped__", kind.__init__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()

    def warn(self, path: Path, cause: str) -> None:
        if (text := f"{path} is not used: {cause} ONNX Runtime runs the model.") not in self.warned:
            self.warned.add(text)
            warnings.warn(text, stacklevel=2)


def install(
    *modules: PathLike | Iterable[PathLike], record: PathLike | None = None
) -> Installation:
    """Make `onnxruntime.InferenceSession` use these modules, each for its own model.

    Each is a module's file, or a folder of them. With `record`, a sample of each model's calls is
    saved in that folder, for `collage optimize --inputs`. They hold your users' data.
    """
    named = [
        each
        for item in modules
        for each in ([item] if isinstance(item, str | os.PathLike) else item)
    ]
    if not named and record is None:
        raise OptionError('Name modules to use, or a folder to record in: install(record="calls").')
    files = [file for name in named for file in _files(Path(name).expanduser().absolute())]
    installation = Installation(
        {}, None if record is None else Path(record).expanduser().absolute()
    )
    for file in files:
        try:
            metadata = archive.read_metadata(file)
        except ModuleFileError as error:
            installation.warn(file, str(error))
            continue
        if "source" in metadata:
            installation.modules[file] = metadata
        else:
            installation.warn(
                file, "it does not say which file it was made from. Optimize that again."
            )
    kind = engine.library().InferenceSession
    share_bindings(engine.library().IOBinding)  # for good, since sessions outlast it
    if not _ACTIVE:
        kind.__init__ = _intercepting(kind.__init__)
    _ACTIVE.append(installation)
    return installation


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise OptionError(f"{path} does not exist. Name a module, or a folder of them.")
    if path.suffix == ".onnx":
        raise OptionError(
            f"{path} is a model. Make a module of it first: collage optimize {path.name}"
        )
    return sorted(path.glob("*.collage")) if path.is_dir() else [path]


def _intercepting(construct: Any) -> Any:
    @functools.wraps(construct)
    def __init__(
        session: Any, path_or_bytes: Any, sess_options: Any = None, *more: Any, **keywords: Any
    ) -> None:
        model = (
            Path(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else path_or_bytes
        )
        readable = isinstance(model, bytes) or (
            isinstance(model, Path) and os.access(model, os.R_OK) and model.is_file()
        )
        # A session that is to save its optimized model is wanted for that.
        if (
            keywords.get(engine.OWN)
            or not readable
            or getattr(sess_options, "optimized_model_filepath", "")
        ):
            construct(session, path_or_bytes, sess_options, *more, **keywords)
            return
        opened = _Opened(model, sess_options)
        if not (served := opened.serve(session, path_or_bytes)):
            construct(session, path_or_bytes, sess_options, *more, **keywords)
            opened.warn_if_changed(session)
        opened.record(session, served)

    return __init__


@dataclass
class _Opened:
    """A model that a session is being made for."""

    model: Path | bytes
    options: Any
    matched: bool = False

    @functools.cached_property
    def sha256(self) -> str:
        return source.digest(self.model)

    @property
    def name(self) -> str:
        return (
            "a model given as bytes"
            if isinstance(self.model, bytes)
            else str(self.model.absolute())
        )

    def serve(self, session: Any, given: Any) -> bool:
        size = len(self.model) if isinstance(self.model, bytes) else self.model.stat().st_size
        for installation, path, metadata in _installed():
            own = metadata["source"]
            if own["bytes"] != size or own["sha256"] != self.sha256:
                continue
            self.matched = True
            if name := source.changed_data(own, self._data_folder()):
                installation.warn(path, f"the model's {name} has changed. Optimize it again.")
                continue
            try:
                module = load(path, threads_of(self.options))
            except (CollageError, OSError) as error:
                installation.warn(path, str(error))
                continue
            if module.contents.metadata.get("source") == own:  # or the file has been replaced since
                _become(session, InferenceSession)._serve(module, given, self.options)
                return True
        return False

    def warn_if_changed(self, session: Any) -> None:
        """A model with just a module's inputs and outputs is most likely a later version of it."""
        ports = [
            [port.name for port in side] for side in (session.get_inputs(), session.get_outputs())
        ]
        for installation, path, metadata in () if self.matched else _installed():
            if ports == [
                [port["name"] for port in metadata[side]] for side in ("inputs", "outputs")
            ]:
                installation.warn(
                    path, f"{self.name} is not the file that it was made from. Optimize that again."
                )

    def record(self, session: Any, served: bool) -> None:
        if folder := next((each.record for each in _ACTIVE[::-1] if each.record), None):
            dtypes = {port.name: values.dtype_of(port.type) for port in session.get_inputs()}
            recorder = Recorder(source.calls_folder(folder, self.sha256), self.name, dtypes)
            (session if served else _become(session, _Recording))._record = recorder

    def _data_folder(self) -> Path:
        if isinstance(self.model, Path):
            return self.model.parent
        try:
            return Path(self.options.get_session_config_entry(_DATA_FOLDER))
        except (AttributeError, RuntimeError):
            return Path()


def _installed() -> list[tuple[Installation, Path, dict[str, Any]]]:
    return [(each, *pair) for each in _ACTIVE[::-1] for pair in each.modules.items()]


def _become(session: Any, kind: type) -> Any:
    """A subclass's own methods still come first."""
    theirs = engine.library().InferenceSession
    ours = joined(kind, theirs)
    own = session.__class__
    session.__class__ = ours if own is theirs else joined(own, ours)
    return session


class _Recording:
    """ONNX Runtime's own session, which also shows each call that works to a recorder."""

    _record: Recorder

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        outputs = super().run(output_names, input_feed, run_options)  # type: ignore[misc]
        self._record(input_feed)
        return outputs

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        outputs = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)  # type: ignore[misc]
        self._record(input_dict_ort_values)
        return outputs

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        def recorded(outputs: Any, data: Any, fault: str) -> None:
            if not fault:
                self._record(input_feed)
            callback(outputs, data, fault)

        return super().run_async(output_names, input_feed, recorded, user_data, run_options)  # type: ignore[misc]

    def _start_binding(self, binding: Any, construct: Any) -> None:
        construct(binding, self)
        own = binding.__class__
        binding.__class__ = joined(_RecordingBinding, own)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        super().run_with_iobinding(iobinding, run_options)  # type: ignore[misc]
        if isinstance(iobinding, _RecordingBinding) and all(
            v is not None for v in iobinding.fed.values()
        ):
            self._record(iobinding.fed)


class _RecordingBinding:
    @functools.cached_property
    def fed(self) -> dict[str, Any]:
        """None for an input that is not on the CPU."""
        return {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)  # type: ignore[misc]
        self.fed[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)  # type: ignore[misc]
        self.fed[name] = ortvalue if ortvalue.device_name() == "cpu" else None

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)  # type: ignore[misc]
        self.fed[name] = (
            values.at_address("cpu", element_type, shape, buffer_ptr)
            if device_type == "cpu"
            else None
        )

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()  # type: ignore[misc]
        self.fed.clear()
