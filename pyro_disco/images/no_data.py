"""Pixels without data, which are NaN in an image, and values far from all others."""

import numpy as np
from scipy.ndimage import distance_transform_edt

_LARGEST = float(np.finfo(np.float32).max)
_GAP = 10  # times the range of the values before it


def lacks_data(image: np.ndarray) -> np.ndarray:
    """(*shape), from (*shape, channel)."""
    if image.dtype.kind == "f" and np.isnan(image.min()):
        return np.isnan(image).any(-1)
    return np.zeros(image.shape[:-1], bool)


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
    low, high = _bulk_limits(values)
    return (values >= low) & (values <= high)


def _bulk_limits(values: np.ndarray) -> tuple[float, float]:
    # Among the distinct values a code counts once, however many pixels hold it.
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    if len(distinct) < 3:
        return -_LARGEST, _LARGEST
    first, last = _middle_of(distinct)
    highest = _end_of_bulk(distinct[first:], last - first)
    lowest = -_end_of_bulk(-distinct[last::-1], last - first)
    margin = _GAP * (highest - lowest)
    return lowest - margin, highest + margin


def _middle_of(distinct: np.ndarray) -> tuple[int, int]:
    """The first and last place of the narrowest run that holds most of the values."""
    length = max(int(0.8 * len(distinct)) - 1, 1)
    first = int((distinct[length:] - distinct[:-length]).argmin())
    return first, first + length


def _end_of_bulk(ascending: np.ndarray, start: int) -> float:
    tail = ascending[start:]
    is_gap = np.diff(tail) > _GAP * (tail[:-1] - ascending[0])
    return float(tail[is_gap.argmax()] if is_gap.any() else tail[-1])
