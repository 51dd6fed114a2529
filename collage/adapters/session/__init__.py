"""A module behind ONNX Runtime's session interface. It needs only the runtime half."""

import abc
import copyreg
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from collage.adapters.session import given, hooks
from collage.adapters.session.providers import Provider, asked
from collage.adapters.session.serving import ModuleSession, Source, threads_of
from collage.api.module import Module
from collage.errors import OptionError
from collage.runtime import forks
from collage.runtime.format import archive


class _SessionType(abc.ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """A session that `install` serves keeps its own class, and counts as one of ours too."""
        served = cls is InferenceSession and hooks.stand_in_of(instance) is not None
        return served or super().__instancecheck__(instance)


class InferenceSession(ModuleSession, metaclass=_SessionType):
    """In place of `onnxruntime.InferenceSession`, given a module's path instead of the model's.

    Of `sess_options` only `intra_op_num_threads` applies, and options that replace weights are
    refused. A module is built for one kind of device, so `providers` can only say which GPU and
    which stream. `device` is the index of the GPU too. `start_engine` is as for `collage.load`.
    """

    def __init__(
        self,
        path: Source | None = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        fallback: bool = False,
        device: int = 0,
        start_engine: bool = False,
        path_or_bytes: Source | None = None,
        **ignored: Any,
    ) -> None:
        if (source := path if path_or_bytes is None else path_or_bytes) is None:
            raise OptionError("Give the session a module's path, or its bytes.")
        contents = forks.undisturbed(_read, source)
        weights = contents.metadata.get("initializers", contents.weights)
        if replacing := given.doubts(sess_options, weights) & given.NEW_WEIGHTS:
            raise OptionError(
                f"sess_options has other weights, from {min(replacing)}, and a module has its own "
                "built in. Optimize a copy of the model that has those weights."
            )
        own = (p for p in asked(providers, provider_options) if p.target == contents.target)
        provider = next(own, Provider.usual(contents.target)).on(device)
        threads = threads_of(sess_options)
        module = Module(contents, threads, fallback=fallback, device=provider.index, path=source)
        if start_engine:
            module.start_engine()
        provider = provider if module.target == provider.target else Provider.usual(module.target)
        ModuleSession.__init__(self, module, source, sess_options, provider)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """If ONNX Runtime has been imported, the session is one of its own kind too."""
        ours: Any = cls
        if engine := sys.modules.get("onnxruntime"):
            ours = hooks.joined(ours, engine.InferenceSession)
            hooks.on_bindings()
            given.watch()
        made: Self = object.__new__(ours)
        return made

    functools.update_wrapper(__new__, __init__, assigned=())  # for the signature


def _read(source: Source) -> archive.Contents:
    if not isinstance(source, bytes):
        return archive.read(Path(source).expanduser())
    with tempfile.NamedTemporaryFile(prefix="collage-") as file:
        Path(file.name).write_bytes(source)
        return archive.read(Path(file.name))


def _pickled(kind: type) -> Any:
    """A joined class cannot be found by its name, so it is joined again."""
    return (hooks.joined, kind.__bases__) if "_joined" in vars(kind) else kind.__qualname__


copyreg.pickle(_SessionType, _pickled)
