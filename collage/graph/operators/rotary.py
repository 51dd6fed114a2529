"""Rotary embeddings, which turn each pair of a head's elements."""

from collections.abc import Sequence

from collage.graph.operators import fused
from collage.graph.site import Rewrite
from collage.graph.sizes import Size


def _standard(r: Rewrite) -> list[str]:
    r.only("interleaved", "num_heads", "rotary_embedding_dim")
    x, cosines, sines, positions = map(r.input, range(4))
    tables = [r.take(t, positions, "int64") if positions else t for t in (cosines, sines)]
    half = r.shape(cosines)[-1]
    return [_turned(r, x, tables, r.shape(positions or cosines)[:2], half)]


def _contributed(r: Rewrite) -> list[str]:
    r.only("interleaved", "num_heads", "rotary_embedding_dim", is_packed_batching=0, scale=1.0)
    x, positions, cosines, sines = map(r.input, range(4))
    outer, half = r.shape(positions), r.shape(cosines)[-1]
    if len(outer) < 2:  # only the first position is given
        outer = 1, r.shape(x)[-2]
        positions = r.reshape(r.op("Add", positions, r.counting(outer[1])), outer)
    tables = [r.take(table, positions, "int64") for table in (cosines, sines)]
    return [_turned(r, x, tables, outer, half)]


def _turned(r: Rewrite, x: str, tables: list[str], outer: Sequence[Size], half: int) -> str:
    """The tables are `outer` by `half`: a batch, the positions, and an angle for each pair."""
    shape, size = r.shape(x), 2 * half
    if (r.setting("rotary_embedding_dim") or size) != size:
        raise NotImplementedError("its tables are not half as wide as what it turns")
    if len(shape) == 3:
        heads = r.setting("num_heads") or shape[2] // size
        split, spread = [*shape[:2], heads, shape[2] // heads], [*outer, 1, half]
        x = r.reshape(x, split)
    else:
        split, spread = list(shape), [outer[0], 1, outer[1], half]
    if split[-1] < size or (split[-1] > size and not r.setting("rotary_embedding_dim")):
        raise NotImplementedError("its tables do not fit its heads")
    cosine, sine = (r.reshape(table, spread) for table in tables)
    if interleaved := r.setting("interleaved"):
        a, b = (r.slice(x, -1, first, size, 2) for first in (0, 1))
    else:
        a, b = (r.slice(x, -1, first, first + half) for first in (0, half))
    parts = [
        r.op("Sub", r.op("Mul", a, cosine), r.op("Mul", b, sine)),
        r.op("Add", r.op("Mul", b, cosine), r.op("Mul", a, sine)),
    ]
    if interleaved:
        pairs = r.op("Concat", *(r.along("Unsqueeze", part, -1) for part in parts), axis=-1)
        parts = [r.reshape(pairs, [*split[:-1], size])]
    parts += [r.slice(x, -1, size, split[-1])] if split[-1] > size else []
    whole = r.op("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]
    return r.reshape(whole, shape) if len(shape) == 3 else whole


OPERATORS = [
    fused("RotaryEmbedding", _standard),
    fused("com.microsoft.RotaryEmbedding", _contributed),
]
