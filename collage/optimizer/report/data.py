"""The JSON report."""

import itertools
import platform
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from collage.backends.api import Engine
from collage.backends.registry import UNTUNED
from collage.graph import sizes
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.lower.steps import Conversion, Lowering, bodies_of
from collage.optimizer.placement.levels import Search
from collage.optimizer.placement.placer import Placement
from collage.optimizer.placement.ranges import Span
from collage.optimizer.report import reasons
from collage.optimizer.report.budget import precision_of
from collage.optimizer.report.graph import describe as describe_graph
from collage.optimizer.report.rivals import Rivals
from collage.runtime.jobs import Outcome
from collage.runtime.timing import percentiles
from collage.runtime.version import __version__

FORMAT = 1


def build(
    search: Search, lowering: Lowering, placement: Placement, outcome: Outcome
) -> dict[str, Any]:
    """The keys that tell of the placement, and of the candidates that it was chosen from."""
    placer, catalog = search.placer, search.catalog
    costs = {c: cost for c in catalog.candidates if (cost := placer.cost(c))}
    failed = {candidate: cost.fault for candidate, cost in costs.items() if cost.fault}
    working = {(c.backend.name, c.group.indices) for c in costs if c not in failed}
    broken = {(c.backend.name, c.group.indices) for c in failed} - working
    return {
        "format": FORMAT,
        "latency_ms": percentiles(outcome.times_ms),
        "predicted_ms": placement.predicted_ms,
        **_alone(search),
        **_placed(search, lowering, placement),
        "graph": describe_graph(catalog.graph),
        "handover_ms": placer.handover_ms,
        "exact": placement.exact,
        "supports": _supports(catalog, broken),
        "rejected": [_describe(c) | {"reason": why} for c, why in failed.items()]
        + _refusals(catalog),
        "reasons": reasons.of_backends(catalog) | {"replayed": search.replayed is not None},
        "max_error": outcome.errors,
    }


def environment(catalog: Catalog, precision: str) -> dict[str, Any]:
    target = catalog.target
    versions = {"collage": __version__, "python": platform.python_version()}
    return {
        "target": target.name,
        "device": target.device,
        "threads": target.threads,
        "precision": precision,
        "code": target.code,
        "versions": versions | catalog.lineup.versions,
    }


def over_ranges(
    graph: Graph, lowering: Lowering, searches: Sequence[Search], spans: Sequence[Span]
) -> dict[str, Any]:
    """The further keys of a module with ranges."""
    placements, rows = [], {}
    for index, span in enumerate(spans):
        first = searches[min(span.times)]
        priced = first.placer.priced(span.placement)
        totals = {"least_work": span.least_work, "predicted_ms": priced.predicted_ms}
        placements.append(totals | _placed(first, lowering, priced))
        for point, ms in span.times.items():
            search = searches[point]
            where = {"sizes": search.sizes, "work": sizes.at(graph.work, point)}
            rows[point] = where | {"placement": index, "ms": ms} | _alone(search)
    return {
        **_ranges(graph),
        "work": str(graph.work),
        "points": [rows[point] for point in sorted(rows)],
        "placements": placements,
    }


def _alone(search: Search) -> dict[str, Any]:
    return {"baselines": search.baselines, "far_behind": search.far_behind}


def _placed(search: Search, lowering: Lowering, placement: Placement) -> dict[str, Any]:
    """A placement's `groups` and `conversions`, and the `timed` candidates that lost to it."""
    placer, rivals = search.placer, Rivals(search, placement)
    pieces, calls = placer.pieces(placement), lowering.calls(placement.candidates, saved=True)
    starting_at = defaultdict(list)
    for candidate in rivals.costs:
        starting_at[candidate.group.indices[0]].append(candidate)

    def group(number: int, chosen: Candidate) -> dict[str, Any]:
        others = (c for c in starting_at[chosen.group.indices[0]] if c is not chosen)
        errors = search.precision.layers if search.precision and chosen.precision else None
        return {
            "id": number,
            **_describe(chosen),
            "cost_ms": rivals.costs[chosen],
            **({"error": errors.error(chosen)} if errors else {}),
            **({"guarded": True} if chosen.guarded else {}),
            "inputs": chosen.group.inputs,
            "outputs": chosen.group.outputs,
            "calls": calls[number],
            "alternatives": [_describe(c) | rivals.priced([c]) for c in others],
            "totals": reasons.totals(rivals, chosen, search.catalog.offers),
        }

    changes = [(i, p) for i, p in enumerate(pieces) if isinstance(p, Conversion)]
    conversions = [
        {"value": p.value, "from": p.source, "to": p.layout}
        | {"cost_ms": placer.measurer.cost(p).ms, "before": position - earlier}
        for earlier, (position, p) in enumerate(changes)
    ]
    return {
        "groups": list(itertools.starmap(group, enumerate(placement.candidates))),
        "conversions": conversions,
        "timed": reasons.other_timings(rivals, placement),
        "shortlisted": bool(placer.passed_over),
    }


def listing(catalog: Catalog) -> dict[str, Any]:
    """What a dry run shows."""
    nodes, backends = catalog.graph.nodes, catalog.lineup.backends
    engines = [name for name, backend in backends.items() if isinstance(backend, Engine)]
    engine_only = catalog.gaps(backends.keys() - set(engines))
    placed = {i for c in catalog.candidates if c.backend.name != UNTUNED for i in c.group.indices}
    left = catalog.offers[UNTUNED].supported - placed
    work = sum(node.work for node in nodes) or 1.0
    return {
        "format": FORMAT,
        "target": catalog.target.name,
        "measured": 0,
        **_ranges(catalog.graph),
        "candidates": [_describe(candidate) for candidate in catalog.candidates],
        "supports": _supports(catalog, set()),
        "rejected": _refusals(catalog),
        "unconfirmed": {name: why for name, b in backends.items() if (why := b.caveat())},
        "fallback": [nodes[index].name for index in sorted(left)],
        "engine_only": [nodes[index].name for index in sorted(engine_only)],
        "engine_only_share": sum(nodes[index].work for index in engine_only) / work,
    }


def _ranges(graph: Graph) -> dict[str, Any]:
    if not (given := [symbol for symbol in graph.model.symbols if symbol.given]):
        return {}
    return {
        "ranges": {symbol.name: [symbol.low, symbol.high] for symbol in given},
        "steps": {symbol.name: symbol.step for symbol in given},
    }


def _names(group: Group) -> list[str]:
    return [node.name for node in group.nodes]


def _describe(candidate: Candidate) -> dict[str, Any]:
    inside = [list(map(_describe, body.candidates)) for body in bodies_of(candidate)]
    return {
        "backend": candidate.backend.name,
        "pattern": candidate.match.pattern,
        "variant": candidate.variant.name,
        "layouts": candidate.layouts,
        "precision": precision_of(candidate),
        **({"rounding": narrow.method} if (narrow := candidate.variant.narrow) else {}),
        "nodes": _names(candidate.group),
        **({"bodies": inside} if inside else {}),
    }


def _supports(catalog: Catalog, broken: set[tuple[str, tuple[int, ...]]]) -> dict[str, list[str]]:
    return {
        node.name: [
            name
            for name, offers in catalog.offers.items()
            if node.index in offers.supported and (name, (node.index,)) not in broken
        ]
        for node in catalog.graph.nodes
    }


def _refusals(catalog: Catalog) -> list[dict[str, Any]]:
    rows = [
        {
            "backend": UNTUNED,
            "pattern": node.op.lower(),
            "nodes": [node.name],
            "reason": node.opaque,
        }
        for node in catalog.graph.nodes
        if node.opaque and node.index not in catalog.offers[UNTUNED].supported
    ]
    return rows + [
        {"backend": name, "pattern": match.pattern, "nodes": _names(match.group), "reason": reason}
        for name, offers in catalog.offers.items()
        for match, reason in (
            *offers.refusals.items(),
            *((m, f"in a narrow format, {why}") for m, why in offers.narrow_refusals.items()),
        )
    ]
