"""What "the same answers" means."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collage.runtime import narrow
from collage.runtime.spec import Arrays

_PIECE = 1 << 14  # elements


@dataclass(frozen=True)
class Tolerance:
    """An output may differ by `atol` plus `rtol` times the reference's largest magnitude."""

    rtol: float
    atol: float = 0.0
    slack: Mapping[str, float] = field(default_factory=dict)
    """What some outputs may differ by instead, if that is more. It holds for integers too."""
    floors: Mapping[str, float] = field(default_factory=dict)
    """For outputs that are all near zero, what stands in for the largest magnitude."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """How much of its slack an output's root mean square difference may be, if not all of it."""
    steady: frozenset[str] = frozenset()
    """Those of `shares` whose own root mean square may move by only a tenth as much."""
    loose: frozenset[str] = frozenset()
    """Those of `shares` whose largest difference says nothing, and is neither judged nor given."""
    chaotic: frozenset[str] = frozenset()
    """Those in which right answers have spikes of any height. Their median difference is judged."""


@dataclass(frozen=True)
class Verdict:
    errors: dict[str, float]
    """Each output's largest difference over the reference's largest magnitude."""
    fault: str | None


def compare(got: Arrays, expected: Arrays, tolerance: Tolerance) -> Verdict:
    errors, fault = {}, None
    for name, want in expected.items():
        slack = tolerance.slack.get(name, 0.0)
        difference, scale = distance(got[name], want, exact=not slack)
        scale = max(scale, tolerance.floors.get(name, 0.0))
        allowed = max(tolerance.atol + tolerance.rtol * scale, slack)
        errors[name] = difference / scale if scale else difference
        if name in tolerance.chaotic and math.isfinite(difference):
            if fault is None and (usual := _median_distance(got[name], want)) > allowed:
                fault = (
                    f"wrong values in {name!r}: a median error of {usual:.2g}, "
                    f"where rounding explains {allowed:.2g}"
                )
            continue
        if name in tolerance.loose and math.isfinite(difference):
            del errors[name]
        elif fault is None and not difference <= allowed:
            fault = f"wrong values in {name!r}: " + (
                f"relative error {errors[name]:.2g}, where {allowed / (scale or 1):.2g} is allowed"
                if math.isfinite(difference)
                else "they differ from the reference in shape, type, or a value that must be exact"
            )
        if fault is None and name in tolerance.shares and slack:
            allowed = max(tolerance.atol + tolerance.rtol * scale, tolerance.shares[name] * slack)
            if (typical := typical_distance(got[name], want)) > allowed:
                fault = (
                    f"wrong values in {name!r}: a root mean square error of {typical:.2g}, "
                    f"where rounding explains {allowed:.2g}"
                )
            elif name in tolerance.steady and growth(got[name], want) > allowed / 10:
                fault = f"wrong values in {name!r}: they are all too large or all too small"
    return Verdict(errors, fault)


def growth(got: Any, want: Any) -> float:
    """How far apart the two arrays' root mean squares are."""
    return abs(root_mean_square(got) - root_mean_square(want))


def root_mean_square(array: Any) -> float:
    return typical_distance(np.zeros(np.shape(array), np.asarray(array).dtype), array)


def typical_distance(got: Any, want: Any) -> float:
    """The root mean square difference between arrays of one shape, where `want` is finite."""
    want = np.asarray(want)
    if want.dtype.name == "bfloat16":  # a narrow form, which may be as stored
        got = np.asarray(got).view(want.dtype)
    total, count = 0.0, 0
    for own, other in pieces(np.asarray(got), want):
        own, other = own.astype(np.float64), other.astype(np.float64)
        differences = (
            own - other if (finite := np.isfinite(other)).all() else own[finite] - other[finite]
        )
        total, count = total + float(np.square(differences).sum()), count + differences.size
    return math.sqrt(total / max(count, 1))


def _median_distance(got: np.ndarray, want: np.ndarray) -> float:
    finite = np.isfinite(want)
    return float(np.median(np.abs(np.subtract(got[finite], want[finite], dtype=np.float64))))


def pieces(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Small enough that what is computed from them stays in the cache."""
    flat = [array.reshape(-1) for array in arrays]
    return ([each[at : at + _PIECE] for each in flat] for at in range(0, flat[0].size, _PIECE))


def distance(got: Any, want: Any, exact: bool = True) -> tuple[float, float]:
    """The largest difference, and the reference's largest finite magnitude.

    With `exact`, integers that differ at all are infinitely far apart.
    """
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got, want = [got[key] for key in want], list(want.values())
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return math.inf, 0.0
        pairs = [distance(a, b, exact) for a, b in zip(got, want, strict=True)] or [(0.0, 0.0)]
        return max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)
    got, want = np.asarray(got), np.asarray(want)
    if want.dtype.name == "bfloat16" and got.dtype == np.uint16:  # a narrow form, as stored
        got = got.view(want.dtype)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf, 0.0
    if narrow.holds(want):
        got, want = got.astype(np.float32), want.astype(np.float32)
    if want.dtype.kind in "iu" and not exact:
        got, want = got.astype(float), want.astype(float)
    if want.dtype.kind != "f":
        return (0.0 if np.array_equal(got, want) else math.inf), 0.0
    pairs = [_of_floats(*piece) for piece in pieces(got, want)] or [(0.0, 0.0)]
    return max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)


def _of_floats(got: np.ndarray, want: np.ndarray) -> tuple[float, float]:
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf, 0.0
        got, want = got[finite], want[finite]
    with np.errstate(over="ignore"):
        difference = float(np.abs(got - want).max(initial=0))
    return (math.inf if math.isnan(difference) else difference), float(np.abs(want).max(initial=0))
