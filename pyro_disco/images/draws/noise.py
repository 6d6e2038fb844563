"""Draw label images from their marginals and smooth noise.

Each label gets a Gaussian field of unit variance, a mixture of blurs of white noise. Mapped to
Gumbel noise and added to the log marginals, its largest entry is a label with exactly those
marginals. So the mixture decides only which pixels err together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy import sparse

from pyro_disco.images.compiled.draws import gumbel_max_step, waiting_times

# The blurs' standard deviations in pixels. Saved models hold a share for each.
BLURS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, math.inf)
_KERNEL_RADIUS = 3  # in standard deviations
_PIXELS_AT_ONCE = 2**18

Shape = tuple[int, ...]


class GumbelMax:
    """A pixel takes the label whose exponential clock rings first: the Gumbel-max rule."""

    def __init__(self, probabilities: np.ndarray) -> None:
        self.shape = probabilities.shape[:-1]
        by_pixel = probabilities.reshape(-1, probabilities.shape[-1])
        self._rates = np.ascontiguousarray(by_pixel.T, np.float32)
        self.num_clocks = num_clocks(len(self._rates))
        if self.num_clocks == 1:
            with np.errstate(divide="ignore"):
                self._deadlines = -np.log(self._rates[1])

    def __call__(self, times: Iterator[np.ndarray]) -> np.ndarray:
        """(*shape) uint8. It takes one item (pixel,) of ``times`` for each clock."""
        if self.num_clocks == 1:
            return (next(times) > self._deadlines).view(np.uint8).reshape(self.shape)
        winners = np.zeros(self._rates.shape[1], np.uint8)
        best_speeds = np.zeros(self._rates.shape[1], np.float32)
        for label, rates in enumerate(self._rates):
            gumbel_max_step(label, rates, next(times), winners, best_speeds)
        return winners.reshape(self.shape)


def num_clocks(num_labels: int) -> int:
    """Two labels need only one, which races against a deadline."""
    return 1 if num_labels == 2 else num_labels


@dataclass(frozen=True)
class SmoothNoise:
    shares: tuple[float, ...]  # of the variance, for each of BLURS

    @property
    def scales(self) -> np.ndarray:
        return np.sqrt(self.shares, dtype=np.float32)

    def draws(
        self, probabilities: np.ndarray, count: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Label indices (*shape) uint8, one draw after another, from marginals (*shape, L)."""
        sampler = GumbelMax(probabilities)
        times = self._endless_times(sampler.shape, count * sampler.num_clocks, rng)
        for _ in range(count):
            yield sampler(times)

    def fields(self, white: np.ndarray, shape: Shape) -> np.ndarray:
        """(field, pixel) standard normals, from independent ones (field, ``white_size(shape)``)."""
        total = np.zeros((len(white), *shape), np.float32)
        for field in blurs_of(white, shape, self.scales):
            total += field
        return total.reshape(len(white), -1)

    def _endless_times(
        self, shape: Shape, count: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """A huge image has one field in memory at a time, and so no seams."""
        step = min(max(_PIXELS_AT_ONCE // math.prod(shape), 1), count)
        while True:
            yield from waiting_times(self.fields(white_noise(shape, step, rng), shape))


def white_noise(shape: Shape, count: int, rng: np.random.Generator) -> np.ndarray:
    """From torch, whose normals take a fraction of NumPy's time."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    size = count, white_size(shape)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").numpy()


def blurs_of(white: np.ndarray, shape: Shape, scales: np.ndarray) -> Iterator[np.ndarray]:
    """For each of BLURS, a field of its scale, which broadcasts to (field, *shape)."""
    first = 0
    for blur, scale in zip(BLURS, scales, strict=True):
        lattice = _lattice_shape(blur, shape)
        last = first + math.prod(lattice)
        yield _blurred(scale * white[:, first:last].reshape(-1, *lattice), blur, shape)
        first = last


def white_size(shape: Shape) -> int:
    return sum(math.prod(_lattice_shape(blur, shape)) for blur in BLURS)


def _lattice_shape(blur: float, shape: Shape) -> Shape:
    if blur == math.inf:
        return (1,) * len(shape)
    return tuple(_blur_matrix(blur, size).shape[1] for size in shape) if blur else shape


def _blurred(lattice: np.ndarray, blur: float, shape: Shape) -> np.ndarray:
    """From (field, *lattice) to something that broadcasts to (field, *shape)."""
    if blur in (0, math.inf):
        return lattice
    for axis in range(len(shape), 0, -1):
        matrix = _blur_matrix(blur, shape[axis - 1])
        lines = np.moveaxis(lattice, axis, 0)
        blurred = matrix @ lines.reshape(len(lines), -1)
        lattice = np.moveaxis(blurred.reshape(-1, *lines.shape[1:]), 0, axis)
    return lattice


@lru_cache(maxsize=64)
def _blur_matrix(blur: float, size: int) -> sparse.csr_array:
    """(pixel, lattice point) along one axis. Each row has length 1, so the variance stays 1."""
    spacing = max(1.5 * blur, 1)  # a finer lattice would add nothing that the blur leaves
    reach = math.ceil(_KERNEL_RADIUS * blur / spacing)
    places = np.arange(size)[:, None] / spacing + reach
    points = places.astype(int) + np.arange(1 - reach, 1 + reach)
    weights = np.exp(-0.5 * ((points - places) * spacing / blur) ** 2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    row_starts = np.arange(size + 1) * points.shape[1]
    return sparse.csr_array((weights.astype(np.float32).ravel(), points.ravel(), row_starts))
