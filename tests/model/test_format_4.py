"""Files of format version 4 keep opening. Never regenerate a fixture."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ann
from tests.model.format_4_data import compute_outputs, make_table

FIXTURE_DIRECTORY = Path(__file__).parent / "formats" / "4"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def assert_outputs_match(model, case_name):
    for name, actual in compute_outputs(model, case_name).items():
        np.testing.assert_allclose(actual, EXPECTED[case_name][name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case_name", EXPECTED)
def test_model_file_keeps_outputs(case_name):
    assert_outputs_match(ann.load(FIXTURE_DIRECTORY / f"{case_name}.safetensors"), case_name)


def test_pickled_estimator_keeps_outputs():
    estimator = pickle.loads((FIXTURE_DIRECTORY / "regressor.pickle").read_bytes())
    assert_outputs_match(estimator.model_, "variants")


def test_checkpoint_resumes_to_same_outputs(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint.safetensors", tmp_path)
    assert_outputs_match(ann.train(*make_table(800), resume=tmp_path), "variants")
