"""Training a Relax function, with its forward and backward graph placed as one module."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from collage.api.optimize import optimize
from collage.errors import InputError, ModelError, OptionError, first_line
from collage.optimizer.frontend.from_relax import function as functions
from collage.optimizer.frontend.from_relax import gradient
from collage.optimizer.frontend.job import is_relax, prepare
from collage.optimizer.frontend.samples import read_given
from collage.runtime.spec import Arrays
from collage.settings.options import Options

_APPLIED = ("dims", "function", "input_shapes", "inputs")


class Trainer:
    """Differentiates a function that returns a loss, and optimizes the result.

    `parameters` gives the first values of those of its parameters that are to be learned. The
    arrays are shared, not copied: `step` changes them in place. Two names are one parameter only
    if they are the same storage. The keywords are those of `collage.optimize`, where `inputs` is
    a batch without the parameters.
    """

    def __init__(self, model: Any, parameters: Mapping[str, Any], **keywords: Any) -> None:
        if not is_relax(model):
            raise ModelError(f"Training takes a Relax IRModule, not {type(model).__name__}.")
        if not isinstance(parameters, Mapping) or not parameters:
            raise OptionError("Give the parameters to learn as a dict of arrays, by name.")
        self.parameters = {name: _shared(name, value) for name, value in parameters.items()}
        first: dict[object, str] = {}
        self._owners = {n: first.setdefault(_storage(a), n) for n, a in self.parameters.items()}
        options = Options.parse(**{key: keywords.pop(key, None) for key in (*_APPLIED, "seed")})
        batches = read_given(options.inputs)
        alone = functions.standalone(
            model, options, [batch | self.parameters for batch in batches or [{}]]
        )
        _check(self.parameters, alone["main"])
        order = [parameter.name for parameter in alone["main"].params]
        self._distinct = [name for name in order if self._owners.get(name) == name]
        both = gradient.differentiate(alone, self._owners)
        if not batches:
            batches = prepare(both, Options(seed=options.seed)).samples
        own = self._own()
        self.module = optimize(
            both, inputs=[batch | own for batch in batches], seed=options.seed, **keywords
        )
        """Takes a batch and the parameters. Gives `loss`, and `NAME.grad` for each parameter."""

    def gradients(self, batch: Mapping[str, Any]) -> tuple[float, Arrays]:
        """The loss, and its gradient by parameter. Names that share storage share a gradient."""
        if not isinstance(batch, Mapping) or not self.parameters.keys().isdisjoint(batch):
            raise InputError("A batch must be a dict of arrays by name, without the parameters.")
        loss, *slopes = self.module.run({**batch, **self._own()}).values()
        by_owner = dict(zip(self._distinct, slopes, strict=True))
        return float(loss), {name: by_owner[owner] for name, owner in self._owners.items()}

    def step(self, batch: Mapping[str, Any], learning_rate: float) -> float:
        """One step of gradient descent. Gives the loss from before it."""
        if not isinstance(learning_rate, Real) or not 0 <= learning_rate < math.inf:
            raise OptionError(f"learning_rate must be 0 or more, not {learning_rate!r}.")
        loss, slopes = self.gradients(batch)
        for name, array in self._own().items():
            array -= learning_rate * slopes[name]
        return loss

    def _own(self) -> Arrays:
        return {name: self.parameters[name] for name in self._distinct}


def _shared(name: str, value: Any) -> np.ndarray:
    fix = "Pass a writable NumPy array of floats, or a tensor's .detach()."
    try:
        array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The parameter {name!r} is no array: {first_line(error)}. {fix}"
        ) from None
    if not array.flags.writeable or array.dtype.kind != "f":
        raise InputError(f"The parameter {name!r} is read-only, or is not floats. {fix}")
    return array


def _storage(array: np.ndarray) -> object:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _check(parameters: Arrays, function: Any) -> None:
    known = [parameter.name for parameter in function.params]
    if unknown := [name for name in parameters if name not in known]:
        raise OptionError(
            f"The function has no parameter {unknown[0]!r}. Choose from: {', '.join(known)}."
        )
