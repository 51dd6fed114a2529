"""`collage.install`: modules and recording for programs that make their own sessions."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from collage.adapters.session import given, hooks
from collage.adapters.session.installation import ACTIVE, Installation
from collage.adapters.session.opening import Request
from collage.errors import OptionError
from collage.runtime import recording
from collage.runtime.externals import onnxruntime as engine
from collage.runtime.files import modules_in

PathLike = str | os.PathLike[str]


def install(
    *modules: PathLike | Iterable[PathLike],
    record: PathLike | None = None,
    record_megabytes: float = recording.MEGABYTES,
    strict: bool = False,
    start_engine: bool = False,
) -> Installation:
    """Make `onnxruntime.InferenceSession` use these modules, each for its own model.

    Each is a module's file, or a folder of them. Where one cannot be used, there is a warning and
    ONNX Runtime runs the model or, with `strict`, an error. With `record`, a sample of each model's
    calls is saved in that folder, for `collage optimize --inputs`. They hold your users' data, and
    take at most `record_megabytes` for each model. `start_engine` is as for `collage.load`.
    """
    named = [
        Path(each).expanduser().absolute()
        for item in modules
        for each in ([item] if isinstance(item, str | os.PathLike) else item)
    ]
    if not named and record is None:
        raise OptionError('Name modules to use, or a folder to record in: install(record="calls").')
    if not isinstance(record_megabytes, int | float) or not 0 < record_megabytes < 1e9:
        raise OptionError(f"record_megabytes must be a number over 0, not {record_megabytes!r}.")
    folder = None if record is None else Path(record).expanduser().absolute()
    installation = start(named, folder, int(record_megabytes * 1e6), strict)
    installation.start_engine = start_engine
    return installation


def start(
    named: Iterable[Path], record: Path | None, most_bytes: int, strict: bool
) -> Installation:
    installation = Installation(record, most_bytes, strict)
    for path in named:
        if not (files := modules_in(path)):
            installation.give_way(path, "it holds no .collage file.")
        for file in files:
            installation.add(file)
    hooks.on_sessions()
    hooks.on_bindings()
    given.watch()
    if not ACTIVE:
        kind = engine.library().InferenceSession
        kind.__init__ = _intercepting(kind.__init__)
    ACTIVE.append(installation)
    return installation


def _intercepting(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(
        session: object,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        arguments = path_or_bytes, sess_options, providers, provider_options
        hooks.reset(session)
        if keywords.get(engine.OWN) or not (request := Request.of(*arguments, keywords)):
            construct(session, *arguments, **keywords)
            return
        if not request.serve(session):
            construct(session, *arguments, **keywords)
            request.leave(session)
        request.record(session)

    return __init__
