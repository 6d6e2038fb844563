"""What is done at random to the crops that a head learns from.

Moves flip or transpose. Changes teach a head to bear other cameras, stains and distances, but blur
a task that rests on exact values or sizes.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
from torch import Tensor

TRANSPOSE = 0  # of the last two axes. Any other move is the negative number of an axis to flip.

Moves = Sequence[int]

_CHANCE = 0.25  # of each change
# At full strength. Values count in standard deviations of the images.
_GAIN = 0.25
_TINT_OFFSET = 0.6
_TINT_MIXING = 0.3
_WIDEST_BLUR = 1.5  # pixels
_LARGEST_ZOOM = 0.3  # as a logarithm


class Augmentation(NamedTuple):
    moves: Moves
    strengths: Mapping[str, float]  # of the changes, up to 1
    is_certain: bool = False  # else a crop gets each by chance

    def draw(self, rng: np.random.Generator) -> "Augmentation":
        """What happens to one crop."""
        if self.is_certain:
            return self
        moves = [move for move in self.moves if rng.random() < 0.5]
        strengths = {name: s for name, s in self.strengths.items() if rng.random() < _CHANCE}
        return Augmentation(moves, strengths, is_certain=True)

    def zoom(self, rng: np.random.Generator) -> float:
        return math.exp(self.strengths.get("scale", 0) * _LARGEST_ZOOM * rng.uniform(-1, 1))

    def changed(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Of standardised (*shape, channel)."""
        count = image.shape[-1]
        if strength := self.strengths.get("gain"):
            contrast, brightness = rng.normal(0, strength * _GAIN, 2).tolist()
            image = image * math.exp(contrast) + brightness
        if strength := self.strengths.get("tint"):
            mixing = rng.normal(0, strength * _TINT_MIXING * math.sqrt(3 / count), (count, count))
            image = image + image @ mixing + rng.normal(0, strength * _TINT_OFFSET, count)
        if strength := self.strengths.get("blur"):
            blur = strength * _WIDEST_BLUR * rng.random()
            image = gaussian_filter(image, blur, axes=(-3, -2))
        return image


def all_changes(num_channels: int) -> dict[str, float]:
    """At full strength."""
    return dict.fromkeys(["gain", "blur", "scale"] + ["tint"] * (num_channels > 1), 1.0)


def all_moves(num_axes: int) -> list[int]:
    return [*range(-1, -1 - num_axes, -1), TRANSPOSE]


def moved(values: Tensor, moves: Moves) -> Tensor:
    for move in moves:
        values = values.mT if move == TRANSPOSE else values.flip(move)
    return values


def views_to_average(moves: Moves) -> list[tuple[int, ...]]:
    """Up to four combinations of flips. Each undoes itself."""
    flips = [move for move in moves if move != TRANSPOSE][:2]
    return [
        combination for count in range(len(flips) + 1) for combination in combinations(flips, count)
    ]
