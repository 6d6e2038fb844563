"""Cut a large image or volume into patches, each with a halo of context."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

Window = tuple[slice, ...]


class Patch(NamedTuple):
    core: Window  # the patches' cores cover the image once
    window: Window  # the core with its halo
    image_shape: tuple[int, ...]

    @property
    def inner(self) -> Window:
        """The core within the window."""
        pairs = zip(self.core, self.window, strict=True)
        return tuple(slice(core.start - outer.start, core.stop - outer.start) for core, outer in pairs)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.window)


def even_windows(shape: tuple[int, ...], side: int) -> list[Window]:
    """The fewest windows of at most this side that cover the shape."""
    cuts = (np.linspace(0, size, 1 + -(-size // side)).astype(int).tolist() for size in shape)
    return list(product(*([slice(*bounds) for bounds in pairwise(places)] for places in cuts)))


def cut_into_patches(shape: tuple[int, ...], side: int, halo: int) -> list[Patch]:
    def widen(part: slice, size: int) -> slice:
        return slice(max(part.start - halo, 0), min(part.stop + halo, size))

    return [Patch(core, tuple(map(widen, core, shape)), shape) for core in even_windows(shape, side)]


def whole(shape: tuple[int, ...]) -> Patch:
    return cut_into_patches(shape, max(shape), 0)[0]
