"""Feature tests for photographs, micrographs and feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Self

import numpy as np
from scipy.ndimage import correlate1d

from pyro_disco.runtime.checks import warn
from pyro_disco.trees.features.base import FeatureTests, sample_pixels
from pyro_disco.trees.features.planes import Bank

_MOST_COLOURS = 4  # more channels are taken for feature maps

_OPPONENT_COLOURS = np.array([[1, 1, 1], [4, -4, 0], [2, 2, -4]], np.float32).T / 3
_SUSPICIOUS_RATIO = 20


@dataclass(frozen=True, kw_only=True)
class IntensityTests(FeatureTests):
    """Thresholds on a pixel or a box average, or on the difference of two, in any channels.

    Channels are standardised, three are read as RGB, and five channels of edge strength are added
    (ten in a volume). Settings left at None are chosen by ``fit``, which shows them in
    ``features_``.

    :param max_offset: how far from its factor a test may look, in pixels.
    :param radii: of the boxes that a test may average over; 0 is a single pixel.
    :param position: whether tests may ask where in the image a pixel is.
    :param num_tests: the candidates tried at each node, each at up to 20 thresholds.
    """

    means: Sequence[float] = field(default=(), init=False, repr=False)
    scales: Sequence[float] = field(default=(), init=False, repr=False)
    value_range: Sequence[float] = field(default=(), init=False)
    value_type: str = field(default="", init=False)

    @property
    def num_channels(self) -> int:
        return len(self.means)

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy that knows the channels' means, scales and range.

        :param images: the training images, each (*shape, channel).
        """
        _check_one_scale(images)
        sample = sample_pixels(images)
        value_range = [
            min(float(image.min()) for image in images),
            max(float(image.max()) for image in images),
        ]
        # The floor keeps rare spikes in a nearly constant channel within the planes' range.
        spans = np.ptp(sample, axis=0)
        spreads = np.maximum(sample.std(0), spans / 100)
        scales = np.where(spans > 0, spreads, np.ptp(value_range) or 1)
        radii = (0, 1, 3, 7) if sample.shape[1] <= _MOST_COLOURS else (0, 2)
        return self._with_scales(images, radii).with_measurements(
            means=sample.mean(0).tolist(),
            scales=scales.tolist(),
            value_range=value_range,
            value_type=_value_type(images[0]),
        )

    def check(self, name: str, image: np.ndarray) -> None:
        """Complain if the values lie far outside the training range, or are nearly flat.

        :param name: of the image, for the message.
        :param image: (*shape, channel).
        """
        low, high = self.value_range
        lowest = float(image.min())
        highest = float(image.max())
        margin = (high - low) / 2
        too_wide = np.mean((image < low - margin) | (image > high + margin)) > 0.01
        same_type = _value_type(image) == self.value_type
        too_flat = 0 < highest - lowest < min(self.scales) * (0.1 if same_type else 1)
        if not too_wide and not too_flat:
            return
        message = (
            f"{name} has {_value_type(image)} values from {lowest:.4g} to {highest:.4g}, but the "
            f"field was fitted on {self.value_type} values from {low:.4g} to {high:.4g}. Scale it "
            "as the training images were."
        )
        if not same_type:
            raise ValueError(message)
        warn(message)  # it may really be that bright or that flat

    def _channels(self, image: np.ndarray) -> np.ndarray:
        colours = ((image - np.array(self.means)) / np.array(self.scales)).astype(np.float32)
        grey = colours.mean(-1)
        if self.num_channels == 3:
            colours = colours @ _OPPONENT_COLOURS
        axes = range(grey.ndim)
        slopes = [correlate1d(grey, [-1, 0, 1], axis, mode="nearest") for axis in axes]
        diagonals = [both / 1.4 for a, b in combinations(slopes, 2) for both in (a + b, a - b)]
        fine = sum(correlate1d(grey, [-0.5, 1, -0.5], axis, mode="nearest") for axis in axes)
        edges = np.sqrt(abs(np.stack([*slopes, *diagonals, fine], -1)))
        return np.concatenate([colours, edges], -1)

    def _bank(self) -> Bank:
        num_edges = self.num_axes**2 + 1
        return Bank(0, self.num_channels + num_edges, self.radii or (), self.max_offset or 0)


def _value_type(image: np.ndarray) -> str:
    return "float" if image.dtype.kind == "f" else image.dtype.name


def _check_one_scale(images: Sequence[np.ndarray]) -> None:
    peaks: dict[str, float] = {}
    for image in images:
        kind = _value_type(image)
        peaks[kind] = max(peaks.get(kind, 0), float(image.max()), -float(image.min()))
    if max(peaks.values()) > _SUSPICIOUS_RATIO * min(peaks.values()) > 0:
        raise ValueError(
            f"images mixes value ranges; the largest values by type are {peaks}. Scale them all "
            "alike."
        )
