"""What serves one of ONNX Runtime's sessions under `install`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from collage.adapters.session import given
from collage.adapters.session.binding import IOBinding
from collage.adapters.session.providers import Provider
from collage.adapters.session.serving import ModuleSession, Source
from collage.api.module import Module
from collage.runtime import forks


class Original(Protocol):
    """The session that the program asked for."""

    def open(self) -> Any:
        """ONNX Runtime's own."""

    def move(self, providers: Any, options: Any, now: Provider) -> bool:
        """Ask for other providers. If those mean another device, gives way and says so."""

    def give_way(self, cause: str) -> None:
        """Warn or raise, since ONNX Runtime is about to answer."""

    def count_fallback(self) -> None: ...


class StandIn(ModuleSession):
    """It opens the original model for the first call that a module may not answer."""

    def __init__(
        self, module: Module, source: Source, options: Any, provider: Provider, original: Original
    ) -> None:
        super().__init__(module, source, options, provider)
        self._original, self._lock = original, forks.Lock()
        self._engine: Any = None
        self._retired = False

    def method(self, name: str) -> Callable[..., Any]:
        """One that is not known here could change later answers, unless it only gets something."""
        if not self._retired or name in _RUNS:
            if own := getattr(self, name, None):
                return own
            if not name.startswith("get_"):
                self._original.give_way(f"the session's {name} was called.")
                self._retired = True
        return getattr(self._opened(), name)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self._original.move(providers, provider_options, self._provider):
            self._retired, self._engine = True, None
            self._opened()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        if run_options is None and not self._retired:
            return self._run(output_names or self._outputs, input_feed, None)
        return self._server("run", run_options)(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        serve = self._server("run_with_ort_values", run_options)
        return serve(output_names, input_dict_ort_values, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        serve = self._server("run_async", run_options)
        serve(output_names, input_feed, callback, user_data, run_options)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if self._falls_back(run_options):
            iobinding.run_on(self._opened(), run_options)
        else:
            super().run_with_iobinding(iobinding, run_options)

    def _server(self, name: str, run_options: Any) -> Callable[..., list[Any]]:
        if self._falls_back(run_options):
            return getattr(self._opened(), name)
        return functools.partial(getattr(ModuleSession, name), self)

    def _falls_back(self, run_options: Any) -> bool:
        if not self._retired:
            if not (doubts := given.doubts_of_run(run_options)):
                return False
            self._original.give_way(f"a call's run options have {min(doubts)}.")
        self._original.count_fallback()
        return True

    def _opened(self) -> Any:
        with self._lock:
            self._engine = self._engine or self._original.open()
            return self._engine


_RUNS = ("run", "run_with_ort_values", "run_async", "run_with_iobinding", "io_binding")
"""They stay here for good, since a binding may be older than the change to ONNX Runtime."""
