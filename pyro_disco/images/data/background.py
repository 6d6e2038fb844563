"""Keep normalising from stretching the noise of an empty image until it looks like objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from pyro_disco.images.data.exposure import UsualLevels, levels_of

_NOISE_ALONE = 6.5  # the contrast of Gaussian noise is 4.9, and that of small samples varies
_BELOW_TRAINING = 0.7
_NEAR_AN_END = 0.35  # of the normalised range
_MOST_PIXELS = 0.6
_WIDEST_BELL = 0.38  # between its quartiles; a Gaussian has 0.28 of its range there
_NARROWEST = 0.02
_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class Background:
    """Where objects are sparse, an image's median is its background. Each array is (channel,)."""

    level: np.ndarray  # after normalising; NaN if the training images have no common background
    least_contrast: np.ndarray  # a channel with less is empty

    @classmethod
    def of(cls, images: Sequence[np.ndarray], class_counts: np.ndarray | None) -> "Background":
        """From normalised training images. Strokes have no counts that mean anything."""
        level = _common_level(np.stack([levels_of(image)[1] for image in images]))
        if class_counts is not None and class_counts.max() < _MOST_PIXELS * class_counts.sum():
            level[:] = np.nan
        contrasts = np.stack([contrast_of(image) for image in images])
        low, usual = np.quantile(contrasts, [0.1, 0.5], axis=0)
        # Halfway, in ratio, between a whole image and its background.
        halfway = np.where(np.isnan(level), _NOISE_ALONE, usual * np.sqrt(_span_at(level)))
        return cls(level, np.minimum(halfway, _BELOW_TRAINING * low))

    @classmethod
    def of_levels(cls, levels: UsualLevels, num_channels: int) -> "Background":
        """For a model that recorded no contrasts."""
        level = _common_level(np.stack([levels.least[1], levels.greatest[1]])[:, :num_channels])
        return cls(level, np.where(np.isnan(level), 0, _NOISE_ALONE))

    def levels_for(self, name: str, image: np.ndarray) -> np.ndarray:
        """(level, channel) to normalise by. An empty channel is made to look like background."""
        levels = levels_of(image)
        dark, middle, bright = levels
        span = np.where(bright > dark, bright - dark, 1)
        contrast = contrast_of(image)
        is_faint = (contrast < self.least_contrast) & ~np.isnan(middle)
        # Dim objects have little contrast too, but they stand out on one side of the median.
        is_even = abs((middle - dark) / span - 0.5) < abs(self.level - 0.5) / 2
        is_empty = is_faint & ((contrast < _NOISE_ALONE) | (is_faint & is_even).all())
        if is_empty.all() and np.isnan(self.level).all():
            raise ValueError(
                f"{name} shows nothing but noise. The model scales each image by its own contrast, "
                "and no class filled most of the training images, so it cannot tell which this is. "
                "Leave the image out, or fit with normalize=False or --no-normalize."
            )
        if not is_empty.any() and self._is_one_texture(image, (middle - dark) / span, span):
            raise ValueError(
                f"{name} shows one even texture, where the training images had a few objects on a "
                "background. The model scales each image by its own contrast, so it cannot tell an "
                "empty image from a full one. Leave the image out, or fit with normalize=False or "
                "--no-normalize."
            )
        span = span / _span_at(self.level)
        start = middle - self.level * span
        return np.where(is_empty & ~np.isnan(self.level), [start, middle, start + span], levels)

    def _is_one_texture(self, image: np.ndarray, level: np.ndarray, span: np.ndarray) -> bool:
        """Its values form one bell, as those of blurred noise do."""
        is_sparse = _span_at(self.level) < _NEAR_AN_END
        if not is_sparse.all() or not (abs(level - 0.5) < 0.15).all():
            return False
        low, high = np.nanpercentile(image.reshape(-1, image.shape[-1]), [25, 75], axis=0)
        return bool((high - low < _WIDEST_BELL * span).all())


def contrast_of(image: np.ndarray) -> np.ndarray:
    """(channel,): the range of the values over their noise, with uneven lighting taken out."""
    shape = image.shape[:-1]
    size = int(np.prod(shape))
    places = np.unravel_index(np.arange(0, size, (size // _SAMPLE_SIZE) | 1), shape)
    values = image[places].astype(float)
    beside = [  # along rows and along columns, since a camera's noise may be shared by either
        image[(*places[:axis], abs(places[axis] - 1) % shape[axis], *places[axis + 1 :])]
        for axis in (len(shape) - 2, len(shape) - 1)
    ]
    terms = [np.ones(len(values)), *(at / side for at, side in zip(places, shape, strict=True))]
    trends = np.column_stack([a * b for a, b in combinations_with_replacement(terms, 2)])
    by_channel = zip(values.T, np.moveaxis(np.array(beside, float), -1, 0), strict=True)
    return np.array([_contrast(*pair, trends) for pair in by_channel])


def _contrast(values: np.ndarray, beside: np.ndarray, trends: np.ndarray) -> float:
    has_data = np.isfinite(values + beside).all(0)
    values, steps, trends = values[has_data], abs(values - beside)[:, has_data], trends[has_data]
    if not steps.any():
        return 0.0
    values = values.clip(*levels_of(values[:, None])[[0, -1], 0])
    rest = values - trends @ np.linalg.lstsq(trends, values)[0]
    # The upper quartile of the steps of Gaussian noise is 1.63 sds. Integers hide less noise.
    noise = max(np.quantile(steps, 0.75, axis=1).max() / 1.63, steps[steps > 0].min() / 2)
    return float(np.ptp(np.percentile(rest, [1, 99.5])) / noise)


def _common_level(medians: np.ndarray) -> np.ndarray:
    """From (image, channel)."""
    low, usual, high = np.quantile(np.nan_to_num(medians, nan=0.5), [0.1, 0.5, 0.9], axis=0)
    return np.where((high < _NEAR_AN_END) | (low > 1 - _NEAR_AN_END), usual, np.nan)


def _span_at(level: np.ndarray) -> np.ndarray:
    """The background reaches the near end of the range, and as far the other way."""
    return np.maximum(2 * np.minimum(level, 1 - level), _NARROWEST)
