"""For any file content, loading returns valid data or raises an informative `InputError`."""

import csv
import io
import re

import numpy as np
import pytest
import scipy.io
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from ann import InputError, load_data
from ann.data import cells
from ann.data.schema import MNIST_STATS
from ann.preprocessing.inputs import fit_input_encoder
from ann.readers.images.normalize import convert_image_to_rows
from tests.examples import encode_idx

CELLS = st.sampled_from(
    [
        *("", " ", "?", "NA", "-", "0", "1", "007", "2.5", "2,5", "1,234", "1e999", "9" * 30, "5%"),
        *("a", "A", "id", "label", "Total", "true", "é", '"', "#", "a b", "\x00", "column 2"),
        *("2024-01-31", "31/01/2024", "01/02/24", "99/99/9999", "3 May 2024", "1000-01-01 25:61"),
    ]
)
SEPARATORS = st.sampled_from(",;\t |")
# Errors without the path name a column, or list the dropped columns with their reasons.
CONTENT_ERRORS = r"^Column '.+' |column.*: .+ \(.+\)\.$"

VALID_ROWS = [["1", "2.5", "a"], ["0", "7", "b"], ["3", "4", "a"]]
VALID_IDX = encode_idx(np.arange(8, dtype=np.uint8).reshape(2, 2, 2))
VALID_VARIABLES = {"X": np.arange(6.0).reshape(3, 2), "y": np.arange(3)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def assert_loads_or_reports_cause(path, is_valid, **options):
    """If `is_valid`, the file must load. Otherwise an error must name the file or a column."""
    try:
        data = load_data(path, **options)
        _, matrix = fit_input_encoder(data.train.x, data.image_shape)
    except InputError as error:
        assert not is_valid, error
        assert path.name in str(error) or re.search(CONTENT_ERRORS, str(error)), error
    else:
        assert np.isfinite(matrix.values).all()
        assert data.y_train is None or len(data.y_train) == len(matrix.values) > 0


def corrupt_bytes(content):
    edits = st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=3)

    def apply(changes, length):
        changed = bytearray(content)
        for index, byte in changes:
            changed[index] = byte
        return bytes(changed[:length])

    return st.builds(apply, edits, st.none() | st.integers(0, len(content)))


@given(st.lists(st.lists(CELLS, max_size=4), max_size=8), SEPARATORS)
@example(VALID_ROWS, ",")
def test_ragged_text_loads_or_reports_cause(directory, rows, separator):
    (directory / "t.csv").write_text("\n".join(map(separator.join, rows)), "utf-8")
    assert_loads_or_reports_cause(directory / "t.csv", rows == VALID_ROWS, target=-1)


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=8), SEPARATORS)
@example(VALID_ROWS, ";")
def test_arbitrary_cells_load_or_report_cause(directory, rows, separator):
    with (directory / "t.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["x", "z", "label"], *rows])
    assert_loads_or_reports_cause(directory / "t.csv", rows == VALID_ROWS)


@given(
    arrays(
        np.int64,
        array_shapes(min_dims=2, max_dims=2, min_side=2),
        elements=st.integers(-9999, 9999),
    ),
    st.sampled_from(";\t |"),
    st.sampled_from(".,"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_numbers_round_trip_in_any_dialect(
    directory, hundredths, separator, decimal, newline, header
):
    values = hundredths / 100
    rows = [[f"{value:.2f}".replace(".", decimal) for value in row] for row in values]
    names = [[f"c{index}" for index in range(values.shape[1])]] * header
    (directory / "t.txt").write_bytes(newline.join(map(separator.join, names + rows)).encode())
    data = load_data(directory / "t.txt", target=1)
    assert np.array_equal(np.column_stack([data.y_train, data.x_train]), values)


@given(st.floats(-1e12, 1e12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_with_thousands_separators_round_trip(value, separators):
    text = f"{value:,.2f}".translate(str.maketrans(",.", separators))
    assert cells.parse_number(text, cells.detect_decimal_separator([text])) == round(value, 2)


@given(corrupt_bytes(VALID_IDX))
@example(VALID_IDX)
def test_corrupt_idx_loads_or_reports_cause(directory, content):
    (directory / "images-idx3-ubyte").write_bytes(content)
    assert_loads_or_reports_cause(directory / "images-idx3-ubyte", content == VALID_IDX)


def make_npz_bytes():
    content = io.BytesIO()
    np.savez(content, x=np.eye(3), y=np.arange(3))
    return content.getvalue()


VALID_NPZ = make_npz_bytes()


@given(corrupt_bytes(VALID_NPZ))
@example(VALID_NPZ)
def test_corrupt_npz_loads_or_reports_cause(directory, content):
    (directory / "m.npz").write_bytes(content)
    assert_loads_or_reports_cause(directory / "m.npz", content == VALID_NPZ)


@pytest.mark.parametrize("suffix", [".mat", ".npz"])
@given(
    variables=st.dictionaries(
        st.sampled_from(["X", "y", "a", "x_test", "y_test", "x_val", "y_val", "train1", "train2"]),
        arrays(
            st.sampled_from(["f8", "u1", "?", "c8", "U2"]),
            array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
        ),
        max_size=5,
    )
)
@example(variables=VALID_VARIABLES)
def test_arbitrary_variables_load_or_report_cause(directory, suffix, variables):
    path = (directory / "v").with_suffix(suffix)
    if suffix == ".mat":
        scipy.io.savemat(path, {n: v for n, v in variables.items() if v.dtype.kind != "U"})
    else:
        np.savez(path, **variables)
    assert_loads_or_reports_cause(path, variables is VALID_VARIABLES)


@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12)),
    st.integers(1, 30),
    st.booleans(),
)
def test_arbitrary_image_gives_nonblank_rows(pixels, scale, single_symbol):
    image = Image.fromarray(pixels.repeat(scale, axis=1).repeat(1 + scale // 2, axis=0))
    rows = convert_image_to_rows(image, MNIST_STATS, "image", single_symbol).pixels
    assert rows.shape[1] == 784 and np.all(rows.max(axis=1) > 0)
