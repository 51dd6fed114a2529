"""Choosing among the graphs that rewrite rules offer for one model, by placing and racing them."""

import bisect
import contextlib
import fnmatch
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from collage.errors import CheckError, GuardFailed, ModelError, OptionError
from collage.graph import sizes
from collage.graph.model import Model
from collage.graph.work import work_of
from collage.optimizer.accuracy.reference import OnnxRuntimeReference
from collage.optimizer.accuracy.tolerance import at_full_accuracy
from collage.optimizer.built import Built
from collage.optimizer.frontend.job import Job, rewritten
from collage.optimizer.opening import Start
from collage.optimizer.pipeline import Run
from collage.optimizer.placement.replay import FIX
from collage.optimizer.placement.search.evolution import INTERRUPTED
from collage.optimizer.report.read import Replay
from collage.optimizer.rewrites.rule import NoMatch, raced_rules
from collage.optimizer.unread import could_read
from collage.runtime.compare import Tolerance, compare
from collage.runtime.jobs import Trial
from collage.runtime.program import Program
from collage.runtime.sizes import evaluate
from collage.runtime.spec import Arrays
from collage.runtime.timing import turn_seconds
from collage.settings.options import ALL, Options
from collage.workers.progress import Progress

_WORTH_PLACING = 0.03  # of the time
_FAR_LESS = 0.6  # of the work
_CLEAR = 1.5  # a speed-up that, on two calls, needs no more
_MOST_CALLS, _ROUNDS = 4, 9
_INTERRUPTED = "the search was interrupted"

_Offer = Callable[[Job, str], Job]
"""A graph, after the rule of that name."""


@dataclass(frozen=True)
class Considered:
    """One row of the report's `rewrites`."""

    name: str
    used: bool = False
    speedup: float | None = None
    """Over the graph with the rewrites that were used before it."""
    reason: str | None = None
    matched: bool | None = None
    """Whether the model has its pattern at all, if that was looked for."""

    @property
    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Choice:
    best: Built
    considered: list[Considered]
    placed: list[Built]
    """Every graph that was."""
    interrupted: bool
    unread: dict[str, Any] | None = None
    """The report's `could_read`."""

    @property
    def final(self) -> bool:
        """Whether nothing has cut it short."""
        return not self.interrupted and all(each.repeatable for each in self.placed)

    @property
    def report(self) -> dict[str, Any]:
        report, known = self.best.contents.report, [row.as_json for row in self.considered]
        stopped = {"stopped": INTERRUPTED} if self.interrupted else {}
        report = report | ({"could_read": self.unread} if self.unread else {})
        return report | {"rewrites": known, "search": report["search"] | stopped}


def fastest(job: Job, start: Start, options: Options, progress: Progress) -> Choice:
    """Each rule in turn is tried on the best graph so far, so that they add up.

    Where a guarded one is sure to take most calls, little time goes into the graphs before it.
    """
    offer = _offers(options)
    if favourite := _favourite(job, options, offer):
        choice = _in_turn(job, start, options, progress, offer, favourite)
        if choice.interrupted or any(c.used for c in choice.considered if c.name == favourite):
            return choice
    return _in_turn(job, start, options, progress, offer, None)


def _offers(options: Options) -> _Offer:
    made: dict[tuple[int, str], tuple[Job, Job]] = {}

    def offer(job: Job, name: str) -> Job:
        if (id(job), name) not in made:
            made[id(job), name] = job, rewritten(job, raced_rules()[name], options)
        return made[id(job), name][1]

    return offer


def _favourite(job: Job, options: Options, offer: _Offer) -> str | None:
    """The guarded rule, if any, that saves much of the work on the user's most typical call."""

    def work(own: Job) -> float:
        return sum(sizes.at(work_of(node, own.model), 0) for node in own.model.nodes)

    modes = options.rewrite_modes
    for name, rule in raced_rules().items() if job.real else ():
        if rule.worth < 1 and modes.get(name, modes[ALL]) != "off":
            with contextlib.suppress(NotImplementedError, ModelError):
                if (own := offer(job, name)).guarded and work(own) < _FAR_LESS * work(job):
                    return name
    return None


def _in_turn(
    job: Job,
    start: Start,
    options: Options,
    progress: Progress,
    offer: _Offer,
    favourite: str | None,
) -> Choice:
    original, modes = start(job, None, None), options.rewrite_modes
    placed, considered = [best := original.find(sparing=bool(favourite))], list[Considered]()
    interrupted, its_run = best.interrupted, original
    for name, rule in raced_rules().items():
        if (mode := modes.get(name, modes[ALL])) == "off" or interrupted:
            considered.append(Considered(name, reason=_INTERRUPTED if interrupted else "it is off"))
            continue
        try:
            job = offer(best.job, name)
            _check_pins(best.job.model, job.model, options)
            if (
                mode != "on"
                and rule.worth > 1
                and (share := max(best.saved_shares(job.model))) < _WORTH_PLACING
            ):
                raise NotImplementedError(f"it could save only {max(share, 0):.1%} of the time")
            progress.say(f"Trying the rewrite {name}")
            _check_answers(job, original)
            otherwise = (best.otherwise or best) if job.guarded else None
            run = start(job, original, otherwise)
            placed.append(built := run.find(sparing=name < (favourite or "")))
            interrupted, speedup = built.interrupted, _speedup(built, best, original)
        except (NotImplementedError, CheckError, ModelError) as why:
            considered.append(Considered(name, reason=str(why), matched=type(why) is not NoMatch))
        except KeyboardInterrupt:
            considered.append(Considered(name, reason=_INTERRUPTED))
            interrupted = True
        else:
            used = mode == "on" or speedup >= rule.worth
            considered.append(
                Considered(name, used, speedup, None if used else "which is too little", True)
            )
            best, its_run = (built, run) if used else (best, its_run)
    hint = None if interrupted else could_read(best, options)
    if not interrupted:
        try:
            whole = its_run.with_fainter(best)
            placed = [whole if each is best else each for each in placed]
            best, interrupted = whole, whole.interrupted
        except (CheckError, KeyboardInterrupt) as why:
            interrupted = isinstance(why, KeyboardInterrupt)
    return Choice(best, considered, placed, interrupted, hint)


def replayed(job: Job, start: Start, options: Options, replay: Replay) -> Choice:
    """With the rewrites that a report says were used."""
    original, jobs, rules = start(job, None, None), [job], raced_rules()
    for name in replay.rewrites:
        try:
            jobs.append(rewritten(jobs[-1], rules[name], options))
        except (KeyError, NotImplementedError) as reason:
            why = reason if name in rules else "there is none of that name"
            raise OptionError(f"--placement has the rewrite {name}, but {why}. {FIX}") from None

    def run(own: Job, otherwise: Built | None = None) -> Run:
        return original if own is job else start(own, original, otherwise)

    unguarded = [own for own in jobs if not own.guarded][-1]
    placed = [] if unguarded is jobs[-1] else [run(unguarded).find(replay.otherwise)]
    last = run(jobs[-1], *placed)
    placed.append(last.find(replay.groups))
    if replay.otherwise:
        placed[-1] = last.with_fainter(placed[-1], replay.otherwise)
    considered = [
        Considered(name, True, None, "as in --placement", True) for name in replay.rewrites
    ]
    return Choice(placed[-1], considered, placed, any(each.interrupted for each in placed))


def _check_pins(before: Model, after: Model, options: Options) -> None:
    gone = {node.name for node in before.nodes} - {node.name for node in after.nodes}
    if any(glob in gone or fnmatch.filter(gone, glob) for glob in options.pin):
        raise NotImplementedError("it would remove a node that is pinned")


def _check_answers(job: Job, original: Run) -> None:
    """By the reference alone, so that no time goes into a graph that is plainly wrong."""
    if isinstance(original.checks.reference, OnnxRuntimeReference):
        checks = original.checks.calls[:_MOST_CALLS]
        reference = OnnxRuntimeReference(
            at_full_accuracy(job.model) or job.model, original.runner.bench.threads
        )
        answers = reference.attempts([call for call, _, _ in checks], job.model.outputs)
        for got, (_, wanted, tolerance) in zip(answers, checks, strict=True):
            fault = got if isinstance(got, Exception) else compare(got, wanted, tolerance).fault
            if fault and not isinstance(fault, GuardFailed):
                raise NotImplementedError(f"it does not give the model's answers: {fault}")


def _speedup(built: Built, over: Built, original: Run) -> float:
    """In total over some of the user's calls, or else the geometric mean at the measured sizes."""
    real, times = built.job.real, list[tuple[float, ...]]()
    for call in real[:: math.ceil(len(real) / _MOST_CALLS)] if real else built.job.points:
        trials = {at: _trial(each, call, original) for at, each in enumerate((over, built))}
        heats = original.runner.race(trials, _ROUNDS, turn_seconds(over.ms[0]))
        old, new = map({at: o for heat in heats for at, o in heat.items()}.__getitem__, trials)
        if old.guarded or new.guarded:  # it goes on to an earlier graph, so nothing is gained
            times.append((over.ms[0] if old.fault else old.ms,) * 2)
        elif fault := old.fault or new.fault:
            raise NotImplementedError(f"in its race, a module had {fault}")
        else:
            times.append((old.ms, new.ms))
        if real and len(times) > 1 and all(old > _CLEAR * new for old, new in times):
            break
    if all(old == new for old, new in times):
        raise NotImplementedError("its guard refuses the calls that it was raced on")
    if real:
        return sum(old for old, _ in times) / sum(new for _, new in times)
    return statistics.geometric_mean(old / new for old, new in times)


def _trial(built: Built, call: Arrays, original: Run) -> Trial:
    """The program that serves the call. Its answers have been checked already."""
    contents, given = built.contents, original.checks.sizes(call)
    (work,) = evaluate([contents.work], given)
    program = contents.programs[bisect.bisect_right([least for least, _ in contents.others], work)]
    assert isinstance(program, Program)
    weights = {name: contents.weights[name] for name in program.sources}
    return Trial(program, weights, call, {}, Tolerance(0.0), given, work)
