"""A model's state, and the sizes of its inputs that follow from others."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collage.errors import OptionError, UsageError
from collage.graph.model import Model
from collage.graph.sizes import Dim
from collage.optimizer.frontend.shapes.conditions import conditions
from collage.optimizer.frontend.shapes.inputs import fix_sizes
from collage.optimizer.rewrites.clean import clean
from collage.runtime import state
from collage.runtime.spec import Arrays
from collage.settings.options import Options

_ANY_SIZE = range(1, 4097)


def pairs(model: Model, globs: Mapping[str, str]) -> dict[str, str]:
    """Each output's input. What a `*` stands for in the one name, it does in the other."""
    found = state.by_their_names(model.outputs, model.inputs)
    for outputs, inputs in globs.items():
        flag, parts = f"--state {outputs}={inputs}", inputs.split("*")
        if outputs.count("*") != len(parts) - 1:
            raise OptionError(f"{flag} must have as many * on one side as on the other.")
        pattern = "(.*)".join(map(re.escape, outputs.split("*")))
        matches = list(filter(None, (re.fullmatch(pattern, name) for name in model.outputs)))
        if not matches:
            raise OptionError(f"{flag} matches no output. Use one of: {_some(model.outputs)}.")
        for match in matches:
            name = "".join(map("".join, zip(parts, [*match.groups(), ""], strict=True)))
            if name not in model.inputs:
                raise OptionError(
                    f"{flag} pairs {match[0]!r} with {name!r}, which is no input. "
                    f"Use one of: {_some(model.inputs)}."
                )
            found = {output: other for output, other in found.items() if other != name}
            found[match[0]] = name
    return found


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)


def with_masks(
    model: Model, options: Options, given: Sequence[Arrays]
) -> tuple[Options, list[str]]:
    """The options with a mask as long as the past and the new tokens, whatever its size is called.

    One that has no name gets one in `model`.
    """
    kept, past = _kept(model)
    words = [name for name in model.inputs if name not in kept and "encoder" not in name]
    tokens = next((n for n in words if "mask" not in n and len(model.spec(n).shape or ()) > 1), "")
    dims, notes = dict(options.dims), []
    for name in (name for name in words if past and tokens and "mask" in name):
        shape, new = model.spec(name).shape or (), model.spec(tokens).dims[1]
        if len(shape) != 2 or not isinstance(shape[1], str) or name in options.input_shapes:
            continue
        sums = [
            np.shape(call[name])[-1] - np.shape(call[tokens])[1] - np.shape(call[cache])[-2]
            for call in given
            for cache in kept[:1]
            if all(np.ndim(call.get(each, 0)) > 1 for each in (name, tokens, cache))
        ]
        if shape[1] in (*dims, new, past) or new == "?" or "+" in str(new) or any(sums):
            continue
        if (size := shape[1]) == "?":
            size = re.sub(r"\W+", "_", f"{name}_1")
            model.set_shape(name, model.types[name].tensor_type.elem_type, (shape[0], size))
        dims[size] = f"{past}+{new}"
        notes.append(f"The length of {name!r} is taken to be {dims[size]}.")
    return replace(options, dims=dims), notes


def with_caches(
    model: Model, options: Options, given: Sequence[Arrays]
) -> tuple[Options, list[str]]:
    """The options with the state's other dimensions, such as a head's size, as its readers need."""
    kept, past = _kept(model)
    named = (size for name in kept for size in model.spec(name).shape or ())
    unknown = {s for s in named if isinstance(s, str) and s not in (*options.dims, past, "?")}
    found = (
        _required(model, options, unknown)
        if unknown and not (given or options.input_shapes)
        else {}
    )
    notes = [f"{name} is taken to be {size}, as the model needs." for name, size in found.items()]
    return replace(options, dims=options.dims | found), notes


def _kept(model: Model) -> tuple[list[str], str | None]:
    """The inputs that are state, and the name of their length."""
    kept = [name for name in model.state.values() if name in model.inputs]
    lengths = (size for name in kept for size in (model.spec(name).shape or ())[-2:-1])
    named = (size for size in lengths if isinstance(size, str) and size != "?")
    return kept, next((size for size in named if "+" not in size and "encoder" not in size), None)


def _required(model: Model, options: Options, unknown: set[str]) -> dict[str, int | str]:
    """With these dimensions left open, the sizes that the model's nodes say they must have."""
    trial, found = model.copy(), dict[str, int | str]()
    with contextlib.suppress(UsageError):  # sizing the model itself says what is missing
        fix_sizes(
            trial, replace(options, dims=options.dims | dict.fromkeys(unknown, _ANY_SIZE)), []
        )
        clean(trial, symbolic=True)
        for condition in (each for each in conditions(trial) if each.test is np.equal):
            for one, other in (condition.sides, condition.sides[::-1]):
                if isinstance(one, Dim) and str(one) in unknown:
                    if isinstance(other, int) or str(other) in options.dims:
                        found.setdefault(str(one), other if isinstance(other, int) else str(other))
    return found
