"""Building the placement that a report gives."""

from collections.abc import Sequence
from typing import Any

from collage.backends.api import Calibration, Match, Narrow
from collage.errors import OptionError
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
    named = sorted(name for group in groups for name in group["nodes"])
    if named != sorted(by_name):
        odd = sorted(set(named) ^ set(by_name)) or ["a node that it has twice"]
        raise OptionError(f"--placement and the model differ, first in {odd[0]!r}. {FIX}")
    found = []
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
