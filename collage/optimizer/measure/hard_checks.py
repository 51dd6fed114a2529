"""Checking candidates on hard values, which the data that they were measured on seldom has."""

import functools
import importlib.util
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from collage.backends.api import fingerprint
from collage.cache import Cost, digest
from collage.graph.group import Group
from collage.graph.sizes import at
from collage.optimizer.accuracy import exactness, hard_values
from collage.optimizer.candidates.offers import Candidate
from collage.optimizer.measure.isolation import TrialRunner, timeout
from collage.optimizer.measure.stored_costs import StoredCosts
from collage.optimizer.measure.trials import TrialMaker, in_forms
from collage.runtime import host
from collage.runtime.compare import Tolerance
from collage.runtime.jobs import Check
from collage.runtime.spec import Arrays
from collage.workers import forked
from collage.workers.process import WorkerError

_SECONDS = 600.0
"""For the reference, on one group."""
_ELEMENTS_KEPT = 1 << 26
_LARGE = 1 << 24
"""Elements at a group's edges, beyond which it gets one kind of hard values at a time."""
_PASSED = Cost(0.0)


class HardChecker:
    """It is asked only about candidates that a placement would use. Its verdicts are cached."""

    def __init__(
        self,
        sample: Arrays,
        tolerance: Tolerance,
        maker: TrialMaker,
        runner: TrialRunner,
        stored: StoredCosts,
    ) -> None:
        self._sample, self._maker, self._runner, self._stored = sample, maker, runner, stored
        generator = fingerprint(Path(hard_values.__file__), Path(exactness.__file__))
        answered = importlib.util.find_spec("onnxruntime") is not None  # or there are no hard calls
        method = digest(generator, answered, repr(tolerance))
        self._situation = functools.cache(functools.partial(_situation, method))
        self._verdicts: dict[object, Cost] = {}
        self._excused: dict[object, str] = {}
        self._values: Arrays = {}
        self._calls: dict[Group, dict[str, Check]] = {}
        """Kept for other backends' candidates, while there is room."""
        self._room = _ELEMENTS_KEPT

    def fault(self, candidate: Candidate) -> str | None:
        """Why it may not be used, if it has been checked and has failed."""
        return self._verdicts.get(self._key(candidate), _PASSED).fault

    def needs_finite(self, candidate: Candidate) -> bool:
        """Whether it has failed only on NaN or infinities, which are tried last."""
        return (self.fault(candidate) or "").endswith((hard_values.INFINITIES, hard_values.NAN))

    def excuse(self, candidate: Candidate) -> None:
        """Let one that has failed be used after all, and those that are equal to it."""
        if fault := self.fault(candidate):
            self._excused[key := self._key(candidate)] = fault
            self._verdicts[key] = _PASSED

    def excused(self, candidate: Candidate) -> str | None:
        """The fault that it has been excused, if any."""
        return self._excused.get(self._key(candidate))

    def check(self, candidates: Iterable[Candidate], likely: Iterable[Candidate] = ()) -> None:
        """`likely` may be asked about later. One run of the reference then serves for them too."""
        due: dict[Group, list[Candidate]] = defaultdict(list)
        for key, candidate in {self._key(c): c for c in candidates}.items():
            if key in self._verdicts:
                continue
            if verdict := self._stored.get(candidate, self._situation(candidate.group)):
                self._verdicts[key] = verdict
            else:
                due[candidate.group].append(candidate)
        if not due:
            return
        together = [candidate for rivals in due.values() for candidate in rivals]
        self._fetch(together, likely)
        large = [group for group in due if _elements(group) > _LARGE]
        parts = itertools.chain(
            self._calls_of([group for group in due if group not in large]),
            *(self._calls_of([g], [kind]) for g in large for kind in hard_values.KINDS),
        )
        verdicts, unanswered = dict.fromkeys(together, _PASSED), set[Group]()
        for group, calls in parts:
            unanswered |= {group} if calls is None else set()
            for candidate in due[group]:
                if calls and not verdicts[candidate].fault:
                    verdicts[candidate] = self._judge(candidate, calls, together)
            del calls  # before the next are made
        for candidate, verdict in verdicts.items():
            self._verdicts[self._key(candidate)] = verdict
            if candidate.group not in unanswered:
                self._stored.put(candidate, verdict, self._situation(candidate.group))

    def _calls_of(
        self, groups: list[Group], kinds: Sequence[str] = hard_values.KINDS
    ) -> Iterator[tuple[Group, dict[str, Check] | None]]:
        """Made in a forked process, since the reference itself may crash on such values."""
        yield from ((group, self._calls[group]) for group in groups if group in self._calls)
        new = [group for group in groups if group not in self._calls]
        jobs = [functools.partial(self._make_calls, group, kinds) for group in new]
        for index, calls in forked.run(jobs, min(host.cores(), 2), _SECONDS):
            if isinstance(calls, WorkerError):
                warnings.warn(
                    f"The group at {new[index].nodes[0].name!r} was not checked on hard values, "
                    f"since the reference gave no answers for them ({calls}).",
                    stacklevel=2,
                )
                yield new[index], None
                continue
            size = len(calls) * _elements(new[index])
            if kinds == hard_values.KINDS and size <= self._room:
                self._calls[new[index]], self._room = calls, self._room - size
            yield new[index], calls

    def _key(self, candidate: Candidate) -> object:
        return candidate.identity, self._situation(candidate.group)

    def _fetch(self, due: list[Candidate], likely: Iterable[Candidate]) -> None:
        """Have the real values at these candidates' edges, which the hard ones are made from."""
        if self._maker.serves(self._values, due):
            return
        wanted, room = list(due), _ELEMENTS_KEPT
        for group, candidate in {c.group: c for c in likely}.items():
            if (room := room - _elements(group)) < 0:
                break
            wanted.append(candidate)
        self._values = {}
        self._values = self._maker.busy_values(self._sample, wanted)

    def _make_calls(self, group: Group, kinds: Sequence[str]) -> dict[str, Check]:
        call, sizes = self._maker.real_call(group, self._values)
        return hard_values.hard_checks(group, *call, sizes, self._runner.bench.threads, kinds)

    def _judge(
        self, candidate: Candidate, calls: Mapping[str, Check], together: list[Candidate]
    ) -> Cost:
        """Those that are checked `together` share a library, which is linked once."""
        trial = self._maker.without_data(candidate, self._values, together)
        checks = {
            kind: in_forms(candidate, call)
            for kind, call in calls.items()
            if self._maker.may_reach(candidate, call[0])
        }
        job, patience = self._runner.bench.first_fault, timeout([trial], len(checks))
        fault = self._runner.call(job, trial, checks, timeout=patience)
        if isinstance(fault, WorkerError):
            fault = f"on hard values, it {fault}"
        return Cost(fault=fault) if fault else _PASSED


def _elements(group: Group) -> int:
    specs = (group.graph.specs[name] for name in (*group.inputs, *group.outputs))
    return sum(at(math.prod(spec.dims), 0) for spec in specs if not spec.opaque)


def _situation(method: str, group: Group) -> str:
    """Equal for groups that are alike in what can arrive and in what the model can observe."""
    feeds = exactness.feeds(group)
    arriving = [repr(feeds.get(name)) for name in group.inputs]
    return digest(method, arriving, group.keeps_nan)
