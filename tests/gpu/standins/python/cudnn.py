"""The real cuDNN frontend, with plans that compute from the graph's own serialized form."""

import importlib
import json
import math
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import standin

_path = sys.path[:]
sys.path[:] = [entry for entry in _path if Path(entry) != Path(__file__).parent]
del sys.modules["cudnn"]
real = importlib.import_module("cudnn")  # which takes this module's place
sys.path[:] = _path

_NOTES = real.numerical_note
_WORKSPACE = 2048
_PLANS = {
    "tensor_core": {_NOTES.TENSOR_CORE},
    "down_converting": {_NOTES.DOWN_CONVERT_INPUTS},
    "unbuildable": set(),
    "plain": set(),
}


def _planted(when, graph):
    """STANDIN_CUDNN_FAULTS is JSON, such as {"TANH_FWD": "wrong"}. Gives the error in a value."""
    faults = json.loads(os.environ.get("STANDIN_CUDNN_FAULTS", "{}"))
    for node in graph["nodes"]:
        match when, faults.get(node.get("mode", node["tag"])):
            case "planning", "crash":
                os.abort()
            case "planning", "error":
                raise RuntimeError("detail::finalize failed: CUDNN_STATUS_INTERNAL_ERROR")
            case "planning", "unsupported":
                raise real.cudnnGraphNotSupportedError("No valid engine configs")
            case "running", "sticky":
                standin.runtime.standin_fault()
            case "running", "wrong":
                return 1
    return 0


class Graph(real.pygraph):
    def __init__(self, **settings):
        super().__init__(sm_version=90, **settings)
        self.__dict__["state"] = {"barred": set(), "plan": None}

    def build_operation_graph(self):
        self._ensure_lowered()
        self.state["graph"] = json.loads(repr(self._lowered_graph))

    def create_execution_plans(self, modes):
        self.state["plans"] = list(_PLANS)[: 4 if real.heur_mode.FALLBACK in modes else 2]

    def deselect_numeric_notes(self, notes):
        self.state["barred"].update(notes)

    def deselect_workspace_greater_than(self, limit):
        assert limit >= _WORKSPACE

    def check_support(self):
        _planted("planning", self.state["graph"])
        if any(t["dim"][0] == standin.count("batch with no plan") for t in self._results()):
            raise real.cudnnGraphNotSupportedError("no engine takes this size")
        for port in "KQ":
            if self._length(port) == 1 and (port == "K" or standin.count("no plan for one query")):
                raise real.cudnnGraphNotSupportedError(f"no engine takes a single row of {port}")
        if all(_PLANS[name] & self.state["barred"] for name in self.state["plans"]):
            raise real.cudnnGraphNotSupportedError("every plan is deselected")

    def _length(self, port):
        graph = self.state["graph"]
        uid = graph["nodes"][0]["inputs"].get(port)
        return next((tensor["dim"][2] for tensor in graph["tensors"] if tensor["uid"] == uid), None)

    def _results(self):
        made = {uid for node in self.state["graph"]["nodes"] for uid in node["outputs"].values()}
        return [tensor for tensor in self.state["graph"]["tensors"] if tensor["uid"] in made]

    def get_execution_plan_count(self):
        return len(self.state["plans"])

    def get_plan_name_at_index(self, index):
        return self.state["plans"][index]

    def build_plan_at_index(self, index):
        name = self.state["plans"][index]
        if name == "unbuildable" or _PLANS[name] & self.state["barred"]:
            raise real.cudnnGraphNotSupportedError(name)
        self.state["plan"] = name
        standin.add("plans", 1)

    def get_workspace_size(self):
        return _WORKSPACE + max(math.prod(t["dim"]) for t in self.state["graph"]["tensors"])

    def execute(self, addresses, workspace, handle):
        graph, plan = self.state["graph"], self.state["plan"]
        assert plan and all(type(a) is int and not a % 16 for a in (*addresses.values(), workspace))
        alive, size = weakref.ref(self), self.get_workspace_size()

        def run():
            assert alive() is not None, "a plan's kernels go with it"
            standin.view(workspace, np.uint8, [size])[:] = 0xFF
            _run(graph, plan, addresses)

        standin.enqueue(handle.stream, run)


def _run(graph, plan, addresses):
    specs = {tensor["uid"]: tensor for tensor in graph["tensors"]}
    memory = {
        uid: standin.view(addresses[uid], standin.TYPES[t["data_type"]], t["dim"], t["stride"])
        for uid, t in specs.items()
        if not t["is_virtual"]
    }
    values = {uid: array.astype(np.float32) for uid, array in memory.items()}
    for node in graph["nodes"]:
        operands = {port: values[uid] for port, uid in node["inputs"].items()}
        if plan != "plain" and node["tag"] != "POINTWISE":
            operands |= {p: standin.tf32(x) for p, x in operands.items() if "SEQ_LEN" not in p}
        (uid,) = node["outputs"].values()
        values[uid] = _OPERATIONS[node["tag"]](node, specs[uid]["dim"], **operands)
        assert list(values[uid].shape) == specs[uid]["dim"]
        values[uid] += _planted("running", {"nodes": [node]})
        if uid in memory:
            memory[uid][...] = values[uid]


def _taps(node, large, small, weight):
    """The padded shape and its inner part, and for each tap of the filter the part it meets."""
    assert node["math_mode"] == "CROSS_CORRELATION"
    axes = list(zip(large[2:], node["pre_padding"], node["post_padding"], strict=True))
    padded = [before + size + after for size, before, after in axes]
    steps = list(zip(node["stride"], node["dilation"], small[2:], strict=True))
    for size, (stride, dilation, count), width in zip(padded, steps, weight.shape[2:], strict=True):
        assert count == (size - (width - 1) * dilation - 1) // stride + 1
    taps = {
        tap: [slice(k * d, k * d + n * s, s) for k, (s, d, n) in zip(tap, steps, strict=True)]
        for tap in np.ndindex(weight.shape[2:])
    }
    return [*large[:2], *padded], (..., *(slice(b, b + n) for n, b, _ in axes)), taps


def _grouped(data, weight, groups, transposed=False):
    matrices = weight.reshape(groups, -1, weight.shape[1]).astype(np.float64)
    columns = data.reshape(len(data), groups, data.shape[1] // groups, -1).astype(np.float64)
    result = (matrices.swapaxes(1, 2) if transposed else matrices) @ columns
    return result.reshape(len(data), -1, *data.shape[2:])


def _forward(node, shape, X, W):
    size, inner, taps = _taps(node, X.shape, shape, W)
    padded, groups = np.zeros(size), X.shape[1] // W.shape[1]
    padded[inner] = X
    terms = ((padded[(..., *part)], W[(..., *tap)]) for tap, part in taps.items())
    return sum(_grouped(x, w, groups) for x, w in terms)


def _backward(node, shape, DY, W):
    size, inner, taps = _taps(node, shape, DY.shape, W)
    padded, groups = np.zeros(size), shape[1] // W.shape[1]
    for tap, part in taps.items():
        padded[(..., *part)] += _grouped(DY, W[(..., *tap)], groups, transposed=True)
    return padded[inner]


def _number(node, key, default):
    return default if node[key] is None else np.frombuffer(bytes.fromhex(node[key]), ">f4")[0]


def _pointwise(node, shape, IN_0, IN_1=None):
    x, low = IN_0, _number(node, "relu_lower_clip", 0)
    if node["mode"] == "RELU_FWD" and os.environ.get("STANDIN_LOSES_NAN"):
        x = np.where(np.isnan(x), low, x)
    below = low + _number(node, "relu_lower_clip_slope", 0) * (x - low)
    return {
        "ADD": lambda: x + IN_1,
        "RELU_FWD": lambda: np.where(x < low, below, x).clip(
            None, _number(node, "relu_upper_clip", np.inf)
        ),
        "SIGMOID_FWD": lambda: 1 / (1 + np.exp(-x)),
        "SWISH_FWD": lambda: x / (1 + np.exp(-_number(node, "swish_beta", 1) * x)),
        "TANH_FWD": lambda: np.tanh(x),
        "GELU_FWD": lambda: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    }[node["mode"]]()


def _attention(node, shape, Q, K, V, Bias=None, SEQ_LEN_Q=None, SEQ_LEN_KV=None):
    """It reads every row that its plan has, as a kernel that loads whole tiles may."""
    scores = Q @ K.swapaxes(2, 3) * _number(node, "attn_scale_value", 1)
    if Bias is not None:
        assert Bias.shape[2:] == scores.shape[2:] and np.isfinite(Bias).all()
        scores = scores + Bias
    if node["padding_mask"]:
        assert SEQ_LEN_Q.all() and SEQ_LEN_KV.all() and SEQ_LEN_KV.max() <= K.shape[2]
        scores = np.where(np.arange(K.shape[2]) < SEQ_LEN_KV, scores, -np.inf)
        scores = np.where(np.arange(Q.shape[2])[:, None] < SEQ_LEN_Q, scores, np.nan)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ V


_OPERATIONS = {
    "CONV_FPROP": _forward,
    "CONV_DGRAD": _backward,
    "POINTWISE": _pointwise,
    "SDPA": _attention,
}
real.pygraph = Graph
real.DeviceInfo.total_memory = 1 << 30
real.create_handle = lambda: real.Handle(real._pybind_module.create_handle(), 0, 0)
