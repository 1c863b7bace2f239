"""Free text: its detection, its encoding, and training on it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import ann
from ann.cli.main import main
from ann.data.schema import ProbeTargets
from ann.preprocessing import ngrams, text
from ann.preprocessing.table import TableEncoder
from ann.preprocessing.text import TextEncoder
from ann.preprocessing.text_selection import UNINFORMATIVE
from tests.steps import assert_identical
from tests.training.sources.windows import shrink_windows

WORDS = [
    "the",
    "flight",
    "crew",
    "seat",
    "was",
    "very",
    "today",
    "bag",
    "gate",
    "and",
    "my",
    "café",
]
QUICK_OPTIONS = {"epochs": 8, "ensemble": 2, "compile": False}


def make_reviews(row_count=300, seed=0, words=WORDS, keywords=("awful", "great"), separator=" "):
    """Return texts, and labels that one of their words determines."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    rows = (rng.permutation([*rng.choice(words, 7), keywords[label]]) for label in y)
    return pd.Series(list(map(separator.join, rows)), name="review"), y


def fit_table(y, **columns):
    targets = ProbeTargets(y, np.arange(len(y)), y.dtype.kind == "i")
    return TableEncoder.fit(pd.DataFrame(columns), targets=targets)


TEXTS, Y = make_reviews()
NEW_TEXTS, NEW_Y = make_reviews(60, seed=1)
NOISE = np.random.default_rng(2).normal(size=len(Y))
TABLE, NEW_TABLE = (
    pd.DataFrame({"size": NOISE[: len(it)], "review": it}) for it in (TEXTS, NEW_TEXTS)
)


@pytest.fixture(scope="module")
def model():
    return ann.train(TABLE, Y, **QUICK_OPTIONS)


def test_weights_match_scikit_learn_tfidf(monkeypatch):
    monkeypatch.setattr(text, "ENTRY_COUNT_MULTIPLE", 256)  # so that no text is truncated
    texts = TEXTS.drop_duplicates()
    actual = TextEncoder.fit(texts).compute_weights(NEW_TEXTS)
    blocks = [
        TfidfVectorizer(sublinear_tf=True, min_df=2, **options).fit(texts).transform(NEW_TEXTS)
        for options in ({"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 4)})
    ]
    # The Gram matrix does not depend on the order of the n-grams.
    expected = sum((block @ block.T).toarray() for block in blocks)
    np.testing.assert_allclose((actual @ actual.T).toarray(), expected, atol=1e-9)


def test_hashes_of_saved_models_are_stable():
    [chunk] = ngrams.iter_ngram_counts(["Ｏk 好!"])  # noqa: RUF001
    expected = [
        3953841246,
        1662774012,
        1919294708,
        522682594,
        2297601890,
        1147104399,
        3953841247,
        262407249,
        1758309323,
        135681871,
        3860958781,
        3678147813,
        1973502723,
        845963699,
    ]
    assert chunk.hashes.repeat(chunk.counts).tolist() == sorted(expected)


def test_long_text_keeps_its_highest_weights(monkeypatch):
    complete = TextEncoder.fit(TEXTS).compute_weights(NEW_TEXTS[:1]).data
    monkeypatch.setattr(text, "MAX_ENTRIES", 10)
    truncated = TextEncoder.fit(TEXTS).compute_weights(NEW_TEXTS[:1]).data
    np.testing.assert_allclose(np.sort(truncated), np.sort(complete)[-10:])


def test_missing_and_unknown_texts_encode_as_zeros():
    encoder = TextEncoder.fit(TEXTS)
    column = pd.Series([None, np.nan, "", "NA", "ж", 7, "\ud800"], dtype=object)
    encoder.encode_into(column, out := np.ones((len(column), encoder.entry_count)))
    assert not out.any()


@pytest.mark.parametrize(("noise_scale", "is_primary"), [(100, True), (0.4, False)])
def test_predictive_text_is_used(noise_scale, is_primary):
    encoder = fit_table(Y, size=Y + noise_scale * NOISE, review=TEXTS).columns[1]
    assert (encoder.kind, encoder.is_primary) == ("text", is_primary)


def test_uninformative_text_and_names_are_dropped():
    names = [f"Family{i}, {['Mr.', 'Mrs.'][label]} Given{i} Middle" for i, label in enumerate(Y)]
    table = fit_table(Y, size=NOISE, review=make_reviews(seed=3)[0], name=names)
    assert table.dropped_columns == {"review": UNINFORMATIVE, "name": "too few rows per value"}


def test_text_that_repeats_another_column_is_dropped():
    table = fit_table(Y + NOISE, mood=np.array(["low", "high"])[Y], review=TEXTS)
    assert table.dropped_columns == {"review": UNINFORMATIVE}


def test_text_columns_forces_an_uninformative_text():
    table = TABLE.assign(review=make_reviews(seed=3)[0])
    model = ann.train(table, Y, text_columns="review", epochs=1, compile=False)
    assert [column.kind for column in model.input_encoder.table.columns] == ["number", "text"]


def test_model_learns_from_text_and_round_trips(model, tmp_path):
    assert np.mean(model.predict(NEW_TABLE) == NEW_Y) > 0.95
    expected = model.predict_proba(NEW_TABLE)
    model.save(path := tmp_path / "model.safetensors")
    assert b"awful" not in path.read_bytes()
    for loaded in (ann.load(path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(loaded.predict_proba(NEW_TABLE), expected)
    actual = [model.predict_proba(row)[0] for row in NEW_TABLE.to_dict("records")]
    np.testing.assert_allclose(actual, expected, atol=1e-6)  # the later rows use the row kernel


def test_chinese_strings_train_without_a_table():
    language = {
        "words": list("这个酒店的房间服务很早餐"),
        "keywords": ("糟糕", "满意"),
        "separator": "",
    }
    (texts, y), (new_texts, new_y) = (make_reviews(seed=seed, **language) for seed in (0, 1))
    assert ann.Classifier(**QUICK_OPTIONS).fit(list(texts), y).score(list(new_texts), new_y) > 0.95
    assert fit_table(y, size=NOISE, review=texts).columns[1].kind == "text"


def test_regression_on_a_series_of_strings():
    model = ann.train(TEXTS, 10 * Y + NOISE, **QUICK_OPTIONS)
    assert np.abs(model.predict(NEW_TEXTS) - 10 * NEW_Y).mean() < 2.5
    assert model.predict(NEW_TABLE[["review"]].iloc[0]) == pytest.approx(
        model.predict(NEW_TEXTS)[:1], rel=1e-5
    )


def test_resume_is_bit_identical(tmp_path):
    options = QUICK_OPTIONS | {"epochs": 3}
    ann.train(TABLE, Y, **options, out=tmp_path, report=False, on_epoch=lambda record: True)
    expected = ann.train(TABLE, Y, **options)
    assert_identical(ann.train(TABLE, Y, resume=tmp_path).members, expected.members)


def test_command_streams_text_and_reports_it(tmp_path, monkeypatch):
    texts, y = make_reviews(900)
    texts.to_frame().assign(label=y).to_csv(path := tmp_path / "reviews.csv", index=False)
    shrink_windows(monkeypatch)
    arguments = [f"--data={path}", f"--out={tmp_path / 'run'}", "--epochs=3", "--no-compile"]
    assert main(["train", *arguments]) == 0
    model = ann.load(tmp_path / "run")
    assert model.metrics["streamed"] and np.mean(model.predict(NEW_TABLE) == NEW_Y) > 0.95
    assert "character n-grams" in (tmp_path / "run" / "report.html").read_text("utf-8")


def test_onnx_export_names_the_text_column(model, tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(ann.InputError, match=r"'review' is free text.*drop_columns"):
        model.export_onnx(tmp_path / "model.onnx")
