"""What a fitted estimator remembers of its training images, to read new ones by."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyro_disco.images.exposure import UsualLevels, levels_of, normalized
from pyro_disco.runtime.checks import warn


@dataclass(frozen=True)
class Experience:
    """The defaults are those of a model that an earlier release fitted."""

    shape: tuple[int, ...] | None = None  # if all had the same
    levels: UsualLevels | None = None  # after any normalising
    normalizes: bool = False
    tests_position: bool = False
    spreads_corrections: bool = False

    def prepared(self, image: np.ndarray) -> np.ndarray:
        return normalized(image, levels_of(image)) if self.normalizes else image

    def check(self, names: Sequence[str], images: Sequence[np.ndarray]) -> None:
        """Of prepared images."""
        if self.levels is not None:
            self.levels.check(names, images)
        if not self.tests_position or self.shape is None:
            return
        for name, image in zip(names, images, strict=True):
            if (np.array(image.shape[:-1]) < 0.75 * np.array(self.shape)).any():
                warn(
                    f"{name} has shape {image.shape[:-1]}, but the model learned where classes lie "
                    f"within whole images of {self.shape}. If it is a tile, pass the whole image."
                )
                return
