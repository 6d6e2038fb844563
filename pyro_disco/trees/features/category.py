"""Feature tests for images of a few distinct values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.planes import Bank

MAX_CATEGORIES = 64


@dataclass(frozen=True, kw_only=True)
class CategoryTests(FeatureTests):
    """Tests of whether one or two pixels have given categories, or of their shares in boxes.

    Each distinct value or colour is a category. The paper's tests are ``CategoryTests(radii=[0],
    position=False)``. Settings left at None are chosen by ``fit``.

    :param max_offset: how far from its factor a test may look, in pixels.
    :param radii: of the boxes that a test may average over; 0 is a single pixel.
    :param position: whether tests may ask where in the image a pixel is.
    :param num_tests: the candidates tried at each node, each at up to 20 thresholds.
    """

    categories: Sequence[Sequence[float]] = field(default=(), init=False)

    @property
    def num_channels(self) -> int:
        return len(self.categories[0])

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy that knows the categories.

        :param images: the training images, each (*shape, channel).
        """
        found = np.empty((0, images[0].shape[-1]))
        for image in images:
            new = image[~_matches(image, found).any(-1)]
            found = np.unique(np.vstack([found, new]), axis=0) if len(new) else found
            if len(found) > MAX_CATEGORIES:
                raise ValueError(
                    f"images has more than {MAX_CATEGORIES} different values, too many for "
                    "CategoryTests. Use IntensityTests, or quantise the images."
                )
        return self._with_scales(images, (0, 1, 2, 5)).with_measurements(categories=found.tolist())

    def check(self, name: str, image: np.ndarray) -> None:
        """Refuse a value that no training image had.

        :param name: of the image, for the message.
        :param image: (*shape, channel).
        """
        strangers = image[~_matches(image, np.array(self.categories)).any(-1)]
        if len(strangers):
            raise ValueError(
                f"{name} has the value {strangers[0].squeeze().tolist()}, but the field was "
                f"fitted on the categories {np.squeeze(self.categories).tolist()}. Code the "
                "pixels as in training."
            )

    def _channels(self, image: np.ndarray) -> np.ndarray:
        return _matches(image, np.array(self.categories))

    def _bank(self) -> Bank:
        return Bank(
            0,
            len(self.categories),
            self.radii or (),
            self.max_offset or 0,
            (0, 0, 1, -1),
            mixes_channels=True,
        )


def _matches(image: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """(*shape, category)"""
    if image.dtype.kind == "f":
        categories = categories.astype(image.dtype)  # so that 0.1 matches at any precision
    return (image[..., None, :] == categories).all(-1)
