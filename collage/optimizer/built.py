"""What comes of taking one graph through the pipeline, and several such as one module."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collage.backends.api import Engine
from collage.graph import sizes
from collage.graph.model import Model
from collage.graph.work import work_of
from collage.optimizer.frontend.job import Job
from collage.optimizer.placement.levels import Search
from collage.runtime.format.archive import Branch, Choice, Contents
from collage.runtime.program import Program

_WORK_A_BYTE = 8  # about what a core computes while it reads and writes one

Needs = dict[str, Any]


@dataclass(frozen=True)
class Built:
    """One graph as a module that has passed its final check."""

    job: Job
    contents: Contents
    otherwise: "Built | None"
    """Its later branch, for the calls that a guard refuses."""
    interrupted: bool
    repeatable: bool
    """Whether every candidate that has failed would fail again."""
    measured: int
    cached: int
    ms: list[float]
    """For a call at each point, as are the next two."""
    node_ms: list[dict[str, float]]
    """Each group's cost, divided among its nodes."""
    unraced: list[frozenset[str]]
    """The backends that their costs have kept from racing alone."""

    def saved_shares(self, model: Model) -> list[float]:
        """What another graph would save at each point, if each node's time goes with its work."""
        before, after = ({n.name: work_of(n, m) for n in m.nodes} for m in (self.job.model, model))
        shares = []
        for point, times in enumerate(self.node_ms):
            old, new = ({n: sizes.at(w, point) for n, w in own.items()} for own in (before, after))
            total, rate = sum(times.values()), sum(times.values()) / max(sum(old.values()), 1)
            kept = (times[n] * new[n] / max(old[n], 1) if n in old else rate * new[n] for n in new)
            shares.append(1 - sum(kept) / total if total else 0.0)
        return shares


def by_node(search: Search) -> dict[str, float]:
    """By work. An engine's region has many kernels, of which a light one waits on memory."""
    found, specs = dict[str, float](), search.catalog.graph.specs
    for candidate in search.winner.candidates if search.winner else ():
        cost, nodes = search.placer.cost(candidate), candidate.group.nodes
        ms = (cost and cost.ms) or 0.0
        traffic = _WORK_A_BYTE * isinstance(candidate.backend, Engine)
        works = [1 + n.work + traffic * sum(specs[o].nbytes for o in n.outputs) for n in nodes]
        found |= {
            node.name: ms * work / sum(works) for node, work in zip(nodes, works, strict=True)
        }
    return found


def joined(base: Contents, parts: list[tuple[Contents, dict[str, Choice], Needs]]) -> Contents:
    """With the parts' programs as its branches, each for some calls and CPUs, sharing weights."""
    weights, branches = dict(base.weights), list[Branch]()
    for own, when, needs in parts:
        read = dict.fromkeys(name for program in own.every_program for name in program.sources)
        names = {name: _added(weights, name, own.weights[name]) for name in read}
        own = own.with_programs(_renamed(each, names) for each in own.every_program)
        branches += [replace(each, when=when, needs=needs) for each in own.every_branch]
    sized = {spec.name: spec for each in branches[::-1] for spec in each.program.inputs}
    return replace(
        base,
        **vars(branches[0]),
        branches=tuple(branches[1:]),
        declared=tuple(sized.get(spec.name, spec) for spec in base.declared),
        weights=weights,
        objects={symbol: code for own, _, _ in parts for symbol, code in own.objects.items()},
    )


def in_turn(first: Contents, otherwise: Contents) -> Contents:
    """One module, in which the calls that fail a guard of the first go on to the other."""
    needs = all_needs([first.needs, otherwise.needs])
    return joined(first, [(first, {}, needs), (otherwise, {}, needs)])


def _added(weights: dict[str, np.ndarray], name: str, array: np.ndarray) -> str:
    """Its name among the weights, where one that is made for another part may have its own."""
    while (other := weights.setdefault(name, array)) is not array:
        if other.dtype == array.dtype and np.array_equal(other, array):
            break
        name += "_"
    return name


def _renamed(program: object, names: Mapping[str, str]) -> Program:
    assert isinstance(program, Program)
    externals = (replace(e, weights=tuple(names[n] for n in e.weights)) for e in program.externals)
    weights = tuple(replace(weight, source=names[weight.source]) for weight in program.weights)
    return replace(program, weights=weights, externals=tuple(externals))


def all_needs(each: Iterable[Needs]) -> Needs:
    first, *others = each
    flags = {flag for needs in (first, *others) for flag in needs.get("flags", ())}
    return first | {"flags": sorted(flags)} if flags else first
