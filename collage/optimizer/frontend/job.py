"""The part of the flow that needs no compiler for ONNX: read, size, clean, and make data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from collage.errors import OptionError
from collage.graph.indices import Indices
from collage.graph.model import Model
from collage.graph.operators import Trait, has, record
from collage.optimizer.frontend import defaults, reading
from collage.optimizer.frontend.load import Source, load
from collage.optimizer.frontend.memory import check_fits
from collage.optimizer.frontend.samples import (
    checked,
    make_samples,
    points,
    read_given,
    slices,
    split,
)
from collage.optimizer.frontend.shapes.inputs import by_name, fix_sizes
from collage.optimizer.frontend.shapes.opening import Opened, opened
from collage.optimizer.frontend.widest import widest
from collage.optimizer.rewrites.clean import clean
from collage.optimizer.rewrites.float16 import Float16
from collage.optimizer.rewrites.rule import NoMatch, RacedRule
from collage.runtime import host
from collage.runtime.spec import Arrays
from collage.settings.options import Options
from collage.settings.reads import Read


@dataclass(frozen=True)
class Job:
    model: Model
    indices: Indices
    points: list[Arrays]
    """The calls to measure on, the most typical first. Several, only if sizes have ranges."""
    samples: list[Arrays]
    """The calls to check on, which start with those."""
    original: Model
    """The graph that an engine runs for the calls that the placement cannot take."""
    notes: tuple[str, ...] = ()
    """What was decided about the inputs that the user may not expect."""
    real: tuple[Arrays, ...] = ()
    """The user's own calls, or slices of large ones. Under an error budget they are whole."""
    sent: tuple[Arrays, ...] = ()
    """Those calls as they were given."""
    held_out: tuple[Arrays, ...] = ()
    """Under an error budget, real calls that are for the last check alone."""

    @property
    def guarded(self) -> bool:
        """Whether one of its operators may refuse a call."""
        return any(has(node, Trait.GUARDED) for node in self.model.nodes)


def is_relax(source: Source) -> bool:
    return "tvm" in sys.modules and isinstance(source, sys.modules["tvm"].IRModule)


def prepare(source: Source, options: Options, target: Callable[[], str] | None = None) -> Job:
    """`target` is asked only where it matters, since finding it out imports the compiler."""
    given = read_given(options.inputs)
    if options.max_error is not None and (given or not options.dry_run):
        given = split.distinct(given)
    if is_relax(source):
        from collage.optimizer.frontend.from_relax import export, function

        loaded = export.export(function.standalone(source, options, given))
        options = replace(options, dims={}, input_shapes={})  # they have been applied
    elif options.function:
        raise OptionError("function= picks a function of a Relax IRModule. Drop it.")
    else:
        loaded = source if isinstance(source, Model) else load(source)
    given = [by_name(call, loaded, "inputs=", "inputs={NAME: array}") for call in given]
    asked = {*options.input_shapes, *(name for call in given for name in call)}
    model = defaults.with_inputs(loaded, defaults.kept_as_inputs(loaded, asked))
    sizes = opened(model, options, given) if model.origin is None else Opened(options)
    # So that a wrong size is refused at once.
    fix_sizes(as_asked := model.copy(), sizes.options, given)
    whole, built_in = None, [name for name in loaded.overridable if name not in model.defaults]
    if built_in:
        clean(whole := defaults.with_inputs(loaded, loaded.overridable))
    del loaded
    clean(model)
    for each in filter(None, (model, whole)) if options.read else ():
        reading.with_reads(each, map(Read.parse, options.read))
        clean(each)
    widen = Float16(model)
    if (
        target
        and model.origin is None
        and any(map(widen.matches, model.nodes))
        and target() == "cpu"
    ):
        widen.apply()
        clean(model)
    notes: list[str] = []
    if _needs_sizes(model):
        on_gpu = bool(sizes.dimensions and target and target() != "cpu")
        model, notes = widest(model, sizes, given, on_gpu)
    if built_in:
        others = f" and {len(built_in) - 1} more" if built_in[1:] else ""
        notes.append(
            f"The default value of {built_in[0]!r}{others} is built in, so an engine runs a call "
            "that gives another. To keep such an input on the kernels, have it in --inputs."
        )
    job = Job(model, Indices(model), [], [], whole or model.general or model, tuple(notes))
    if options.dry_run and not given:
        return job
    return _with_data(job, points.fitted(model, as_asked, given), options, target)


def _with_data(
    job: Job, given: list[Arrays], options: Options, target: Callable[[], str] | None
) -> Job:
    model, rng = job.model, np.random.default_rng(options.seed)
    given = checked(model, job.indices, given)
    if options.max_error is not None:
        given, held_out = split.split(given)
        job = replace(job, held_out=tuple(held_out))
    if not any(symbol.given for symbol in model.symbols):
        check_fits(model, [{}])
        first, *rest = make_samples(model, job.indices, given, rng)
        return _measured_on(replace(job, real=tuple(given), sent=tuple(given)), [first], rest)
    small = slices.sliced(model, given, options.threads or host.cores())
    whole_of = {id(part): call for part, call in zip(small, given, strict=True) if part is not call}
    if whole_of and target and target() != "cpu":  # a GPU's kernels are chosen for the whole batch
        small, whole_of = given, {}
    for symbol in (symbol for symbol in model.symbols if symbol.given and whole_of):
        most = max(np.shape(part[symbol.anchor])[symbol.axis] for part in small)
        symbol.usual = tuple(min(size, most) for size in symbol.usual)
    measured, rest = points.spread(model, job.indices, small, rng)
    if options.max_error is not None:
        small, rest = (
            given,
            [*(call for call in rest if id(call) not in whole_of), *whole_of.values()],
        )
    elif whole_of:
        fewer = slices.for_a_check(model)
        rest = [fewer(call) if id(call) in whole_of else call for call in rest]
    check_fits(model, [*measured, *rest])
    return _measured_on(replace(job, real=tuple(small), sent=tuple(given)), measured, rest)


def _measured_on(job: Job, measured: list[Arrays], rest: list[Arrays]) -> Job:
    job = replace(job, notes=(*job.notes, *points.record(job.model, measured)))
    return replace(job, points=measured, samples=[*measured, *rest])


def rewritten(job: Job, rule: type[RacedRule], options: Options) -> Job:
    """With the graph that the rule offers. Raises `NotImplementedError` with why there is none."""
    model = job.model.copy()
    before, edit = {id(node): node for node in model.nodes}, rule(model, options)
    edit.apply()
    if not edit.applied and edit.refusals:
        raise NotImplementedError(edit.refusals[0])
    if not edit.applied:
        raise NoMatch("the model does not have its pattern")
    clean(model, symbolic=True, only=[node for node in model.nodes if id(node) not in before])
    model.general = None  # whose values may no longer be this graph's, though they have its names
    job = replace(job, model=model, indices=Indices(model))
    if job.guarded:
        job = replace(job, points=points.past_guards(model, job.points, edit.mended))
    points.record(model, job.points)
    return job


def _needs_sizes(model: Model) -> bool:
    """Whether cleaning it again, with the sizes of its inputs, would make any difference."""
    names = [*model.inputs, *(name for node in model.nodes for name in node.output if name)]
    return (
        any(isinstance(size, str) for name in names for size in model.spec(name).shape or ())
        or any(model.spec(name).shape is None for name in model.inputs)
        or any(has(node, Trait.CONTROL) for node in model.nodes)
        or any(record(n).spelling or (n.domain and record(n).types) for n in model.nodes)
    )
