"""An image's features, on a grid that is coarser than its pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import map_coordinates
from torch import Tensor

from pyro_disco.images.data.patches import Window


class FeatureMap(NamedTuple):
    values: Tensor  # (*grid, feature)
    steps: np.ndarray  # the pixels in a cell, along each axis
    corner: np.ndarray  # the pixel from which places are counted

    def within(self, window: Window) -> "FeatureMap":
        return self._replace(corner=self.corner + [part.start for part in window])

    def slice(self, place: int) -> "FeatureMap":
        """Of one of a volume's slices."""
        values = self.values[int((place + 0.5 + self.corner[0]) / self.steps[0])]
        return FeatureMap(values, self.steps[1:], self.corner[1:])

    def at_pixels(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """(pixel, feature), from the pixels' indices along each axis."""
        cells = (np.transpose(pixels) + 0.5 + self.corner) / self.steps - 0.5
        planes = self.values.float().movedim(-1, 0).numpy()
        return np.transpose(
            [map_coordinates(one, cells.T, order=1, mode="nearest") for one in planes]
        )

    def at(self, places: Sequence[np.ndarray], times: np.ndarray | None = None) -> Tensor:
        """(*lengths, feature), interpolated. The first pixel's centre has the place 0.5.

        :param times: a matrix to multiply by, which is cheaper before interpolating.
        """
        cells = [
            ((along + corner) / step - 0.5).clip(0, size - 1)
            for along, corner, step, size in zip(
                places, self.corner, self.steps, self.values.shape, strict=False
            )
        ]
        window = tuple(slice(int(along.min()), int(along.max()) + 2) for along in cells)
        values = self.values[window].float()
        if times is not None:
            values = values @ torch.from_numpy(times)
        for axis, (along, part) in enumerate(zip(cells, window, strict=True)):
            share, low = np.modf(along - part.start)
            below, above = (
                values.index_select(axis, torch.from_numpy(ends.astype(int)))
                for ends in (low, np.minimum(low + 1, values.shape[axis] - 1))
            )
            share = share.astype(np.float32).reshape(-1, *[1] * (len(cells) - axis))
            values = below.lerp_(above, torch.from_numpy(share))
        return values
