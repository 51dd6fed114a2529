"""The changes to ONNX Runtime's classes. They last for good, since sessions outlast an `install`.

The classes themselves are changed, and no session's own class. So a subclass still overrides,
pickles and copies as it did, and a library that has imported the class already is covered.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from collage.adapters.session import values
from collage.adapters.session.binding import IOBinding
from collage.adapters.session.recording import Recorder
from collage.adapters.session.serving import ModuleSession
from collage.adapters.session.stand_in import StandIn
from collage.runtime.externals import onnxruntime as engine

Observer = Callable[[Mapping[str, Any]], None]
"""It is shown the inputs of each call that works."""

_OBSERVERS = "_collage_observers"


class _Observers(list[Observer]):
    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        """A subclass may pickle all of its attributes but ONNX Runtime's own."""
        return _Observers, ()


def serve(session: object, stand_in: StandIn, peeked: Mapping[str, object]) -> None:
    """It takes the place of the native session, which all of ONNX Runtime's methods call."""
    vars(session).update(peeked, _sess=stand_in)


def observe(session: object, observer: Observer) -> None:
    vars(session).setdefault(_OBSERVERS, _Observers()).append(observer)


def reset(session: object) -> None:
    """For a session whose constructor is called again."""
    vars(session).pop(_OBSERVERS, None)


def stand_in_of(session: object) -> StandIn | None:
    found = getattr(session, "__dict__", {}).get("_sess")
    return found if type(found) is StandIn else None


@functools.cache
def joined(first: type, second: type) -> type:
    """A class that is both, under the name of the first."""
    if issubclass(first, second):
        return first
    members = {"__module__": first.__module__, "_joined": True}
    return type(first.__name__, (first, second), members)


@functools.cache
def on_sessions() -> None:
    kind = engine.library().InferenceSession
    for name, own in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            method = _forwarding(name, own)
            setattr(kind, name, _OBSERVED[name](method) if name in _OBSERVED else method)
    kind.module = _TheModule()


@functools.cache
def on_bindings() -> None:
    """Clients also call `onnxruntime.IOBinding(session)` themselves."""
    kind = engine.library().IOBinding
    construct = kind.__init__

    @functools.wraps(construct)
    def __init__(binding: Any, session: Any) -> None:
        if ours := session if isinstance(session, ModuleSession) else stand_in_of(session):
            binding.__class__ = joined(IOBinding, binding.__class__)
            IOBinding.__init__(binding, *ours.binding_arguments())
            return
        construct(binding, session)
        if _OBSERVERS in vars(session):
            binding.__class__ = joined(_ObservedBinding, binding.__class__)

    kind.__init__ = __init__


class _TheModule:
    """`session.module`, unless the session has its own attribute of that name."""

    def __get__(self, session: object, kind: type) -> object:
        if stand_in := stand_in_of(session):
            return stand_in.module
        raise AttributeError(f"No module serves this {kind.__name__}.")


def _forwarding(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def method(session: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(stand_in := session.__dict__.get("_sess")) is StandIn:
            return stand_in.method(name)(*arguments, **keywords)
        return own(session, *arguments, **keywords)

    return method


def _show(session: object, feed: Mapping[str, Any]) -> None:
    for observer in session.__dict__.get(_OBSERVERS, ()):
        observer(feed)


def _observed_run(own: Callable[..., Any]) -> Callable[..., Any]:
    _, _, feed, *_ = inspect.signature(own).parameters

    @functools.wraps(own)
    def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
        outputs = own(session, *arguments, **keywords)
        if _OBSERVERS in session.__dict__:
            _show(session, keywords[feed] if feed in keywords else arguments[1])
        return outputs

    return run


def _observed_async(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def run_async(
        session: Any, output_names: Any, input_feed: Any, callback: Any, *more: Any, **keywords: Any
    ) -> Any:
        def shown(outputs: object, data: object, fault: str) -> None:
            if not fault:
                _show(session, input_feed)
            callback(outputs, data, fault)

        last = shown if _OBSERVERS in vars(session) else callback
        return own(session, output_names, input_feed, last, *more, **keywords)

    return run_async


def _observed_binding(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def run_with_iobinding(session: Any, iobinding: Any, *more: Any, **keywords: Any) -> None:
        is_seen = isinstance(iobinding, IOBinding | _ObservedBinding)
        afterwards = [  # an output may be bound over an input
            each.ahead(iobinding.inputs)
            if isinstance(each, Recorder)
            else functools.partial(each, iobinding.inputs)
            for each in (session.__dict__.get(_OBSERVERS, ()) if is_seen else ())
        ]
        own(session, iobinding, *more, **keywords)
        for each in afterwards:
            each()

    return run_with_iobinding


_OBSERVED = {
    "run": _observed_run,
    "run_with_ort_values": _observed_run,
    "run_async": _observed_async,
    "run_with_iobinding": _observed_binding,
}


class _ObservedBinding:
    """ONNX Runtime's own binding, which also keeps its inputs where they can be read."""

    @functools.cached_property
    def inputs(self) -> dict[str, object]:
        return {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)  # type: ignore[misc]
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)  # type: ignore[misc]
        self.inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        place = device_type, device_id, element_type, shape, buffer_ptr
        super().bind_input(name, *place)  # type: ignore[misc]
        # Only a recorder needs the array, and what it cannot read must not fail the program.
        self.inputs[name] = functools.partial(values.at_address, *place)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()  # type: ignore[misc]
        self.inputs.clear()
