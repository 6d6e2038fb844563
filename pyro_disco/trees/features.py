"""Families of feature tests. Each turns an image into planes, and says which tests on them to try."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pyro_disco.checks import check_count
from pyro_disco.trees.planes import Bank, box_averages, position_planes

_MAX_CATEGORIES = 64


@dataclass(frozen=True, kw_only=True)
class FeatureTests(ABC):
    """Settings left at None are chosen by ``fit``, which shows its choices in ``features_``.

    :param max_offset: how far from its factor a test may look, in pixels.
    :param radii: of the boxes that a test may average over; 0 is a single pixel.
    :param position: whether tests may ask where in the image a pixel is.
    :param num_tests: the candidates tried at each node.
    """

    max_offset: int | None = None
    radii: Sequence[int] | None = None
    position: bool = True
    num_tests: int = 64
    depth_plane: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        check_count("num_tests", self.num_tests)
        if self.max_offset is not None:
            check_count("max_offset", self.max_offset, minimum=0)
        if self.radii is not None:
            object.__setattr__(self, "radii", tuple(sorted({check_count("radii", r, 0) for r in self.radii} or {0})))

    @abstractmethod
    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy with every open setting chosen from the training images, each (H, W, C)."""

    @abstractmethod
    def _channels(self, image: np.ndarray) -> np.ndarray:
        """(H, W, channel), of about unit size."""

    @abstractmethod
    def _bank(self) -> Bank: ...

    def planes(self, image: np.ndarray) -> np.ndarray:
        """(H, W, plane) int16"""
        planes = box_averages(self._channels(image), self._bank().radii)
        return np.dstack([planes, position_planes(*image.shape[:2])]) if self.position else planes

    def banks(self) -> list[tuple[Bank, float]]:
        """The planes' banks, each with its share of the proposed tests."""
        bank = self._bank()
        return [(bank, 1.0), *[(Bank(bank.end, 2, (0,), 0, signs=(0,)), 0.04)] * self.position]

    def _with_scales(self, images: Sequence[np.ndarray], radii: Sequence[int]) -> Self:
        side = int(np.median([max(image.shape[:2]) for image in images]))
        return replace(
            self,
            max_offset=min(side, 40) if self.max_offset is None else self.max_offset,
            radii=self.radii or [radius for radius in radii if 6 * radius <= side],
        )


@dataclass(frozen=True, kw_only=True)
class CategoryTests(FeatureTests):
    """Tests of whether one pixel, or a pair of pixels, has given categories; or of their shares in boxes.

    Each pixel value is a category.
    """

    categories: tuple[float, ...] | None = None

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        values = np.unique(np.concatenate([np.unique(image) for image in images]))
        if len(values) > _MAX_CATEGORIES or images[0].shape[2] > 1:
            raise ValueError(
                f"images has {len(values)} different values. CategoryTests takes one channel with at most "
                f"{_MAX_CATEGORIES}."
            )
        return replace(self._with_scales(images, (0, 1, 2, 5)), categories=tuple(values.tolist()))

    def _channels(self, image: np.ndarray) -> np.ndarray:
        matches = image == np.array(self.categories)
        if not matches.any(-1).all():
            raise ValueError(
                f"images has the value {image[~matches.any(-1)][0, 0]}, but the field was fitted on the categories "
                f"{self.categories}. Code the pixels as in training."
            )
        return matches

    def _bank(self) -> Bank:
        return Bank(
            0, len(self.categories or ()), self.radii or (), self.max_offset or 0, (0, 0, 1, -1), mixes_channels=True
        )
