"""Even out the exposure of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyro_disco.images.io.no_data import filled, is_in_bulk

_PERCENTILES = (1, 50, 99.5)  # an image's dark, middle and bright levels
_LINEAR_RANGE = 8  # standard deviations
_SAMPLE_SIZE = 20_000


def levels_of(image: np.ndarray) -> np.ndarray:
    """(level, channel). NaN if a channel has no data."""
    return np.column_stack([_levels(values) for values in _sample(image).T])


def normalized(image: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each channel's dark level becomes 0, and its bright level 1."""
    dark, _, bright = np.nan_to_num(levels)
    spans = np.where(bright > dark, bright - dark, 1)
    return ((image - dark) / spans).astype(np.float32)


class Standardization(NamedTuple):
    """Of each channel, by the training images' mean and scale."""

    means: Sequence[float]
    scales: Sequence[float]
    compresses: bool  # far values then stay within a model's range, and keep their order

    def __call__(self, image: np.ndarray) -> np.ndarray:
        standard = (filled(image) - np.array(self.means)) / np.array(self.scales)
        if self.compresses:
            is_far = abs(standard) > _LINEAR_RANGE
            far = standard[is_far]
            excess = np.log1p(abs(far) - _LINEAR_RANGE) / 2
            standard[is_far] = np.sign(far) * (_LINEAR_RANGE + excess)
        return standard.astype(np.float32)


@dataclass(frozen=True)
class UsualLevels:
    """What 0.1 stored of the training images: their least and greatest levels (level, channel).

    Colour images have further channels: how far each colour lies from their mean.
    """

    least: np.ndarray
    greatest: np.ndarray


def _sample(image: np.ndarray) -> np.ndarray:
    """(pixel, channel)"""
    pixels = image.reshape(-1, image.shape[-1])
    return pixels[:: (len(pixels) // _SAMPLE_SIZE) | 1].astype(float)


def _levels(values: np.ndarray) -> np.ndarray:
    bulk = values[is_in_bulk(values)]
    return np.percentile(bulk, _PERCENTILES) if len(bulk) else np.full(len(_PERCENTILES), np.nan)
