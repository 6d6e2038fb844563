"""An image as the user passed it, and the way from the model's grid back to its own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyro_disco.images.io.grid import Regridding
from pyro_disco.images.io.image import Header
from pyro_disco.images.io.no_data import lacks_data
from pyro_disco.images.io.spacing import Spacing


@dataclass(frozen=True)
class Original:
    name: str
    pixels: np.ndarray  # (*shape, channel)
    header: Header
    spacing: Spacing | None
    regridding: Regridding
    given: np.ndarray  # (*shape) indices, and −1 where unknown

    def known_spacing(self, unit: str = "") -> Spacing:
        if self.spacing is None:
            raise ValueError(
                f"{self.name} declares no spacing, so it has no size. Pass spacing=, as in "
                'spacing=(0.65, "µm"), or measure the "area" in pixels.'
            )
        return self.spacing.in_unit(unit)

    def probabilities(self, of_model: np.ndarray) -> np.ndarray:
        probabilities = self.regridding.probabilities_back(of_model)
        if self._is_resampled:
            probabilities[self._holes] = 0
            probabilities[self._known] = np.eye(probabilities.shape[-1])[self.given[self._known]]
        return probabilities

    def labels(self, of_model: np.ndarray) -> np.ndarray:
        labels = self.regridding.labels_back(of_model)
        if self._is_resampled:
            labels[self._holes] = -1
            labels[self._known] = self.given[self._known]
        return labels

    @property
    def _is_resampled(self) -> bool:
        return self.regridding.old != self.regridding.new

    @cached_property
    def _holes(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(lacks_data(self.pixels))

    @cached_property
    def _known(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(self.given >= 0)
