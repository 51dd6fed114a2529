"""The `ai.onnx.ml` operators on numbers, as ordinary ones that compute what ONNX Runtime does.

Trees, support vector machines, and whatever reads or makes strings and maps stay as they are.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph.model import Model, attributes
from collage.optimizer.frontend.clean.rewrite import Rewrite, Unusual

DOMAIN = "ai.onnx.ml"

_OLDEST_OPSET = 9  # the first with Where and IsNaN
_NUMBERS = ("float32", "float64", "int32", "int64")
_MOST_KEYS = 1024  # each value is compared with every key
_PREDICTORS = ("SVMClassifier", "SVMRegressor", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_TRANSFORMS = {b"NONE": None, b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}


def opened(node: onnx.NodeProto, model: Model, names: set[str]) -> list[onnx.NodeProto] | None:
    """The nodes that replace `node`, or None."""
    if node.domain != DOMAIN or node.op_type not in _OPENERS:
        return None
    if any(s.opaque or s.dtype not in _NUMBERS for s in map(model.spec, node.input)):
        return None
    if model.opsets.get("", 0) < _OLDEST_OPSET:
        if not all(other.domain or other.op_type == "Identity" for other in model.nodes):
            return None
        model.opsets = model.opsets | {"": 13}
    rewrite = Rewrite(node, model, names)
    try:
        results = _OPENERS[node.op_type](rewrite, node.input[0])
    except (Unusual, KeyError, ValueError):  # the reference says what is wrong with it
        return None
    return rewrite.giving(*([results] if isinstance(results, str) else results))


def declare_types(node: onnx.NodeProto, model: Model) -> None:
    """Of the predictors that stay, so that what follows them can be placed. ONNX types few."""
    if node.domain != DOMAIN or node.op_type not in _PREDICTORS:
        return
    shape, settings = model.spec(node.input[0]).shape, attributes(node)
    if shape is None or len(shape) != 2 or isinstance(rows := shape[0], str):
        return
    if node.op_type.endswith("Regressor"):
        model.set_shape(
            node.output[0], onnx.TensorProto.FLOAT, [rows, settings.get("n_targets", 1)]
        )
        return
    texts = settings.get("classlabels_strings")
    labels = texts or settings.get("classlabels_int64s") or settings.get("classlabels_ints", ())
    model.set_shape(
        node.output[0], onnx.TensorProto.STRING if texts else onnx.TensorProto.INT64, [rows]
    )
    # Without probabilities, a support vector machine may score each pair of classes instead.
    pairs = node.op_type == "SVMClassifier" and not settings.get("prob_a") and len(labels) > 3
    columns = None if pairs or len(labels) < 2 else len(labels)
    model.set_shape(node.output[1], onnx.TensorProto.FLOAT, [rows, columns])


def _require(condition: object) -> None:
    if not condition:
        raise Unusual


def _columns(to: Rewrite, x: str) -> int:
    shape = to.model.spec(x).dims
    _require(len(shape) in (1, 2) and isinstance(shape[-1], int))
    return int(shape[-1])


def _rows(to: Rewrite, x: str) -> str:
    """As a matrix of floats, in which a vector is one row."""
    floats = to.cast(x, "float32")
    return floats if len(to.model.spec(x).dims) == 2 else to.along("Unsqueeze", floats, 0)


def _equal(to: Rewrite, x: str, values: Any, dtype: str) -> str:
    other = to.constant(values, dtype)
    if to.opset >= 11 or "int" in dtype:
        return to.op("Equal", x, other)
    differs = to.op("Or", to.op("Less", x, other), to.op("Greater", x, other))
    return to.op("Not", to.op("Or", differs, to.op("IsNaN", x)))


def _refusing(to: Rewrite, result: str, fault: str, what: str) -> str:
    """`result`, unless `fault` holds anywhere: an index outside its table is refused by all."""
    places = to.cast(fault, "int64")
    return to.op("Add", result, to.op("Gather", to.constant([0]), places, label=f"refuses {what}"))


def _scaler(to: Rewrite, x: str) -> str:
    offset, scale = to.settings["offset"], to.settings["scale"]
    _require(len(offset) == len(scale) and len(scale) in (1, _columns(to, x)))
    dtype = "float64" if to.model.spec(x).dtype == "float64" else "float32"
    centred = to.op("Sub", to.cast(x, dtype), to.constant(offset, dtype))
    scaled = to.op("Mul", centred, to.constant(scale, dtype))
    return scaled if dtype == "float32" else to.cast(scaled, "float32")


def _normalizer(to: Rewrite, x: str) -> str:
    _columns(to, x)
    axis, norm = len(to.model.spec(x).dims) - 1, to.settings["norm"]
    _require(norm in (b"MAX", b"L1", b"L2") and to.model.spec(x).dtype == "float32")
    if norm == b"MAX":
        present = to.op("Where", to.op("IsNaN", x), to.constant(np.finfo("f").min), x)
        size = to.along("ReduceMax", present, axis)
    else:
        terms = to.op("Abs", x) if norm == b"L1" else to.op("Mul", x, x)
        size = to.along("ReduceSum", terms, axis)
    if norm == b"L2":
        root = to.op("Sqrt", to.op("Div", terms, size))
        unit = to.op("Where", to.op("Less", x, to.constant(0)), to.op("Neg", root), root)
    else:
        unit = to.op("Div", x, size)
    return to.op("Where", _equal(to, size, 0, "float32"), x, unit)


def _imputer(to: Rewrite, x: str) -> str:
    dtype = to.model.spec(x).dtype
    kind = {"float32": "float", "int64": "int64"}[dtype]
    values = to.settings[f"imputed_value_{kind}s"]
    replaced = to.settings.get(f"replaced_value_{kind}", 0)
    _require(len(values) in (1, _columns(to, x)))
    missing = to.op("IsNaN", x) if math.isnan(replaced) else _equal(to, x, replaced, dtype)
    return to.op("Where", missing, to.constant(values, dtype), x)


def _binarizer(to: Rewrite, x: str) -> str:
    _require(to.model.spec(x).dtype == "float32")
    above = to.op("Greater", x, to.constant(to.settings.get("threshold", 0)))
    return _refusing(to, to.cast(above, "float32"), to.op("IsNaN", x), "NaN")


def _scores(to: Rewrite, x: str, count: int) -> str:
    weights = np.reshape(to.settings["coefficients"], (count, _columns(to, x)))
    product = to.op("MatMul", _rows(to, x), to.constant(np.ascontiguousarray(weights.T)))
    intercepts = to.settings.get("intercepts", ())
    return to.op("Add", product, to.constant(intercepts)) if len(intercepts) == count else product


def _transformed(to: Rewrite, scores: str, count: int) -> str:
    kind = _TRANSFORMS[to.settings.get("post_transform", b"NONE")]
    _require(kind is None or count > 1)
    return to.op(kind, scores) if kind else scores


def _linear_regressor(to: Rewrite, x: str) -> str:
    _require(to.model.spec(x).dtype == "float32")
    count = to.settings.get("targets", 1)
    return _transformed(to, _scores(to, x, count), count)


def _linear_classifier(to: Rewrite, x: str) -> tuple[str, str]:
    count = len(to.settings["intercepts"])
    if texts := to.settings.get("classlabels_strings"):
        labels = to.constant([text.decode() for text in texts], "object")
    else:
        labels = to.constant(to.settings["classlabels_ints"], "int64")
    _require(1 < count == to.model.constants[labels].size)
    scores = _scores(to, x, count)
    best = to.op("ArgMax", scores, axis=1, keepdims=0)
    return to.op("Gather", labels, best), _transformed(to, scores, count)


def _array_feature_extractor(to: Rewrite, x: str) -> str:
    shape, indices = to.model.spec(x).dims, to.node.input[1]
    _require(shape and isinstance(shape[-1], int) and 0 not in to.model.spec(indices).dims)
    if (known := to.model.constants.get(indices)) is not None:
        _require(known.min() >= 0)
        places = to.constant(known.reshape(-1), "int64")
    else:  # where `Gather` counts from the end, this operator refuses
        flat = to.op("Reshape", indices, to.constant([-1], "int64"))
        negative = to.op("Less", flat, to.constant(0, "int64"))
        places = to.op("Where", negative, to.constant(shape[-1], "int64"), flat)
    taken = to.op("Gather", x, places, axis=len(shape) - 1)
    return taken if len(shape) > 1 else to.along("Unsqueeze", taken, 0)


def _feature_vectorizer(to: Rewrite, _: str) -> str:
    _require([_columns(to, x) for x in to.node.input] == to.settings["inputdimensions"])
    return to.op("Concat", *(_rows(to, x) for x in to.node.input), axis=1)


def _one_hot_encoder(to: Rewrite, x: str) -> str:
    categories, rank = to.settings["cats_int64s"], len(to.model.spec(x).dims)
    _require(len(set(categories)) == len(categories))
    column = to.along("Unsqueeze", to.cast(x, "int64"), rank)
    hot = to.cast(_equal(to, column, categories, "int64"), "float32")
    if to.settings.get("zeros", 1):
        return hot
    unknown = to.op("Less", to.along("ReduceSum", hot, rank), to.constant(1))
    return _refusing(to, hot, unknown, "unknown categories")


def _label_encoder(to: Rewrite, x: str) -> str:
    keys, values = (_table(to, side) for side in ("keys", "values"))
    if "default_tensor" in to.settings:
        default = numpy_helper.to_array(to.settings["default_tensor"]).item()
    elif values.dtype.kind == "f":
        default = to.settings.get("default_float", -0.0)
    else:
        default = to.settings.get("default_int64", -1)
    _require(keys.dtype == to.model.spec(x).dtype and not np.isnan(keys).any())
    _require(len(values) == len(keys) == len(set(keys.tolist())) <= _MOST_KEYS)
    rank = len(to.model.spec(x).dims)
    hits = to.cast(_equal(to, to.along("Unsqueeze", x, rank), keys, keys.dtype.name), "float32")
    numbered = to.op("Mul", hits, to.constant(np.arange(len(keys)) + 1))
    places = to.cast(to.along("ReduceSum", numbered, rank, keepdims=0), "int64")
    return to.op("Gather", to.constant([default, *values], values.dtype.name), places)


def _table(to: Rewrite, side: str) -> np.ndarray:
    if f"{side}_floats" in to.settings:
        return np.array(to.settings[f"{side}_floats"], np.float32)
    if f"{side}_int64s" in to.settings:
        return np.array(to.settings[f"{side}_int64s"], np.int64)
    table = numpy_helper.to_array(to.settings[f"{side}_tensor"])
    _require(table.dtype.name in _NUMBERS)
    return table


_OPENERS: dict[str, Callable[[Rewrite, str], str | tuple[str, ...]]] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Binarizer": _binarizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
