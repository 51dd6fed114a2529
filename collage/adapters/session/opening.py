"""Choosing what serves a session that a program is making: a module, or ONNX Runtime."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from collage.adapters.session import given, hooks
from collage.adapters.session.installation import ACTIVE, Counts, Installation
from collage.adapters.session.providers import Provider, asked
from collage.adapters.session.recording import Recorder
from collage.adapters.session.serving import Source, threads_of
from collage.adapters.session.stand_in import StandIn
from collage.api.module import Module
from collage.errors import CollageError, ModelError, ModuleFileError, OptionError, UsageError
from collage.runtime import forks, recording, source
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.format import archive


@dataclass(frozen=True)
class _Installed:
    installation: Installation
    path: Path
    metadata: dict[str, Any]


@dataclass
class Request:
    """The arguments of one session."""

    source: Source
    model: Path | bytes
    options: Any
    providers: list[Provider]
    keywords: Mapping[str, object]
    _refusals: dict[Path, UsageError] = field(default_factory=dict)
    """Why each module that was made from this model does not serve it."""

    @classmethod
    def of(
        cls,
        model: Any,
        options: Any,
        providers: Any,
        provider_options: Any,
        keywords: Mapping[str, object],
    ) -> Self | None:
        """None if ONNX Runtime is going to refuse these, which it can do in its own words."""
        own = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
        readable = isinstance(own, Path) and os.access(own, os.R_OK) and own.is_file()
        if not (readable or isinstance(own, bytes)):
            return None
        if not isinstance(options, engine.library().SessionOptions | None):
            return None
        try:
            return cls(model, own, options, _checked(providers, provider_options), keywords)
        except ValueError:
            return None

    @functools.cached_property
    def sha256(self) -> str:
        return source.digest(self.model)

    @property
    def name(self) -> str:
        return recording.GIVEN_AS_BYTES if isinstance(self.model, bytes) else str(self.model)

    def serve(self, session: object) -> bool:
        """From the first module that can, for the first device that has one."""
        for provider in _choices(self.providers):
            for each in self._matches:
                try:
                    module = self._load(each, provider)
                except (CollageError, OSError) as error:
                    kind = OptionError if isinstance(error, OptionError) else ModuleFileError
                    self._refusals[each.path] = kind(str(error))
                    continue
                if module:
                    self._stand_in(session, each, module, provider)
                    return True
        for each in self._matches:
            refusal = self._refusals[each.path]
            each.installation.give_way(each.path, str(refusal), type(refusal))
        return False

    def leave(self, session: Any) -> None:
        """To ONNX Runtime. A model with just a module's inputs and outputs may be a new version."""
        sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
        alike = [
            each
            for each in _installed()
            if all(
                [port.name for port in ports] == [port["name"] for port in each.metadata[side]]
                for side, ports in sides.items()
            )
        ]
        for each in () if self._matches else alike:
            cause = f"{self.name} is not the file that it was made from. Optimize that again."
            each.installation.give_way(each.path, cause)
        for each in (self._matches or alike)[:1]:
            hooks.observe(session, self._counts(each).count_fallback)

    def record(self, session: Any) -> None:
        for each in [each for each in ACTIVE if each.record][-1:]:
            assert each.record is not None
            ports = (*session.get_inputs(), *session.get_overridable_initializers())
            folder = source.calls_folder(each.record, self.sha256)
            types = {port.name: port.type for port in ports}
            hooks.observe(session, Recorder(folder, self.model, types, each.record_bytes))

    @functools.cached_property
    def _matches(self) -> list[_Installed]:
        size = len(self.model) if isinstance(self.model, bytes) else self.model.stat().st_size
        return [
            each
            for each in _installed()
            if each.metadata["source"]["bytes"] == size
            and each.metadata["source"]["sha256"] == self.sha256
        ]

    def _load(self, each: _Installed, provider: Provider) -> Module | None:
        """None if it is for another device."""
        contents = forks.undisturbed(archive.read, each.path)
        if contents.target != provider.target:
            names = " or ".join(provider.name for provider in self.providers)
            cause = f"it is for the target {contents.target}, and the session asks for {names}."
            self._refusals.setdefault(each.path, OptionError(cause))
            return None
        if contents.metadata.get("source") != (own := each.metadata["source"]):
            raise ModuleFileError("it has been replaced since install was called.")
        self._check_given(each.metadata, provider)
        folder = given.data_folder(self.options)
        if name := source.changed_data(own, Path(folder or self._beside)):
            raise ModuleFileError(f"the model's {name} has changed. Optimize it again.")
        if isinstance(self.model, Path):
            contents = replace(contents, metadata=contents.metadata | {"file": self.model.name})
        module = Module(contents, threads_of(self.options), device=provider.index, path=each.path)
        if each.installation.start_engine:
            module.start_engine()
        return module

    @property
    def _beside(self) -> Path:
        return self.model.parent if isinstance(self.model, Path) else Path()

    def _check_given(self, metadata: Mapping[str, Any], provider: Provider) -> None:
        doubts = given.doubts(self.options, metadata.get("initializers", ()))
        if doubts := doubts | given.doubts_of_keywords(self.keywords) | provider.doubts:
            raise OptionError(f"the session is given {min(doubts)}, which a module cannot honour.")
        # Trying them needs the weights' names, and cannot find a weight file that is in memory.
        triable = "initializers" in metadata and not metadata["source"]["data"]
        if not (triable or given.is_watched(self.options)):
            raise OptionError(
                "the session's options may hold other weights. Make them after calling install."
            )

    def _stand_in(
        self, session: object, each: _Installed, module: Module, provider: Provider
    ) -> None:
        counts = self._counts(each)
        later = replace(self, options=given.copy_of(self.options))
        original = _Original(later, self.sha256, each, counts)
        stand_in = StandIn(module, self.source, self.options, provider, original)
        counts.follow(stand_in, module)
        hooks.serve(session, stand_in, stand_in.peeked(self.source, stand_in.get_session_options()))

    def _counts(self, each: _Installed) -> Counts:
        named = self.model if isinstance(self.model, Path) else each.path.with_suffix(".onnx")
        return each.installation.counts.setdefault(self.sha256, Counts(named))


@dataclass
class _Original:
    request: Request
    sha256: str
    installed: _Installed
    counts: Counts

    def open(self) -> Any:
        request = self.request
        try:
            if source.digest(request.model) != self.sha256:
                raise FileNotFoundError
        except OSError:
            raise ModelError(
                f"ONNX Runtime must serve this call, but {request.name} has changed or gone "
                "since the session was made. Keep that file for as long as the session."
            ) from None
        providers = [(each.name, dict(each.options)) for each in request.providers]
        keywords = {**request.keywords, engine.OWN: True}
        return engine.library().InferenceSession(
            request.model, request.options, providers, **keywords
        )

    def move(self, providers: Any, options: Any, now: Provider) -> bool:
        wanted = _checked(providers, options)
        places = [(p.target, p.index, p.stream) for p in _choices(wanted) if not p.doubts]
        if (now.target, now.index, now.stream) in places:
            return False
        self.give_way("set_providers asks for another device.")
        self.request.providers = wanted
        return True

    def give_way(self, cause: str) -> None:
        self.installed.installation.give_way(self.installed.path, cause, OptionError)

    def count_fallback(self) -> None:
        self.counts.count_fallback()


def _installed() -> list[_Installed]:
    """The latest first."""
    return [_Installed(each, *pair) for each in ACTIVE[::-1] for pair in each.modules.items()]


def _checked(providers: Any, options: Any) -> list[Provider]:
    """Raises `ValueError` where ONNX Runtime would."""
    theirs = engine.library().capi.onnxruntime_inference_collection
    named = [each[0] if isinstance(each, tuple) and each else each for each in providers or ()]
    return asked(*theirs.check_and_normalize_provider_args(providers, options, named))


def _choices(providers: Sequence[Provider]) -> Iterator[Provider]:
    """Those that a module may stand in for: up to the first that ONNX Runtime would use itself."""
    available = engine.library().get_available_providers()
    for provider in providers:
        yield provider
        if provider.name in available:
            return
