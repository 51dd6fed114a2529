"""The widest ranges for open dimensions at which kernels take as much of a model as they can.

An operator may have a kernel only for fixed sizes, or a formula may hold only up to some size. An
engine would then get that node on every call, where it need only get the unusual calls.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

from collage.errors import UsageError
from collage.graph.indices import Indices
from collage.graph.model import Model, subgraphs
from collage.graph.operators import record
from collage.graph.site import UNKNOWN, Site
from collage.graph.sizes import Size, over, symbols_in
from collage.optimizer.frontend.runnable import with_sizes
from collage.optimizer.frontend.shapes.opening import Opened
from collage.runtime.ffi import hidden
from collage.runtime.spec import Arrays
from collage.settings.sizes import describe

_Sized = tuple[Model, list[str]]
_WHY_ON_A_GPU = "a GPU's libraries set memory aside for the top of a range"


def widest(general: Model, opened: Opened, given: Sequence[Arrays], on_gpu: bool) -> _Sized:
    """The model cleaned at those sizes, and notes on what has been decided."""
    dimensions = opened.dimensions

    def attempt(spans: Mapping[str, int | range], why: str = "") -> _Sized:
        model, notes = with_sizes(general, opened, given, spans)
        if closed := [
            f"{n}={describe(s)}" for n, s in spans.items() if s != dimensions[n].spans[0]
        ]:
            notes.append(f"The module is for {', '.join(closed)}, since {why}. --dim gives others.")
        if guessed := [s.name for s in model.symbols if s.usual and not dimensions[s.name].seen]:
            notes.append(
                f"The sizes that it is tuned for are guesses, in {', '.join(guessed)}. To tune it "
                "for your own, give some real calls with --inputs."
            )
        return model, notes

    def stuck(spans: Mapping[str, int | range]) -> tuple[float, _Sized | None]:
        with contextlib.suppress(UsageError):
            return len(_not_imported((sized := attempt(spans))[0])), sized
        return math.inf, None

    if on_gpu:
        return attempt({name: each.closed for name, each in dimensions.items()}, _WHY_ON_A_GPU)
    whole = attempt({})
    if not (dimensions and _in_doubt(whole[0]) and (nodes := _not_imported(whole[0]))):
        return whole
    spans = {name: each.spans[-1] for name, each in dimensions.items()}
    fewest, best = stuck(spans)
    if best is None or fewest >= len(nodes):
        return whole
    freed = nodes.keys() - _not_imported(best[0]).keys()
    why = f"at every size only an engine could take {nodes[min(freed)]}"
    for name, dimension in dimensions.items():
        wider = (span for span in dimension.spans[:-1] if stuck(spans | {name: span})[0] <= fewest)
        spans[name] = next(wider, spans[name])
    return attempt(spans, why)


def _in_doubt(model: Model) -> bool:
    """Whether some node may owe it to its sizes that it has no kernel. This needs no compiler."""
    for node in model.nodes:
        fits, site = record(node).any_size, Site(node, model)
        if model.finds(node) or any(subgraphs(node)) or node.name in model.left_whole:
            return True
        try:
            if site.varies and not (fits(site) if callable(fits) else fits):
                return True
            if _fails_at_least(site.assumed):
                return True
        except UNKNOWN:
            return True
    return False


def _not_imported(model: Model) -> dict[str, str]:
    """Those nodes by their names, each in words."""
    with hidden("torch"):  # Relax would import it, which is slow
        from collage.optimizer.frontend.importer import import_model

    nodes = import_model(model, Indices(model)).nodes
    stuck = (node for node in nodes if node.opaque or _fails_at_least(node.assumes))
    return {node.name: f"node {node.name!r} ({node.op})" for node in stuck}


def _fails_at_least(margins: Iterable[Size]) -> bool:
    """Whether one that a kernel assumes is negative at the least size of its one dimension."""
    for margin in margins:
        if len(symbols := symbols_in([margin])) == 1:
            (symbol,) = symbols
            if symbol.given and over(margin, {symbol: symbol.low}) < 0:
                return True
    return False
