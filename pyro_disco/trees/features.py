"""Families of feature tests. Each turns an image into planes, and proposes tests on them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pyro_disco.checks import check_count
from pyro_disco.trees.compiled.layout import SIGN, TEST_SIZE

_MAX_CATEGORIES = 64


@dataclass(frozen=True, kw_only=True)
class FeatureTests(ABC):
    """:param max_offset: how far from its factor a test may look, in pixels. None leaves it to ``fit``.
    :param num_tests: the candidates tried at each node.
    """

    max_offset: int | None = None
    num_tests: int = 100
    depth_normalised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_count("num_tests", self.num_tests)
        if self.max_offset is not None:
            check_count("max_offset", self.max_offset, minimum=0)

    @abstractmethod
    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy with every open setting chosen from the training images, each (H, W, C)."""

    @abstractmethod
    def planes(self, image: np.ndarray) -> np.ndarray:
        """(H, W, plane) int16"""

    @abstractmethod
    def propose(self, count: int, arity: int, rng: np.random.Generator) -> np.ndarray:
        """(count, TEST_SIZE) random tests for a factor of ``arity`` pixels."""

    def _reach(self, images: Sequence[np.ndarray]) -> int:
        sides = [max(image.shape[:2]) for image in images]
        return int(np.clip(np.median(sides) // 2, 4, 48)) if self.max_offset is None else self.max_offset

    def _probes(self, planes: np.ndarray, arity: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 4) probes of these planes. Offsets are log-uniform, so every scale gets its share."""
        count = len(planes)
        lengths = (2 + (self.max_offset or 0)) ** rng.random((count, 1)) - 1
        offsets = np.rint(lengths * rng.uniform(-1, 1, (count, 2))).clip(
            -(self.max_offset or 0), self.max_offset
        )
        return np.column_stack([rng.integers(arity, size=count), offsets, planes])


def join_probes(first: np.ndarray, second: np.ndarray, signs: np.ndarray) -> np.ndarray:
    tests = np.empty((len(first), TEST_SIZE), np.int32)
    tests[:, :SIGN], tests[:, SIGN] = np.hstack([first, np.where(signs[:, None] == 0, first, second)]), signs
    return tests


@dataclass(frozen=True, kw_only=True)
class CategoryTests(FeatureTests):
    """Tests of whether one pixel, or a pair of pixels, has given categories. Each pixel value is a category."""

    categories: tuple[float, ...] | None = None

    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        values = np.unique(np.concatenate([np.unique(image) for image in images]))
        if len(values) > _MAX_CATEGORIES or images[0].shape[2] > 1:
            raise ValueError(
                f"images has {len(values)} different values. CategoryTests takes one channel with at most {_MAX_CATEGORIES}."
            )
        return replace(self, max_offset=self._reach(images), categories=tuple(values.tolist()))

    def planes(self, image: np.ndarray) -> np.ndarray:
        matches = image == np.array(self.categories)
        if not matches.any(-1).all():
            raise ValueError(
                f"images has the value {image[~matches.any(-1)][0, 0]}, but the field was fitted on the categories {self.categories}. Code the pixels as in training."
            )
        return matches.astype(np.int16)

    def propose(self, count: int, arity: int, rng: np.random.Generator) -> np.ndarray:
        first, second = (
            self._probes(rng.integers(len(self.categories or ()), size=count), arity, rng) for _ in range(2)
        )
        return join_probes(first, second, rng.integers(2, size=count))
