"""Pixels without data, which are NaN in an image, and values far from all others."""

import numpy as np
from scipy.ndimage import distance_transform_edt

_GAP = 10  # times the range of the values before it
_GAP_TO_A_HIGH_CODE = 500  # a nearer value that many pixels share is saturation
_RARE = 0.005  # of the pixels


def lacks_data(image: np.ndarray) -> np.ndarray:
    """(*shape), from (*shape, channel)."""
    if image.dtype.kind == "f" and np.isnan(image.min()):
        return np.isnan(image).any(-1)
    return np.zeros(image.shape[:-1], bool)


def with_holes(image: np.ndarray, is_hole: np.ndarray) -> np.ndarray:
    """NaN where ``is_hole``, which may lack the axis of channels."""
    if not is_hole.any():
        return image
    holed = image.astype(np.result_type(image.dtype, np.float32))
    holed[is_hole] = np.nan
    return holed


def filled(image: np.ndarray) -> np.ndarray:
    """A pixel without data copies the nearest one with data, so that a hole makes no edges."""
    is_hole = lacks_data(image)
    if not is_hole.any():
        return image
    if is_hole.all():
        return np.zeros_like(image)
    nearest = distance_transform_edt(is_hole, return_distances=False, return_indices=True)
    return image[tuple(nearest)]


def is_in_bulk(values: np.ndarray) -> np.ndarray:
    """False for NaN and beyond a huge gap, as for a hot pixel or a code such as −9999."""
    is_finite = np.isfinite(values)
    # Among the distinct values a code counts once, however many pixels hold it.
    distinct, counts = np.unique(values[is_finite].astype(float), return_counts=True)
    if len(distinct) < 3:
        return is_finite
    shares = counts / counts.sum()
    first, last = _middle_of(distinct)
    highest = _end_of_bulk(distinct[first:], shares[first:], last - first, _GAP_TO_A_HIGH_CODE)
    lowest = -_end_of_bulk(-distinct[last::-1], shares[last::-1], last - first, _GAP)
    return (values >= lowest) & (values <= highest)


def _middle_of(distinct: np.ndarray) -> tuple[int, int]:
    """The first and last place of the narrowest run that holds most of the values."""
    length = max(int(0.8 * len(distinct)) - 1, 1)
    first = int((distinct[length:] - distinct[:-length]).argmin())
    return first, first + length


def _end_of_bulk(
    ascending: np.ndarray, shares: np.ndarray, start: int, gap_to_code: float
) -> float:
    """Many pixels of many values are real, however far away they are."""
    gaps = np.diff(ascending[start:]) / (ascending[start:-1] - ascending[0])
    for place in start + np.flatnonzero(gaps > _GAP):
        beyond = shares[place + 1 :]
        of_a_code = beyond.max() if gaps[place - start] > gap_to_code else 0
        if beyond.sum() - of_a_code <= _RARE:
            return float(ascending[place])
    return float(ascending[-1])
