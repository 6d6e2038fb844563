"""Draw label images from their marginals and smooth noise.

Each label gets a Gaussian field of unit variance, a mixture of blurs of white noise. Mapped to
Gumbel noise and added to the log marginals, its largest entry is a label with those marginals. So
the mixture decides only which pixels err together.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pyro_disco.images.compiled.draws import (
    NUM_TAPS,
    RATIOS,
    TIMES,
    find_contests,
    normals_of,
    race,
)

# The blurs' standard deviations in pixels. Saved models hold a share for each.
BLURS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, math.inf)
_SPACING = 1.5  # in standard deviations. A finer lattice would add nothing that the blur leaves.
_IN_AN_OBJECT = 0.05  # the least chance
_PIXELS_PER_OBJECT = 16
_LARGEST_OFFSET = 60.0

Shape = tuple[int, ...]


@dataclass(frozen=True)
class SmoothNoise:
    shares: tuple[float, ...]  # of the variance, for each of BLURS
    of_objects: float = 0.0  # the share of that mixture which gives way to one value an object

    @property
    def scales(self) -> np.ndarray:
        shares = [*np.multiply(self.shares, 1 - self.of_objects), self.of_objects]
        return np.sqrt(shares).astype(np.float32)

    def draws(
        self, probabilities: np.ndarray, offsets: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Label indices (*shape) uint8 from marginals (*shape, L), for each row of ``offsets``."""
        return GumbelMax(probabilities).draws(self, offsets, rng)


class GumbelMax:
    """A pixel takes the label whose exponential clock rings first: the Gumbel-max rule."""

    def __init__(self, probabilities: np.ndarray) -> None:
        self.shape = probabilities.shape[:-1]
        by_pixel = probabilities.reshape(-1, probabilities.shape[-1])
        self._rates = np.ascontiguousarray(by_pixel.T, np.float32)
        self._lattices = _lattices_of(self.shape)
        others = by_pixel.sum(1) - self._rates[self._rates.sum(1).argmax()]
        objects, count = ndimage.label(others.reshape(self.shape) > _IN_AN_OBJECT)
        if count:  # each takes the pixels near it too, or its rim could be drawn without it
            nearest = ndimage.distance_transform_edt(
                objects == 0, return_distances=False, return_indices=True
            )
            objects = objects[tuple(nearest)]
        objects %= _most_objects(self.shape)
        self._objects = objects.view(np.uint32).reshape(_as_volume(self.shape))

    def draws(
        self, noise: SmoothNoise, offsets: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """A huge image has one field in memory at a time, and so no seams."""
        count = math.ceil(white_size(self.shape) / 4)
        clocks = range(num_clocks(len(self._rates)))
        scales = noise.scales
        for gains in gains_of(offsets):
            bits = (rng.bit_generator.random_raw(count).view(np.uint16) for _ in clocks)
            yield self(scales, gains, map(normals_of, bits))

    def __call__(
        self, scales: np.ndarray, gains: np.ndarray, white: Iterable[np.ndarray]
    ) -> np.ndarray:
        """(*shape) uint8. ``white`` has an item (``white_size(shape)``,) for each clock."""
        winners, least_rates = find_contests(self._rates, gains)
        if len(gains) == 2:
            winners *= np.isinf(least_rates)
            first, times, best_speeds = 1, RATIOS, gains[0] * self._rates[0]
        else:
            first, times, best_speeds = 0, TIMES, np.zeros_like(least_rates)
        for label, normals in enumerate(white, first):
            runner = label, self._rates[label], gains[label], least_rates, times
            race(*runner, normals, scales, *self._lattices, self._objects, winners, best_speeds)
        return winners.reshape(self.shape)


def gains_of(offsets: np.ndarray) -> np.ndarray:
    """What multiplies the marginals, from what is added to their logarithms (…, L)."""
    lowered = offsets - offsets.max(-1, keepdims=True)
    return np.exp(lowered.clip(-_LARGEST_OFFSET)).astype(np.float32)


def num_clocks(num_labels: int) -> int:
    """Two labels need only one, for the ratio of their times."""
    return 1 if num_labels == 2 else num_labels


def white_size(shape: Shape) -> int:
    return int(_lattices_of(shape).sizes[-1, 0]) + _most_objects(shape) + 1


class _Lattices(NamedTuple):
    """As ``race`` takes them."""

    sizes: np.ndarray
    starts: np.ndarray
    weights: np.ndarray


@lru_cache(maxsize=64)
def _lattices_of(shape: Shape) -> _Lattices:
    """A pixel's weights have length 1 along each axis, so the variance stays 1."""
    blurs = np.array(BLURS[1:-1])
    places = np.arange(max(shape))[:, None] / (_SPACING * blurs)
    starts = places.astype(np.uint32)
    distances = (starts - places)[..., None] + np.arange(NUM_TAPS) - 1
    weights = np.exp(-0.5 * (_SPACING * distances) ** 2)
    weights /= np.linalg.norm(weights, axis=-1, keepdims=True)
    by_axis = np.stack([weights] * 3).astype(np.float32)
    extents = starts[np.subtract(_as_volume(shape), 1)].astype(np.int64) + NUM_TAPS
    if len(shape) < 3:
        by_axis[0] = extents[0] = 1
    sizes = np.zeros((len(blurs) + 1, 4), np.int64)
    sizes[:, 0] = np.cumsum([math.prod(shape), *extents.prod(0)])
    sizes[:-1, 1:] = np.column_stack([extents[0].clip(max=NUM_TAPS), *extents[1:]])
    return _Lattices(sizes, np.stack([starts] * 3), by_axis)


def _most_objects(shape: Shape) -> int:
    return 2 + math.prod(shape) // _PIXELS_PER_OBJECT


def _as_volume(shape: Shape) -> Shape:
    return (1,) * (3 - len(shape)) + shape
