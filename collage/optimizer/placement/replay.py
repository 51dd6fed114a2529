"""Building the placement that a report gives."""

from collections.abc import Sequence
from typing import Any

from collage.backends.api import Calibration, Match, Narrow
from collage.backends.registry import UNTUNED
from collage.errors import OptionError
from collage.graph.model import Model
from collage.graph.operators import record
from collage.optimizer.candidates.catalog import Catalog
from collage.optimizer.candidates.offers import ONE_THREAD, Candidate, Offers
from collage.optimizer.placement.placer import Placement, Placer
from collage.optimizer.placement.search.problem import NoCoverError

FIX = "Give a report made for this model, sizes and backends, or drop --placement."


def candidates(
    catalog: Catalog, groups: list[dict[str, Any]], calibration: Calibration | None
) -> list[Candidate]:
    """Each group's own variant or, where this machine has none of that name, all of them."""
    by_name = {node.name: node.index for node in catalog.graph.nodes}
    groups = _still_fitting(catalog.graph.model, groups)
    left = {by_name[name] for name in by_name.keys() - {n for g in groups for n in g["nodes"]}}
    found = [
        candidate
        for name, offers in catalog.offers.items()
        for match in (offers.cover(left & catalog.allowed(name)) if left else ())
        for candidate in offers.candidates(match)
    ]
    untuned = catalog.offers[UNTUNED]
    found += [
        c for at in left for match in untuned.exactly((at,)) for c in untuned.candidates(match)
    ]
    found = list(dict.fromkeys(found))
    for group in groups:
        name, indices = group["backend"], tuple(sorted(by_name[node] for node in group["nodes"]))
        if name not in catalog.offers:
            raise OptionError(f"--placement uses {name}, which is not taking part. {FIX}")
        offers = catalog.offers[name]
        matches = offers.exactly(indices) if indices else []
        if "rounding" in group:
            offers.cover(set(indices))
            matches += [match for match in offers.only_narrow() if match.group.indices == indices]
        if not matches:
            raise OptionError(f"--placement puts {group['nodes']} on {name}, which refuses. {FIX}")
        if "rounding" in group:
            offered = _narrow(offers, matches, group, calibration)
        else:
            offered = [c for match in matches for c in offers.candidates(match)]
        if str(group.get("variant")).endswith(ONE_THREAD):
            offered = [candidate.on_one_thread() for candidate in offered]
        wanted = [group.get(key) for key in ("pattern", "variant", "layouts")]
        found += [
            c for c in offered if [c.match.pattern, c.variant.name, c.layouts] == wanted
        ] or offered
    catalog.candidates += found
    return found


def _still_fitting(model: Model, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Less those in a fused operator that the report's release spelled in other nodes."""
    fused = {node.name for node in (model.general or model).nodes if record(node).spelling}

    def owner(name: str) -> str:
        return name if name in fused else name.rpartition("/")[0]

    named = [name for group in groups for name in group["nodes"]]
    odd = sorted(set(named) ^ {node.name for node in model.nodes})
    wrong = [name for name in odd if owner(name) not in fused]
    if wrong or len(set(named)) < len(named):
        first = wrong[0] if wrong else "a node that it has twice"
        raise OptionError(f"--placement and the model differ, first in {first!r}. {FIX}")
    respelled = set(map(owner, odd))
    return [group for group in groups if respelled.isdisjoint(map(owner, group["nodes"]))]


def _narrow(
    offers: Offers, matches: list[Match], group: dict[str, Any], calibration: Calibration | None
) -> list[Candidate]:
    what = f"--placement has {group['nodes'][0]!r} in {group.get('precision')}"
    if calibration is None:
        raise OptionError(f"{what}, which needs a budget. Add --max-error and --inputs.")
    found = [
        candidate
        for match in matches
        for candidate in offers.narrow(match, calibration)
        if candidate.variant.narrow == Narrow(group.get("precision", ""), group["rounding"])
    ]
    if not found:
        raise OptionError(f"{what}, which {offers.backend.name} does not offer here. {FIX}")
    return found


def place(placer: Placer, offered: Sequence[Candidate]) -> Placement:
    try:
        return placer.solve(offered)
    except NoCoverError as stuck:
        if placer.excuse(offered, stuck.node):
            return place(placer, offered)
        costs = (placer.cost(c) for c in offered if stuck.node in c.group.members)
        why = next((cost.fault for cost in costs if cost and cost.fault), "its groups form a cycle")
        raise OptionError(
            f"--placement cannot be built at node {placer.graph.nodes[stuck.node].name!r}: {why}. "
            "Drop the flag to search again."
        ) from None
