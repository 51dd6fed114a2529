"""Place random graphs at random across the installed CPU backends, and compare with ONNX Runtime.

    python -m scripts.conformance.random_placements logs/random.jsonl [--graphs 1000]
        [--seconds 300] [--again]

A graph fails if its values differ, or if any candidate was built and then rejected, since the
search would hide a wrong kernel by going round it. A later run goes on from the same file.
"""

import argparse
import functools
import sys
from collections import Counter
from typing import Any

import networkx as nx
import numpy as np
import onnx

import collage
from collage.backends.registry import BUILT_IN, survey
from collage.optimizer.report.data import FORMAT
from scripts.conformance.random_graphs import Draft
from scripts.conformance.random_steps import grow
from scripts.conformance.verdicts import Log, add_arguments

_TOLERANCE = 1e-4
_PINNED = 4  # one graph in this many


def check(seed: int, **options: Any) -> list[dict[str, Any]]:
    """The groups that the graph of this seed was run in. Raises if anything is wrong."""
    draft = grow(seed)
    model = draft.model()
    feed = draft.feed(model)
    options = {"target": "cpu", "threads": 1, "search": "op", "inputs": feed, **options}
    options.setdefault("backends", _backends())
    listing = collage.optimize(model, dry_run=True, **options)
    if seed % _PINNED:
        groups = _draw_groups(draft, model, listing)
        wanted = {node: group["backend"] for group in groups for node in group["nodes"]}
        options["placement"] = {"format": FORMAT, "groups": groups}
    else:
        wanted = options["pin"] = _draw_pins(draft, listing["supports"])
    module = collage.optimize(model, **options)
    if built := [row for row in module.report["rejected"] if "variant" in row]:
        raise AssertionError(f"a candidate was rejected: {built[0]}")
    placed: list[dict[str, Any]] = module.report["groups"]
    np.testing.assert_equal({n: g["backend"] for g in placed for n in g["nodes"]}, wanted)
    got = module.run(feed)
    for name, want in draft.evaluate(model).items():
        limit = _TOLERANCE * np.abs(want).max()
        np.testing.assert_allclose(got[name], want, 0, limit, err_msg=name, strict=True)
    return placed


@functools.cache
def _backends() -> list[Any]:
    """Those that are installed, less `tvm-tuned`, which takes minutes to tune one graph."""
    usable = [row["name"] for row in survey() if row["usable"] and "cpu" in row["targets"]]
    return [BUILT_IN[name].load() for name in usable if name in BUILT_IN.keys() - {"tvm-tuned"}]


def _draw_pins(draft: Draft, supports: dict[str, list[str]]) -> dict[str, str]:
    """Half of the nodes stay with the one before, so that groups are fused too."""
    pins: dict[str, str] = {}
    last = ""
    for node, able in supports.items():
        last = pins[node] = (
            last if last in able and draft.chance(0.5) else _draw_backend(draft, able)
        )
    return pins


def _draw_backend(draft: Draft, able: Any) -> str:
    """Those that take few kinds of node are preferred where they can be had."""
    names = sorted(set(able))
    return draft.one_of(names + 2 * [n for n in names if n != "tvm" and not BUILT_IN[n].engine])


def _draw_groups(
    draft: Draft, model: onnx.ModelProto, listing: dict[str, Any]
) -> list[dict[str, Any]]:
    """For each node in a random order, a listed candidate that holds it, or else it alone."""
    supports, edges = listing["supports"], _edges(model, listing["supports"])
    groups: list[dict[str, Any]] = []
    free = set(supports)

    def is_legal(candidate: dict[str, Any]) -> bool:
        if not free.issuperset(candidate["nodes"]) or len(candidate["nodes"]) == len(supports) > 3:
            return False
        first = {node: g["nodes"][0] for g in (*groups, candidate) for node in g["nodes"]}
        merged = ((first.get(a, a), first.get(b, b)) for a, b in edges)
        return bool(nx.is_directed_acyclic_graph(nx.DiGraph([e for e in merged if e[0] != e[1]])))

    for node in map(str, draft.rng.permutation(list(supports))):
        if node not in free:
            continue
        listed = [c for c in listing["candidates"] if node in c["nodes"] and is_legal(c)]
        backend = _draw_backend(draft, [*supports[node], *(c["backend"] for c in listed)])
        own = [candidate for candidate in listed if candidate["backend"] == backend]
        groups.append(draft.one_of(own) if own else {"backend": backend, "nodes": [node]})
        free.difference_update(groups[-1]["nodes"])
    return groups


def _edges(model: onnx.ModelProto, kept: Any) -> set[tuple[str, str]]:
    """Between the nodes that cleaning has kept, through any that it has folded away."""
    sources: dict[str, set[str]] = {}
    edges: set[tuple[str, str]] = set()
    for node in model.graph.node:
        before = {source for name in node.input for source in sources.get(name, ())}
        if node.name in kept:
            edges.update((source, node.name) for source in before)
        sources |= dict.fromkeys(node.output, {node.name} if node.name in kept else before)
    return edges


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--graphs", type=int, default=1000, help="run the seeds below this")
    parser.add_argument("--first", type=int, default=0, help="and from this one")
    parser.add_argument("--again", action="store_true", help="rerun those that failed")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    log = Log(arguments.log, "random placements", arguments.seconds)

    def judge(seed: int) -> dict[str, Any]:
        groups = check(seed, cache_dir=arguments.cache_dir, threads=arguments.threads)
        return {"groups": [[group["backend"], len(group["nodes"])] for group in groups]}

    names = {f"seed {seed}": seed for seed in range(arguments.first, arguments.graphs)}
    passed = log.run_all(names, judge, arguments.again)
    groups = [group for row in passed.values() for group in row["groups"]]
    for backend, count in Counter(name for name, _ in groups).most_common():
        fused = sum(name == backend and size > 1 for name, size in groups)
        print(f"{backend:12} {count:5} groups, {fused:4} of several nodes")
    return int(len(passed) < len(names))


if __name__ == "__main__":
    sys.exit(main())
