"""`ann.Classifier` and `ann.Regressor`."""

from inspect import signature

import pandas as pd
import pytest
from sklearn.base import clone

import ann
from ann.config.settings import OPTION_PARSERS
from ann.inference import dispatch
from tests.datasets import SMALL_OPTIONS, make_blobs
from tests.model import test_released_formats as released

X, Y = make_blobs(60)
QUICK_OPTIONS = SMALL_OPTIONS | {"epochs": 1, "compile": False}


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [(ann.Classifier, "predict"), (ann.Classifier, "predict_proba"), (ann.Regressor, "predict")],
)
def test_prediction_uses_device_parameter(estimator_class, method, monkeypatch):
    estimator, devices = estimator_class(**QUICK_OPTIONS, device="cpu").fit(X, Y), []
    monkeypatch.setattr(
        dispatch, "resolve_device", lambda _, device: devices.append(device) or "cpu"
    )
    getattr(estimator, method)(X)
    getattr(estimator.set_params(device="cuda:1"), method)(X)
    assert devices == ["cpu", "cuda:1"]


@pytest.mark.parametrize("estimator_class", [ann.Classifier, ann.Regressor])
def test_image_shape_treats_flat_rows_as_images(estimator_class):
    estimator = clone(estimator_class(**QUICK_OPTIONS, image_shape=(2, 2), augment=True)).fit(X, Y)
    assert estimator.model_.input_encoder.image_shape == (2, 2)
    assert len(estimator.predict(X)) == len(X)


@pytest.mark.parametrize("estimator_class", [ann.Classifier, ann.Regressor])
def test_constructor_has_typed_options_of_train(estimator_class):
    actual, expected = dict(signature(estimator_class).parameters), signature(ann.train).parameters
    option_names = OPTION_PARSERS.keys() - {"task", "out", "test_fraction"}
    assert set(actual) == {*option_names, "image_shape", "random_state"}
    assert [name for name in actual if actual[name] != expected[name]] == ["validation"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("file_format", released.PICKLE_FORMATS)
@pytest.mark.parametrize("case_name", ["classifier", "regressor"])
def test_released_pickle_clones_with_every_current_option(case_name, file_format):
    estimator = released.load_fixture(case_name, file_format)
    defaults = type(estimator)().get_params()
    expected = defaults | released.EXPECTED["estimators"][case_name]["parameters"]
    assert released.normalize_json(clone(estimator).get_params()) == expected


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b")])
def test_nullable_labels_keep_dtype_kind(dtype, kind):
    table, y = pd.DataFrame({"size": range(8)}), pd.Series([0, 1] * 4, dtype=dtype)
    classifier = ann.Classifier(epochs=1).fit(table, y)
    assert classifier.predict(table).dtype.kind == kind
    assert 0 <= classifier.score(table, y) <= 1


def test_missing_label_error_reports_row():
    with pytest.raises(ann.InputError, match=r"missing value .* in row 2"):
        ann.Classifier().fit(pd.DataFrame({"size": range(3)}), pd.Series(["a", "b", None]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator", [ann.Classifier(**QUICK_OPTIONS), ann.MLPClassifier(max_iter=1)]
)
def test_labels_differing_in_case_stay_separate_with_warning(estimator, caplog):
    assert list(estimator.fit(X, ["Yes", "yes", "no"] * 20).classes_) == ["Yes", "no", "yes"]
    assert caplog.text.count("'Yes' and 'yes' are separate classes") == 1
