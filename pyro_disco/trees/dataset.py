"""Images, end to end in flat arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.patches import Patch


@dataclass(frozen=True)
class Dataset:
    planes: Planes
    images: np.ndarray  # (image, 1 + axis): its first pixel and its shape
    labels: np.ndarray  # (pixel,) −1 where unknown
    is_given: np.ndarray  # (pixel,) not to be predicted; with a label of −1, it is background and gets no factors
    base: np.ndarray  # (pixel, label) the energies of the last boosted stage, or zeros

    @classmethod
    def build(
        cls,
        features: FeatureTests,
        images: Sequence[np.ndarray],
        labels: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        num_labels: int,
        num_spare_planes: int = 0,
        patches: Sequence[Patch] | None = None,
    ) -> "Dataset":
        """``patches`` says where the images were cut from, if they are parts of larger ones."""
        shapes = np.array([image.shape[:-1] for image in images])
        sizes, num_planes = shapes.prod(1), features.banks()[-1][0].end
        flat_labels, flat_given = (
            np.concatenate([image.ravel() for image in part], dtype=np.int16) for part in (labels, given)
        )
        if (int(sizes.max()) * (num_planes + num_spare_planes)) >= 2**32 or sizes.sum() >= 2**31:
            raise ValueError("images is too large: an image's planes must hold under 2³² values. Cut it into parts.")
        background = np.concatenate([features.background_of(image).ravel() for image in images])
        flat_labels[background] = flat_given[background] = -1
        data = cls(
            Planes(
                np.zeros((sizes.sum(), num_planes + num_spare_planes), np.int16),
                features.depth_plane,
                (0,) * features.num_axes,
            ),
            np.column_stack([sizes.cumsum() - sizes, shapes]),
            np.where(flat_given >= 0, flat_given, flat_labels),
            (flat_given >= 0) | background,
            np.zeros((sizes.sum(), num_labels), np.float32),
        )
        data.fill_planes(
            slice(num_planes), lambda image: features.planes(images[image], patches[image] if patches else None)
        )
        return data

    @property
    def num_labels(self) -> int:
        return self.base.shape[1]

    @property
    def is_target(self) -> np.ndarray:
        """(pixel,): labelled, and to be predicted."""
        return (self.labels >= 0) & ~self.is_given

    def background_of(self, image: int) -> np.ndarray:
        return self.view(self.is_given, image) & (self.view(self.labels, image) < 0)

    def fill_planes(self, which: slice, compute: Callable[[int], np.ndarray]) -> None:
        def fill(image: int) -> None:
            self.view(self.planes.values, image)[..., which] = compute(image)

        thread_map(fill, range(len(self.images)))

    def sites(self, pixels: np.ndarray) -> np.ndarray:
        images = self.images[np.searchsorted(self.images[:, 0], pixels, side="right") - 1]
        rest, places = pixels - images[:, 0], []
        for size in images.T[:0:-1]:
            rest, place = np.divmod(rest, size)
            places.append(place)
        return np.column_stack([images, *reversed(places)]).astype(np.int32)

    def view(self, values: np.ndarray, image: int) -> np.ndarray:
        """One image's part of an array over pixels, in the image's shape."""
        first, *shape = self.images[image].tolist()
        return values[first : first + math.prod(shape)].reshape(*shape, *values.shape[1:])
