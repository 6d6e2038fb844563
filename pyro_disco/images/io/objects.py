"""Masks that number objects, and the three labels by which a model learns to part them."""

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from pyro_disco.images.io.masks import Mask

BACKGROUND, INSIDE, SEAM = range(3)  # a seam is within a pixel of another object

_MOST_PIECES = 1.5  # to a value, where each value is one object
_WHITE = 0xFFFFFF


def read_objects(name: str, mask: Mask, ignore_label: int) -> np.ndarray:
    """Numbers from 1 as int32, with 0 for the background and −1 where unknown."""
    from skimage.measure import label  # it takes a while, and classes need none of it

    if mask.is_lossy:
        raise ValueError(f"{name} was compressed with loss, which blurs objects. Save a PNG.")
    is_unknown = mask.values == ignore_label
    values = (mask.colours if mask.has_adaptive_palette else mask.values).astype(np.int64)
    if (values[~is_unknown] < 0).any():
        raise ValueError(
            f"{name} holds {values[~is_unknown].min()}. Number the objects from 1, or pass that "
            "value as ignore_label if it means unknown."
        )
    is_on_white = mask.is_colour and 0 not in values
    is_object = ~is_unknown & (values != (_WHITE if is_on_white else 0))
    found, places = np.unique(values[is_object], return_inverse=True)
    numbers = np.zeros(values.shape, np.int32)
    numbers[is_object] = 1 + places
    # A few colours, or one, may serve many objects.
    pieces, count = label(numbers, return_num=True)
    return np.where(
        is_unknown, -1, pieces if count > _MOST_PIECES * len(found) else numbers
    ).astype(np.int32)


def with_seams(numbers: np.ndarray) -> np.ndarray:
    """The three labels as int16, and −1 where unknown."""
    labels = numbers.clip(max=INSIDE).astype(np.int16)
    if (is_object := numbers > 0).any():
        lowest = minimum_filter(np.where(is_object, numbers, numbers.max()), 3)
        labels[is_object & (lowest < maximum_filter(numbers, 3))] = SEAM
    return labels
