"""Even out the exposure of images, and notice when new ones are unlike those of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyro_disco.images.io.image import MOST_COLOURS
from pyro_disco.images.io.no_data import filled, is_in_bulk
from pyro_disco.runtime.checks import warn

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
    """The least and greatest levels among the training images, each (level, channel).

    Colour images have further channels: how far each colour lies from their mean.
    """

    least: np.ndarray
    greatest: np.ndarray
    num_images: int
    num_pixels: int  # in the median image

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> "UsualLevels":
        levels = np.stack([_levels_with_tints(image) for image in images])
        num_pixels = int(np.median([image[..., 0].size for image in images]))
        return cls(np.fmin.reduce(levels), np.fmax.reduce(levels), len(images), num_pixels)

    def check(self, name: str, image: np.ndarray) -> None:
        if fault := self._fault(image):
            warn(f"{name} is unlike the training images, so its labels may be wrong. {fault}")

    def _fault(self, image: np.ndarray) -> str:
        num_channels = image.shape[-1]
        is_off = self._is_off(image)
        # Among many feature maps, a few are off by chance.
        if is_off.any(0).mean() <= (0.25 if num_channels > MOST_COLOURS else 0):
            return ""
        if num_channels > 1 and not self._is_off(image[..., ::-1]).any():
            return "Its channels seem to be in reverse order, as BGR for RGB. Reverse them."
        if not is_off[:, :num_channels].any():
            return "Its colours have another tint. Check the order of its channels."
        level, channel = np.argwhere(is_off[:, :num_channels])[0]
        return (
            f"In channel {channel}, its percentile {_PERCENTILES[level]} is "
            f"{levels_of(image)[level, channel]:.4g}, and theirs run from "
            f"{self.least[level, channel]:.4g} to {self.greatest[level, channel]:.4g}. Check its "
            "exposure, offset and order of channels; or fit with normalize=True, or on such images."
        )

    def _is_off(self, image: np.ndarray) -> np.ndarray:
        """(level, channel)"""
        levels = _levels_with_tints(image)
        contrasts = self.greatest[-1] - self.least[0]
        contrasts = np.maximum(contrasts, contrasts[: image.shape[-1]].min() / 4)
        spread = self.greatest - self.least
        num_pixels = image[..., 0].size
        by_chance = 0.04 + 0.1 / self.num_images + 1.5 / np.sqrt(min(num_pixels, self.num_pixels))
        margins = (0.2 + 3 / self.num_images) * spread + by_chance * contrasts
        is_low = levels < self.least - margins
        is_high = levels > self.greatest + margins
        # Other content alone cannot take a level out of the range that training has seen.
        is_off = np.zeros_like(is_low)
        is_off[0] = is_low[0]
        is_off[-1] = is_high[-1]
        # It can move a level inwards, but only a part, or an empty image, lacks the extremes.
        is_whole = num_pixels > self.num_pixels / 2
        has_contrast = levels[-1] - levels[0] > (self.least[-1] - self.greatest[0]) / 3
        is_telling = has_contrast & is_whole & (np.arange(len(contrasts)) < image.shape[-1])
        is_off[0] |= is_high[0] & is_telling
        is_off[-1] |= is_low[-1] & is_telling
        return is_off


def _sample(image: np.ndarray) -> np.ndarray:
    """(pixel, channel)"""
    pixels = image.reshape(-1, image.shape[-1])
    return pixels[:: (len(pixels) // _SAMPLE_SIZE) | 1].astype(float)


def _levels(values: np.ndarray) -> np.ndarray:
    bulk = values[is_in_bulk(values)]
    return np.percentile(bulk, _PERCENTILES) if len(bulk) else np.full(len(_PERCENTILES), np.nan)


def _levels_with_tints(image: np.ndarray) -> np.ndarray:
    sample = _sample(image)
    if 1 < sample.shape[1] <= MOST_COLOURS:
        sample = np.hstack([sample, sample - sample.mean(1, keepdims=True)])
    return levels_of(sample)
