"""What a calibration is fitted to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.hold_out import Tile, units_of_images
from pyro_disco.images.data.training_set import TrainingSet
from pyro_disco.images.draws.noise import gains_of
from pyro_disco.images.draws.objects import foreground_of
from pyro_disco.images.io.objects import INSIDE


class HeldOut(NamedTuple):
    """An image, or a tile of one, that the marginals did not learn from."""

    probabilities: np.ndarray  # (*shape, L)
    truth: np.ndarray  # (*shape) label indices, and −1 wherever they are not to be predicted
    objects: np.ndarray | None = None  # (*shape) their true numbers

    def of_foreground(self) -> "HeldOut":
        """With two classes, if its labels part objects."""
        if self.objects is None:
            return self
        return HeldOut(foreground_of(self.probabilities), self.truth.clip(max=INSIDE))

    @property
    def counted(self) -> np.ndarray:
        """The truth as the user gave it."""
        return self.truth if self.objects is None else np.where(self.truth < 0, -1, self.objects)

    def shifted(self, offsets: np.ndarray) -> "HeldOut":
        return self._replace(probabilities=normalized(self.probabilities * gains_of(offsets)))


class Units(NamedTuple):
    """Which held-out cases may share an error."""

    of_cases: list[int]  # any number that names each case's unit
    num_images: int  # of which the model learned from no part
    are_groups: bool = False  # the user's, which have errors of their own

    @classmethod
    def of(cls, examples: TrainingSet, tiles: Sequence[Tile], num_images: int) -> "Units":
        of_images = units_of_images(examples.shared)
        return cls([of_images[tile.image] for tile in tiles], num_images, examples.has_groups)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """(unit, …) from (case, …)."""
        sums = np.zeros((self.places.max() + 1, *values.shape[1:]))
        np.add.at(sums, self.places, values)
        return sums

    @property
    def places(self) -> np.ndarray:
        return np.unique(self.of_cases, return_inverse=True)[1]

    @property
    def are_enough(self) -> bool:
        """To say anything of the fit's bias."""
        return self.num_images >= 2 and len(set(self.of_cases)) >= 2


def normalized(rates: np.ndarray) -> np.ndarray:
    """In place. A pixel that has no class keeps none."""
    totals = rates @ np.ones(rates.shape[-1], rates.dtype)
    rates /= np.maximum(totals, np.finfo(np.float32).tiny)[..., None]
    return rates
