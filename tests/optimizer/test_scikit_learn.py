"""The operators of scikit-learn's exports become ordinary ones, with the same answers."""

import numpy as np
import onnx
import pytest
from models import assert_same, expected, failures, normal, parse

import collage
from collage.optimizer.frontend.job import prepare
from collage.settings.options import Options


def with_domain(text, opset=18, **constants):
    model = parse(text, opset, **constants)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    return model


def opened(model, **options):
    """The cleaned model as ONNX, and the operators of the domain that are left in it."""
    own = prepare(model, Options.parse(dry_run=True, **options)).model
    proto = own.proto(own.nodes, own.inputs, own.outputs, list(own.constants))
    return proto, {node.op_type for node in own.nodes if node.domain}


ROWS = np.array(
    [[1, -2, 3], [0, 0, 0], [-1, -2, -3], [np.nan, 1, 2], [np.inf, 1, 2], [1e30, -1, 0]], "f"
)
SCORES = "coefficients=[1.,0.,2.,-1.,1.,0.5], intercepts=[0.25,-1.]"
FORMS = [
    ("Scaler<offset=[1.,2.,3.], scale=[2.,0.5,-1.]>(x)", ROWS),
    ("Scaler<offset=[1e9], scale=[2.]>(x)", np.array([1e9 + 1, 1e9 - 3])),
    ("Scaler<offset=[0.5], scale=[2.]>(x)", np.array([[7, -3]])),
    *((f'Normalizer<norm="{norm}">(x)', ROWS) for norm in ("MAX", "L1", "L2")),
    ('Normalizer<norm="L2">(x)', ROWS[0]),
    ("Imputer<imputed_value_floats=[7.,8.,9.], replaced_value_float=nan>(x)", ROWS),
    ("Imputer<imputed_value_floats=[7.], replaced_value_float=0.>(x)", ROWS),
    ("Imputer<imputed_value_int64s=[7], replaced_value_int64=-1>(x)", np.array([[-1, 2**40]])),
    ("Binarizer<threshold=1.>(x)", ROWS[:3]),
    (f"LinearRegressor<{SCORES}, targets=2>(x)", ROWS[:3]),
    ("LinearRegressor<coefficients=[1.,0.,2.]>(x)", ROWS[0]),
    ("ArrayFeatureExtractor(x, places)", ROWS),
    ("ArrayFeatureExtractor(x, places)", ROWS[0]),
    ("FeatureVectorizer<inputdimensions=[2,2]>(x, x)", np.array([[1, 2], [3, 4]])),
    ("OneHotEncoder<cats_int64s=[5,-1,2]>(x)", np.array([[2.5, 5], [-1, 7]], "f")),
    ("LabelEncoder<keys_int64s=[5,2], values_floats=[0.5,3.]>(x)", np.array([2, 9, 5])),
    ("LabelEncoder<keys_floats=[0.,-2.], values_int64s=[4,3]>(x)", ROWS),
]


def single(form, x, opset=18, outputs="y"):
    model = with_domain(
        f"g (float{list(x.shape)} x) => ({outputs}) {{ {outputs} = ai.onnx.ml.{form} }}",
        opset,
        places=np.array([[2], [0]]),
    )
    model.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return model


def assert_opens(model, x):
    proto, left = opened(model)
    assert left == set()
    for got, want in zip(*(expected(m, {"x": x}).values() for m in (proto, model)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-7)
        else:
            assert got.tolist() == want.tolist()


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(("form", "x"), FORMS, ids=[form.split("<")[0] for form, _ in FORMS])
def test_an_operator_opens_to_what_onnx_runtime_computes(form, x, opset):
    assert_opens(single(form, x, opset), x)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("labels", ["classlabels_ints=[7,3]", 'classlabels_strings=["a","é"]'])
def test_a_linear_classifier_gives_its_labels_and_scores(labels, transform):
    form = f'LinearClassifier<{SCORES}, {labels}, post_transform="{transform}">(x)'
    assert_opens(single(form, ROWS[:4], outputs="label, scores"), ROWS[:4])


def test_what_onnx_runtime_refuses_is_refused_on_kernels():
    text = """g (float[n,2] x, int64[n] kind) => (float[n,2] y, float[n,2] z) {
        y = ai.onnx.ml.Binarizer(x)  z = ai.onnx.ml.OneHotEncoder<cats_int64s=[1,2], zeros=0>(kind)
        }"""
    model, call = with_domain(text), {"x": normal(2, 2), "kind": np.array([2, 1])}
    module = collage.optimize(model, inputs=call, backends="tvm", search="op", threads=1)
    assert failures(module) == []
    assert_same(module.run(call), expected(model, call))
    for wrong in ({"kind": np.array([2, 3])}, {"x": np.full((2, 2), np.nan, "f")}):
        with pytest.raises(Exception, match=r"NaN|Unknown Category"):
            expected(model, call | wrong)
        with pytest.raises(collage.InputError, match=r"refuses (NaN|unknown categories)"):
            module.run(call | wrong)


def test_a_table_is_checked_on_values_that_stay_in_their_columns():
    x = np.array([[1, 50], [2, 60], [3, 70]], "f")
    model = single("Scaler<offset=[0.], scale=[2.]>(x)", x)
    for call in prepare(model, Options.parse(inputs=x)).samples:
        assert np.sort(call["x"], axis=0).tolist() == x.tolist()


def pipelines():
    from sklearn import compose, decomposition, ensemble, impute, linear_model, svm
    from sklearn import feature_selection as selection
    from sklearn import preprocessing as pre
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline

    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), pre.RobustScaler()), [0, 1, 2]),
        (pre.OneHotEncoder(handle_unknown="ignore"), [4]),
        (pre.Binarizer(), [3]),
    )
    linear = [pre.MinMaxScaler(), decomposition.PCA(3), pre.Normalizer()]
    return [
        (make_pipeline(pre.StandardScaler(), MLPClassifier((8,), max_iter=5)), {"ZipMap"}),
        (make_pipeline(columns, linear_model.LogisticRegression()), {"ZipMap"}),
        (make_pipeline(*linear, linear_model.Ridge()), set()),
        (make_pipeline(selection.SelectKBest(k=2), pre.MaxAbsScaler(), svm.LinearSVR()), set()),
        (make_pipeline(pre.StandardScaler(), svm.SVC()), {"SVMClassifier", "ZipMap"}),
        (
            make_pipeline(pre.StandardScaler(), ensemble.RandomForestClassifier(2)),
            {"TreeEnsembleClassifier", "ZipMap"},
        ),
    ]


@pytest.mark.filterwarnings("ignore")
def test_real_exports_leave_only_trees_kernel_machines_and_maps_to_an_engine():
    export = pytest.importorskip("skl2onnx").to_onnx
    x, y = normal(60, 5), np.arange(60) % 3
    x[:, 4] = np.arange(60) % 4
    for pipeline, staying in pipelines():
        model = export(pipeline.fit(x, y), x[:1])
        proto, left = opened(model, input_shapes="1..64x5")
        assert left == staying
        got, want = (expected(m, {"X": x}) for m in (proto, model))
        for outputs in (got, want):
            for name in (name for name, value in outputs.items() if isinstance(value, list)):
                outputs[name] = np.array([list(row.values()) for row in outputs[name]])
        assert_same(got, want)
        symbols = prepare(model, Options.parse(dry_run=True, input_shapes="1..64x5")).model.symbols
        assert [symbol.name for symbol in symbols] == ["X_0"]
