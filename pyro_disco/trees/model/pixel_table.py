"""Several images end to end, with a row for each pixel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.patches import Patch
from pyro_disco.images.data.training_set import Example
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.features.base import FeatureTests


@dataclass(frozen=True)
class PixelTable:
    """A pixel that is given, but has no label, is background. It gets no factors."""

    planes: Planes
    images: np.ndarray  # (image, 1 + axis): its first pixel and its shape
    labels: np.ndarray  # (pixel,) −1 where unknown
    is_given: np.ndarray  # (pixel,) not to be predicted
    boosted: np.ndarray  # (pixel, label) the energies of the last boosted stage, or zeros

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
    ) -> "PixelTable":
        """``patches`` says where the images were cut from, if they are parts of larger ones."""
        shapes = np.array([image.shape[:-1] for image in images])
        sizes = shapes.prod(1)
        num_planes = features.num_planes + num_spare_planes
        if int(sizes.max()) * num_planes >= 2**32 or sizes.sum() >= 2**31:
            raise ValueError(
                "images is too large: an image's planes must hold under 2³² values. Cut it into "
                "parts."
            )
        flat_labels = _end_to_end(labels, np.int16)
        flat_given = _end_to_end(given, np.int16)
        is_background = _end_to_end([features.background_of(image) for image in images], np.bool_)
        flat_labels[is_background] = -1
        flat_given[is_background] = -1
        values = np.zeros((num_planes, sizes.sum()), np.int16)
        table = cls(
            planes=Planes(values, features.depth_plane, (0,) * features.num_axes),
            images=np.column_stack([sizes.cumsum() - sizes, shapes]),
            labels=np.where(flat_given >= 0, flat_given, flat_labels),
            is_given=(flat_given >= 0) | is_background,
            boosted=np.zeros((sizes.sum(), num_labels), np.float32),
        )

        def planes_of(image: int) -> np.ndarray:
            return features.planes(images[image], patches[image] if patches else None)

        table.fill_planes(slice(features.num_planes), planes_of)
        return table

    @classmethod
    def of_examples(
        cls,
        features: FeatureTests,
        examples: Sequence[Example],
        num_labels: int,
        num_spare_planes: int = 0,
    ) -> "PixelTable":
        images, labels, given, patches, *_ = zip(*examples, strict=True)
        return cls.build(features, images, labels, given, num_labels, num_spare_planes, patches)

    @property
    def num_labels(self) -> int:
        return self.boosted.shape[1]

    @property
    def is_target(self) -> np.ndarray:
        """(pixel,): labelled, and to be predicted."""
        return (self.labels >= 0) & ~self.is_given

    def background_of(self, image: int) -> np.ndarray:
        return self.view(self.is_given, image) & (self.view(self.labels, image) < 0)

    def fill_planes(self, which: slice, planes_of: Callable[[int], np.ndarray]) -> None:
        def fill(image: int) -> None:
            self.planes_of(image)[..., which] = planes_of(image)

        thread_map(fill, range(len(self.images)))

    def planes_of(self, image: int) -> np.ndarray:
        """(*shape, plane), as a view."""
        return self.view(self.planes.values.T, image)

    def sites(self, pixels: np.ndarray) -> np.ndarray:
        """The pixels as the compiled loops take them: each one's image, then its place in it."""
        owners = np.searchsorted(self.images[:, 0], pixels, side="right") - 1
        images = self.images[owners]
        rest = pixels - images[:, 0]
        places = []
        for size in reversed(images.T[1:]):
            rest, place = np.divmod(rest, size)
            places.append(place)
        return np.column_stack([images, *reversed(places)]).astype(np.int32)

    def view(self, values: np.ndarray, image: int) -> np.ndarray:
        """One image's part of an array over pixels, in the image's shape."""
        first, *shape = self.images[image].tolist()
        return values[first : first + math.prod(shape)].reshape(*shape, *values.shape[1:])

    def targets_in(self, tiles: Sequence[Tile]) -> np.ndarray:
        """(pixel,)"""
        is_inside = np.zeros(len(self.labels), bool)
        for tile in tiles:
            self.view(is_inside, tile.image)[tile.window] = True
        return is_inside & self.is_target

    def views(self, values: np.ndarray) -> list[np.ndarray]:
        return [self.view(values, image) for image in range(len(self.images))]


def _end_to_end(images: Sequence[np.ndarray], dtype: type[np.generic]) -> np.ndarray:
    return np.concatenate([image.ravel() for image in images], dtype=dtype)
