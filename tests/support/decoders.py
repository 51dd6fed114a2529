"""Small decoders, as their exporters write them."""

import numpy as np
import onnx
from models import normal, parse

DIMS = {"seq": (1, 20), "past": (0, 70)}


def fused(text, opset=18, **weights):
    model = parse(text, opset, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def ints(*values):
    return np.array(values, np.int64)


def dense(rows, columns, seed=0):
    return normal(rows, columns, seed=seed) / rows**0.5


def angles(positions, half):
    turns = np.arange(positions)[:, None] * 0.7 ** np.arange(half)
    return {"cos": np.cos(turns).astype("f4"), "sin": np.sin(turns).astype("f4")}


def grouped(depth=16, positions=100):
    """As onnxruntime-genai's builder has it, with a head's size that is only a name."""
    text = """g (int64[1,seq] input_ids, int64[1,total] attention_mask,
        float[1,2,past,head] past_k, float[1,2,past,head] past_v)
        => (float[1,seq,50] logits, float[1,2,total,head] present_k,
            float[1,2,total,head] present_v) {
        table = Transpose(out)  e = Gather(table, input_ids)
        n = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(e, gain)  qkv = MatMul(n, w)
        count = ReduceSum<keepdims=0>(attention_mask, second)  less = Sub(count, second)
        last = Cast<to=6>(less)  shape = Shape(attention_mask)  t = Gather(shape, one)
        length = Cast<to=6>(t)
        a, present_k, present_v = com.microsoft.GroupQueryAttention<
            num_heads=4, kv_num_heads=2, do_rotary=1>(
            qkv, "", "", past_k, past_v, last, length, cos, sin)
        z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(e, a, gain)
        logits = MatMul(z, out) }"""
    width = 4 * depth
    weights = {
        "out": dense(width, 50),
        "gain": 1 + normal(width) / 10,
        "w": dense(width, 2 * width),
    }
    return fused(text, **weights, **angles(positions, depth // 2), second=ints(1), one=np.int64(1))


def block(p, with_past, repeats=1):
    """Attention over a cache that is joined by `Concat`. Its values start with `p`."""
    lines = [f"{p}e = Gather(table, input_ids)"]
    for n in "qkv":
        split = "split" if n == "q" else "narrow"
        lines += [f"{p}{n}0 = MatMul({p}e, w{n})  {p}{n}1 = Reshape({p}{n}0, {split})"]
        lines += [f"{p}{n}2 = Transpose<perm=[0,2,1,3]>({p}{n}1)"]
    for n in "kv":
        lines += [
            f"{p}{n} = "
            + (f"Concat<axis=2>(past_{n}, {p}{n}2)" if with_past else f"Identity({p}{n}2)")
        ]
        lines += [f"{p}{n}3 = Unsqueeze({p}{n}, third)  {p}{n}4 = Expand({p}{n}3, spread)"] * (
            repeats > 1
        )
        lines += [
            f"{p}{n}5 = " + (f"Reshape({p}{n}4, heads)" if repeats > 1 else f"Identity({p}{n})")
        ]
    return f"""{" ".join(lines)}  {p}t = Transpose<perm=[0,1,3,2]>({p}k5)
        {p}s = MatMul({p}q2, {p}t)
        {p}f = Cast<to=1>({p}s)  {p}w = Softmax<axis=-1>({p}f)  {p}c = MatMul({p}w, {p}v5)
        {p}d = Transpose<perm=[0,2,1,3]>({p}c)  {p}j = Reshape({p}d, join)
        {p}y = MatMul({p}j, wo)"""


def block_weights(repeats=1):
    weights = {f"w{n}": dense(64, 64 if n == "q" else 64 // repeats, ord(n)) / 2 for n in "qkv"}
    shapes = {
        "split": ints(0, 0, 4, 16),
        "narrow": ints(0, 0, 4 // repeats, 16),
        "join": ints(0, 0, 64),
    }
    shapes |= {"third": ints(2), "spread": ints(1, 1, repeats, 1, 1), "heads": ints(1, 4, -1, 16)}
    return weights | shapes | {"wo": dense(64, 50), "table": normal(50, 64)}


def concatenating(repeats=1):
    past = f"float[1,{4 // repeats},past,16]"
    text = f"""g (int64[1,seq] input_ids, {past} past_k, {past} past_v)
        => (logits, present_k, present_v) {{
        {block("present_", True, repeats).replace("present_y", "logits")} }}"""
    return parse(text, **block_weights(repeats))


def merged():
    """With one `If` around everything, as Optimum writes it."""
    then, other = (f"{p} () => ({p}y, {p}k, {p}v) {{ {block(p, p == 'a')} }}" for p in "ab")
    text = f"""g (int64[1,seq] input_ids, float[1,4,past,16] past_k, float[1,4,past,16] past_v,
        bool[1] use_cache_branch)
        => (float[1,seq,50] logits, float[1,4,total,16] present_k, float[1,4,total,16] present_v) {{
        logits, present_k, present_v = If(use_cache_branch)<
            then_branch={then}, else_branch={other}> }}"""
    return parse(text, **block_weights())


class Conversation:
    """The reference's side of a stream: it passes the past back by hand."""

    def __init__(self, model, seed=0):
        self.model, self.rng = model, np.random.default_rng(seed)
        self.names = [value.name for value in model.graph.input]
        heads = model.graph.input[self.names.index("past_k")].type.tensor_type.shape.dim[1]
        empty = np.zeros((1, heads.dim_value, 0, 16), np.float32)
        self.past = {"past_k": empty, "past_v": empty}

    def step(self, count):
        """What a stream is given."""
        total = self.past["past_k"].shape[2] + count
        step = {
            "input_ids": self.rng.integers(50, size=(1, count)),
            "attention_mask": np.ones((1, total), np.int64),
        }
        return {name: value for name, value in step.items() if name in self.names}

    def call(self, step):
        """What the model is given."""
        flag = {"use_cache_branch": np.array([self.past["past_k"].size > 0])}
        return (
            step | self.past | {name: value for name, value in flag.items() if name in self.names}
        )

    def follow(self, outputs):
        self.past = {f"past_{n}": outputs.pop(f"present_{n}") for n in "kv"}
        return outputs
