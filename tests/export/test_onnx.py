import json
import re
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import ann
from ann.backends.compiler.graph import Op, find_ancestors
from ann.cli.main import main
from ann.core.activations import ACTIVATIONS, Activation
from ann.core.indexed_rows import gather_sum
from ann.core.losses import LOSSES
from ann.data import cells
from ann.export.builder import GraphBuilder
from ann.export.onnx_file import OPSET
from ann.export.strings import build_category_pattern
from ann.export.table import build_table_encoder
from ann.export.tracing import xp
from ann.preprocessing.columns import CategoricalEncoder
from ann.preprocessing.table import TableEncoder
from tests.datasets import make_blobs
from tests.new_formulas import LogCosh, Softsign

QUICK_OPTIONS = {
    "preset": "plain",
    "hidden": (8, 6),
    "epochs": 2,
    "compile": False,
    "preprocess": "auto",
}
AUTO_OPTIONS = {"hidden": (8, 6), "epochs": 1, "compile": False}  # with embedding and ensemble


def run_onnx(model, x):
    """Return the outputs by name. A table is fed as in docs/export.md."""
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    if isinstance(x, pd.DataFrame):
        feeds = {
            column.name: x[column.name].astype("str").fillna("").to_numpy(object)
            if column.type == "tensor(string)"
            else x[column.name].to_numpy(float)
            for column in session.get_inputs()
        }
    else:
        feeds = {"x": x}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def run_graph(graph, result, x):
    graph.add_output("result", result, result.dtype, result.shape[1])
    proto = helper.make_graph(graph.nodes, "test", graph.inputs, graph.outputs, graph.constants)
    model = helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", OPSET)])
    return run_onnx(model.SerializeToString(), x)["result"]


def encode_in_onnx(encoder, table):
    graph = GraphBuilder()
    return run_graph(graph, build_table_encoder(graph, encoder), table)


@pytest.fixture
def assert_onnx_matches(tmp_path):
    def export_and_compare(model, x, tolerance=2e-5, **options):
        path = tmp_path / "model.onnx"
        model.export_onnx(path, **options)
        onnx.checker.check_model(path, full_check=True)
        for rows in (x, x[:1]):
            actual = run_onnx(path, rows)
            if model.classes is None:
                expected = model.predict(rows)
                error = tolerance * model.target_encoder.scale.max()
                np.testing.assert_allclose(actual["prediction"], expected, atol=error, strict=True)
            else:
                assert actual["prediction"].tolist() == model.predict(rows).tolist()
                expected = model.predict_proba(rows)
                np.testing.assert_allclose(
                    actual["probabilities"], expected, atol=tolerance, strict=True
                )

    return export_and_compare


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_activation_matches_model(activation, precision, assert_onnx_matches):
    x, y = make_blobs()
    model = ann.train(x, y, **QUICK_OPTIONS, activation=activation, precision=precision)
    tolerance = 2e-5 if precision == "float32" else 1e-12
    assert_onnx_matches(model, x.astype(precision), tolerance, input_type=precision)


@pytest.mark.parametrize("loss", LOSSES["classification"])
@pytest.mark.parametrize("labels", [["猫", "<b>", "dog"], [False, True, True], [0.5, 2.0, 7.0]])
def test_loss_and_labels_match_model(loss, labels, assert_onnx_matches):
    x, y = make_blobs(spread=2)
    assert_onnx_matches(
        ann.train(x, np.array(labels)[y], **QUICK_OPTIONS, loss=loss, task="classification"), x
    )


def test_newly_registered_activation_exports(monkeypatch, assert_onnx_matches):
    @dataclass(frozen=True)
    class Softplus(Activation):
        def value(self, xp, z):
            return xp.logaddexp(z, xp.zeros_like(z))

        def derivative(self, xp, z, a):
            return xp.exp(z - a)

    monkeypatch.setitem(ACTIVATIONS, "softplus", Softplus())
    x, y = make_blobs()
    assert_onnx_matches(ann.train(x, y, **QUICK_OPTIONS, activation="softplus"), x)


def test_custom_objects_and_quantile_export(assert_onnx_matches):
    x, _ = make_blobs()
    for options in ({"activation": Softsign(), "loss": LogCosh()}, {"quantile": 0.9}):
        options |= {"target_transform": "log"}
        assert_onnx_matches(ann.train(x, np.exp(x[:, 0] / 5), **QUICK_OPTIONS | options), x)


def test_every_primitive_translates():
    def formula(xp, x):
        bits = xp.astype(xp.abs(x) * 9, xp.uint32)
        bits = (((bits << 2) | 1) ^ (bits >> 1)) & 15
        index = xp.astype(bits, xp.int32)
        mask = ((x < 0) | (x == 1)) & ((x <= 2) ^ (x != 3))
        values = xp.sin(x) + xp.cos(x) * xp.tanh(-x) - xp.floor(x) / xp.exp(x)
        values = values + xp.log(xp.sqrt(xp.maximum(x, 1.0))) + xp.minimum(x, 0.0)
        gathered_rows = xp.take(
            xp.asarray(np.arange(64.0).reshape(16, 4)), xp.max(index, axis=1), 0
        )
        product = x @ xp.asarray(np.arange(16.0).reshape(4, 4)).mT
        gathered_columns = xp.take_along_axis(x, index & 3, axis=1)
        row_sums = xp.sum(xp.ones_like(x), axis=1, keepdims=True)
        row_sums = row_sums + gather_sum(xp, np.arange(40.0).reshape(10, 4), index, x)
        return xp.where(mask, values, gathered_rows) + product + gathered_columns + row_sums

    x = np.random.default_rng(0).normal(size=(7, 4))
    graph = GraphBuilder()
    result = formula(xp, graph.make_tracer(graph.add_input("x", float, 4), float, 4))
    training_ops = {Op.SPARSE_MATMUL, Op.SCATTER_ADD, Op.ALL_REDUCE_SUM}
    assert {node.op for node in find_ancestors([result.node])} == set(Op) - training_ops
    np.testing.assert_allclose(run_graph(graph, result, x), formula(np, x), rtol=1e-12)


@pytest.mark.parametrize("targets", [1, 3])
def test_regression_ensemble_predicts_in_target_units(targets, assert_onnx_matches):
    x, _ = make_blobs()
    assert_onnx_matches(ann.train(x, 2e5 + 1e4 * x[:, :targets], **QUICK_OPTIONS, ensemble=3), x)


@pytest.mark.parametrize(
    "options",
    [{"ensemble": 2}, {"preprocess": "minmax-row"}, {"moment_grid": 12, "preprocess": "sqrt"}],
)
def test_image_model_accepts_unit_range_and_8_bit_pixels(options, assert_onnx_matches):
    data = ann.load_data("sample")
    model = ann.train(data, **QUICK_OPTIONS | options, limit=500)
    assert_onnx_matches(model, data.x_test)
    assert_onnx_matches(model, data.test.x.astype(np.float32))
    assert_onnx_matches(model, data.test.x, input_type="uint8")


def make_people_table(row_count=120):
    rng = np.random.default_rng(0)
    born = pd.Timestamp("1960-01-01") + pd.to_timedelta(rng.integers(3e7, size=row_count), "min")
    table = pd.DataFrame(
        {
            "id": range(row_count),
            "height": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(170, 9, row_count)),
            "prediction": rng.normal(size=row_count),  # also the name of an output
            "member": rng.random(row_count) < 0.5,
            "town": rng.choice(["Köln", "São Paulo", "東京", "St. John's (NL)", None], row_count),
            "born": born.where(rng.random(row_count) > 0.1),
        }
    )
    return table, np.where(table["member"], "yes", "no")


def test_table_with_missing_values_categories_and_dates_matches_model(tmp_path):
    table, y = make_people_table()
    model = ann.train(table, y, **QUICK_OPTIONS, ensemble=2)
    model.export_onnx(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    table.loc[:3, "town"] = ["  KÖLN.", "never seen", "n/a", "sa\u0303o   paulo"]
    table.loc[5, "prediction"] = np.nan  # no value was missing in training
    actual = run_onnx(tmp_path / "model.onnx", table)
    np.testing.assert_allclose(actual["probabilities"], model.predict_proba(table), atol=2e-5)
    assert actual["prediction_"].tolist() == model.predict(table).tolist()


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("raw-tables/penguins_raw.csv", "Species"),
        ("raw-tables/titanic_train.csv", "Survived"),
        ("raw-tables/adult.data", -1),
        ("tables/california-train.csv", None),
    ],
)
def test_real_table_matches_model(path, target, shared_data, assert_onnx_matches):
    data = ann.load_data(shared_data / path, target=target)
    assert_onnx_matches(ann.train(data, **AUTO_OPTIONS, limit=300), data.x_train[:1000])


@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16"])
def test_piecewise_linear_embedding_matches_model(precision, assert_onnx_matches):
    x, y = make_blobs()
    model = ann.train(x, y, **AUTO_OPTIONS, precision=precision)
    assert model.architecture.widths[0] > x.shape[1]
    assert_onnx_matches(
        model, x, 2e-2 if model.metrics["bfloat16"] else 2e-5, input_type=x.dtype.name
    )


def test_sparse_model_accepts_dense_input(assert_onnx_matches):
    x = scipy.sparse.random_array((80, 300), density=0.05, dtype=np.float32, rng=0)
    assert_onnx_matches(ann.train(x, np.arange(80) % 3, **AUTO_OPTIONS), x.toarray())


@pytest.mark.parametrize("is_ordinal", [True, False])
@pytest.mark.parametrize("category_count", [1, 2, 9, 10, 300])
def test_category_codes_match_encoder(category_count, is_ordinal):
    towns = [f"town {number}" for number in range(category_count + 1)]  # the last is unseen
    encoder = TableEncoder([CategoricalEncoder("town", towns[:-1], is_ordinal)], {}, ["town"])
    table = pd.DataFrame({"town": [*towns, "TOWN  0", None]})
    np.testing.assert_array_equal(encode_in_onnx(encoder, table), encoder.encode(table, "x"))


def test_long_categories_stay_within_re2_memory(capfd):
    values = [f"{number} " + "a long name " * 30 + "ends" for number in range(25)]
    encoder = TableEncoder([CategoricalEncoder("name", values, is_ordinal=True)], {}, ["name"])
    assert encode_in_onnx(encoder, pd.DataFrame({"name": values}))[:, 0].tolist() == [*range(25)]
    assert "DFA out of memory" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "spellings",
    [
        ["2024-02-29", "1900-03-01", "2000/1/5", " 1969.12.31 ", "2021-07", "", "?"],
        ["2024-01-31T18:30", "2024-01-31 06:05:09.25", "2024-01-31T23:00:00Z", "NA"],
        ["2024-01-31 18:30+05:30", "2024-01-31T01:00:00-08:00", "2024-01-31"],
        ["31/01/2024", "02/03/1999 7:15", "5.6.68", "5-6-69", "2024-01-02"],
        ["01/31/2024", "02/03/1999"],
    ],
)
def test_date_parsing_matches_encoder(spellings):
    table = pd.DataFrame({"day": spellings})
    encoder = TableEncoder.fit(table)
    assert encoder.columns[0].kind == "date"
    for rows in (table, table[:1]):
        np.testing.assert_allclose(
            encode_in_onnx(encoder, rows), encoder.encode(rows, "x"), atol=1e-8
        )


@pytest.mark.parametrize("spelling", ["Jan 5, 2024", "01/02/2024", "2024-13-01"])
def test_unsupported_date_format_raises(spelling):
    pytest.importorskip("onnxruntime")
    encoder = TableEncoder.fit(pd.DataFrame({"day": ["2024-01-31", "2023-05-06"]}))
    with pytest.raises(Exception, match="Dates in column day must be like 2024-01-31"):
        encode_in_onnx(encoder, pd.DataFrame({"day": ["2024-01-31", spelling]}))


SPELLINGS = [
    *("Straße", "STRASSE", "İzmir", "ΟΔΟΣ", "οδος", "ＡＢ", "ab", "é", "e\u0301"),  # noqa: RUF001
    *("7", "07", "7.0", "7.", "70", "-7", "7.5", "7.50", "0.00001", "0", "00", "1"),
    *("TRUE", "false", "a b", "a\u00a0 b"),
    *("", " ", "?", "NA", "na.", "#N/A", ".", "..", "a.b", "axb", "a+", "aa", "(x)", "[x]", "\\d"),
]  # fmt: skip


def match_category(value, texts):
    graph = GraphBuilder()
    cell = graph.add_op("Unsqueeze", graph.add_input("x", str), [1])
    actual = graph.add_op("RegexFullMatch", cell, pattern=build_category_pattern(value))
    return run_graph(graph, graph.make_tracer(actual, bool), np.array(texts, object))[:, 0].tolist()


def test_category_pattern_matches_normalize_category():
    categories = [cells.normalize_category(text) for text in SPELLINGS]
    for value in set(categories):
        assert match_category(value, SPELLINGS) == [other == value for other in categories], value


@given(st.text(st.characters(max_codepoint=0x24F, exclude_categories=["Cc"]), max_size=8))
def test_any_latin_text_matches_its_own_category(text):
    assert match_category(cells.normalize_category(text), [text, text + "x"]) == [True, False]


def test_export_command_writes_file_and_reports_errors(tmp_path, capsys):
    x, y = make_blobs()
    model = ann.train(x, y + 5, **QUICK_OPTIONS, out=tmp_path, report=False)
    path = tmp_path / "model.onnx"
    assert main(["export", str(tmp_path), "--onnx", str(path)]) == 0
    assert run_onnx(path, x)["prediction"].tolist() == model.predict(x).tolist()
    assert json.loads(onnx.load(path).metadata_props[0].value) == [5, 6, 7]

    for arguments, message in {
        ("--onnx", str(tmp_path / "model.safetensors")): "overwrite",
        ("--onnx", str(tmp_path / "no" / "model.onnx")): "No such file",
        ("--onnx", str(path), "--input-type", "int8"): "input_type must be",
    }.items():
        assert main(["export", str(tmp_path), *arguments]) == 1
        assert message in capsys.readouterr().err


def test_export_without_onnx_error_names_extra(monkeypatch, tmp_path):
    model = ann.train(*make_blobs(), **QUICK_OPTIONS)
    monkeypatch.setattr("ann.model.model.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=re.escape(".[onnx]")):
        model.export_onnx(tmp_path / "model.onnx")


def test_export_without_onnxruntime_writes_file_and_warns(monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    ann.train(*make_blobs(), **QUICK_OPTIONS).export_onnx(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert "needs ONNX Runtime: pip install onnxruntime" in caplog.text
