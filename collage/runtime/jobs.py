"""A measuring worker's jobs: the runtime half plus a timer, so what is measured is what ships."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import GuardFailed, first_line, is_shortage, machine_fault
from collage.runtime import profile, timing
from collage.runtime.compare import Tolerance, Verdict, compare
from collage.runtime.context import Context
from collage.runtime.format import archive
from collage.runtime.loading import Held, instantiate
from collage.runtime.module import RuntimeModule
from collage.runtime.program import Program
from collage.runtime.sizes import Sizes
from collage.runtime.spec import Arrays

_FAR_BEHIND = 3.0
_HOPELESS, _LONG_MS = 10.0, 200.0  # times a rival's first call, and what is worth not repeating
_HICCUP_MS = 8.0  # what one call can lose to another process, and so no proof of being slow
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS_EACH = 5, 25, 0.02
_PIECES_ROUNDS = 3  # its calls are long, and the sizes differ little
_STEADY_SECONDS = 0.04


@dataclass(frozen=True)
class Trial:
    """A program, the values that really flow into it, and what must come out."""

    program: Program
    weights: Arrays
    inputs: Arrays
    expected: Arrays
    tolerance: Tolerance
    sizes: Sizes = field(default_factory=dict)
    work: float = 0.0
    """A rough count of its arithmetic, by which to tell a hang."""
    peak_bytes: int = 0
    """Of the values inside it, if that is known."""

    @property
    def value_bytes(self) -> int:
        """About how much working memory it takes."""
        edges = (*self.inputs.values(), *self.expected.values())
        return max(self.peak_bytes, sum(getattr(value, "nbytes", 0) for value in edges))

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())


Check = tuple[Arrays, Arrays, Tolerance]
"""A call's inputs, what must come out, and how nearly."""


@dataclass
class Outcome:
    fault: str | None = None
    wrong: bool = False
    """Whether the fault is wrong values, not a failure to run."""
    errors: dict[str, float] = field(default_factory=dict)
    times_ms: list[float] = field(default_factory=list)
    answers: list[Arrays] = field(default_factory=list)
    first_ms: float = 0.0
    """For the call that was checked, with nothing warm."""
    yardstick_ms: float | None = None
    """Timed just before it, on a CPU."""
    guarded: int = 0
    """How many calls failed a guard. A lone program then has no answer, and so a `fault` too."""

    @property
    def ran(self) -> bool:
        return self.wrong or not self.fault

    @property
    def ms(self) -> float:
        return statistics.median(self.times_ms)

    @property
    def undisturbed_ms(self) -> float:
        """The lower quartile. Other processes only ever add time, and a cost is kept for long."""
        return sorted(self.times_ms)[len(self.times_ms) // 4]


@dataclass(frozen=True)
class Bench:
    """The device and thread count that jobs run with. Each method is a job."""

    target: str
    threads: int

    def check(self, trials: list[Trial]) -> list[Outcome]:
        return [self._start(trial)[0] for trial in trials]

    def first_fault(self, trial: Trial, checks: Mapping[str, Check]) -> str | None:
        """Run a trial's program on other calls, each named by its kind of values.

        To fail a guard or raise an error is not to give a wrong answer, so that is no fault here.
        """
        instance = self._load(trial)
        for kind, (inputs, expected, tolerance) in checks.items():
            try:
                outputs = instance.run(inputs, trial.sizes)
            except Exception as error:
                if is_shortage(error) or machine_fault(error):
                    raise
                continue
            if fault := compare(outputs, expected, tolerance).fault:
                return f"{fault}, when it is given {kind}"
        return None

    def measure(self, trials: list[Trial], cold: bool) -> list[Outcome]:
        """Check rivals for one piece of a model, then time them in turns."""
        started = [self._start(trial) for trial in trials]
        running = {index: instance for index, (_, instance) in enumerate(started) if instance}
        soonest = min((started[index][0].first_ms for index in running), default=0.0)
        for index, (outcome, _) in enumerate(started):
            if index in running and outcome.first_ms > _HOPELESS * soonest + _LONG_MS:
                outcome.times_ms = [outcome.first_ms]
                del running[index]
        quick: set[int] = set()

        def turn(index: int) -> float:
            if index in quick:
                running[index].time(False)  # a rival has pushed its buffers out of cache
            return running[index].time(cold) * 1e3

        def close(times: dict[int, list[float]]) -> list[int]:
            leader = min(times.values(), key=min)
            early = len(leader) < _MIN_ROUNDS and sum(leader[1:]) < _LONG_MS
            limit = _FAR_BEHIND * min(leader) + _HICCUP_MS * early
            left = [index for index in times if min(times[index]) < limit]
            quick.clear()
            quick.update(i for i in left if len(left) > 1 and statistics.median(times[i]) < 2)
            return left if early or time.perf_counter() - begin < _SECONDS_EACH * len(left) else []

        timing.settle()
        yardstick = timing.yardstick() if self.target == "cpu" else None
        for outcome, _ in started:
            outcome.yardstick_ms = yardstick
        begin = time.perf_counter()
        turns = {index: functools.partial(turn, index) for index in running}
        for index, times in timing.take_turns(turns, _MAX_ROUNDS, close).items():
            started[index][0].times_ms = times
        return [outcome for outcome, _ in started]

    def race(self, trials: list[Trial], rounds: int, seconds: float) -> list[Outcome]:
        """Check whole models, then race those that are right."""
        held: Held = {}
        started = [self._start(trial, held) for trial in trials]
        calls: list[Callable[[], Any]] = [
            functools.partial(instance.run, trial.inputs, trial.sizes)
            for trial, (_, instance) in zip(trials, started, strict=True)
            if instance
        ]
        times = iter(timing.race(calls, rounds, seconds) if calls else ())
        for outcome, instance in started:
            if instance:
                outcome.times_ms = next(times)
        return [outcome for outcome, _ in started]

    def profile(
        self, trials: list[Trial], counts: list[list[int]], seconds: float
    ) -> list[list[float]]:
        """The milliseconds of each whole model's steps, which make so many calls each."""
        held: Held = {}
        instances = [self._load(trial, held) for trial in trials]
        for trial, instance in zip(trials, instances, strict=True):
            instance.run(trial.inputs, trial.sizes)
        timings = profile.in_turns(list(zip(instances, counts, strict=True)), seconds)
        return [np.median(each.ms, axis=0).tolist() for each in timings]

    def steady(self, trials: list[Trial]) -> list[float]:
        """Milliseconds for each program when it is called over and over, with no other between."""
        times = []
        for trial in trials:
            instance = instantiate(trial.program, trial.weights, self.target, self.threads)
            timing.settle()
            call = functools.partial(instance.run, trial.inputs)
            times.append(statistics.median(timing.sample(call, _STEADY_SECONDS)))
        return times

    def evaluate(self, program: Program, weights: Arrays, inputs: Arrays, sizes: Sizes) -> Arrays:
        program = program.replaying(program.replays)
        return instantiate(program, weights, self.target, self.threads).run(inputs, sizes)

    def answers(
        self,
        program: Program,
        weights: Arrays,
        calls: list[tuple[Arrays, Sizes]],
        refusable: bool = False,
    ) -> list[Arrays]:
        """If they are `refusable`, a call that fails a guard has an empty answer."""
        if program.replays:  # only a first call draws the reference's numbers
            return [self.evaluate(program, weights, *call) for call in calls]
        instance = instantiate(program, weights, self.target, self.threads)
        answers: list[Arrays] = [{} for _ in calls]
        for at, call in enumerate(calls):
            with contextlib.suppress(*[GuardFailed] * refusable):
                answers[at] = instance.run(*call)
        return answers

    def verify(
        self,
        path: Path,
        checks: list[Check],
        replays: list[Mapping[str, bytes]],
        seconds: float,
        kept: int = 0,
    ) -> Outcome:
        """Load a saved module as a user would, check it on each sample, and time it.

        The outcome has its answers for the last `kept` samples.
        """
        contents, outcome = archive.read(path), Outcome()
        pairs = zip(contents.every_program, replays, strict=True)
        replaying = contents.with_programs(program.replaying(own) for program, own in pairs)
        module = RuntimeModule(replaying, self.threads)
        for number, (inputs, expected, tolerance) in enumerate(checks):
            if number and any(replays):  # only a first call draws the reference's numbers
                module = RuntimeModule(replaying, self.threads)
            before = module.stats["guarded_calls"]
            _record(outcome, compare(answers := module.run(inputs), expected, tolerance))
            outcome.guarded += module.stats["guarded_calls"] - before
            if number >= len(checks) - kept:
                outcome.answers.append(answers)
            if module.stats["fallback_calls"]:
                outcome.fault = "a call within its ranges that its kernels could not take"
        if not outcome.fault:
            timing.settle()
            outcome.times_ms = timing.sample(lambda: module.run(checks[0][0]), seconds, least=5)
        return outcome

    def _load(self, trial: Trial, held: Held | None = None) -> Context:
        """Trials of one model can share the weights that are `held`, packed."""
        program = trial.program.replaying(trial.program.replays)
        return instantiate(program, trial.weights, self.target, self.threads, held)

    def _start(self, trial: Trial, held: Held | None = None) -> tuple[Outcome, Context | None]:
        outcome = Outcome()
        try:
            instance = self._load(trial, held)
            start = time.perf_counter()
            outputs = instance.run(trial.inputs, trial.sizes)
            outcome.first_ms = (time.perf_counter() - start) * 1e3
            _record(outcome, compare(outputs, trial.expected, trial.tolerance))
        except GuardFailed:
            return Outcome("its guard failed on these values", guarded=1), None
        except Exception as error:
            if is_shortage(error) or machine_fault(error):
                raise  # to be tried alone in a new worker, or else to end the run
            return Outcome(f"failed to run: {first_line(error)}"), None
        return outcome, None if outcome.fault else instance


def race_pieces(contents: archive.Contents, call: Arrays, limits: list[int]) -> list[float]:
    """A worker's job: the milliseconds of a call, with pieces of each of those sizes."""
    module = RuntimeModule(contents, contents.threads)

    def run(elements: int) -> None:
        module._cut_at(elements)
        module.run(call)

    rounds = timing.race([functools.partial(run, each) for each in limits], _PIECES_ROUNDS, 0.0)
    return list(map(statistics.median, rounds))


def _record(outcome: Outcome, verdict: Verdict) -> None:
    for name, error in verdict.errors.items():
        outcome.errors[name] = max(error, outcome.errors.get(name, 0.0))
    if verdict.fault:
        outcome.fault, outcome.wrong = verdict.fault, True
