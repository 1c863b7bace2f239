"""Column types: inference, the options that override it, and values that must stay distinct."""

import json
import string

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ann
from ann import InputError, load_data
from ann.cli.main import main
from ann.config.settings import Settings
from ann.preprocessing import column_types
from ann.preprocessing.table import TableEncoder
from tests.datasets import SMALL_OPTIONS

QUICK_OPTIONS = SMALL_OPTIONS | {"compile": False}
DISTINCT_VALUES = [
    ["Mb", "MB", "other"],
    ["3.1", "3.10", "other"],
    ["3.1", "3.10", "3.9"],
    ["007", "7", "other"],
    ["007", "7", "12"],
    ["NA", None, "ZA"],
    ["AA", "Aa", "aa"],
    ["m²", "m2", "km"],
    ["none", "unknown", "1"],
    ["00501", "02134", "60601"],
    [str(4000123412341234 + 10**9 * index) for index in range(4)],
    [str(1234567890123456700 + index) for index in range(4)],
    [*(str(1234567890123456700 + index) for index in range(3)), None],
    [str(10**30 + index) for index in range(4)],
]


def fit_encoder(x, **options):
    encoder = TableEncoder.fit(x, Settings(**options))
    return TableEncoder.from_json(json.loads(json.dumps(encoder.to_json(), allow_nan=False)))


def get_kinds(encoder):
    return {column.name: column.kind for column in encoder.columns}


def write_table(table, path):
    if path.suffix == ".csv":
        table.to_csv(path, index=False)
    else:
        table.to_excel(path, index=False)
    return path


@pytest.mark.parametrize("name", ["unit", "account_id"])
@pytest.mark.parametrize("values", DISTINCT_VALUES, ids=str)
def test_distinct_values_get_distinct_codes(tmp_path, load_streamed, name, values):
    table = pd.DataFrame({name: values * 10, "size": 0.5, "label": "a"})
    x = table.drop(columns="label")
    expected = fit_encoder(x).encode(x, "x")
    assert len(set(expected[:, 0])) == len(values) and expected.min() == 0
    csv_path = write_table(table, tmp_path / "table.csv")
    workbook_path = write_table(table, tmp_path / "table.xlsx")
    for data in (load_data(csv_path), load_streamed(csv_path), load_data(workbook_path)):
        encoder = fit_encoder(data.x_train)
        np.testing.assert_array_equal(encoder.encode(data.x_train, "x"), expected)
    for index, value in enumerate(values):
        assert encoder.encode({name: value}, "x")[0, 0] == expected[index, 0]
        path = write_table(table[index : index + 1], tmp_path / "new.csv")
        new = load_data(path, expected=data.expected, labelled=False, header=True)
        assert encoder.encode(new.x_train, "x")[0, 0] == expected[index, 0]


SPELLINGS = st.text("aAnN0137.", min_size=1, max_size=3)


@given(st.lists(SPELLINGS, min_size=2, max_size=6, unique=True))
def test_frequent_spellings_stay_distinct(spellings):
    x = pd.DataFrame({"code": [*spellings, "x", "y", "z", "w", "v", "u"] * 5})
    assert len(set(fit_encoder(x).encode(x, "x")[:, 0])) == x["code"].nunique()


CELL_POOLS = [
    *DISTINCT_VALUES,
    [1, 2.5, None, -3],
    [1, 2, "3+", None],
    ["$1,200", "(79.92)", "5%", "NA"],
    ["2024-01-31", "2023-05-06", None],
    [True, False],
    ["Yes", "Yes", "Yes", "Yes", " yes", "No", "?"],
]


@given(st.lists(st.sampled_from(CELL_POOLS), min_size=1, max_size=3), st.integers(0, 99))
def test_csv_dataframe_and_workbook_agree(tmp_path_factory, pools, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("agreement")
    columns = {f"c{i}": rng.choice(np.array(pool, object), 40) for i, pool in enumerate(pools)}
    x = pd.DataFrame(columns).infer_objects().assign(size=rng.integers(99, size=40) / 4)
    expected = fit_encoder(x).encode(x, "x")
    for name in ("table.csv", "table.xlsx"):
        actual = load_data(write_table(x.assign(label="a"), directory / name), header=True).x_train
        np.testing.assert_allclose(fit_encoder(actual).encode(actual, "x"), expected)


def test_occasional_variants_join_main_spelling(get_log_text):
    x = pd.DataFrame({"answer": ["Yes"] * 50 + ["yes", " Yes", "YES."] + ["No"] * 40})
    assert fit_encoder(x).encode(x, "x")[:, 0].tolist() == [0] * 53 + [1] * 40
    assert "'yes' as 'Yes'" in get_log_text()


def test_codes_below_head_of_sorted_file_keep_their_text(write_file):
    rows = [f"{code},{size},a\n" for code in ("94105", "00501") for size in range(9000)]
    x = load_data(write_file("zip,size,label\n" + "".join(rows))).x_train
    assert set(x["zip"]) == {"94105", "00501"}


def test_zero_padded_codes_are_categories_unless_they_rarely_repeat():
    codes = [f"{number:05}" for number in range(0, 20_000, 200)]
    assert len(fit_encoder(pd.DataFrame({"zip": codes * 10})).columns[0].values) == 100
    assert get_kinds(fit_encoder(pd.DataFrame({"depth": codes}))) == {"depth": "number"}


def test_long_integers_are_categories_unless_they_rarely_repeat():
    x = pd.DataFrame({"card": 2**60 + np.arange(100) % 4, "ns": 2**60 + 10**12 * np.arange(100)})
    encoder = fit_encoder(x)
    assert get_kinds(encoder) == {"card": "category", "ns": "number"}
    assert encoder.encode(x, "x")[:4, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("name", "repeat_count"), [("store", 4), ("store_id", 2)])
def test_category_dtype_codes_every_value(name, repeat_count):
    x = pd.DataFrame({name: pd.Categorical([f"s{index}" for index in range(100)] * repeat_count)})
    assert set(fit_encoder(x).encode(x, "x")[:, 0]) == set(range(100))


def test_category_limit_is_logged_and_option_lifts_it(monkeypatch, get_log_text):
    x = pd.DataFrame({"shop": [f"s{index}" for index in range(1500)] * 6})
    assert len(fit_encoder(x).columns[0].values) == 1500
    monkeypatch.setattr(column_types, "MAX_CATEGORIES", 1000)
    assert len(fit_encoder(x).columns[0].values) == 1000
    assert "500 of 1,500 values have no code" in get_log_text()
    assert len(fit_encoder(x, categorical_columns=("shop",)).columns[0].values) == 1500


@pytest.mark.parametrize("name", ["No", "Idx", "编号", "学号"])
@pytest.mark.parametrize("first", [0, 1, 1001, 20_240_001])
def test_row_number_is_dropped_under_any_name(name, first):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({name: first + np.arange(2000), "x": rng.normal(size=2000)})
    subsets = [x, x.astype(float), x.astype(str), x.sample(100, random_state=0)]
    subsets.append(x.sample(1600, random_state=0).sort_index().reset_index(drop=True))
    for subset in subsets:
        assert fit_encoder(subset).dropped_columns == {name: "a row number"}
    assert not fit_encoder(x, numeric_columns=(name,)).dropped_columns


def test_shuffled_row_number_is_dropped():
    x = pd.DataFrame({"No": np.random.default_rng(0).permutation(50), "x": np.arange(50) % 7})
    assert fit_encoder(x).dropped_columns == {"No": "a row number"}


@pytest.mark.parametrize("values", [range(1950, 2020), range(18, 88), range(0, 700, 10)])
def test_years_ages_and_grids_are_not_row_numbers(values):
    assert not fit_encoder(pd.DataFrame({"a": values, "b": np.arange(70) % 7})).dropped_columns


@pytest.mark.filterwarnings("error")
def test_infinity_among_integers_raises_without_numpy_warning():
    x = pd.DataFrame({"a": [np.inf, *range(30)]})
    with pytest.raises(InputError, match="'a' has infinity in row 0"):
        fit_encoder(x).encode(x, "x")


def test_row_number_is_kept_if_no_other_column_is():
    assert get_kinds(fit_encoder(pd.DataFrame({"n": range(50), "c": 1}))) == {"n": "number"}


def make_option_table():
    index = np.arange(60)
    return pd.DataFrame(
        {
            "grade, coded": index % 3,
            "rooms": np.array(["1", "2", "many"])[index % 3],
            "size": [*map(str, index[:58] * 3), "huge", "tiny"],
            "review": np.array(["good", "bad"])[index % 2],
            "leak": index % 2,
            "day": [f"01/{1 + number % 12:02}/2021" for number in index],
            "label": index % 2,
        }
    )


TYPE_OPTIONS = {
    "categorical_columns": ["grade, coded", "Size"],
    "numeric_columns": "rooms",
    "text_columns": ["review"],
    "drop_columns": ["leak"],
    "day_first": True,
}


def assert_options_applied(model):
    encoder = model.input_encoder.table
    expected = {"grade, coded": "category", "rooms": "number", "size": "category", "day": "date"}
    assert get_kinds(encoder) == expected | {"review": "text"}
    assert list(encoder.dropped_columns) == ["leak"]
    assert {"huge", "tiny"} <= set(encoder.columns[2].values)
    assert model.settings.day_first and encoder.columns[4].day_first


def test_type_options_apply_in_train_and_estimator(tmp_path):
    table = make_option_table()
    path, y = write_table(table, tmp_path / "table.csv"), table.pop("label")
    options = QUICK_OPTIONS | TYPE_OPTIONS
    assert_options_applied(ann.train(table, y, **options))
    assert_options_applied(ann.Classifier(**options).fit(table, y).model_)
    assert_options_applied(model := ann.train(path, **options))
    assert_options_applied(ann.train(path, start=model, epochs=1, compile=False))
    with pytest.raises(InputError, match=r"drop_columns is .* in a trained model"):
        ann.train(path, start=model, drop_columns="rooms")


def test_type_options_apply_in_command_and_after_resume(tmp_path):
    path, run = write_table(make_option_table(), tmp_path / "table.csv"), str(tmp_path / "run")
    flags = ["--categorical-columns", '"grade, coded"', "--categorical-columns", "size"]
    flags += ["--numeric-columns", "rooms", "--text-columns", "review", "--drop-columns", "leak"]
    flags += ["--day-first", "--no-compile", "--no-report", "--test-fraction", "0", "--epochs", "1"]
    assert main(["train", "--data", str(path), "--out", run, *flags]) == 0
    assert main(["train", "--resume", run, "--epochs", "2"]) == 0
    assert_options_applied(ann.load(run))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_columns": "colour"}, "drop_columns names 'colour', but the columns are"),
        ({"drop_columns": "size", "numeric_columns": "size"}, "'size' is in both"),
        ({"numeric_columns": "review"}, "'review' is in numeric_columns, but has no number"),
        ({}, "'01/02/2021', where the day or the month may come first.*--day-first"),
    ],
)
def test_invalid_or_missing_type_option_raises(options, message):
    table = make_option_table()
    with pytest.raises(InputError, match=message):
        ann.train(table, table.pop("label"), **options)


def test_type_option_with_array_raises():
    with pytest.raises(InputError, match="drop_columns needs a table"):
        ann.train(np.eye(4), [0, 1, 0, 1], drop_columns=[0])


@pytest.mark.parametrize(("day_first", "expected"), [(True, "2021-02-01"), (False, "2021-01-02")])
@pytest.mark.parametrize("separator", "/.")
def test_day_first_fixes_date_order(day_first, expected, separator):
    x = pd.DataFrame({"day": ["01/02/2021", "01/03/2021"]}).replace("/", separator, regex=True)
    encoder = fit_encoder(x, day_first=day_first)
    assert (encoder.encode(x, "x")[0] == encoder.encode({"day": expected}, "x")[0]).all()
    with pytest.raises(InputError, match=f"contradicts day_first={day_first}"):
        encoder.encode({"day": "01/31/2021" if day_first else "31/01/2021"}, "x")


def test_one_cell_does_not_change_date_order():
    x = pd.DataFrame({"day": ["01/31/2021", *(f"{day:02}/02/2021" for day in range(1, 29))]})
    assert fit_encoder(x).columns[0].day_first


@pytest.mark.parametrize("dtype", [None, str])
def test_naive_and_aware_times_do_not_mix(dtype):
    times = pd.Series(pd.date_range("2024-01-01", periods=48, freq="h", tz="Asia/Tokyo"))
    variants = (times, times.dt.tz_convert("UTC"), times.dt.tz_localize(None))
    aware, utc, naive = (v.astype(dtype or v.dtype).to_frame("time") for v in variants)
    encoder = fit_encoder(aware)
    np.testing.assert_array_equal(encoder.encode(utc, "x"), encoder.encode(aware, "x"))
    for training, new in ((aware, naive), (naive, aware)):
        with pytest.raises(InputError, match=r"'time'.*time zone (Asia/Tokyo|\+09:00)"):
            fit_encoder(training).encode(new, "x")


@pytest.mark.parametrize("mark", ["无", "缺失", "/", "#NV", "unknown"])
@pytest.mark.parametrize("mark_count", [8, 60])
def test_any_missing_mark_leaves_column_numeric(
    write_file, load_streamed, get_log_text, mark, mark_count
):
    cells = [f"{0.37 * index:.2f}" for index in range(32)]
    cells[5:5] = [mark] * mark_count
    path = write_file("a,label\n" + "".join(f"{cell},x\n" for cell in cells))
    x = load_data(path).x_train
    assert x["a"].dtype == float and x["a"].isna().sum() == mark_count
    assert repr(mark) in get_log_text()
    for training in (x, load_streamed(path).train.sample().x, pd.DataFrame({"a": cells})):
        encoder = fit_encoder(training)
        assert encoder.encode({"a": mark}, "x").tolist() == [[encoder.columns[0].median, 1]]


def test_mixed_codes_are_not_numeric():
    tickets = [*map(str, range(1000, 1060)), *(f"PC {c}" for c in string.ascii_uppercase)]
    assert get_kinds(fit_encoder(pd.DataFrame({"ticket": tickets * 5}))) == {"ticket": "category"}


def test_dropped_column_is_not_parsed_in_training_or_prediction(write_file):
    rows = "".join(f"1,{250 + index};{index % 4};{index % 2}\n" for index in range(8))
    path = write_file("ambiguous;size;label\n" + rows)
    model = ann.train(path, drop_columns="ambiguous", **QUICK_OPTIONS)
    np.testing.assert_array_equal(
        model.predict_proba(path), model.predict_proba({"size": np.arange(8) % 4})
    )
