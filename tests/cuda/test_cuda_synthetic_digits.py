import numpy as np

import ann
from tests.examples import load_digits


def test_synthetic_digits_join_images_on_the_device(gpu):
    import cupy

    images, labels = load_digits(200)
    options = {"epochs": 1, "hidden": 8, "synthetic_digits": 20, "compile": False}
    on_device = ann.train(cupy.asarray(images), labels, fallback=False, **options)
    on_host = ann.train(images, labels, device="cpu", **options)
    np.testing.assert_allclose(on_device.weights[0], on_host.weights[0], atol=1e-3)


def test_compiled_moment_grid_matches_the_host(gpu):
    images, labels = load_digits(32)
    options = {"preset": "plain", "epochs": 1, "hidden": 4, "moment_grid": 6, "augment": True}
    options |= {"jitter": 0.5, "preprocess": "sqrt", "first_layer_rate": 0.5}
    on_device = ann.train(images, labels, device="cuda", fallback=False, **options)
    on_host = ann.train(images, labels, device="cpu", compile=False, **options)
    np.testing.assert_allclose(on_device.weights[0], on_host.weights[0], atol=1e-4)
