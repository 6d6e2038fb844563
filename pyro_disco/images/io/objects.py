"""Masks that number objects, and the three labels by which a model learns to part them."""

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from pyro_disco.images.io.masks import GREY_TO_COLOUR, Mask

BACKGROUND, INSIDE, SEAM = range(3)  # a seam is within a pixel of another object

_MOST_PIECES = 1.5  # to a value, where each value is one object
_SIZEABLE = 0.25  # of the largest piece of its value
_FAR = 2.5  # times the width of that piece
_WHITE = 0xFFFFFF


def read_objects(name: str, mask: Mask, ignore_label: int) -> np.ndarray:
    """Numbers from 1 as int32, with 0 for the background and −1 where unknown."""
    if mask.is_lossy:
        raise ValueError(f"{name} was compressed with loss, which blurs objects. Save a PNG.")
    is_unknown = mask.values == ignore_label
    values = (mask.colours if mask.has_adaptive_palette else mask.values).astype(np.int64)
    if (values[~is_unknown] < 0).any():
        raise ValueError(
            f"{name} holds {values[~is_unknown].min()}. Number the objects from 1, or pass that "
            "value as ignore_label if it means unknown."
        )
    is_object = ~is_unknown & (values != _background_of(mask, values))
    found, places = np.unique(values[is_object], return_inverse=True)
    if is_object.all() and len(found) == 1:
        raise ValueError(
            f"{name} is {found[0]} everywhere, which may be one object or none. Paint the "
            "background 0, or leave the image out."
        )
    numbers = np.zeros(values.shape, np.int32)
    numbers[is_object] = 1 + places
    return np.where(is_unknown, np.int32(-1), _one_number_each(numbers))


def _background_of(mask: Mask, values: np.ndarray) -> int:
    is_in_colour = mask.is_colour or (mask.has_adaptive_palette and (values % GREY_TO_COLOUR).any())
    return _WHITE if is_in_colour and (values == _WHITE).sum() > (values == 0).sum() else 0


def _one_number_each(numbers: np.ndarray) -> np.ndarray:
    """A few colours, or one, may serve many objects. But one object may have a stray piece."""
    from skimage.measure import label  # it takes a while, and classes need none of it

    pieces, count = label(numbers, return_num=True)
    if count == numbers.max():
        return numbers
    places = np.nonzero(pieces)
    of_pixels = pieces[places] - 1
    sizes = np.bincount(of_pixels)
    centres = np.array([np.bincount(of_pixels, along) for along in places]) / sizes
    values = np.zeros(count, int)
    values[of_pixels] = numbers[places] - 1
    order = np.lexsort((-sizes, values))
    largest = order[np.searchsorted(values[order], values)]  # of each piece's value
    is_sizeable = sizes >= _SIZEABLE * sizes[largest]
    distances = np.linalg.norm(centres - centres[:, largest], axis=0)
    is_far = distances > _FAR * sizes[largest] ** (1 / numbers.ndim)
    are_reused = (is_sizeable & is_far).any() or is_sizeable.sum() > _MOST_PIECES * numbers.max()
    return pieces.astype(np.int32) if are_reused or numbers.max() == 1 else numbers


def with_seams(numbers: np.ndarray) -> np.ndarray:
    """The three labels as int16, and −1 where unknown."""
    labels = numbers.clip(max=INSIDE).astype(np.int16)
    if (is_object := numbers > 0).any():
        lowest = minimum_filter(np.where(is_object, numbers, numbers.max()), 3)
        labels[is_object & (lowest < maximum_filter(numbers, 3))] = SEAM
    return labels
