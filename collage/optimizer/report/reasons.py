"""What the page needs, beyond `groups` and `rejected`, to say why a backend does not run a node.

Nodes are given by their places in `graph.nodes`, which keeps this small for a large model.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from collage.backends.api import Engine
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate, Offers
from collage.optimizer.placement.placer import Placement
from collage.optimizer.report.rivals import Rivals


def of_backends(catalog: Catalog) -> dict[str, Any]:
    """The report's `reasons`, which hold at every size."""
    nodes = catalog.graph.nodes
    return {
        "pins": {nodes[index].name: backend for index, backend in sorted(catalog.pins.items())},
        "unimported": {node.name: node.opaque for node in nodes if node.opaque},
        "backends": {name: _reach(catalog, offers) for name, offers in catalog.offers.items()},
    }


def other_timings(rivals: Rivals, placement: Placement) -> list[dict[str, Any]]:
    """Each backend's fastest candidate for each set of nodes, less those in `alternatives`."""
    starts = {chosen.group.indices[0] for chosen in placement.candidates}
    fastest: dict[tuple[str, tuple[int, ...]], Candidate] = {}
    for candidate in rivals.costs:
        if candidate.group.indices[0] not in starts:
            fastest.setdefault((candidate.backend.name, candidate.group.indices), candidate)
    return [
        {"backend": backend, "nodes": _runs(indices)} | rivals.priced([candidate])
        for (backend, indices), candidate in fastest.items()
    ]


def totals(rivals: Rivals, chosen: Candidate, backends: Iterable[str]) -> list[dict[str, Any]]:
    """What other backends take for a group's nodes, where they need several candidates for it."""
    rows = []
    for name in backends:
        if name != chosen.backend.name and (parts := rivals.cover(chosen, name)):
            homes = {index: part.backend.name for part in parts for index in part.group.indices}
            helpers = Counter(home for home in homes.values() if home != name)
            row = {"backend": name, "nodes": _runs(homes), "parts": len(parts), "helpers": helpers}
            rows.append(row | rivals.priced(parts))
    return rows


def _reach(catalog: Catalog, offers: Offers) -> dict[str, Any]:
    """What a backend can run. With pins or a replay, some of that has not been asked before."""
    backend, everything = offers.backend, frozenset(range(len(catalog.graph.nodes)))
    able, known = set(offers.supported), set(offers.refusals)
    able.update(i for c in catalog.candidates if c.backend is backend for i in c.group.indices)
    if able != everything and not isinstance(backend, Engine):
        able.update(index for match in offers.cover(everything) for index in match.group.indices)
    return {
        "competes": catalog.competes(backend.name),
        "engine": isinstance(backend, Engine),
        "able": _runs(able),
        "unmatched": backend.unmatched,
        "refused": [
            {"nodes": _runs(match.group.indices), "reason": reason}
            for match, reason in offers.refusals.items()
            if match not in known and not match.group.members <= able
        ],
    }


def _runs(indices: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
