"""The training images, end to end in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.features import FeatureTests


@dataclass(frozen=True)
class Dataset:
    planes: Planes
    images: np.ndarray  # (image, 3): first pixel, height, width
    labels: np.ndarray  # (pixel,) −1 where unknown
    is_given: np.ndarray  # (pixel,)
    num_labels: int

    @classmethod
    def build(
        cls,
        features: FeatureTests,
        images: Sequence[np.ndarray],
        labels: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        num_labels: int,
    ) -> "Dataset":
        shapes = np.array([image.shape[:2] for image in images])
        sizes = shapes.prod(1)
        starts = sizes.cumsum() - sizes
        values = np.empty((sizes.sum(), features.planes(images[0]).shape[2]), np.int16)

        def fill(number: int) -> None:
            values[starts[number] : starts[number] + sizes[number]] = features.planes(images[number]).reshape(
                sizes[number], -1
            )

        thread_map(fill, range(len(images)))
        flat_labels, flat_given = (
            np.concatenate([image.ravel() for image in part], dtype=np.int16) for part in (labels, given)
        )
        is_given = flat_given >= 0
        return cls(
            Planes(values, features.depth_normalised),
            np.column_stack([starts, shapes]),
            np.where(is_given, flat_given, flat_labels),
            is_given,
            num_labels,
        )

    def sites(self, pixels: np.ndarray) -> np.ndarray:
        """(pixel, SITE_SIZE)"""
        images = self.images[np.searchsorted(self.images[:, 0], pixels, side="right") - 1]
        return np.column_stack([images, *np.divmod(pixels - images[:, 0], images[:, 2])])

    def view(self, values: np.ndarray, image: int) -> np.ndarray:
        first, height, width = self.images[image]
        return values[first : first + height * width].reshape(height, width, *values.shape[1:])
