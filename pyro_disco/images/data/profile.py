"""What a fitted estimator remembers of its training images, to read new ones by."""

from dataclasses import dataclass

import numpy as np

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.exposure import UsualLevels, normalized
from pyro_disco.runtime.checks import warn


@dataclass(frozen=True)
class InputProfile:
    """The defaults are those of a model that an earlier release fitted."""

    shape: tuple[int, ...] | None = None  # if all had the same
    levels: UsualLevels | None = None  # after any normalising
    normalizes: bool = False
    tests_position: bool = False
    spreads_corrections: bool = False
    channels: tuple[str, ...] = ()  # their names
    takes_grey: bool = False  # for colour
    background: Background | None = None  # if it normalises

    def prepared(self, name: str, image: np.ndarray) -> np.ndarray:
        if not self.normalizes:
            return image
        assert self.levels is not None
        background = self.background or Background.of_levels(self.levels, image.shape[-1])
        return normalized(image, background.levels_for(name, image))

    def check(self, name: str, image: np.ndarray) -> None:
        """Of a prepared image."""
        if self.levels is not None:
            self.levels.check(name, image)
        if not self.tests_position or self.shape is None:
            return
        if (np.array(image.shape[:-1]) < 0.75 * np.array(self.shape)).any():
            warn(
                f"{name} has shape {image.shape[:-1]}, but the model learned where classes lie "
                f"within whole images of {self.shape}. If it is a tile, pass the whole image."
            )
