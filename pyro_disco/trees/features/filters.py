"""Planes of filters at several scales, for trees that have only a few strokes to learn from."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import combinations_with_replacement

import numpy as np
from scipy.ndimage import correlate1d, gaussian_filter

from pyro_disco.trees.features.intensity import OPPONENT_COLOURS, IntensityTests
from pyro_disco.trees.features.planes import Bank

_BLURS = (0.7, 1.5, 3.0, 6.0, 12.0)
_TENSOR_BLUR = 1.5  # times the scale
_RADIUS = 3  # in standard deviations
_NUM_TEXTURES = 5

Matrix = dict[tuple[int, int], np.ndarray]  # the upper half of a symmetric one, at each pixel


@dataclass(frozen=True, kw_only=True)
class FilterTests(IntensityTests):
    """Blurred channels, and their mean's gradient, Hessian and structure tensor.

    None of them depends on a direction, which a few strokes could not teach.
    """

    @classmethod
    def like(cls, calibrated: IntensityTests) -> "FilterTests":
        measured = {field.name: getattr(calibrated, field.name) for field in fields(IntensityTests)}
        return cls().with_measurements(**measured | {"radii": (0,), "max_offset": 0})

    @property
    def reach(self) -> int:
        return round(_RADIUS * _TENSOR_BLUR * _BLURS[-1]) + 4

    def _channels(self, image: np.ndarray) -> np.ndarray:
        colours = self.standardization(image)
        grey = colours.mean(-1)
        if self.num_channels == 3:
            colours = np.concatenate([colours, colours @ OPPONENT_COLOURS], -1)
        planes = list(np.moveaxis(colours, -1, 0))
        planes += [_blurred(plane, blur) for blur in _BLURS for plane in planes]
        fine_slopes = _slopes(_blurred(grey, _BLURS[0]))
        for blur in _BLURS:
            planes += _textures(_blurred(grey, blur), fine_slopes, blur)
        return np.moveaxis(np.stack(planes), 0, -1)

    def _bank(self) -> Bank:
        num_colours = 6 if self.num_channels == 3 else self.num_channels
        num_planes = num_colours + len(_BLURS) * (num_colours + _NUM_TEXTURES)
        return Bank(0, num_planes, radii=(0,), max_offset=0, signs=(0,))


def _textures(
    smooth: np.ndarray, fine_slopes: list[np.ndarray], blur: float
) -> Iterator[np.ndarray]:
    """Derivatives shrink with the blur, and are scaled back to about unit size."""
    pairs = list(combinations_with_replacement(range(smooth.ndim), 2))
    slopes = _slopes(smooth)
    yield blur * np.sqrt(sum(slope**2 for slope in slopes))
    hessian = {(a, b): _slope(slopes[a], b) for a, b in pairs}
    for curvature in _extremes(hessian):
        yield blur**2 * curvature
    tensor = {
        (a, b): _blurred(fine_slopes[a] * fine_slopes[b], _TENSOR_BLUR * blur) for a, b in pairs
    }
    for strength in _extremes(tensor):
        yield np.sqrt(abs(strength))


def _extremes(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues in an image. In a volume, their mean plus and minus their spread."""
    diagonal = np.array([entry for (a, b), entry in matrix.items() if a == b])
    others = sum(entry**2 for (a, b), entry in matrix.items() if a != b)
    mean = diagonal.mean(0)
    spread = np.sqrt(((diagonal - mean) ** 2).sum(0) / 2 + others)
    return mean + spread, mean - spread


def _blurred(plane: np.ndarray, blur: float) -> np.ndarray:
    return gaussian_filter(plane, blur, mode="nearest", truncate=_RADIUS)


def _slopes(plane: np.ndarray) -> list[np.ndarray]:
    return [_slope(plane, axis) for axis in range(plane.ndim)]


def _slope(plane: np.ndarray, axis: int) -> np.ndarray:
    return correlate1d(plane, [-0.5, 0, 0.5], axis, mode="nearest")
