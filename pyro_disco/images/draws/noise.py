"""Draw label images from their marginals and smooth noise.

Each label gets a Gaussian field of unit variance, a mixture of blurs of white noise. Mapped to
Gumbel noise and added to the log marginals, its largest entry is a label with those marginals. So
the mixture decides only which pixels err together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pyro_disco.images.compiled.draws import (
    BLOCK,
    GUMBEL,
    LOGISTIC,
    NUM_TAPS,
    PERIOD,
    find_contests,
    normals_of,
    race,
)
from pyro_disco.images.compiled.runs import as_volume

# The blurs' standard deviations in pixels. Saved models hold a share for each.
BLURS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, math.inf)
_SPACING = 1.5  # in standard deviations. A finer lattice would add nothing that the blur leaves.
_LONGEST_STEP = 2.0  # on a lattice, from one thick slice to the next
_NEGLIGIBLE = math.log(1e-4)  # a label's odds against the likeliest
_IN_AN_OBJECT = 0.05  # the least chance
_PIXELS_PER_OBJECT = 16
_LARGEST_OFFSET = 60.0

Shape = tuple[int, ...]


@dataclass(frozen=True)
class SmoothNoise:
    shares: tuple[float, ...]  # of the variance, for each of BLURS
    of_objects: float = 0.0  # the share of that mixture which gives way to one value an object
    aspect: tuple[float, float] = (1.0, 1.0)  # a slice's and a row's spacing, over a column's

    @property
    def scales(self) -> np.ndarray:
        shares = [*np.multiply(self.shares, 1 - self.of_objects), self.of_objects]
        return np.sqrt(shares).astype(np.float32)

    def white_size(self, shape: Shape) -> int:
        """How many normals one clock takes."""
        return int(_lattices_of(shape, self.aspect).sizes[-1, 0]) + _most_objects(shape) + 1

    def white(self, shape: Shape, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """For one clock after another, so that a huge image has one field in memory at a time."""
        count = math.ceil(self.white_size(shape) / 4)
        while True:
            yield normals_of(rng.bit_generator.random_raw(count).view(np.uint16))


class GumbelMax:
    """A pixel takes the label whose logit is highest after Gumbel noise is added.

    :param probabilities: (*shape, L).
    :param objects: (*shape), numbered: those that have noise of their own. By default, the pieces
        that may be of another label than the commonest.
    """

    def __init__(self, probabilities: np.ndarray, objects: np.ndarray | None = None) -> None:
        self.shape = probabilities.shape[:-1]
        count, width = probabilities.shape[-1], self.shape[-1]
        rates = np.zeros((count, *self.shape[:-1], width + -width % BLOCK), np.float32)
        rates[..., :width] = np.moveaxis(probabilities, -1, 0)
        if objects is None:
            commonest = rates[rates.reshape(count, -1).sum(1).argmax()]
            objects = ndimage.label((rates.sum(0) - commonest)[..., :width] > _IN_AN_OBJECT)[0]
        # Each takes the pixels near it too, or its rim could be drawn without it.
        if objects.any() and not objects.all():
            nearest = ndimage.distance_transform_edt(
                objects == 0, return_distances=False, return_indices=True
            )
            objects = objects[tuple(nearest)]
        self._objects = (objects % _most_objects(self.shape)).astype(np.uint32)
        self._objects = self._objects.reshape(as_volume(self.shape))
        self._padded_shape = rates.shape[1:]
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = np.log(rates, out=rates).reshape(count, -1)
            leads = (logits - logits.max(0)).reshape(count, -1, BLOCK)
            self._leads = np.fmax.reduce(leads, -1, initial=-np.inf)
            self._logits = logits[1:] - logits[0] if count == 2 else logits

    def __call__(
        self, noise: SmoothNoise, offsets: np.ndarray, white: Iterator[np.ndarray]
    ) -> np.ndarray:
        """Label indices (*shape) int16. It takes an item of ``white`` for each clock.

        :param offsets: (L,), which are added to the logits.
        """
        offsets = _lowered(offsets)
        winners = np.empty(self._logits.shape[1], np.int16)
        runs = find_contests(self._leads, _NEGLIGIBLE + offsets.min() - offsets, winners)
        if len(offsets) == 2:
            first, offsets, curve, best = 1, np.diff(offsets), LOGISTIC, np.empty(0, np.float32)
        else:
            first, curve, best = 0, GUMBEL, np.full(len(winners), -np.inf, np.float32)
        field = noise.scales, *_lattices_of(self.shape, noise.aspect), self._objects
        for label, (logits, offset) in enumerate(zip(self._logits, offsets, strict=True), first):
            race(label, logits, offset, runs[label], curve, next(white), *field, winners, best)
        return winners.reshape(self._padded_shape)[..., : self.shape[-1]]


def gains_of(offsets: np.ndarray) -> np.ndarray:
    """What multiplies the marginals, from what is added to their logarithms (…, L)."""
    return np.exp(_lowered(offsets))


def num_clocks(num_labels: int) -> int:
    """Two labels need only one, for the difference of their noise."""
    return 1 if num_labels == 2 else num_labels


def _lowered(offsets: np.ndarray) -> np.ndarray:
    return (offsets - offsets.max(-1, keepdims=True)).clip(-_LARGEST_OFFSET).astype(np.float32)


class _Lattices(NamedTuple):
    """As ``race`` takes them."""

    sizes: np.ndarray
    starts: np.ndarray
    weights: np.ndarray
    spans: np.ndarray
    block_weights: np.ndarray


@lru_cache(maxsize=256)
def _lattices_of(shape: Shape, aspect: tuple[float, float]) -> _Lattices:
    length = max(*shape, BLOCK * PERIOD) + BLOCK
    starts, weights = map(
        np.stack, zip(*(_taps(length, step) for step in (*aspect, 1)), strict=True)
    )
    extents = starts[range(3), np.subtract(as_volume(shape), 1)].astype(np.int64) + NUM_TAPS
    if len(shape) < 3:
        weights[0] = extents[0] = 1
    sizes = np.zeros((starts.shape[-1] + 1, 4), np.int64)
    sizes[:, 0] = np.cumsum([math.prod(shape), *extents.prod(0)])
    sizes[:-1, 1:] = np.column_stack([extents[0].clip(max=NUM_TAPS), *extents[1:]])
    return _Lattices(sizes, starts, weights, *_in_blocks(starts[2], weights[2], shape[-1]))


def _taps(length: int, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The first (place, blur), and weights (place, blur, tap) of length 1, to keep the variance."""
    spacings = np.maximum(_SPACING * np.array(BLURS[1:-1]) / step, 1 / _LONGEST_STEP)
    places = np.arange(length)[:, None] / spacings
    starts = places.astype(np.uint32)
    distances = (starts - places)[..., None] + np.arange(NUM_TAPS) - 1
    weights = np.exp(-0.5 * (_SPACING * distances) ** 2)
    return starts, (weights / np.linalg.norm(weights, axis=-1, keepdims=True)).astype(np.float32)


def _in_blocks(
    starts: np.ndarray, weights: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The taps along a row, as a small matrix for each block and blur."""
    spans = np.empty((math.ceil(width / BLOCK), starts.shape[1], 3), np.uint64)
    spans[..., 0] = starts[:width:BLOCK]
    matrices: list[np.ndarray] = []
    for block, blur in np.ndindex(PERIOD, starts.shape[1]):
        pixels = block * BLOCK + np.arange(BLOCK)
        taps = (starts[pixels, blur] - starts[pixels[0], blur])[:, None] + np.arange(NUM_TAPS)
        matrix = np.zeros((taps.max() + 1, BLOCK), np.float32)
        matrix[taps, np.arange(BLOCK)[:, None]] = weights[pixels, blur]
        spans[block::PERIOD, blur, 1:] = len(matrix), sum(map(len, matrices))
        matrices.append(matrix)
    return spans, np.vstack(matrices)


def _most_objects(shape: Shape) -> int:
    return 2 + math.prod(shape) // _PIXELS_PER_OBJECT
