"""Feature tests for photographs, micrographs and feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, filterfalse
from typing import ClassVar, Self

import numpy as np
from scipy.ndimage import correlate1d

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.images.io.image import MOST_COLOURS
from pyro_disco.images.io.no_data import is_in_bulk, lacks_data
from pyro_disco.runtime.checks import warn
from pyro_disco.trees.features.base import FeatureTests, sample_pixels
from pyro_disco.trees.features.planes import Bank

OPPONENT_COLOURS = np.array([[1, 1, 1], [4, -4, 0], [2, 2, -4]], np.float32).T / 3
_SUSPICIOUS_RATIO = 20


@dataclass(frozen=True, kw_only=True)
class IntensityTests(FeatureTests):
    """Thresholds on a pixel or a box average, or on the difference of two, in any channels.

    Channels are standardised, three are read as RGB, and five channels of edge strength are added
    (ten in a volume). Settings left at None are chosen by ``fit``, which shows them in
    ``features_``. A pixel that is NaN, or masked, has no data and gets no label.

    :param max_offset: how far from its factor a test may look, in pixels.
    :param radii: of the boxes that a test may average over; 0 is a single pixel.
    :param position: whether tests may ask where in the image a pixel is. By default they may only
        if that clearly helps on held-out images.
    :param num_tests: the candidates tried at each node, each at up to 20 thresholds.
    """

    position: bool | None = None
    means: Sequence[float] = field(default=(), init=False, repr=False)
    scales: Sequence[float] = field(default=(), init=False, repr=False)
    value_range: Sequence[float] = field(default=(), init=False)
    value_type: str = field(default="", init=False)

    # Saved trees test the planes, so older fields keep theirs.
    compresses: bool = field(default=False, init=False, repr=False)

    takes_nan: ClassVar[bool] = True
    suits_oblivious_trees: ClassVar[bool] = True

    @property
    def num_channels(self) -> int:
        return len(self.means)

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy that knows the channels' means, scales and range.

        :param images: the training images, each (*shape, channel).
        """
        _check_one_scale(images)
        sample = sample_pixels(images).T
        bulks = [values[is_in_bulk(values)] for values in sample]
        if not all(len(bulk) for bulk in bulks):
            raise ValueError("images has a channel that is NaN nearly everywhere. Leave it out.")
        value_range = list(_range_of(np.array([_range_of(image) for image in images])))
        # The floor keeps rare spikes in a nearly constant channel within the planes' range.
        scales = [max(bulk.std(), np.ptp(bulk) / 100) or np.ptp(value_range) or 1 for bulk in bulks]
        radii = (0, 1, 3, 7) if len(sample) <= MOST_COLOURS else (0, 2)
        return self._with_scales(images, radii).with_measurements(
            means=[float(bulk.mean()) for bulk in bulks],
            scales=list(map(float, scales)),
            value_range=value_range,
            value_type=_common_value_type(images),
            compresses=True,
        )

    def check(self, name: str, image: np.ndarray) -> None:
        """Complain if the values lie far outside the training range, or are nearly flat.

        :param name: of the image, for the message.
        :param image: (*shape, channel).
        """
        low, high = self.value_range
        lowest, highest = _range_of(image)
        margin = (high - low) / 2
        too_wide = np.mean((image < low - margin) | (image > high + margin)) > 0.01
        same_type = _value_type(image) == self.value_type or _were_integers(image)
        too_flat = 0 < highest - lowest < min(self.scales) * (0.1 if same_type else 1)
        if not too_wide and not too_flat:
            return
        message = (
            f"{name} has {_value_type(image)} values from {lowest:.4g} to {highest:.4g}, but the "
            f"field was fitted on {self.value_type} values from {low:.4g} to {high:.4g}. Scale it "
            "as the training images were, and set any code for no data to NaN."
        )
        if not same_type:
            raise ValueError(message)
        warn(message)  # it may really be that bright or that flat

    def background_of(self, image: np.ndarray) -> np.ndarray:
        """(*shape): the pixels without data.

        :param image: (*shape, channel).
        """
        return lacks_data(image)

    @property
    def standardization(self) -> Standardization:
        """What ``calibrate`` measured of the channels."""
        return Standardization(self.means, self.scales, self.compresses)

    def _channels(self, image: np.ndarray) -> np.ndarray:
        colours = self.standardization(image)
        grey = colours.mean(-1)
        if self.num_channels == 3:
            colours = colours @ OPPONENT_COLOURS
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


def _were_integers(image: np.ndarray) -> bool:
    """Pixels without data turn a file's integers into floats."""
    return bool(lacks_data(image).any() and not (image % 1 > 0).any())


def _common_value_type(images: Sequence[np.ndarray]) -> str:
    for image in images:
        if not _were_integers(image):
            return _value_type(image)
    ends = _range_of(np.array([_range_of(image) for image in images]))
    return np.result_type(*(np.min_scalar_type(int(end)) for end in ends)).name


def _range_of(image: np.ndarray) -> tuple[float, float]:
    """Without NaN, unless there is nothing else."""
    return float(np.fmin.reduce(image, None)), float(np.fmax.reduce(image, None))


def _check_one_scale(images: Sequence[np.ndarray]) -> None:
    peaks: dict[str, float] = {}
    for image in filterfalse(_were_integers, images):
        kind = _value_type(image)
        lowest, highest = _range_of(image)
        peaks[kind] = max(peaks.get(kind, 0), highest, -lowest)
    if peaks and max(peaks.values()) > _SUSPICIOUS_RATIO * min(peaks.values()) > 0:
        raise ValueError(
            f"images mixes value ranges; the largest values by type are {peaks}. Scale them all "
            "alike."
        )
