"""A model's state, and the sizes of its inputs that follow from others."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collage.errors import OptionError
from collage.graph.model import Model
from collage.runtime import state
from collage.runtime.spec import Arrays
from collage.settings.options import Options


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
    (kept, past), (tokens, masks) = _kept(model), tokens_and_masks(model)
    dims, notes = dict(options.dims), []
    for name in masks if past else ():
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


def tokens_and_masks(model: Model) -> tuple[str, list[str]]:
    """A decoder's, by their names."""
    words = [n for n in model.inputs if n not in model.state.values() and "encoder" not in n]
    tokens = next((n for n in words if "mask" not in n and len(model.spec(n).shape or ()) > 1), "")
    return tokens, [name for name in words if tokens and "mask" in name]


def _kept(model: Model) -> tuple[list[str], str | None]:
    """The inputs that are state, and the name of their length."""
    kept = [name for name in model.state.values() if name in model.inputs]
    lengths = (size for name in kept for size in (model.spec(name).shape or ())[-2:-1])
    named = (size for size in lengths if isinstance(size, str) and size != "?")
    return kept, next((size for size in named if "+" not in size and "encoder" not in size), None)
