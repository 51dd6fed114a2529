"""What a `GroupQueryAttention` node computes, as ONNX Runtime's CPU kernel has it.

Each of a batch has a length, `seqlens_k + 1`, that counts its keys with the new ones. The new keys
are written to end there, or else from the start if there is no past. Rows after them are zeros. A
query sees the keys up to its own that are within that length, and within the window if one is set.
"""

from dataclasses import dataclass

import onnx

from collage.graph.model import Model, attributes
from collage.graph.sizes import Size, surely

OPERATOR = "com.microsoft.GroupQueryAttention"
_READ = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary"}
_READ |= {"rotary_interleaved"}
_AT_DEFAULT = {"causal": 1, "k_quant_type": b"NONE", "v_quant_type": b"NONE", "smooth_softmax": -1}


@dataclass(frozen=True)
class Grouped:
    batch: Size
    length: Size
    past: Size
    heads: int
    kv_heads: int
    depth: int
    packed: bool
    """Whether the first input holds the queries, then the keys, and then the values."""
    scale: float
    cap: float
    window: int
    """The most keys that a query sees, or 0."""
    rotary_dims: int
    """How many of a head's elements the rotary embedding turns."""
    interleaved: bool

    @property
    def total(self) -> Size:
        return self.past + self.length

    @classmethod
    def of(cls, node: onnx.NodeProto, model: Model) -> "Grouped":
        """Raises `NotImplementedError`, with the reason, for a form that is left to an engine."""
        settings, names = attributes(node), [*node.input, *[""] * 9]
        for name in sorted(settings.keys() - _READ):
            if settings[name] != _AT_DEFAULT.get(name, 0) and (name == "causal" or settings[name]):
                raise NotImplementedError(f"its attribute {name!r} is not supported")
        if any(names[9:]) or len(node.output) != 3 or not all(node.output):
            raise NotImplementedError("it has positions, a bias or other operands of its own")
        specs = [model.spec(name) for name in names if name]
        if any(s.opaque or s.dtype not in ("float32", "float16", "int32") for s in specs):
            raise NotImplementedError("it takes float32 or float16, of known shapes")
        (batch, length, width), packed = specs[0].dims, not names[1]
        heads, kv_heads = settings["num_heads"], settings["kv_num_heads"]
        depth = width // (heads + 2 * kv_heads if packed else heads)
        past = model.spec(names[3]).dims[2] if names[3] else 0
        shapes = [model.spec(name).dims for name in names[1:5] if name]
        wanted = [(batch, length, kv_heads * depth)] * 2 * (not packed)
        if shapes != wanted + [(batch, kv_heads, past, depth)] * 2 * bool(names[3]):
            raise NotImplementedError("its keys, values and cache do not fit its queries")
        total = model.known(names[6])
        if total is None or total.size != 1 or total.item() != past + length:
            raise NotImplementedError("its total length is not known to be the past and the new")
        rotary_dims = 2 * model.spec(names[7]).dims[1] if settings.get("do_rotary") else 0
        if not (isinstance(depth, int) and surely(1, length) and rotary_dims <= depth):
            raise NotImplementedError("its heads vary in size, or it may have no queries")
        if rotary_dims and not surely(past + length, model.spec(names[7]).dims[0]):
            raise NotImplementedError("its ranges reach past its table of positions")
        scale, window = settings.get("scale") or depth**-0.5, settings.get("local_window_size", -1)
        shape = batch, length, past, heads, kv_heads, depth, packed
        turning = rotary_dims, bool(settings.get("rotary_interleaved"))
        return cls(*shape, scale, settings.get("softcap", 0.0), max(window, 0), *turning)
