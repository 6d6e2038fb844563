"""An image as the user passed it, and the way from the model's grid back to its own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import maximum_filter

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
            count = probabilities.shape[-1]
            probabilities[self._known] = np.eye(count)[self.given[self._known].clip(max=count - 1)]
        return probabilities

    def labels(self, of_model: np.ndarray, are_objects: bool) -> np.ndarray:
        labels = self.regridding.labels_back(of_model)
        if self._is_resampled:
            labels[self._holes] = -1
        if self._is_resampled or are_objects:  # of which a speck may have been dropped
            known = self.given[self._known]
            if are_objects and known.any():  # the numbers are the model's
                known, is_object = labels[self._known], known > 0
                if (is_lost := is_object & (known <= 0)).any():
                    near = maximum_filter(labels, 5)[self._known][is_lost]
                    known[is_lost] = np.where(near > 0, near, labels.max() + 1)
                known *= is_object
            labels[self._known] = known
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
