"""What the families share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from pyro_disco.images.data.patches import USUAL_REACH, Patch, whole
from pyro_disco.runtime.checks import check_count
from pyro_disco.trees.compiled.layout import MAX_OFFSET
from pyro_disco.trees.features.planes import Bank, box_averages, position_planes

_POSITION_SHARE = 0.04


@dataclass(frozen=True, kw_only=True)
class FeatureTests(ABC):
    """A family's settings and, once calibrated, what it measured on the training images."""

    max_offset: int | None = None
    radii: Sequence[int] | None = None
    position: bool | None = True
    num_tests: int = 64
    num_axes: int = field(default=2, init=False, repr=False)

    depth_plane: ClassVar[int | None] = None
    takes_nan: ClassVar[bool] = False
    takes_infinity: ClassVar[bool] = False
    # Such trees are far faster. Exact rules among categories need a test for each node.
    suits_oblivious_trees: ClassVar[bool] = False

    def __post_init__(self) -> None:
        settings: dict[str, Any] = {"num_tests": check_count("num_tests", self.num_tests)}
        if self.max_offset is not None:
            settings["max_offset"] = check_count("max_offset", self.max_offset, 0, MAX_OFFSET)
        if self.radii is not None:
            settings["radii"] = tuple(
                sorted(
                    {check_count("radii", radius, 0, MAX_OFFSET) for radius in self.radii} or {0}
                )
            )
        if self.position is not None:
            settings["position"] = bool(self.position)
        vars(self).update(settings)

    @property
    @abstractmethod
    def num_channels(self) -> int:
        """Of the training images."""

    @abstractmethod
    def calibrate(self, images: Sequence[np.ndarray]) -> Self:
        """A copy with its open settings chosen.

        :param images: the training images, each (*shape, channel).
        """

    @abstractmethod
    def check(self, name: str, image: np.ndarray) -> None:
        """Complain if a new image's values are unlike those of training.

        :param name: of the image, for the message.
        :param image: (*shape, channel).
        """

    @abstractmethod
    def _channels(self, image: np.ndarray) -> np.ndarray:
        """(*shape, channel), of about unit size."""

    @abstractmethod
    def _bank(self) -> Bank: ...

    @property
    def reach(self) -> int:
        """How far from its factor a test can read, as far as that is settled."""
        return (self.max_offset or 0) + max(self.radii or [0]) + 1

    @property
    def num_planes(self) -> int:
        last_bank, _ = self.banks()[-1]
        return last_bank.end

    def background_of(self, image: np.ndarray) -> np.ndarray:
        """(*shape): the pixels that are no part of the field.

        :param image: (*shape, channel).
        """
        return np.zeros(image.shape[:-1], bool)

    def planes(self, image: np.ndarray, patch: Patch | None = None) -> np.ndarray:
        """(*shape, plane) int16.

        Saved trees test these values, so their definition is part of the file format.

        :param image: (*shape, channel).
        :param patch: where it was cut from, if it is part of a larger image.
        """
        planes = box_averages(self._channels(image), self._bank().radii)
        if not self.position:
            return planes
        positions = position_planes(patch or whole(image.shape[:-1]))
        by_plane = np.concatenate([np.moveaxis(stack, -1, 0) for stack in (planes, positions)])
        return np.moveaxis(by_plane, 0, -1)

    def banks(self) -> list[tuple[Bank, float]]:
        """The planes' banks, each with its share of the proposed tests."""
        bank = self._bank()
        if not self.position:
            return [(bank, 1.0)]
        positions = Bank(bank.end, self.num_axes, radii=(0,), max_offset=0, signs=(0,))
        return [(bank, 1.0), (positions, _POSITION_SHARE)]

    def with_measurements(self, **measurements: object) -> Self:
        """A copy with some attributes replaced.

        :param measurements: their new values, by name.
        """
        calibrated = copy.copy(self)
        vars(calibrated).update(measurements)
        return calibrated

    def _with_scales(self, images: Sequence[np.ndarray], radii: Sequence[int]) -> Self:
        side = int(np.median([max(image.shape[:-1]) for image in images]))
        return self.with_measurements(
            num_axes=images[0].ndim - 1,
            max_offset=min(side, USUAL_REACH) if self.max_offset is None else self.max_offset,
            radii=self.radii or tuple(radius for radius in radii if 6 * radius <= side),
        )


def sample_pixels(images: Sequence[np.ndarray], count: int = 100_000) -> np.ndarray:
    """(pixel, channel) float64"""
    step = (sum(image[..., 0].size for image in images) // count) | 1
    return np.vstack([image.reshape(-1, image.shape[-1])[::step] for image in images], dtype=float)
