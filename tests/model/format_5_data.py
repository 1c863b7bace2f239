"""Inputs of the fixtures in `formats/5`. The checkpoint holds their checksums: never edit them."""

import numpy as np


def make_images(row_count, start_index=0):
    """Return 12x12 images of a bar, with an arm at its top or its bottom, and their labels."""
    indices = np.arange(start_index, start_index + row_count)
    images = np.zeros((row_count, 12, 12), np.uint8)
    for image, index in zip(images, indices, strict=True):
        left = 2 + index % 3
        image[2:10, left : left + 2] = 255
        image[(2, 9)[index % 2], left : left + 4 + index % 4] = 155 + index % 101
    return images, indices % 2
