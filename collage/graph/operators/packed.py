"""Collage's own operators, for a batch of sequences with its padding left out.

A packed value has a batch of one, and the real tokens of all the sequences along its other axis.
`offsets` says where each sequence starts there, and where the last one ends.
"""

import itertools
import math

import numpy as np

from collage.errors import GuardFailed
from collage.graph.intervals import Interval, hull, of_size
from collage.graph.operators import Operator, Shape, Trait
from collage.graph.site import Site
from collage.graph.sizes import Size

_USUAL_KEYS = 64


def _as_written(site: Site) -> list[tuple[str, Shape]]:
    """The rule that brings one in gives its results their types."""
    return [(site.dtype(name), site.shape(name)) for name in site.node.output]


def _tokens(site: Site, *arrays: np.ndarray) -> list[np.ndarray]:
    """From masks of zeros and ones, in each of which its number in `real` marks a token.

    They must agree, every sequence must have a token, and all must have those that are `read`. Any
    further inputs must be finite. It gives the offsets, each token's place in the flat mask and its
    position in its sequence, and for each place its token or -1.
    """
    real = site.setting("real")
    kept, masks = arrays[0] == real[0], zip(arrays, real, strict=False)
    if not (
        all(np.array_equal(mask, kept == own) for mask, own in masks)
        and kept.any(1).all()
        and kept[:, site.setting("read", [])].all()
        and all(np.isfinite(each).all() for each in arrays[len(real) :])
    ):
        raise GuardFailed("The batch cannot be packed.")
    places, slots = np.flatnonzero(kept), np.where(kept, kept.cumsum().reshape(kept.shape) - 1, -1)
    return [np.r_[0, kept.sum(1).cumsum()], places, places % kept.shape[1], slots]


def _token_bounds(site: Site, x: list[Interval]) -> list[Interval | None]:
    count, length = (of_size(size).high for size in (math.prod(site.shape()), site.shape()[1]))
    return [
        Interval(0, count),
        Interval(0, count - 1),
        Interval(0, length - 1),
        Interval(-1, count - 1),
    ]


def _spread(site: Site, packed: np.ndarray, slots: np.ndarray) -> list[np.ndarray]:
    """Each token's row in its place, and `filler` in the others."""
    rows = packed[0][slots]
    rows[slots < 0] = site.setting("filler")
    return [rows]


def _sums(site: Site, packed: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    return [np.add.reduceat(packed[0], offsets[:-1], dtype=float).astype(packed.dtype)]


def _attention(site: Site, *arrays: np.ndarray) -> list[np.ndarray]:
    """Of queries, transposed keys and values, each by batch and head, within each sequence.

    The queries and the results may be packed too, or have a row for each sequence. Any bias is by
    batch, head, key and query, at their positions before packing. A query's best score must be
    above `floor`, or the keys that are left out might have had some weight.
    """
    query, key, value, offsets, *biased = arrays
    result = np.empty((*query.shape[:-1], value.shape[-1]), np.float32)
    for item, (start, end) in enumerate(itertools.pairwise(offsets)):
        own = np.s_[0, :, start:end] if site.setting("packed") else np.s_[item]
        with np.errstate(all="ignore"):
            scores = query[own] @ key[0, ..., start:end] * np.float32(site.setting("scale"))
            if biased:
                bias, positions = biased[0][item % len(biased[0])], biased[1][start:end]
                bias = bias[:, positions % bias.shape[1]].swapaxes(1, 2)
                scores += bias[:, positions % bias.shape[1]] if site.setting("packed") else bias
            peak = scores.max(-1, keepdims=True)
            if not (np.isfinite(peak) & (peak > site.setting("floor"))).all():
                raise GuardFailed("A query sees none of its sequence's tokens.")
            powers = np.exp(scores - peak)
            result[own] = powers / powers.sum(-1, keepdims=True) @ value[0, :, start:end]
    return [result]


def _attention_work(site: Site, results: Size) -> Size:
    return 4 * results * _USUAL_KEYS


def _filled(site: Site, x: list[Interval]) -> Interval:
    return hull([x[0], Interval(site.setting("filler"), site.setting("filler"))])


OPERATORS = [
    Operator(
        "collage.Tokens", Trait.GUARDED, types=_as_written, compute=_tokens, bounds=_token_bounds
    ),
    Operator("collage.Spread", types=_as_written, compute=_spread, bounds=_filled),
    Operator("collage.SequenceSum", Trait.STAYS_FINITE, types=_as_written, compute=_sums),
    Operator(
        "collage.PackedAttention",
        Trait.GUARDED,
        types=_as_written,
        compute=_attention,
        work=_attention_work,
        bounds=lambda site, x: x[2],
    ),
]
