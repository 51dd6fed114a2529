"""The data that a model is measured on, and the other data that it is checked on."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import InputError, OptionError
from collage.graph import state
from collage.graph.indices import Indices
from collage.graph.model import Model, reads
from collage.graph.operators import machine_learning
from collage.graph.sizes import Symbol
from collage.optimizer.frontend.samples import decoders
from collage.optimizer.frontend.samples.caches import with_own_caches
from collage.optimizer.frontend.samples.resizing import resized
from collage.runtime import recording, source
from collage.runtime.serving import checker
from collage.runtime.sizes import Bounds
from collage.runtime.spec import Arrays, TensorSpec


def read_given(
    sources: Sequence[Path | Mapping[str, Any]], model: Model | None = None
) -> list[Arrays]:
    """A folder stands for the `.npz` files in it, or for the calls recorded there for the model."""
    return [call for call, _ in read_marked(sources, model)]


def read_marked(
    sources: Sequence[Path | Mapping[str, Any]], model: Model | None
) -> Iterator[tuple[Arrays, bool]]:
    """Each with whether it stands for the traffic, unlike one kept for its extreme size."""
    for each in sources:
        if not isinstance(each, Path):
            yield dict(each), True
        elif not each.is_dir():
            yield recording.read_call(each), True
        else:
            sample, extremes = recording.files(_recorded(each, model))
            if not (sample or extremes):
                raise InputError(f"The folder {each} holds no .npz file. Name one that does.")
            yield from ((recording.read_call(p), p in sample) for p in (*sample, *extremes))


def _recorded(folder: Path, model: Model | None) -> Path:
    if any(folder.glob("*.npz")) or not (models := recording.models(folder)):
        return folder
    if not (own := model and model.metadata.get("source")):
        return next(iter(models)) if len(models) == 1 else folder
    if (found := source.calls_folder(folder, own["sha256"])).is_dir():
        return found
    names = ", ".join(map(str, models.values()))
    raise InputError(f"{folder} has no calls recorded for this model. Optimize one of: {names}")


def checked(model: Model, indices: Indices, given: list[Arrays]) -> list[Arrays]:
    """The real calls, once they are known to fit. There may be none only if some can be made up."""
    specs, deciding = [model.stored_spec(name) for name in model.inputs], _shape_deciding(model)
    for spec in (spec for spec in specs if not given and spec.name not in model.defaults):
        if spec.opaque or (spec.name in deciding and not spec.dtype.startswith("float")):
            why = f"is {spec.describe()}" if spec.opaque else "decides the shape of other values"
            raise OptionError(
                f"The input {spec.name!r} {why}, so its data cannot be made up. "
                "Give a real call with --inputs X.npz."
            )
    try:
        samples = list(map(checker(specs, ranges(model), indices.limits), given))
    except InputError as error:
        raise InputError(f"The data in --inputs does not fit the model. {error}") from None
    return samples


def ranges(model: Model) -> dict[str, Bounds]:
    def stored(s: Symbol) -> Bounds:
        ceilings = tuple((total.stored(), most) for total, most in s.ceilings)
        return Bounds(s.low, int(s.high), s.anchor, s.axis, s.step, ceilings)

    return {symbol.name: stored(symbol) for symbol in model.symbols if symbol.given}


def make_samples(
    model: Model, indices: Indices, given: list[Arrays], rng: np.random.Generator
) -> list[Arrays]:
    """Two or more valid calls of the one size: the first to measure on, the rest to check on."""
    if not given:
        specs = list(map(model.spec, model.inputs))

        def made_up(sizes: object = None) -> Arrays:
            call = generate(specs, indices.hints, rng, model.defaults)
            return decoders.for_model(model, call, indices.hints)

        return with_own_caches(model, [made_up(), overriding(model, made_up(), rng)], made_up)
    if len(given) > 1:
        return [*given, overriding(model, given[0], rng)] if model.defaults else given
    coordinates = indices.hints.keys() - indices.limits.keys()
    kept = _shape_deciding(model) | coordinates
    kept |= {name for name in given[0] if model.state and ("mask" in name or "position" in name)}
    kept |= {cache.past for cache in state.caches(model)}
    tabular = machine_learning.DOMAIN in model.opsets
    shuffled = {n: v if n in kept else _shuffled(v, rng, tabular) for n, v in given[0].items()}
    return [*given, overriding(model, shuffled, rng)]


def overriding(model: Model, call: Arrays, rng: np.random.Generator) -> Arrays:
    """With other floats for the optional inputs, since a default of 0 or 1 could hide a fault."""
    deciding, changed = _shape_deciding(model, "float"), {}
    for name in model.defaults:
        if (value := call[name]).dtype.kind == "f" and name not in deciding:
            moved = value + rng.uniform(0.1, 0.5, value.shape) * np.where(value, value, 1)
            changed[name] = np.asarray(moved, value.dtype)
    return call | changed


def generate(
    specs: Sequence[TensorSpec],
    bounds: Mapping[str, int],
    rng: np.random.Generator,
    defaults: Mapping[str, np.ndarray] | None = None,
) -> Arrays:
    arrays = {}
    array: np.ndarray
    for spec in specs:
        if defaults and spec.name in defaults:
            array = resized(defaults[spec.name], spec.dims)
        elif spec.name in bounds:
            array = rng.integers(max(bounds[spec.name], 1), size=spec.dims)
        elif spec.dtype.startswith("float"):
            array = rng.standard_normal(spec.dims)
        elif spec.dtype in ("uint8", "int8"):
            array = rng.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1, spec.dims)
        else:  # most likely a mask: all ones would hide a kernel that drops it
            array = np.array(rng.random(spec.dims) < 0.75)
            if array.ndim and array.shape[-1] > 1:
                array[..., 0], array[..., -1] = True, False
        arrays[spec.name] = np.asarray(array).astype(spec.dtype)
    return arrays


def _shuffled(value: Any, rng: np.random.Generator, tabular: bool) -> Any:
    """The same values in another order, which are as likely as any to be valid too.

    In a table each stays in its column, which may hold only certain categories.
    """
    if not isinstance(value, np.ndarray):
        return value
    if tabular and value.ndim == 2:
        return rng.permuted(value, axis=0)
    return rng.permutation(value.reshape(-1)).reshape(value.shape)


def _shape_deciding(model: Model, kind: str = "int") -> set[str]:
    """Values from which a size is computed by arithmetic on that kind of number alone."""
    deciding: set[str] = set()
    for node in reversed(model.nodes):
        outputs = [model.spec(name) for name in node.output if name]
        inputs = [model.spec(name) for name in reads(node)]
        starts = any(s.opaque for s in outputs) and not any(s.opaque for s in inputs)
        if starts or model.finds(node) or not deciding.isdisjoint(node.output):
            deciding.update(spec.name for spec in inputs if kind in spec.dtype)
    return deciding
