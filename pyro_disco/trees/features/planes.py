"""Planes of box averages, and random tests on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter

from pyro_disco.images.data.patches import Patch
from pyro_disco.runtime.threads import stop_if_cancelled

UNIT = 2048  # planes are int16, so channels keep 11 bits after the point and may range over ±16
_LARGEST = 2**15 - 1


def box_averages(channels: np.ndarray, radii: Sequence[int]) -> np.ndarray:
    """(*shape, radius·channel) int16, with each plane in one piece of memory."""
    by_channel = np.moveaxis(channels, -1, 0) * UNIT
    scaled = np.clip(by_channel, -_LARGEST, _LARGEST, dtype=np.float32, order="C")
    planes = np.empty((len(radii), *scaled.shape), np.int16)
    axes = tuple(range(1, scaled.ndim))
    for place, radius in enumerate(radii):
        stop_if_cancelled()
        planes[place] = np.rint(uniform_filter(scaled, 2 * radius + 1, mode="nearest", axes=axes))
    return np.moveaxis(planes.reshape(-1, *scaled.shape[1:]), 0, -1)


def position_planes(patch: Patch) -> np.ndarray:
    """(*shape, axis): each pixel's place as a share of the whole image."""
    places = np.moveaxis(np.mgrid[patch.window], 0, -1)
    return ((places + 0.5) / patch.image_shape * UNIT).astype(np.int16)


@dataclass(frozen=True)
class Bank:
    """Some consecutive planes, laid out as (radius, channel), and how tests on them are drawn."""

    first_plane: int
    num_channels: int
    radii: Sequence[int]
    max_offset: int
    signs: Sequence[int] = (0, -1)
    mixes_channels: bool = False

    @property
    def end(self) -> int:
        return self.first_plane + self.num_channels * len(self.radii)

    def within(self, max_offset: int | None) -> "Bank":
        if max_offset is None:
            return self
        return replace(self, max_offset=min(max_offset, self.max_offset))

    def propose(
        self, count: int, factor_shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """Tests for factors whose offsets have the shape (member, axis)."""
        channels, other_channels = rng.integers(self.num_channels, size=(2, count))
        is_mixed = self.mixes_channels & (rng.random(count) < 0.5)
        first = self._probes(channels, factor_shape, rng)
        second = self._probes(np.where(is_mixed, other_channels, channels), factor_shape, rng)
        signs = rng.choice(self.signs, count)[:, None]
        second = np.where(signs == 0, first, second)
        return np.hstack([first, second, signs]).astype(np.int32)

    def _probes(
        self, channels: np.ndarray, factor_shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        count = len(channels)
        arity, num_axes = factor_shape
        # Lengths are log-uniform, so that every scale gets its share.
        lengths = np.minimum((4 * self.max_offset + 2) ** rng.random(count) - 1, self.max_offset)
        offsets = np.rint(lengths[:, None] * rng.uniform(-1, 1, (count, num_axes)))
        # Farther probes may have larger boxes.
        num_boxes = np.searchsorted(self.radii, 3 + lengths, side="right")
        boxes = rng.integers(np.maximum(num_boxes, 1))
        planes = self.first_plane + boxes * self.num_channels + channels
        members = rng.integers(arity, size=count)
        return np.column_stack([members, offsets, planes])


def propose_from(
    banks: Sequence[tuple[Bank, float]],
    count: int,
    factor_shape: tuple[int, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    """Shuffled tests from several banks, each with its weight."""
    weights = np.array([weight for _, weight in banks])
    counts = rng.multinomial(count, weights / weights.sum())
    tests = [
        bank.propose(own_count, factor_shape, rng)
        for (bank, _), own_count in zip(banks, counts, strict=True)
    ]
    return rng.permutation(np.vstack(tests))
