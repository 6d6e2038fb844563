"""Cut a large image or volume into patches, each with a halo of context."""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

USUAL_REACH = 40  # how far from a pixel a model looks, in pixels

Window = tuple[slice, ...]


class Patch(NamedTuple):
    core: Window  # the patches' cores cover the image once
    window: Window  # the core with its halo
    image_shape: tuple[int, ...]

    @property
    def inner(self) -> Window:
        """The core within the window."""
        return tuple(
            slice(core.start - outer.start, core.stop - outer.start)
            for core, outer in zip(self.core, self.window, strict=True)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.window)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def even_windows(shape: tuple[int, ...], side: int) -> list[Window]:
    """The fewest windows of at most this side that cover the shape."""
    parts_by_axis = []
    for size in shape:
        cuts = np.linspace(0, size, 1 + math.ceil(size / side)).astype(int)
        parts_by_axis.append([slice(*bounds) for bounds in pairwise(cuts.tolist())])
    return list(product(*parts_by_axis))


def cut_into_patches(shape: tuple[int, ...], side: int, halo: int) -> list[Patch]:
    return [_with_halo(core, [halo] * len(shape), shape) for core in even_windows(shape, side)]


def aligned_patches(
    shape: tuple[int, ...], sides: Sequence[int], halos: Sequence[int]
) -> list[Patch]:
    """Their windows start at multiples of the halo, counted from either end of the image.

    So a network pools on the same grid as in the whole image, flipped or not.
    """
    parts_by_axis = [
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    ]
    patches = []
    for core in product(*parts_by_axis):
        longer = [
            slice(part.start, part.stop + size % halo)
            for part, size, halo in zip(core, shape, halos, strict=True)
        ]
        patches.append(_with_halo(tuple(longer), halos, shape)._replace(core=core))
    return patches


def whole(shape: tuple[int, ...]) -> Patch:
    return cut_into_patches(shape, max(shape), 0)[0]


def _with_halo(core: Window, halos: Sequence[int], shape: tuple[int, ...]) -> Patch:
    window = tuple(
        slice(max(part.start - halo, 0), min(part.stop + halo, size))
        for part, size, halo in zip(core, shape, halos, strict=True)
    )
    return Patch(core, window, shape)
