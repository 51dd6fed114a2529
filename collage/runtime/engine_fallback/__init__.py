"""The calls that a module's own kernels cannot take."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collage.errors import CollageError, InputError, RangeError, first_line
from collage.runtime import forks
from collage.runtime.engine_fallback import engines
from collage.runtime.externals.region import Region
from collage.runtime.format.archive import Contents
from collage.runtime.inputs import converted
from collage.runtime.spec import Arrays, TensorSpec, format_shape


class EngineFallback:
    """An engine runs them on the original graph, as many at once as come."""

    def __init__(
        self, contents: Contents, target: str, threads: int, index: int, name: str
    ) -> None:
        self._contents, self._target, self._place = contents, target, (threads, index)
        self._name = name
        self._declared = Region.from_blob(contents.graph).inputs
        self._engine: tuple[str, engines.Runner] | None = None
        self._defaults: Arrays = {}
        self._warned, self._lock = False, forks.Lock()
        self.calls = 0
        forks.tell_of_forks(self)

    def after_fork(self) -> None:
        forks.abandon(self._engine)
        self._engine = None

    def start(self) -> bool:
        """Whether there is such an engine."""
        with self._lock:
            self._engine = self._engine or engines.start(self._contents, self._target, *self._place)
            return self._engine is not None

    def warn(self, cause: str) -> None:
        with self._lock:
            due, self._warned = not self._warned, True
        if self._engine and due:
            warnings.warn(
                f"{self._name}: {cause} Meanwhile {self._engine[0]} runs such calls on the "
                "original graph, and module.stats counts them.",
                stacklevel=2,
            )

    def run(self, inputs: Mapping[str, Any], cause: str) -> Arrays:
        """The native module has checked the call's indices."""
        outputs = self._run(inputs, cause)
        with self._lock:
            self.calls += 1
        return outputs

    def _run(self, inputs: Mapping[str, Any], cause: str) -> Arrays:
        if (defaults := self._contents.defaults) and isinstance(inputs, Mapping):
            inputs = {**{name: self._default(name) for name in defaults.keys() - inputs}, **inputs}
        specs = [_as_given(spec, inputs) for spec in self._declared]
        checked = converted(inputs, specs)
        if not self.start():
            raise RangeError(f"{cause} Or an engine can run it: {engines.FIXES[self._target]}")
        assert self._engine is not None
        try:
            outputs = self._engine[1](checked)
        except CollageError:
            raise
        except Exception as error:
            raise InputError(
                _disagreement(self._declared, specs)
                or f"{cause} {self._engine[0]} cannot run them either: {first_line(error)}"
            ) from error
        self.warn(cause)
        return outputs

    def _default(self, name: str) -> np.ndarray:
        if name not in self._defaults:
            self._defaults[name] = self._contents.weights[self._contents.defaults[name]]
        return self._defaults[name]


def _disagreement(declared: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> str | None:
    """Two inputs that give one dimension different sizes. Only an engine can say if they may."""
    seen: dict[str, tuple[str, int]] = {}
    for spec, own in zip(declared, given, strict=True):
        for dimension, size in zip(spec.shape or (), own.shape or (), strict=True):
            if isinstance(dimension, str) and dimension.strip("?"):
                first, wanted = seen.setdefault(dimension, (spec.name, size))
                if size != wanted:
                    return (
                        f"Input {first!r} has {dimension}={wanted}, but input {spec.name!r} has "
                        f"{dimension}={size}. Make them agree."
                    )
    return None


def _as_given(spec: TensorSpec, inputs: Any) -> TensorSpec:
    """With the input's own shape, if the model takes that."""
    if spec.shape is None or not isinstance(inputs, Mapping) or spec.name not in inputs:
        return spec
    shape = tuple(np.shape(inputs[spec.name]))
    pairs = zip(spec.shape, shape, strict=False)
    if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise RangeError(
            f"Input {spec.name!r} has shape {format_shape(shape)}, but the model takes "
            f"{format_shape(spec.shape)}. Pass that shape."
        )
    return replace(spec, shape=shape)
