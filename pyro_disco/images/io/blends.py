"""Notice the values that smoothing or compression blends from classes, and round them back."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from pyro_disco.images.io.masks import unpack_colours

_FEW_CLASSES = 16
_LEAST_GAP = 16  # between classes. Nearer ones are numbers, which a blend cannot be told from
_MOST_BLENDS = 0.4  # of the pixels
_NEAR = 0.25  # of the least gap


class Histogram(NamedTuple):
    values: np.ndarray  # sorted
    counts: np.ndarray
    num_between: np.ndarray  # pixels with both a lower and a higher neighbour
    num_solid: np.ndarray  # pixels whose neighbours all have their value

    @classmethod
    def of(cls, mask: np.ndarray, is_colour: bool) -> "Histogram":
        values, places = np.unique(mask, return_inverse=True)
        places = places.reshape(mask.shape).astype(np.int32)
        is_between = _is_between(places)
        for channel in unpack_colours(values).T if is_colour else ():
            shades = channel[places]  # green lies between black and red only as a number
            spread = maximum_filter(shades, 3) - minimum_filter(shades, 3)
            is_between &= _is_between(shades) | (spread < 2 * _LEAST_GAP)
        subsets = places.ravel(), places[is_between], places[_is_solid(places)]
        return cls(values, *(np.bincount(subset, minlength=len(values)) for subset in subsets))

    @classmethod
    def joined(cls, parts: list["Histogram"]) -> "Histogram":
        all_values, *tallies = map(np.concatenate, zip(*parts, strict=True))
        values, places = np.unique(all_values, return_inverse=True)
        return cls(values, *(np.bincount(places, tally) for tally in tallies))


def has_blends(histogram: Histogram, is_colour: bool, ignore_label: int) -> bool:
    """Whether most of the values lie on slopes between others, or are specks of nearly another."""
    is_class = histogram.values != ignore_label
    values, counts, num_between, num_solid = (part[is_class] for part in histogram)
    if len(values) < 3:
        return False
    is_between = (num_between > counts / 2)[1:-1]
    steps = np.linalg.norm(np.diff(_points(values, is_colour), axis=0), axis=1)
    # Classes that are numbered in turn may be thin, and lie in that order.
    if steps.mean() < 2 or steps.sum() < 10:
        is_noise = num_between.sum() > (counts - num_solid).sum() / 2
        return bool(len(values) > _FEW_CLASSES and (is_between.mean() > 0.6 or is_noise))
    is_twin = np.minimum(steps[1:], steps[:-1]) < steps.max() / _LEAST_GAP
    return bool(np.mean(is_between | (is_twin & (num_solid < counts / 20)[1:-1])) >= 0.5)


def can_round_to(classes: np.ndarray, is_colour: bool) -> bool:
    return _least_gap(_points(classes, is_colour)) >= _LEAST_GAP


def rounded(mask: np.ndarray, classes: np.ndarray, is_colour: bool, unknown: int) -> np.ndarray:
    """Each blend as its nearest class, or ``unknown`` where that is in doubt. The rest stays."""
    values, places = np.unique(mask, return_inverse=True)
    places = places.reshape(mask.shape).astype(np.int32)
    is_other = ~np.isin(values, classes) & (values >= 0)
    if not is_other.any():
        return mask
    centres = _points(classes, is_colour)
    points = _points(values, is_colour)
    distances = np.stack([np.linalg.norm(points - centre, axis=1) for centre in centres], 1)
    least, second = np.sort(distances, 1)[:, :2].T
    is_near = least < _NEAR * _least_gap(centres)
    if np.ptp(points[values >= 0], axis=0).max() < _LEAST_GAP and len(values) > 1:
        return mask  # these are other numbers, and no noise about one class

    if np.mean((is_other & ~is_near)[places]) > _MOST_BLENDS:
        return mask  # it is no mask

    # What fills areas is a class that was left out, unless compression has only shifted it.
    num_solid = np.bincount(places[_is_solid(places)], minlength=len(values))
    is_area = num_solid > np.bincount(places.ravel()) / 4
    is_shifted = is_near & (len(values) > 2 * len(classes))
    is_blend = (is_other & (~is_area | is_shifted))[places]
    nearest = distances.argmin(1)[places]
    is_doubtful = is_blend & (second - least < 2)[places]
    if len(classes) > 2:  # a blend of two classes may look like a third
        is_doubtful |= ~_is_solid(nearest) & (is_blend | _is_between(nearest))
    return np.where(is_doubtful, np.int64(unknown), np.where(is_blend, classes[nearest], mask))


def _is_solid(numbers: np.ndarray) -> np.ndarray:
    return minimum_filter(numbers, 3) == maximum_filter(numbers, 3)


def _is_between(numbers: np.ndarray) -> np.ndarray:
    return (minimum_filter(numbers, 3) < numbers) & (numbers < maximum_filter(numbers, 3))


def _points(values: np.ndarray, is_colour: bool) -> np.ndarray:
    """(value, coordinate)"""
    return (unpack_colours(values) if is_colour else values[:, None]).astype(float)


def _least_gap(points: np.ndarray) -> float:
    gaps = np.linalg.norm(points[:, None] - points, axis=-1)
    return float(gaps[np.triu_indices(len(points), 1)].min(initial=np.inf))
