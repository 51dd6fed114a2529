"""The `ai.onnx.ml` operators. Those on numbers are spelled to compute what ONNX Runtime does.

Trees, support vector machines, and whatever reads or makes strings and maps stay as they are.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import numpy_helper

from collage.graph.operators import Operator, Shape, Trait
from collage.graph.site import Rewrite, Site

DOMAIN = "ai.onnx.ml"

_OLDEST_OPSET = 9  # the first with Where and IsNaN
_NUMBERS = ("float32", "float64", "int32", "int64")
_MOST_KEYS = 1024  # each value is compared with every key
_TRANSFORMS = {b"NONE": None, b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}


def _spelled(
    name: str, spelling: Callable[[Rewrite, str], str | Sequence[str]], traits: Trait = Trait.NONE
) -> Operator:
    def checked(r: Rewrite) -> Sequence[str]:
        specs = map(r.model.spec, r.node.input)
        r.require(all(not s.opaque and s.dtype in _NUMBERS for s in specs), "it reads no numbers")
        if r.opset < _OLDEST_OPSET:
            free = all(other.domain or other.op_type == "Identity" for other in r.model.nodes)
            r.require(free, f"the model's opset is before {_OLDEST_OPSET}")
            r.opset, r.model.opsets = 13, r.model.opsets | {"": 13}
        results = spelling(r, r.input(0))
        return [results] if isinstance(results, str) else results

    return Operator(f"{DOMAIN}.{name}", traits, spelling=checked)


def _predicted(site: Site) -> list[tuple[str, Shape]]:
    """So that what follows a predictor can be placed. ONNX types few."""
    rows, _ = site.model.spec(site.input(0)).shape or ()
    site.require(not isinstance(rows, str))
    if site.node.op_type.endswith("Regressor"):
        return [("float32", [rows, site.setting("n_targets", 1)])]
    texts = site.setting("classlabels_strings")
    labels = texts or site.setting("classlabels_int64s") or site.setting("classlabels_ints", ())
    # Without probabilities, a support vector machine may score each pair of classes instead.
    pairs = site.node.op_type == "SVMClassifier" and not site.setting("prob_a") and len(labels) > 3
    columns = None if pairs or len(labels) < 2 else len(labels)
    return [("object" if texts else "int64", [rows]), ("float32", [rows, columns])]


def _columns(r: Rewrite, x: str) -> int:
    shape = r.shape(x)
    r.require(len(shape) in (1, 2) and isinstance(shape[-1], int))
    return int(shape[-1])


def _rows(r: Rewrite, x: str) -> str:
    """As a matrix of floats, in which a vector is one row."""
    floats = r.cast(x, "float32")
    return floats if len(r.shape(x)) == 2 else r.along("Unsqueeze", floats, 0)


def _equal(r: Rewrite, x: str, values: object, dtype: str) -> str:
    other = r.constant(values, dtype)
    if r.opset >= 11 or "int" in dtype:
        return r.op("Equal", x, other)
    differs = r.op("Or", r.op("Less", x, other), r.op("Greater", x, other))
    return r.op("Not", r.op("Or", differs, r.op("IsNaN", x)))


def _refusing(r: Rewrite, result: str, fault: str, what: str) -> str:
    """`result`, unless `fault` holds anywhere: an index outside its table is refused by all."""
    places = r.cast(fault, "int64")
    return r.op("Add", result, r.op("Gather", r.constant([0]), places, label=f"refuses {what}"))


def _scaler(r: Rewrite, x: str) -> str:
    offset, scale = r.settings["offset"], r.settings["scale"]
    r.require(len(offset) == len(scale) and len(scale) in (1, _columns(r, x)))
    dtype = "float64" if r.dtype(x) == "float64" else "float32"
    centred = r.op("Sub", r.cast(x, dtype), r.constant(offset, dtype))
    scaled = r.op("Mul", centred, r.constant(scale, dtype))
    return scaled if dtype == "float32" else r.cast(scaled, "float32")


def _normalizer(r: Rewrite, x: str) -> str:
    _columns(r, x)
    axis, norm = len(r.shape(x)) - 1, r.settings["norm"]
    r.require(norm in (b"MAX", b"L1", b"L2") and r.dtype(x) == "float32")
    if norm == b"MAX":
        present = r.op("Where", r.op("IsNaN", x), r.constant(np.finfo("f").min), x)
        size = r.along("ReduceMax", present, axis)
    else:
        terms = r.op("Abs", x) if norm == b"L1" else r.op("Mul", x, x)
        size = r.along("ReduceSum", terms, axis)
    if norm == b"L2":
        root = r.op("Sqrt", r.op("Div", terms, size))
        unit = r.op("Where", r.op("Less", x, r.constant(0)), r.op("Neg", root), root)
    else:
        unit = r.op("Div", x, size)
    return r.op("Where", _equal(r, size, 0, "float32"), x, unit)


def _imputer(r: Rewrite, x: str) -> str:
    dtype = r.dtype(x)
    kind = {"float32": "float", "int64": "int64"}[dtype]
    values = r.settings[f"imputed_value_{kind}s"]
    replaced = r.setting(f"replaced_value_{kind}", 0)
    r.require(len(values) in (1, _columns(r, x)))
    missing = r.op("IsNaN", x) if math.isnan(replaced) else _equal(r, x, replaced, dtype)
    return r.op("Where", missing, r.constant(values, dtype), x)


def _binarizer(r: Rewrite, x: str) -> str:
    r.require(r.dtype(x) == "float32")
    above = r.op("Greater", x, r.constant(r.setting("threshold", 0)))
    return _refusing(r, r.cast(above, "float32"), r.op("IsNaN", x), "NaN")


def _scores(r: Rewrite, x: str, count: int) -> str:
    weights = np.reshape(r.settings["coefficients"], (count, _columns(r, x)))
    product = r.op("MatMul", _rows(r, x), r.constant(np.ascontiguousarray(weights.T)))
    intercepts = r.setting("intercepts", ())
    return r.op("Add", product, r.constant(intercepts)) if len(intercepts) == count else product


def _transformed(r: Rewrite, scores: str, count: int) -> str:
    kind = _TRANSFORMS[r.setting("post_transform", b"NONE")]
    r.require(kind is None or count > 1)
    return r.op(kind, scores) if kind else scores


def _linear_regressor(r: Rewrite, x: str) -> str:
    r.require(r.dtype(x) == "float32")
    count = r.setting("targets", 1)
    return _transformed(r, _scores(r, x, count), count)


def _linear_classifier(r: Rewrite, x: str) -> tuple[str, str]:
    count = len(r.settings["intercepts"])
    if texts := r.setting("classlabels_strings"):
        labels = r.constant([text.decode() for text in texts], "object")
    else:
        labels = r.constant(r.settings["classlabels_ints"], "int64")
    r.require(1 < count == r.model.constants[labels].size)
    scores = _scores(r, x, count)
    best = r.op("ArgMax", scores, axis=1, keepdims=0)
    return r.op("Gather", labels, best), _transformed(r, scores, count)


def _array_feature_extractor(r: Rewrite, x: str) -> str:
    shape, indices = r.shape(x), r.node.input[1]
    r.require(shape and isinstance(shape[-1], int) and 0 not in r.shape(indices))
    if (known := r.model.constants.get(indices)) is not None:
        r.require(known.min() >= 0)
        taken = r.op("Gather", x, r.constant(known.reshape(-1), "int64"), axis=len(shape) - 1)
    else:
        flat = r.op("Reshape", indices, r.constant([-1], "int64"))
        taken = r.take(x, flat, "int64", len(shape) - 1)
    return taken if len(shape) > 1 else r.along("Unsqueeze", taken, 0)


def _feature_vectorizer(r: Rewrite, _: str) -> str:
    r.require([_columns(r, x) for x in r.node.input] == r.settings["inputdimensions"])
    return r.op("Concat", *(_rows(r, x) for x in r.node.input), axis=1)


def _one_hot_encoder(r: Rewrite, x: str) -> str:
    categories, rank = r.settings["cats_int64s"], len(r.shape(x))
    r.require(len(set(categories)) == len(categories))
    column = r.along("Unsqueeze", r.cast(x, "int64"), rank)
    hot = r.cast(_equal(r, column, categories, "int64"), "float32")
    if r.setting("zeros", 1):
        return hot
    unknown = r.op("Less", r.along("ReduceSum", hot, rank), r.constant(1))
    return _refusing(r, hot, unknown, "unknown categories")


def _label_encoder(r: Rewrite, x: str) -> str:
    keys, values = (_table(r, side) for side in ("keys", "values"))
    if "default_tensor" in r.settings:
        default = numpy_helper.to_array(r.settings["default_tensor"]).item()
    elif values.dtype.kind == "f":
        default = r.setting("default_float", -0.0)
    else:
        default = r.setting("default_int64", -1)
    r.require(keys.dtype == r.dtype(x) and not np.isnan(keys).any())
    r.require(len(values) == len(keys) == len(set(keys.tolist())) <= _MOST_KEYS)
    rank = len(r.shape(x))
    hits = r.cast(_equal(r, r.along("Unsqueeze", x, rank), keys, keys.dtype.name), "float32")
    numbered = r.op("Mul", hits, r.constant(np.arange(len(keys)) + 1))
    places = r.cast(r.along("ReduceSum", numbered, rank, keepdims=0), "int64")
    return r.op("Gather", r.constant([default, *values], values.dtype.name), places)


def _table(r: Rewrite, side: str) -> np.ndarray:
    if f"{side}_floats" in r.settings:
        return np.array(r.settings[f"{side}_floats"], np.float32)
    if f"{side}_int64s" in r.settings:
        return np.array(r.settings[f"{side}_int64s"], np.int64)
    table = numpy_helper.to_array(r.settings[f"{side}_tensor"])
    r.require(table.dtype.name in _NUMBERS)
    return table


OPERATORS = [
    _spelled("ArrayFeatureExtractor", _array_feature_extractor),
    _spelled("Binarizer", _binarizer),
    _spelled("FeatureVectorizer", _feature_vectorizer),
    _spelled("Imputer", _imputer, Trait.FINDS_NAN),
    _spelled("LabelEncoder", _label_encoder),
    _spelled("LinearClassifier", _linear_classifier),
    _spelled("LinearRegressor", _linear_regressor),
    _spelled("Normalizer", _normalizer),
    _spelled("OneHotEncoder", _one_hot_encoder),
    _spelled("Scaler", _scaler),
    Operator(f"{DOMAIN}.SVMClassifier {DOMAIN}.SVMRegressor", types=_predicted),
    Operator(f"{DOMAIN}.TreeEnsembleClassifier", Trait.FINDS_NAN, types=_predicted),
    Operator(f"{DOMAIN}.TreeEnsembleRegressor", Trait.FINDS_NAN, types=_predicted),
    Operator(f"{DOMAIN}.TreeEnsemble", Trait.FINDS_NAN),
]
