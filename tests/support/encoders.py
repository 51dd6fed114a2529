"""Small text encoders, in the ways that exporters spell them, and batches for them."""

import numpy as np
from models import parse

WIDTH, HEADS, WORDS, LONGEST = 32, 2, 50, 80
LOWEST = np.finfo(np.float32).min

MASKS = {
    "ten thousand": """a = Unsqueeze(mask, middle)  c = Cast<to=1>(a)  d = Sub(one, c)
        m = Mul(d, big)""",
    "expanded": """a = Unsqueeze(mask, middle)  e = Expand(a, square)  c = Cast<to=1>(e)
        d = Sub(one, c)  t = Cast<to=9>(d)  m = Where(t, lowest, d)""",
    "where": "a = Unsqueeze(mask, middle)  m = Equal(a, nought)",
    "gathered": """t = Cast<to=9>(mask)  f = Reshape(t, flat)  r = Range(nought, B, unit)
        c = Range(nought, S, unit)  u = Unsqueeze(r, three)  v = Mul(u, S)  i = Add(v, c)
        g = Gather(f, i)  m = Where(g, zero, endless)""",
    "causal": """a = Unsqueeze(mask, middle)  t = Cast<to=9>(a)  c = Range(nought, S, unit)
        u = Unsqueeze(c, second)  g = LessOrEqual(c, u)  v = And(t, g)
        m = Where(v, zero, lowest)""",
    "relative": """a = Unsqueeze(mask, middle)  c = Cast<to=1>(a)  d = Sub(one, c)
        n = Mul(d, lowest)
        r = Range(nought, S, unit)  u = Unsqueeze(r, second)  v = Sub(r, u)  g = Gather(apart, v)
        t = Transpose<perm=[2,0,1]>(g)  m = Identity(n)""",
    "by ids": "g = Greater(ids, nought)  a = Unsqueeze(g, middle)  m = Where(a, zero, lowest)",
    "too weak": "a = Unsqueeze(mask, middle)  c = Cast<to=1>(a)  m = Sub(c, one)",
    "on queries": """a = Unsqueeze(mask, outer)  c = Cast<to=1>(a)  d = Sub(one, c)
        m = Mul(d, ten)""",
}
HIDING = [name for name in MASKS if name not in ("too weak", "on queries")]

MIDDLES = {
    "nothing": "Y = Identity(X)",
    "flat product": """Yf = Reshape(X, rows)  Yg = Gemm(Yf, Ww)  Y = Reshape(Yg, tokens)""",
    "gate": """Ya, Yb = Split<axis=-1, num_outputs=2>(X)  Ys = Sigmoid(Ya)
        Y = Concat<axis=2>(Yb, Ys)""",
    "sequence first": """Yt = Transpose<perm=[1,0,2]>(X)  Yu = MatMul(Yt, Ww)
        Y = Transpose<perm=[1,0,2]>(Yu)""",
    "quantizer": """Yq, Ys, Yz = DynamicQuantizeLinear(X)  Y = DequantizeLinear(Yq, Ys, Yz)""",
    "convolution": """Yt = Transpose<perm=[0,2,1]>(X)  Yc = Conv<pads=[1,1]>(Yt, taps)
        Y = Transpose<perm=[0,2,1]>(Yc)""",
    "plain mean": "Ym = ReduceMean(X, second)  Y = Sub(X, Ym)",
    "running sum": "Ys = CumSum(X, unit)  Y = Tanh(Ys)",
    "across the batch": "Ym = ReduceMax(X, first)  Y = Add(X, Ym)",
}
APART = ["nothing", "flat product", "gate", "sequence first"]

ENDS = {
    "everything": "y = Identity(h)",
    "first": "p = Gather<axis=1>(h, nought)  y = MatMul(p, head)",
    "last": "p = Slice(h, back, far, second)  y = MatMul(p, head)",
    "masked mean": """pu = Unsqueeze(mask, last)  pc = Cast<to=1>(pu)  pm = Mul(h, pc)
        ps = ReduceSum(pm, second)  pn = ReduceSum(pc, second)  pd = Max(pn, one)
        y = Div(ps, pd)""",
    "masked max": """pu = Unsqueeze(mask, last)  pc = Cast<to=9>(pu)  pm = Where(pc, h, big)
        y = ReduceMax(pm, second)""",
    "plain mean": "y = ReduceMean(h, second)",
}


def _layer(x, y, mask, merged):
    heads = (
        f"{y}{n}1 = MatMul({x}, {y}{n}w)  {y}{n}2 = Reshape({y}{n}1, split)"
        f"  {y}{n}3 = Transpose<perm={order}>({y}{n}2)  {y}{n} = Reshape({y}{n}3, {shape})"
        for n, order, shape in (
            ("q", [0, 2, 1, 3], "stacked" if merged else "same"),
            ("k", [0, 2, 3, 1], "turned" if merged else "same"),
            ("v", [0, 2, 1, 3], "stacked" if merged else "same"),
        )
    )
    hide = f"Where(m, lowest, {y}b)" if mask == "where" else f"Add({y}b, m)"
    bias = f"Add({y}r, t)" if mask == "relative" else f"Identity({y}r)"
    return f"""{"  ".join(heads)}  {y}s = MatMul({y}q, {y}k)  {y}t = Div({y}s, four)
        {y}r = Reshape({y}t, scores)  {y}b = {bias}  {y}h = {hide}
        {y}i = Reshape({y}h, {"squares" if merged else "same"})  {y}p = Softmax({y}i)
        {y}c = MatMul({y}p, {y}v)  {y}d = Reshape({y}c, by_head)
        {y}e = Transpose<perm=[0,2,1,3]>({y}d)  {y}f = Reshape({y}e, tokens)
        {y}g = MatMul({y}f, {y}ow)  {y}a = Add({y}g, {x})  {y} = LayerNormalization({y}a, gain)"""


def encoder(mask="ten thousand", middle="nothing", end="everything", merged=False, sizes="b,s"):
    """Two layers, with something between them. With `merged`, heads share the batch's axis."""
    rng, depth = np.random.default_rng(0), WIDTH // HEADS
    shapes = {
        "square": "B1, l1, S1, S1",
        "scores": "B1, lh, S1, S1",
        "squares": "back, S1, S1",
        "stacked": "back, S1, ld",
        "turned": "back, ld, S1",
        "by_head": "B1, lh, S1, ld",
        "tokens": "B1, S1, lw",
    }
    between = MIDDLES[middle].replace("X", "x1").replace("Y", "x2").replace("Ww", "ww")
    text = f"""g (int64[{sizes}] ids, int64[{sizes}] mask) => (y) {{
        B1 = Shape<end=1>(ids)  S1 = Shape<start=1>(ids)  B = Squeeze(B1)  S = Squeeze(S1)
        {"  ".join(f"{name} = Concat<axis=0>({parts})" for name, parts in shapes.items())}
        words = Gather(table, ids)  places = Slice(positions, first, S1)  x0 = Add(words, places)
        {MASKS[mask]}  {_layer("x0", "x1", mask, merged)}  {between}
        {_layer("x2", "h", mask, merged)}  {ENDS[end]} }}"""
    arrays = {f"{y}{n}w": (WIDTH, WIDTH) for y in ("x1", "h") for n in "qkvo"}
    arrays |= {"table": (WORDS, WIDTH), "positions": (LONGEST, WIDTH), "ww": (WIDTH, WIDTH)}
    arrays |= {"head": (WIDTH, 3), "taps": (WIDTH, WIDTH, 3), "apart": (2 * LONGEST, HEADS)}
    weights = {name: rng.standard_normal(shape, "f") / 3 for name, shape in arrays.items()}
    floats = {"one": 1, "zero": 0, "four": 4, "ten": 10, "big": -1e4, "lowest": LOWEST}
    floats |= {"endless": -np.inf, "gain": np.ones(WIDTH)}
    integers = {"nought": 0, "unit": 1, "first": [0], "second": [1], "last": [2], "back": [-1]}
    integers |= {"middle": [1, 2], "outer": [1, 3], "three": [1, 2, 3], "flat": [-1], "far": [999]}
    integers |= {"l1": [1], "lh": [HEADS], "ld": [depth], "lw": [WIDTH], "rows": [-1, WIDTH]}
    integers |= {"split": [0, 0, HEADS, depth], "same": [0] * 4}
    weights |= {name: np.array(value, "f") for name, value in floats.items()}
    return parse(text, **weights, **{name: np.array(value) for name, value in integers.items()})


def batch(lengths, longest=None, left=False, seed=0):
    places = np.arange(longest or max(lengths))
    mask = ((places[::-1] if left else places) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(seed).integers(1, WORDS, mask.shape) * mask, "mask": mask}


def awkward(rows=3, length=9):
    """By name, batches whose masks are not what a tokenizer usually gives."""
    lengths = [length, 2, length - 4][:rows]
    holes, empty, twos = (batch(lengths, length, seed=seed) for seed in range(3))
    holes["mask"][:, 1::3], empty["mask"][-1], twos["mask"][0, 1] = 0, 0, 2
    return {
        "left": batch(lengths, length, left=True),
        "full": batch([length] * rows),
        "holes": holes,
        "empty": empty,
        "twos": twos,
    }
