"""Find the true values of masks that JPEG or anti-aliasing has smudged, and restore them.

A class fills areas, or draws clean lines. The values that smudging adds are many, and jumbled.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter, minimum_filter

from pyro_disco.images.masks import unpack_colours

_NEAR = 0.1  # of the values' range
_LEAST_RANGE = 100
_SOLID = 0.2  # of a value's pixels, if it fills areas
_CLEAN = 0.8  # of a value's pixels are plain, if it is a thin class
_FEW_PIXELS = 8
_MANY_VALUES = 10
_MOST_CANDIDATES = 512


class Histogram(NamedTuple):
    values: np.ndarray  # sorted
    counts: np.ndarray
    num_solid: np.ndarray  # pixels whose neighbours all have their value
    num_plain: np.ndarray  # pixels that see at most one other value among their neighbours

    @classmethod
    def of(cls, mask: np.ndarray) -> "Histogram":
        values, places = np.unique(mask, return_inverse=True)
        places = places.reshape(mask.shape).astype(np.int32)
        subsets = places.ravel(), places[_is_solid(places)], places[_is_plain(places)]
        return cls(values, *(np.bincount(own, minlength=len(values)) for own in subsets))

    @classmethod
    def joined(cls, parts: list["Histogram"]) -> "Histogram":
        all_values, *tallies = map(np.concatenate, zip(*parts, strict=True))
        values, places = np.unique(all_values, return_inverse=True)
        return cls(values, *(np.bincount(places, own) for own in tallies))


def true_values(histogram: Histogram, is_colour: bool) -> np.ndarray:
    """The values that are no smudges; or all of them, if that is not clear."""
    values, counts, num_solid, num_plain = histogram
    points = _points(values, is_colour)
    span = np.ptp(points)
    if span < _LEAST_RANGE:
        return values
    is_common = counts > max(5 * np.median(counts), counts.sum() / 100)
    is_clean = (num_plain > _CLEAN * counts) & (counts > _FEW_PIXELS)
    is_candidate = (num_solid > _SOLID * counts) | (is_common & (num_solid > 0)) | is_clean
    candidates = np.flatnonzero(is_candidate & (values >= 0))
    peaks: list[int] = []
    for place in candidates[np.argsort(-counts[candidates])][:_MOST_CANDIDATES]:
        distance = abs(points[peaks] - points[place]).max(1).min(initial=np.inf)
        is_large = num_solid[place] > max(counts[place] / 2, counts.sum() / 100)
        if distance > _NEAR * span or (is_large and distance > _NEAR * span / 3):
            peaks.append(place)
    is_true = values < 0
    is_true[peaks] = True
    if len(peaks) < 2 or num_solid[~is_true].sum() > _SOLID * counts[~is_true].sum():
        return values
    # Small classes with low numbers, beside a 255, all lie by one peak.
    owners = _nearest(points[~is_true], points[peaks])
    return values[is_true] if len(np.unique(owners)) > 1 else values


def looks_smudged(histogram: Histogram, is_colour: bool) -> bool:
    """Many values over a wide range, which occur only in a jumble."""
    is_jumbled = histogram.num_plain < _SOLID * histogram.counts
    if is_jumbled.sum() < _MANY_VALUES:
        return False
    return bool(np.ptp(_points(histogram.values[is_jumbled], is_colour)) >= _LEAST_RANGE)


def restored(mask: np.ndarray, classes: np.ndarray, is_colour: bool) -> np.ndarray:
    """Each pixel's nearest class, as an index; and −1 where that is in doubt."""
    values, places = np.unique(mask, return_inverse=True)
    nearest = _nearest(_points(values, is_colour), _points(classes, is_colour))
    indices = nearest.astype(np.int16)[places].reshape(mask.shape)
    if len(classes) > 2:  # a blend of two classes may look like a third
        indices[(classes[indices] != mask) & ~_is_solid(indices)] = -1
    return indices


def _is_solid(numbers: np.ndarray) -> np.ndarray:
    return minimum_filter(numbers, 3) == maximum_filter(numbers, 3)


def _is_plain(numbers: np.ndarray) -> np.ndarray:
    lowest = minimum_filter(numbers, 3)
    highest = maximum_filter(numbers, 3)
    windows = sliding_window_view(np.pad(numbers, 1, "edge"), (3,) * numbers.ndim)
    is_plain = np.ones(numbers.shape, bool)
    for neighbour in np.ndindex(windows.shape[numbers.ndim :]):
        own = windows[..., *neighbour]
        is_plain &= (own == lowest) | (own == highest)
    return is_plain


def _points(values: np.ndarray, is_colour: bool) -> np.ndarray:
    """(value, coordinate)"""
    return (unpack_colours(values) if is_colour else values[:, None]).astype(float)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
