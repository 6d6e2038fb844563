"""Find the true values of masks that JPEG or anti-aliasing has smudged, and restore them.

A class fills areas. The values that smudging adds are many, and lie only along boundaries.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from pyro_disco.images.masks import unpack_colours

_NEAR = 0.1  # of the values' range
_LEAST_RANGE = 100
_SOLID = 0.2  # of a value's pixels, if it fills areas
_MOST_CANDIDATES = 512


class Histogram(NamedTuple):
    values: np.ndarray  # sorted
    counts: np.ndarray
    num_solid: np.ndarray  # pixels whose neighbours all have their value

    @classmethod
    def of(cls, mask: np.ndarray) -> "Histogram":
        values, counts = np.unique(mask, return_counts=True)
        solid, solid_counts = np.unique(mask[_is_solid(mask)], return_counts=True)
        num_solid = np.zeros_like(counts)
        num_solid[np.searchsorted(values, solid)] = solid_counts
        return cls(values, counts, num_solid)

    @classmethod
    def joined(cls, parts: list["Histogram"]) -> "Histogram":
        all_values, counts, num_solid = map(np.concatenate, zip(*parts, strict=True))
        values, places = np.unique(all_values, return_inverse=True)
        return cls(values, np.bincount(places, counts), np.bincount(places, num_solid))


def true_values(histogram: Histogram, is_colour: bool) -> np.ndarray:
    """The values that are no smudges, which may be all of them."""
    values, counts, num_solid = histogram
    points = _points(values, is_colour)
    span = np.ptp(points)
    if span < _LEAST_RANGE:
        return values
    is_common = counts > max(5 * np.median(counts), counts.sum() / 100)
    fills_areas = (num_solid > _SOLID * counts) | (is_common & (num_solid > 0))
    candidates = np.flatnonzero(fills_areas & (values >= 0))
    is_true = values < 0
    peaks: list[int] = []
    for place in candidates[np.argsort(-counts[candidates])][:_MOST_CANDIDATES]:
        if (abs(points[peaks] - points[place]).max(1) > _NEAR * span).all():
            peaks.append(place)
    is_true[peaks] = True
    if len(peaks) < 2 or num_solid[~is_true].sum() > _SOLID * counts[~is_true].sum():
        return values
    # Small classes with low numbers, beside a 255, all lie by one peak.
    owners = _nearest(points[~is_true], points[peaks])
    return values[is_true] if len(np.unique(owners)) > 1 else values


def restored(mask: np.ndarray, classes: np.ndarray, is_colour: bool) -> np.ndarray:
    """Each pixel's nearest class, as an index; and −1 where that is in doubt."""
    values, places = np.unique(mask, return_inverse=True)
    nearest = _nearest(_points(values, is_colour), _points(classes, is_colour))
    indices = nearest.astype(np.int16)[places].reshape(mask.shape)
    if len(classes) > 2:  # a blend of two classes may look like a third
        indices[(classes[indices] != mask) & ~_is_solid(indices)] = -1
    return indices


def _is_solid(mask: np.ndarray) -> np.ndarray:
    comparable = mask.astype(np.float32) if mask.dtype == np.float16 else mask
    return minimum_filter(comparable, 3) == maximum_filter(comparable, 3)


def _points(values: np.ndarray, is_colour: bool) -> np.ndarray:
    """(value, coordinate)"""
    return (unpack_colours(values) if is_colour else values[:, None]).astype(float)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
