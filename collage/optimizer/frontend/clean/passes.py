"""Cleaning a model, as a list of passes. The nodes that remain keep their names."""

import functools

from collage.graph.model import Model
from collage.optimizer.frontend.clean.convolutions import fold_into_convolutions
from collage.optimizer.frontend.clean.quantizers import gather_quantizers
from collage.optimizer.frontend.clean.redundancy import (
    drop_dead,
    merge_equal_constants,
    merge_equal_nodes,
)
from collage.optimizer.frontend.clean.sweep import fold_constants

_CONFIGURED_BY_FLOATS = ("Resize", "Upsample", "OneHot")


def clean(model: Model, symbolic: bool = False) -> None:
    """With `symbolic` the inputs have sizes, and one that is known only later becomes a symbol."""
    passes = (
        drop_dead,
        functools.partial(fold_constants, symbolic=symbolic),
        drop_dead,
        fold_into_convolutions,
        drop_dead,
        merge_equal_constants,
        merge_equal_nodes,
        gather_quantizers,
        mark_settings,
    )
    for each in passes:
        each(model)


def mark_settings(model: Model) -> None:
    for node in model.nodes:
        if node.op_type in _CONFIGURED_BY_FLOATS:
            model.settings.update(name for name in node.input[1:] if name in model.constants)
