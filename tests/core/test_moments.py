import numpy as np
import pytest
from scipy import ndimage

from ann.core.moments import make_moment_grid, normalize_moments

SHAPE, SIDE = (60, 72), 20


def normalize(images):
    grid = make_moment_grid(np, SHAPE, SIDE, np.float64)
    return normalize_moments(np, images.reshape(len(images), -1), grid).reshape(-1, SIDE, SIDE)


def draw_symbol():
    image = np.zeros(SHAPE)
    image[18:42, 28:32] = image[18:22, 28:44] = image[29:32, 28:40] = 1
    return ndimage.gaussian_filter(image, 1.2)


@pytest.mark.parametrize(
    ("matrix", "offset"),
    [
        ([[1, 0], [0, 1]], (5.5, -9)),
        ([[1, 0], [0.5, 1]], (0, -15)),
        ([[0.7, 0], [0, 0.7]], (9, 11)),
    ],
    ids=["shift", "slant", "scale"],
)
def test_result_is_invariant(matrix, offset):
    image = draw_symbol()
    transformed = ndimage.affine_transform(image, np.array(matrix), offset)
    expected, actual = normalize(np.stack([image, transformed]))
    assert np.abs(image - transformed).max() > 0.5 and expected.max() > 0.8
    np.testing.assert_allclose(actual, expected, atol=0.06)


def test_narrow_symbol_stays_narrower():
    bar, box = np.zeros((2, *SHAPE))
    bar[15:45, 34:38] = box[15:45, 26:46] = 1
    bar_width, box_width = (normalize(np.stack([bar, box]))[:, SIDE // 2] > 0.5).sum(axis=1)
    assert 0 < bar_width < 0.6 * box_width


def test_points_outside_the_image_are_background():
    [result] = normalize(np.ones((1, *SHAPE)))
    assert result[SIDE // 2, SIDE // 2] == 1 and not result[0].any() and not result[:, -1].any()


def test_blank_image_stays_blank():
    assert not normalize(np.zeros((1, *SHAPE))).any()
