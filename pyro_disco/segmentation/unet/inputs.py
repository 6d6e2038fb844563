"""The channels that a network gets at each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_disco.images.data.exposure import Standardization
from pyro_disco.segmentation.scene import Scene

_FARTHEST_INPUT = 16  # standard deviations


@dataclass(frozen=True)
class NetworkInputs:
    """Standardised channels, and one for each class if the field learns from given labels."""

    standardize: Standardization
    num_given_channels: int

    def __call__(self, scene: Scene, places: Sequence[np.ndarray]) -> np.ndarray:
        """(*lengths, C) at the pixels nearest to these places along each axis."""
        shape = scene.given.shape
        pixels = np.ix_(*map(nearest_pixels, places, shape))
        channels = [self.standardize(scene.image[pixels]).clip(-_FARTHEST_INPUT, _FARTHEST_INPUT)]
        if self.num_given_channels:
            channels.append(scene.given[pixels][..., None] == np.arange(self.num_given_channels))
        return np.concatenate(channels, -1, dtype=np.float32)

    @property
    def count(self) -> int:
        return len(self.standardize.means) + self.num_given_channels

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "features" in state:  # in a pickle of 0.1
            state["standardize"] = state.pop("features").standardization
        vars(self).update(state)


def nearest_pixels(places: np.ndarray, size: int) -> np.ndarray:
    """The first pixel's centre has the place 0.5."""
    return places.clip(0, size - 1).astype(int)


def centres(count: int, stride: int = 1) -> np.ndarray:
    """Of the blocks of that many pixels, among ``count`` pixels."""
    return np.arange(stride / 2, count, stride)
