"""How unlike the training images a new one is in what it shows, by the encoder's features.

Street scenes can have the levels and the grain of micrographs, but not their features.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from pyro_disco.images.data.likeness import distance, evenly, usual_distance
from pyro_disco.segmentation.encoder.feature_map import FeatureMap

_WIDEST_BLOCK = 18  # cells. Smaller blocks tell subjects apart less well.
_SMALLEST_IMAGE = 0.75  # of a block. The features of a tile change with what it lacks.
_MOST_BLOCKS = 1024  # of an image
_STEEPNESS = 2.8  # at which labels suffer as they do at the same unlikeness of levels and grain


class Content(NamedTuple):
    blocks: np.ndarray  # (block, feature): mean features of the training images
    usual: float  # distance
    side: int  # of a block, in cells

    @classmethod
    def of(cls, maps: Sequence[FeatureMap], units: Sequence[int]) -> Self | None:
        side = min(int(np.median([min(one.values.shape[-3:-1]) for one in maps])), _WIDEST_BLOCK)
        described = [_blocks_of(features, side) for features in maps]
        pairs = [pair for pair in zip(described, units, strict=True) if len(pair[0])]
        if len({unit for _, unit in pairs}) < 2:
            return None
        blocks, usual = usual_distance(*zip(*pairs, strict=True))
        return cls(blocks.astype(np.float16), usual, side)

    def unlikeness(self, features: FeatureMap, holes: np.ndarray) -> float:
        """NaN unless a block has data. Filled holes are streaks, which no image is like."""
        if holes.any():
            lacking = interpolate(
                torch.from_numpy(holes)[None, None].float(), features.values.shape[:-1], mode="area"
            )[0, 0, ..., None]
            features = features._replace(
                values=features.values.masked_fill(lacking > 0.5, math.nan)
            )
        if not len(blocks := _blocks_of(features, self.side)):
            return math.nan
        return float((distance(blocks, self.blocks) / self.usual) ** _STEEPNESS)


def _blocks_of(features: FeatureMap, side: int) -> np.ndarray:
    """(block, feature). In a volume they lie in the slices."""
    planes = features.values.reshape(-1, *features.values.shape[-3:]).movedim(-1, 1)
    if min(planes.shape[2:]) < _SMALLEST_IMAGE * side:
        return np.empty((0, planes.shape[1]))
    rows, columns = (round(size / side) for size in planes.shape[2:])
    some = planes[evenly(len(planes), math.ceil(_MOST_BLOCKS / rows / columns))].float()
    blocks = adaptive_avg_pool2d(some, (rows, columns)).movedim(1, -1).flatten(0, 2).numpy()
    blocks = blocks[~np.isnan(blocks[:, 0])]
    return blocks[evenly(len(blocks), _MOST_BLOCKS)]
