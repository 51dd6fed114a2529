"""Made-up reports of any size, for the page."""

import random

import awkward_module

BACKENDS = ["tvm", "tvm-tiled", "onednn", "onnxruntime"]


def report(reads, group_size=1, names=None):
    """A real one with another graph, where node i reads the nodes `reads[i]`. -1 is the input."""
    draw = random.Random(0)
    nodes = [
        {
            "name": names[i] if names else f"/block.{i // 50}/part.{i // 10 % 5}/node_{i}",
            "op": draw.choice(["Conv", "Relu", "Add"]),
            "inputs": [f"v{j}" for j in sources],
            "outputs": [f"v{i}"],
            "later": "a key that the page has never seen",
        }
        for i, sources in enumerate(reads)
    ]
    groups = []
    for start in range(0, len(nodes), group_size):
        own = nodes[start : start + group_size]
        outputs = [value for node in own for value in node["outputs"]]
        inputs = sorted({value for node in own for value in node["inputs"]} - set(outputs))
        group = {
            "backend": draw.choice(BACKENDS),
            "pattern": "made_up",
            "variant": "first",
            "layouts": ["plain"] * len(inputs + outputs),
            "nodes": [node["name"] for node in own],
            "cost_ms": draw.uniform(0.01, 2),
        }
        rival = group | {"backend": "mkl", "variant": "second", "cost_ms": 2.5 * group["cost_ms"]}
        groups.append(group | {"id": len(groups), "inputs": inputs, "outputs": outputs})
        groups[-1]["alternatives"] = [rival]
    value = {"shape": ["batch", 3, "past+seq"], "dtype": "float32", "constant": False}
    course = [{"seconds": 2.0 * i, "tried": 4, "gain": g} for i, g in enumerate([1, 1.25, 1.25], 1)]
    reach = {"competes": True, "able": f"0-{len(nodes) - 1}", "unmatched": "", "refused": []}
    return awkward_module.module().report | {
        "graph": {
            "inputs": ["v-1"],
            "outputs": [f"v{len(nodes) - 1}"],
            "nodes": nodes,
            "values": {f"v{i}": value for i in range(-1, len(nodes))},
        },
        "groups": groups,
        "conversions": [],
        "timed": [],
        "reasons": {
            "pins": {},
            "unimported": {},
            "backends": {name: reach | {"engine": name == "onnxruntime"} for name in BACKENDS},
        },
        "speedup": speedup(60.0, 1.24),
        "predicted_ms": sum(group["cost_ms"] for group in groups),
        "supports": {node["name"]: BACKENDS for node in nodes},
        "rejected": [
            {"backend": "mkl", "pattern": "p", "nodes": [n["name"]], "reason": "<b>too odd</b>"}
            for n in nodes[:1]
        ],
        "baselines": {"tvm": 4000.0, "onednn": 120.0},
        "search": {"level": "two-level", "winner_ms": 80.0, "generations": course, "stopped": "x"},
        "max_error": {f"v{len(nodes) - 1}": float("nan")},
        "later": [{"ranges": "1..512"}],
    }


def speedup(ms, ratio, **left_out):
    """A race in which OpenVINO takes `ratio` times as long, and ONNX Runtime twice that."""
    figures = {"median": ratio, "low": ratio - 0.02, "high": ratio + 0.02, "over": "openvino"}
    engines = {"onnxruntime": 2 * ratio * ms, "openvino": ratio * ms}
    return figures | {"ms": ms, "engines": engines, "left_out": left_out}


def with_ranges(small, large):
    """Two reports of one graph, as the placements of one module. `large` serves from n=40."""
    keys = ("groups", "conversions", "timed", "predicted_ms")
    points = [
        {"sizes": {"n": n}, "work": 10 * n * n + 3 * n, "placement": int(n >= 40), "ms": ms}
        | {"baselines": {"tvm": 3 * ms}, "speedup": speedup(ms, ratio)}
        for n, ms, ratio in ((8, 3.5, 1.24), (2, 1.5, 1.5), (100, 14.0, 0.8))
    ]
    return small | {
        "ranges": {"n": [2, 128]},
        "steps": {"n": 2},
        "work": "3*n+10*n*n",
        "points": points,
        "speedup": points[0]["speedup"],
        "placements": [
            {"least_work": work} | {key: report[key] for key in keys}
            for work, report in ((0, small), (15_000, large))
        ],
    }


def cells(count):
    """Branches, joins and skips, and an input that is read all the way down, as a mask is."""
    draw = random.Random(1)
    return [
        sorted(
            {max(-1, i - draw.choice([1, 1, 2, 4]))}
            | ({max(-1, i - draw.randint(2, 12))} if i % 3 == 0 else set())
            | ({-1} if i % 40 == 0 else set())
            | (set(range(i - 4, i)) if i % 10 == 9 else set())
        )
        for i in range(count)
    ]


def gathered(count):
    """A chain whose every link is read again at the end, so that nearly all edges are long."""
    return [[i - 1] for i in range(count - 1)] + [list(range(count - 1))]
