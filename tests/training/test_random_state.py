import numpy as np
import pandas as pd
import pytest

import ann
from tests.datasets import SMALL_OPTIONS, assert_same_weights, make_blobs

OPTIONS = SMALL_OPTIONS | {"epochs": 1, "compile": False}


def test_random_state_sets_seed():
    x, y = make_blobs()
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    model = ann.train(frame, target="y", random_state=7, **OPTIONS)
    assert model.settings.seed == 7
    assert_same_weights(model, ann.train(frame.drop(columns="y"), y, seed=7, **OPTIONS))


def test_random_state_generator_draws_new_seed_per_run():
    generator = np.random.RandomState(0)
    models = [ann.train(*make_blobs(), random_state=generator, **OPTIONS) for _ in range(2)]
    assert models[0].settings.seed != models[1].settings.seed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_state": 1, "seed": 2}, "seed=2 conflicts with random_state=1"),
        ({"random_state": -1}, "random_state must be an integer"),
        ({"random_state": "1"}, "random_state must be an integer"),
    ],
)
def test_invalid_random_state_raises(options, message):
    with pytest.raises(ann.InputError, match=message):
        ann.train(*make_blobs(), **options)
