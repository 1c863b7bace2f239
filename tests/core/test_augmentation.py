import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from ann.core.augmentation import distort_images, make_warp, shift_images
from ann.core.random import make_row_seeds

SEEDS = make_row_seeds(np, np.uint32(3), 5)


def distort(images, strength=1.0):
    shape = images.shape[1:]
    warp = make_warp(np, shape, np.float64)
    rows = images.reshape(len(images), -1)
    return distort_images(np, rows, shape, warp, SEEDS, strength).reshape(images.shape)


@pytest.mark.parametrize("shape", [(28, 28), (2, 2), (9, 31), (6, 5, 3)])
def test_zero_strength_is_identity(shape):
    images = np.random.default_rng(0).random((5, *shape))
    np.testing.assert_allclose(distort(images, 0.0), images, atol=1e-12)


@pytest.mark.parametrize("shape", [(28, 28), (7, 19)])
def test_resampling_matches_scipy(shape):
    # Distorting a coordinate grid gives each pixel's source coordinate.
    rows, columns = (distort(np.tile(grid, (5, 1, 1))) for grid in np.indices(shape, float))
    images = np.random.default_rng(0).random((5, *shape))
    for image, row, column, actual in zip(images, rows, columns, distort(images), strict=True):
        expected = map_coordinates(image, [row, column], order=1, mode="nearest")
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_fields_are_smooth_bounded_and_distinct_per_row():
    grid = np.indices((40, 40), float)[1]
    displacements = distort(np.tile(grid, (5, 1, 1))) - grid
    assert 0.5 < np.abs(displacements).mean() < 4
    assert np.abs(np.diff(displacements, axis=1)).max() < 1
    assert np.abs(displacements[0] - displacements[1]).mean() > 0.5


def test_channels_share_displacement_field():
    images = np.random.default_rng(0).random((5, 8, 11, 3))
    for channel in range(3):
        np.testing.assert_allclose(distort(images)[..., channel], distort(images[..., channel]))


@pytest.mark.parametrize("shape", [(5, 7), (4, 3, 3)])
def test_shift_moves_whole_pixels_and_repeats_the_edge(shape):
    image = np.random.default_rng(0).random(shape)
    seeds = make_row_seeds(np, np.uint32(1), 2000)
    rows = shift_images(np, np.tile(image.ravel(), (2000, 1)), shape, seeds, np.float64(0.4))
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)][: len(shape)], mode="edge")
    fractions = [
        np.mean((rows == padded[y : y + shape[0], x : x + shape[1]].ravel()).all(axis=1))
        for y, x in np.ndindex(3, 3)
    ]
    assert sum(fractions) == pytest.approx(1)
    np.testing.assert_allclose(fractions, np.outer(*[[0.2, 0.6, 0.2]] * 2).ravel(), atol=0.03)
