"""How unlike the training images a new one is, in brightness, colour, sharpness and grain.

Images are compared window by window, so that a tile, or an image with few objects, is like others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from pyro_disco.images.io.no_data import is_in_bulk

_SIDES = (8, 32)  # of a window, in pixels
_WINDOWS_OF_AN_IMAGE = 64
_MOST_WINDOWS = 1024  # that a model keeps
_MOST_IMAGES = 256
_MOST_DIRECTIONS = 48
_PERCENTILES = (5, 50, 95)
_NUM_OCTAVES = 4
_FAINTEST = 0.003  # of a channel's standard deviation
_RIDGE = 0.02
_LEAST_SPREAD = 0.1  # of the logarithms of the training images' distances
_USUAL_REACH = 1.5  # in such spreads
NUM_STATISTICS = len(_PERCENTILES) + _NUM_OCTAVES  # of a channel


@dataclass(frozen=True, eq=False)
class Likeness:
    side: int
    scales: np.ndarray  # (channel,)
    directions: np.ndarray  # (statistic, direction), along which a usual distance is 1
    windows: np.ndarray  # (window, direction), of the training images

    @classmethod
    def of(cls, images: Sequence[np.ndarray], units: Sequence[int]) -> Self | None:
        """A usual distance is that of a training image from those of other units.

        :param images: each (*shape, channel), with NaN where it has no data.
        """
        some = evenly(len(images), _MOST_IMAGES)
        side = int(np.clip(np.median([min(image.shape[-3:-1]) for image in images]) // 2, *_SIDES))
        cut = [_windows_of(images[number], side) for number in some]
        if sum(map(len, cut)) < 2:
            return None
        pixels = np.vstack([w.reshape(-1, w.shape[-1])[::7] for w in cut], dtype=float)
        scales = np.where(pixels.std(0) > 0, pixels.std(0), 1)
        described = [_statistics(windows / scales) for windows in cut if len(windows)]
        owners = [units[n] for n, windows in zip(some, cut, strict=True) if len(windows)]
        if len(set(owners)) < 2:  # then one half of the windows stands for another image
            described, owners = np.array_split(np.vstack(described), 2), [0, 1]
        directions = _whitening(np.vstack(_thinned(described)))
        windows, usual = usual_distance([rows @ directions for rows in described], owners)
        return cls(side, scales, directions / usual, (windows / usual).round(3))

    def unlikeness(self, image: np.ndarray) -> float:
        """Under 1 for about 19 in 20 images like those of training. NaN if it shows too little."""
        windows = _windows_of(image, self.side)
        if not len(windows):
            return math.nan
        return distance(_statistics(windows / self.scales) @ self.directions, self.windows)


def _windows_of(image: np.ndarray, side: int) -> np.ndarray:
    """(window, row, column, channel). In a volume they lie in the slices. Holes get their mean."""
    planes = image.reshape(-1, *image.shape[-3:])
    if 2 * min(planes.shape[1:3]) < side:
        return np.empty((0, side, side, image.shape[-1]))
    if any(lacking := [max(side - size, 0) for size in planes.shape[1:3]]):
        planes = np.pad(planes, [(0, extra) for extra in (0, *lacking, 0)], "reflect")
    most = math.isqrt(_WINDOWS_OF_AN_IMAGE)
    starts = [
        np.linspace(0, size - side, min(math.ceil(size / side), most)).astype(int)
        for size in planes.shape[1:3]
    ]
    count = max(_WINDOWS_OF_AN_IMAGE // math.prod(map(len, starts)), 3)
    windows = np.array(
        [
            planes[depth, top : top + side, left : left + side]
            for depth, top, left in product(evenly(len(planes), count), *starts)
        ],
        float,
    )
    for values in windows.reshape(-1, image.shape[-1]).T:
        values[~is_in_bulk(values)] = np.nan
    windows = windows[np.isnan(windows).mean((1, 2)).max(1) < 0.25]
    return np.where(np.isnan(windows), np.nanmean(windows, (1, 2), keepdims=True), windows)


def _statistics(windows: np.ndarray) -> np.ndarray:
    """(window, statistic): each channel's levels, and its contrast in each octave."""
    found = list(np.arcsinh(np.percentile(windows, _PERCENTILES, (1, 2)) / 8) * 8)
    for _ in range(_NUM_OCTAVES):
        power = sum((np.diff(windows, 2, axis) ** 2).mean((1, 2)) for axis in (1, 2))
        found.append(np.log(power + _FAINTEST**2) / 2)
        if (half := windows.shape[1] // 2) > 2:
            blocks = windows[:, : 2 * half, : 2 * half].reshape(len(windows), half, 2, half, 2, -1)
            windows = blocks.mean((2, 4))
    return np.hstack(found)


def _whitening(rows: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    return (axes / np.sqrt(variances.clip(0) + _RIDGE))[:, -_MOST_DIRECTIONS:]


def distance(windows: np.ndarray, known: np.ndarray) -> float:
    return float(cdist(windows, known).min(1).mean())


def usual_distance(
    described: Sequence[np.ndarray], units: Sequence[int]
) -> tuple[np.ndarray, float]:
    """Some of the images' rows, and how far from those of other units an image may usually lie."""
    kept = _thinned(described)
    known = np.vstack(kept)
    unit_of = np.repeat(units, [len(rows) for rows in kept])
    pairs = zip(described, units, strict=True)
    distances = np.array([distance(rows, known[unit_of != unit]) for rows, unit in pairs])
    logs = np.log(distances + _FAINTEST)
    middle, high = np.quantile(logs, [0.5, 0.84])  # a few odd images must not hide all others
    spread = max(high - middle, _LEAST_SPREAD)
    reach = _USUAL_REACH * (1 + 2 / len(set(units)))
    return known, max(math.exp(middle + reach * spread), 0.5)


def _thinned(described: Sequence[np.ndarray]) -> list[np.ndarray]:
    count = math.ceil(_MOST_WINDOWS / len(described))
    return [rows[evenly(len(rows), count)] for rows in described]


def evenly(count: int, most: int) -> np.ndarray:
    kept = min(count, most)
    return (2 * np.arange(kept) + 1) * count // (2 * kept)
