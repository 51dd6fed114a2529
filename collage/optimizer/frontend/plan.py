"""What there is to optimize: one job, or one for each level of CPU and each branch."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from collage.errors import OptionError, UsageError
from collage.graph.model import Model
from collage.optimizer.frontend import branches, buffers, reading, state
from collage.optimizer.frontend.branches import Case
from collage.optimizer.frontend.job import Job, is_relax, prepare
from collage.optimizer.frontend.load import Source, load
from collage.optimizer.frontend.samples import read_marked
from collage.optimizer.frontend.shapes.inputs import by_name
from collage.optimizer.frontend.traffic import Stratum, strata
from collage.optimizer.rewrites.clean import clean
from collage.optimizer.rewrites.rule import PIECES, raced_rules
from collage.runtime.spec import Arrays
from collage.settings.options import ALL, NATIVE, Options
from collage.settings.reads import Read


@dataclass(frozen=True)
class Part:
    job: Job
    options: Options
    case: Case | None = None
    label: str = ""
    """What tells it from the plan's other parts."""


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    fixed: Arrays = field(default_factory=dict)
    """The inputs that `--fix` has made constants."""
    whole: Model | None = None
    """The model with its branches, if a part has only one of them."""
    remarks: list[str] = field(default_factory=list)
    """Notes that are of no one part."""
    source: Source | None = None
    """The model as the user gave it."""
    traffic: list[Stratum] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        own = (note for part in self.parts for note in part.job.notes)
        return list(dict.fromkeys([*self.remarks, *own]))


def planned(source: Source, options: Options, target: Callable[[], str]) -> Plan:
    if unknown := options.rewrite_modes.keys() - {ALL, *(known := [*raced_rules(), PIECES])}:
        raise OptionError(f"--rewrites names {min(unknown)!r}. Choose from: {', '.join(known)}.")
    plan, levels = _for_one_cpu(source, options, target), options.levels
    parts = [
        replace(
            part,
            options=replace(
                part.options, cpu=level, time_budget=part.options.time_budget / len(levels)
            ),
            label=", ".join(
                filter(None, [f"cpu={level or NATIVE}" * (len(levels) > 1), str(part.case or "")])
            ),
        )
        for level in levels
        for part in plan.parts
    ]
    return replace(plan, parts=parts, source=source)


def _for_one_cpu(source: Source, options: Options, target: Callable[[], str]) -> Plan:
    if is_relax(source) or options.function:
        if options.fix or options.state:
            raise OptionError("fix= and state= are for ONNX models. Drop them.")
        return Plan([Part(prepare(source, options, target), options)])
    model, fixed = branches.fixed(
        source if isinstance(source, Model) else load(source), options.fix
    )
    marked = list(read_marked(options.inputs, model))
    given = [by_name(call, model, "inputs=", "inputs={NAME: array}") for call, _ in marked]
    sent = [call | fixed for call, (_, usual) in zip(given, marked, strict=True) if usual]
    given = [{name: call[name] for name in call if name not in fixed} for call in given]
    model = replace(model, state=state.pairs(model, options.state), types=dict(model.types))
    options, given = buffers.as_growing(model, options, given)
    options, notes = state.with_masks(model, replace(options, inputs=tuple(given)), given)
    if not (cases := [] if model.overridable else branches.cases(model, given)):
        return Plan(
            [Part(prepare(model, options, target), options)],
            fixed,
            None,
            notes,
            None,
            strata(sent, []),
        )
    parts, faults = [], {}
    for case in cases:
        try:
            alone, own = branches.specialized(model, case, options, given)
            parts.append(Part(prepare(alone, own, target), own, case))
        except UsageError as fault:
            faults[str(case)] = fault
    if not parts:
        raise next(iter(faults.values()))
    clean(whole := model.copy())
    reading.with_reads(whole, map(Read.parse, options.read))
    notes += [f"An engine runs the calls with {case}. {fault}" for case, fault in faults.items()]
    return Plan(_with_their_pins(parts, options), fixed, whole, notes, None, strata(sent, cases))


def _with_their_pins(parts: list[Part], options: Options) -> list[Part]:
    """A pin that matches in no part stays in all, for the first to refuse."""

    def matches(glob: str, part: Part) -> bool:
        names = [node.name for node in part.job.model.nodes]
        return glob in names or bool(fnmatch.filter(names, glob))

    stray = {glob for glob in options.pin if not any(matches(glob, part) for part in parts)}
    pins = ({g: b for g, b in options.pin.items() if g in stray or matches(g, p)} for p in parts)
    budget = options.time_budget / len(parts)
    return [
        replace(part, options=replace(part.options, pin=pin, time_budget=budget))
        for part, pin in zip(parts, pins, strict=True)
    ]
