"""The error that each narrow candidate adds at the model's outputs.

A site is a place that rounds: one node, where a backend says how it rounds, or else a whole group.
Its sensitivity is how far the outputs move for each unit by which its own result is off. That is
measured once, with one real rounding. Any other rounding there costs only its local error.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from collage.graph.form import restored
from collage.graph.graph import Graph
from collage.graph.group import Group
from collage.graph.sizes import at
from collage.optimizer.accuracy.emulation import emulated_node
from collage.optimizer.accuracy.propagation import output_errors
from collage.optimizer.accuracy.reference import Reference
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.candidates.roundings import Rounding, roundings
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.optimizer.measure.stored_errors import StoredErrors
from collage.optimizer.measure.trials import TrialMaker, in_forms
from collage.runtime.spec import Arrays
from collage.workers.process import WorkerError
from collage.workers.progress import Progress

_LEAST_CALLS, _MOST_CALLS, _WORK = 2, 8, 2e11
"""As many calls as keep the arithmetic within that much, between these two counts."""
_ELEMENTS_AT_ONCE = 1 << 26
_NEVER_FITS = 1e6


class LayerErrors:
    def __init__(
        self,
        graph: Graph,
        calls: Sequence[Arrays],
        reference: Reference,
        maker: TrialMaker,
        runner: TrialRunner,
        stored: StoredErrors,
        progress: Progress,
    ) -> None:
        self._graph, self._calls, self._reference = graph, calls, reference
        self._maker, self._runner, self._stored, self._progress = maker, runner, stored, progress
        self._local: dict[Rounding, float] = {}
        self._sensitivity: dict[tuple[int, ...], float] = {}

    def error(self, candidate: Candidate) -> float | None:
        """None if it has not been measured."""
        own = roundings([candidate])
        if not all(each in self._local for each in own):
            return None
        return math.hypot(*(self._local[r] * self._sensitivity[r.site] for r in own))

    def measure(self, candidates: Sequence[Candidate]) -> None:
        due: dict[tuple[int, ...], dict[Rounding, Candidate]] = defaultdict(dict)
        for candidate in candidates:
            for rounding in roundings([candidate]):
                if not self._recall(rounding):
                    due[rounding.site].setdefault(rounding, candidate)
        if not due:
            return
        work = sum(node.work for node in self._graph.nodes) * len(due)
        calls = self._calls[: min(max(int(_WORK / max(work, 1)), _LEAST_CALLS), _MOST_CALLS)]
        batches = list(self._batches(sorted(due)))
        with self._progress.task("Measuring errors", len(calls) * len(due)) as advance:
            for sites in batches:
                rivals = {site: due[site] for site in sites}
                local: dict[Rounding, float] = defaultdict(float)
                probes: dict[tuple[int, ...], Rounding] = {}
                moved: dict[tuple[int, ...], float] = defaultdict(float)
                for call in calls:
                    for site, error in self._on_call(call, rivals, local, probes).items():
                        moved[site] += min(error, _NEVER_FITS) ** 2 / len(calls)
                    advance(len(sites))
                self._record({r: total / len(calls) for r, total in local.items()}, probes, moved)

    def _on_call(
        self,
        call: Arrays,
        rivals: dict[tuple[int, ...], dict[Rounding, Candidate]],
        local: dict[Rounding, float],
        probes: dict[tuple[int, ...], Rounding],
    ) -> dict[tuple[int, ...], float]:
        """Add to each rounding's squared `local` error. Gives the outputs' error for each probe.

        A site's probe is its coarsest rounding, which stands out best from float32's own noise.
        """
        graph, groups = self._graph, {site: Group(self._graph, site) for site in rivals}
        names = [name for group in groups.values() for name in (*group.inputs, *group.outputs)]
        values = self._reference.values(call, [*names, *(s.anchor for s in graph.model.symbols)])
        disturbances = {}
        for site, group in groups.items():
            results = {r: self._rounded(r, c, values) for r, c in rivals[site].items()}
            squares = {r: _squared(result, values, group.outputs) for r, result in results.items()}
            for rounding, square in squares.items():
                local[rounding] += square
            sound = [rounding for rounding, square in squares.items() if square < math.inf]
            if site not in self._sensitivity and sound:
                probe = probes.setdefault(site, max(sound, key=squares.__getitem__))
                disturbances[site] = results[probe]
        del values
        threads = self._runner.bench.threads
        return output_errors(graph, call, disturbances, threads) if disturbances else {}

    def _rounded(self, rounding: Rounding, candidate: Candidate, values: Arrays) -> Arrays:
        """The site's outputs from exact inputs, or nothing if the candidate fails on them."""
        graph, threads = self._graph, self._runner.bench.threads
        if emulation := rounding.narrow.emulations.get(rounding.site[0]):
            node = graph.nodes[rounding.site[0]]
            return {node.outputs[0]: emulated_node(graph, node, emulation, values, threads)}
        trial = self._maker.without_data(candidate, values)
        inputs, _, _ = in_forms(candidate, (values, {}, trial.tolerance))
        job = self._runner.bench.evaluate, trial.program, trial.weights, inputs, trial.sizes
        outputs = self._runner.call(*job, timeout=timeout([trial]))
        if isinstance(outputs, WorkerError):
            return {}
        return {name: restored(outputs[name], form) for name, form in candidate.outputs}

    def _batches(self, sites: Sequence[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        """Runs of sites whose values, and the disturbances in flight, fit in memory together."""
        specs = self._graph.specs

        def size(name: str) -> int:
            dims = () if specs[name].opaque else specs[name].dims
            return int(at(math.prod(dims), 0))

        batch: list[tuple[int, ...]] = []
        elements = 0
        for site in sites:
            group = Group(self._graph, site)
            elements += sum(map(size, group.inputs)) + 3 * sum(map(size, group.outputs))
            batch.append(site)
            if elements > _ELEMENTS_AT_ONCE:
                yield batch
                batch, elements = [], 0
        if batch:
            yield batch

    def _recall(self, rounding: Rounding) -> bool:
        """Whether its error is known, from this run or from the cache."""
        if rounding not in self._local:
            site = rounding.site
            if site not in self._sensitivity and (found := self._stored.get(site)) is not None:
                self._sensitivity[site] = found
            if (
                site in self._sensitivity
                and (found := self._stored.get(self._stored.key(rounding))) is not None
            ):
                self._local[rounding] = found
        return rounding in self._local

    def _record(
        self,
        squares: dict[Rounding, float],
        probes: dict[tuple[int, ...], Rounding],
        moved: dict[tuple[int, ...], float],
    ) -> None:
        for site, probe in probes.items():
            if 0 < squares[probe] < math.inf:
                self._sensitivity[site] = math.sqrt(moved[site] / squares[probe])
                self._stored.put(self._sensitivity[site], site)
        for rounding, square in squares.items():
            known = rounding.site in self._sensitivity
            if square == 0 or (known and square < math.inf):
                self._sensitivity.setdefault(rounding.site, 0.0)
                self._local[rounding] = math.sqrt(square)
                self._stored.put(self._local[rounding], self._stored.key(rounding))


def _squared(result: Arrays, exact: Arrays, names: Sequence[str]) -> float:
    """The squared distance. It is infinite for a result that is missing, or no longer finite."""
    total = 0.0
    for name in names:
        if name not in result or np.shape(result[name]) != np.shape(exact[name]):
            return math.inf
        with np.errstate(all="ignore"):
            same = result[name] == exact[name]
            difference = np.where(same, 0, np.subtract(result[name], exact[name], dtype=float))
            total += float(np.square(difference).sum())
    return total if math.isfinite(total) else math.inf
