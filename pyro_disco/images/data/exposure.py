"""Even out the exposure of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyro_disco.images.io.no_data import filled, is_in_bulk

_PERCENTILES = (1, 50, 99.5)  # an image's dark, middle and bright levels
_LINEAR_RANGE = 8  # standard deviations
_SAMPLE_SIZE = 20_000
_MOST_UNLIKE = 8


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
    num_images: int
    num_pixels: int  # in the median image

    def unlikeness(self, image: np.ndarray) -> float:
        """How far its dark or bright level lies outside these. That shows too little to refuse."""
        dark, _, bright = levels_of(image)
        least, greatest = (ends[:, : len(dark)] for ends in (self.least, self.greatest))
        num_pixels = min(image[..., 0].size, self.num_pixels)
        by_chance = 0.04 + 0.1 / self.num_images + 1.5 / np.sqrt(num_pixels)
        margins = (0.2 + 3 / self.num_images) * (greatest - least)
        margins += by_chance * (greatest[-1] - least[0]) + np.finfo(np.float32).tiny
        excess = np.array([least[0] - dark, bright - greatest[-1]])
        # A tile or an empty image lacks the extremes, so only a whole one tells by lacking them.
        if num_pixels > self.num_pixels / 2:
            has_contrast = bright - dark > (least[-1] - greatest[0]) / 3
            excess = np.maximum(excess, [dark - greatest[0], least[-1] - bright] * has_contrast)
        return float(np.nan_to_num(excess / margins[::2]).max().clip(0, _MOST_UNLIKE))


def _sample(image: np.ndarray) -> np.ndarray:
    """(pixel, channel)"""
    pixels = image.reshape(-1, image.shape[-1])
    return pixels[:: (len(pixels) // _SAMPLE_SIZE) | 1].astype(float)


def _levels(values: np.ndarray) -> np.ndarray:
    bulk = values[is_in_bulk(values)]
    return np.percentile(bulk, _PERCENTILES) if len(bulk) else np.full(len(_PERCENTILES), np.nan)
