"""Files of format version 5 keep opening. Never regenerate a fixture."""

import json
import shutil
from pathlib import Path

import numpy as np

import ann
from tests.model.format_5_data import make_images

FIXTURE_DIRECTORY = Path(__file__).parent / "formats" / "5"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "moments.json").read_text())


def assert_probabilities_match(model):
    actual = model.predict_proba(make_images(6, start_index=900)[0])
    np.testing.assert_allclose(actual, EXPECTED, rtol=1e-3, atol=1e-4)


def test_model_with_a_moment_grid_keeps_outputs():
    assert_probabilities_match(ann.load(FIXTURE_DIRECTORY / "moments.safetensors"))


def test_checkpoint_with_hard_rows_resumes_to_same_outputs(tmp_path):
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint.safetensors", tmp_path)
    assert_probabilities_match(ann.train(*make_images(100), resume=tmp_path))
