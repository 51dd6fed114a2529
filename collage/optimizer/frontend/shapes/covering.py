"""Ranges for the dimensions whose sizes differ from one real call to the next."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collage.graph.model import Model
from collage.optimizer.frontend.shapes.inputs import by_name
from collage.runtime.spec import Arrays
from collage.settings.options import Options
from collage.settings.sizes import describe

_ROOM = 1.25  # times the largest size seen, and as far below the smallest


def covering(model: Model, options: Options, given: Sequence[Arrays]) -> tuple[Options, list[str]]:
    """The options with such ranges wherever they say nothing, and a note on each."""
    asked = by_name(options.input_shapes, model, "--input-shapes", "NAME:1x3x224x224")
    dims, shapes, notes = dict(options.dims), dict(asked), []
    named: dict[str, list[list[int]]] = defaultdict(list)
    settled = set(dims)

    def span(what: str, sizes: Sequence[int]) -> range:
        low, high = min(sizes), max(sizes)
        found = range(min(low, max(math.floor(low / _ROOM), 1)), math.ceil(high * _ROOM) + 1)
        notes.append(
            f"The calls in --inputs have {what} from {low} to {high}, so the module is for "
            f"{describe(found)}. To choose another range, give it with --dim or --input-shapes."
        )
        return found

    for name in (name for name in model.inputs if model.types[name].HasField("tensor_type")):
        seen = [np.shape(call[name]) for call in given if name in call]
        declared = model.spec(name).shape
        if len(ranks := set(map(len, seen))) != 1:
            continue
        declared = ("?",) * len(seen[0]) if declared is None else declared
        own = list(asked.get(name, [None] * len(declared)))
        if ranks != {len(declared)} or len(own) != len(declared):
            continue  # sizing the inputs says what is wrong
        for axis, (size, sizes) in enumerate(zip(declared, zip(*seen, strict=True), strict=True)):
            if isinstance(size, str) and own[axis] is not None:
                settled.add(size)
            elif size == "?" and len(set(sizes)) > 1:
                own[axis] = span(f"axis {axis} of {name!r}", sizes)
                shapes[name] = tuple(own)
            elif isinstance(size, str) and size != "?":
                named[size].append(list(sizes))
    for size, columns in named.items():
        if size not in settled and any(len(set(sizes)) > 1 for sizes in columns):
            dims[size] = span(size, [n for sizes in columns for n in sizes])
    return (replace(options, dims=dims, input_shapes=shapes) if notes else options), notes
