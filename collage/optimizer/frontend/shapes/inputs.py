"""Giving every input dimension a size."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collage.errors import OptionError
from collage.graph.model import Model
from collage.graph.sizes import Symbol
from collage.runtime.spec import NATIVE_DTYPES, Arrays, TensorSpec, format_shape
from collage.settings.options import Options
from collage.settings.sizes import ONLY_INPUT, Shape, describe

UNNAMED = "?"
_Known = dict[str, tuple[Any, str]]
"""Each dimension's size, and the flag that gave it."""


def fix_sizes(
    model: Model,
    options: Options,
    samples: Sequence[Arrays],
    found: Mapping[str, int | range | str] | None = None,
) -> None:
    """Take sizes from `--dim`, `--input-shapes` and `--inputs`, which must agree.

    `found` takes the place of ranges that were asked for.
    """
    specs = {n: model.spec(n) for n in model.inputs if model.types[n].HasField("tensor_type")}
    asked = by_name(options.input_shapes, model, "--input-shapes", "NAME:1x3x224x224")
    _check_names("--input-shapes", "input", asked, list(specs))
    _check_dimensions(options.dims, specs)
    dims = dict(options.dims)
    for name, own in asked.items():
        specs[name] = _with_ranges(specs[name], own, dims, names_in(specs))
    dims |= found or {}
    for name, default in model.defaults.items():
        others = names_in({n: spec for n, spec in specs.items() if n not in model.defaults})
        sized = any(size in dims and size not in others for size in specs[name].shape or ())
        if not sized and name not in asked and not any(name in sample for sample in samples):
            specs[name] = replace(specs[name], shape=default.shape)
    sizes: _Known = {n: (size, "--dim") for n, size in dims.items() if isinstance(size, int)}
    texts = {name: text for name, text in dims.items() if isinstance(text, str)}
    # A call's sizes are read from its arrays of numbers. One that only strings have stays open.
    numeric = [spec for spec in specs.values() if spec.dtype in NATIVE_DTYPES]
    left_open = set()
    for name, span in dims.items():
        anchor = next((spec for spec in numeric if name in (spec.shape or ())), None)
        if not anchor and isinstance(span, range):
            left_open.add(name)
        if anchor and isinstance(span, range):
            symbol = Symbol(name, anchor.name, anchor.dims.index(name), True, span[0], span[-1])
            symbol.step = span.step
            symbol.points = (symbol.nearest((max(span[0], 1) * span[-1]) ** 0.5),)
            model.symbols.append(symbol)
            sizes[name] = symbol.dim, "--dim"
    varying = {symbol.name for symbol in model.symbols} | left_open
    varying |= {name for name, text in texts.items() if _mentions(text, texts, varying)}
    shapes: dict[str, tuple[Any, ...]] = {}
    given = [("--input-shapes", name, shape) for name, shape in asked.items()]
    given += [("--inputs", n, np.shape(v)) for s in samples for n, v in s.items() if n in specs]
    for flag, name, shape in given:
        shape = _bind(specs[name], shape, flag, sizes, varying)
        shapes[name] = _agreed(name, shapes.get(name, shape), shape)
    _add_sums(texts, sizes)
    unsized = []
    for name, spec in specs.items():
        known: Any = shapes.get(name, spec.shape)
        if known is not None and all(
            isinstance(d, int) or d in (*sizes, *left_open) for d in known
        ):
            element = model.types[name].tensor_type.elem_type
            model.set_shape(name, element, (sizes[d][0] if d in sizes else d for d in known))
        else:
            unsized.append(replace(spec, shape=known))
    if unsized:
        raise _missing(unsized, sizes)


def by_name(values: Mapping[str, Any], model: Model, flag: str, example: str) -> dict[str, Any]:
    """What was given with no name is for the model's only input."""
    if ONLY_INPUT not in values:
        return dict(values)
    required = [name for name in model.inputs if name not in model.defaults]
    if len(required) != 1:
        raise OptionError(
            f"{flag} does not say which input it is for, and the model has {len(required)}: "
            f"{', '.join(required) or 'drop it'}. Name each, as in {example}."
        )
    return {name or required[0]: value for name, value in values.items()}


def names_in(specs: Mapping[str, TensorSpec]) -> list[str]:
    sizes = (size for spec in specs.values() for size in spec.shape or ())
    return list(dict.fromkeys(s for s in sizes if isinstance(s, str) and s != UNNAMED))


def name_for(value: str, axis: int, taken: list[str]) -> str:
    """For a dimension that the model does not name."""
    name = re.sub(r"\W+", "_", f"{value}_{axis}")
    while name in taken:
        name += "_"
    return name


def _check_dimensions(dims: Mapping[str, object], specs: Mapping[str, TensorSpec]) -> None:
    names = names_in(specs)
    unnamed = [spec for spec in specs.values() if spec.shape is None or UNNAMED in spec.shape]
    if dims and unnamed and not names:
        raise OptionError(
            f"--dim names {next(iter(dims))!r}, but the model's dimensions have no names. "
            f"Give whole shapes instead: {' '.join(map(_shape_flag, unnamed))}, "
            "where a SIZE may be a range, such as 1..8."
        )
    _check_names("--dim", "symbolic dimension", dims, names)


def _with_ranges(
    spec: TensorSpec, shape: Shape, dims: dict[str, int | range | str], taken: list[str]
) -> TensorSpec:
    """With a name for each dimension that `shape` gives a range, which goes into `dims`."""
    sizes = list([UNNAMED] * len(shape) if spec.shape is None else spec.shape)
    for axis, span in enumerate(shape[: len(sizes)]):
        if isinstance(span, range) and isinstance(name := sizes[axis], str):
            if name == UNNAMED:
                name = name_for(spec.name, axis, [*taken, *dims])
            if (earlier := dims.setdefault(name, span)) != span:
                raise OptionError(
                    f"The dimension {name!r} is given as both {describe(earlier)} and "
                    f"{describe(span)}. Make them agree."
                )
            sizes[axis] = name
    return replace(spec, shape=tuple(sizes))


def _agreed(name: str, one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    """Two shapes of an input as one, in which a number fills in for a size that was left open."""
    pairs = list(zip(one, other, strict=False))
    clashes = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int) and a != b]
    if len(one) != len(other):
        fix = "Make them agree."
    elif clashes:
        spans = (f"{min(a, b)}..{max(a, b)}" if (a, b) in clashes else str(b) for a, b in pairs)
        flag = shlex.quote(f"{name}:{'x'.join(s if s[0].isdigit() else '?' for s in spans)}")
        fix = f"Make them agree, or give a range, as in --input-shapes {flag}."
    else:
        return tuple(a if isinstance(a, int) else b for a, b in pairs)
    raise OptionError(
        f"{name!r} is given as both {format_shape(one)} and {format_shape(other)}. {fix}"
    )


def _mentions(text: str, sums: Mapping[str, str], names: set[str]) -> bool:
    """Whether a sum has one of these dimensions in it, at any depth."""
    others = {name: other for name, other in sums.items() if other != text}
    terms = [term.strip() for term in text.split("+")]
    return any(t in names or (t in others and _mentions(others[t], others, names)) for t in terms)


def _check_names(flag: str, kind: str, given: Mapping[str, object], known: list[str]) -> None:
    for name in given:
        if name not in known:
            fix = f"Use one of: {', '.join(known)}." if known else "It has none: drop the flag."
            raise OptionError(f"{flag} names {name!r}, but the model has no such {kind}. {fix}")


def _bind(
    spec: TensorSpec, shape: Shape, flag: str, sizes: _Known, varying: set[str]
) -> tuple[Any, ...]:
    """Note what a shape says of the dimensions. Gives it back with those that vary as names."""
    if spec.shape is None:
        return shape
    pairs = list(zip(spec.shape, shape, strict=False))
    if len(shape) != len(spec.shape) or any(
        isinstance(d, int) and n not in (d, None) for d, n in pairs
    ):
        words = tuple(UNNAMED if size is None else describe(size) for size in shape)
        raise OptionError(
            f"{flag} gives {spec.name!r} the shape {format_shape(words)}, but the model takes "
            f"{format_shape(spec.shape)}. Change only the sizes that are not numbers there."
        )
    for symbol, size in pairs:
        if isinstance(symbol, str) and symbol not in (UNNAMED, *varying) and isinstance(size, int):
            _set(symbol, size, f"{flag} for {spec.name!r}", sizes)
    return tuple(d if d in varying or not isinstance(n, int) else n for d, n in pairs)


def _set(symbol: str, size: Any, origin: str, sizes: _Known) -> None:
    known, first = sizes.setdefault(symbol, (size, origin))
    if known != size:
        raise OptionError(
            f"The dimension {symbol!r} is {known} by {first} but {size} by {origin}. "
            f"Make them agree, or give a range, as in --dim {shlex.quote(f'{symbol}=1..8')}."
        )


def _add_sums(sums: dict[str, str], sizes: _Known) -> None:
    while sums:
        for name, text in sums.items():
            terms = [term.strip() for term in text.split("+")]
            if all(term.isdecimal() or term in sizes for term in terms):
                total = sum(int(term) if term.isdecimal() else sizes[term][0] for term in terms)
                _set(name, total, "--dim", sizes)
                del sums[name]
                break
        else:
            raise OptionError(
                f"--dim {name}={text} is neither a size nor a sum of dimensions that have one. "
                f"Write a number, as in --dim {shlex.quote(f'{name}=1')}."
            )


def _missing(specs: list[TensorSpec], sizes: Mapping[str, object]) -> OptionError:
    names, flags = {}, {}
    for spec in specs:
        for symbol in spec.shape or ():
            if isinstance(symbol, str) and symbol != UNNAMED and symbol not in sizes:
                names[symbol] = flags[f"--dim {shlex.quote(f'{symbol}=SIZE')}"] = True
        if spec.shape is None or UNNAMED in spec.shape:
            names[f"the unnamed ones of {spec.name!r}"] = True
            flags[_shape_flag(spec)] = True
    return OptionError(
        f"These dimensions have no size: {', '.join(names)}. Add: {' '.join(flags)} "
        "(in Python, dims= and input_shapes=), or give sample data with --inputs. "
        "A SIZE may be a range, such as 1..8."
    )


def _shape_flag(spec: TensorSpec) -> str:
    shape = [str(size) if isinstance(size, int) else "SIZE" for size in spec.shape or "??"]
    return "--input-shapes " + shlex.quote(f"{spec.name}:{'x'.join(shape)}")
