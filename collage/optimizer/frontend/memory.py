"""Refusing at the start a job that would run out of memory."""

from collections.abc import Sequence

from collage.errors import OptionError
from collage.graph.model import Model
from collage.graph.sizes import measure
from collage.graph.work import peak_bytes
from collage.runtime import host
from collage.runtime.spec import Arrays

_COPIES = 2
"""The fewest of each weight and value that are held at once: the reference's, and a candidate's."""


def check_fits(model: Model, calls: Sequence[Arrays]) -> None:
    given = [symbol for symbol in model.symbols if symbol.given]
    distinct = {tuple((sizes := measure(given, call)).values()): sizes for call in calls}
    values, sizes = max(
        ((peak_bytes(model, sizes), sizes) for sizes in distinct.values()), key=lambda p: p[0]
    )
    weights = sum(getattr(array, "nbytes", 0) for array in model.constants.values())
    if (least := _COPIES * (values + weights)) <= (most := host.memory_bytes()):
        return
    where = "".join(f" {name}={size}" for name, size in sizes.items())
    smaller = "Give smaller calls or sizes, and leave a size open to serve it all the same. Or use"
    raise OptionError(
        f"Optimizing this model{where and ' at'}{where} would take over {least / 1e9:.1f} GB of "
        f"memory, and this process may use {most / 1e9:.1f} GB. Its values take "
        f"{values / 1e9:.1f} GB at once, and its weights {weights / 1e9:.1f} GB. "
        f"{smaller if values > weights else 'Use'} a machine with more memory."
    )
