"""What a fitted estimator remembers of its training images, to read new ones by."""

from dataclasses import dataclass

import numpy as np

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.exposure import UsualLevels, normalized
from pyro_disco.images.data.likeness import Likeness
from pyro_disco.images.io.grid import UNKNOWN_GRID, Grid
from pyro_disco.runtime.checks import warn


@dataclass(frozen=True)
class InputProfile:
    """The defaults are those of a model that an earlier release fitted."""

    shape: tuple[int, ...] | None = None  # if all had the same
    normalizes: bool = False
    tests_position: bool = False
    spreads_corrections: bool = False
    channels: tuple[str, ...] = ()  # their names
    takes_grey: bool = False  # for colour
    background: Background | None = None  # if it normalises
    likeness: Likeness | None = None  # after any normalising
    learnt_from: tuple[int, ...] = ()  # the images' keys
    grid: Grid = UNKNOWN_GRID
    levels: UsualLevels | None = None  # what 0.1 kept in place of a likeness

    def prepared(self, name: str, image: np.ndarray) -> np.ndarray:
        if not self.normalizes:
            return image
        assert self.background is not None
        return normalized(image, self.background.levels_for(name, image))

    def unlikeness(self, image: np.ndarray) -> float:
        """Of a prepared image."""
        usual = self.likeness or self.levels
        return usual.unlikeness(image) if usual else np.nan

    def check(self, name: str, image: np.ndarray) -> None:
        """Of a prepared image."""
        if not self.tests_position or self.shape is None:
            return
        if (np.array(image.shape[:-1]) < 0.75 * np.array(self.shape)).any():
            warn(
                f"{name} has shape {image.shape[:-1]}, but the model learned where classes lie "
                f"within whole images of {self.shape}. If it is a tile, pass the whole image."
            )
