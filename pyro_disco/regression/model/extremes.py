"""Keep a few huge targets, such as large claims, in the distribution.

The score hardly feels them, so the networks leave them out, though they may carry much of the mean.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NUM_EXTREMES = 32
_MOST_ROWS = 0.05
_LEAST_GAP = 3  # in ranges of the other targets
_FEWEST_OTHERS = 10  # distinct values
_EXPLAINED = 0.95  # the rank of their predictions among all rows'


class Extremes(NamedTuple):
    """Values that any row may take, whatever its inputs."""

    values: Tensor  # (output, NUM_EXTREMES)
    chances: Tensor  # the same

    def mix_into(self, draws: Tensor, noise: Tensor) -> Tensor:
        """Of draws (draw, row, output), by standard normal noise (output, draw, row or 1)."""
        uniform = torch.special.ndtr(noise).flatten(1).contiguous()
        places = torch.searchsorted(self.chances.cumsum(1), uniform, right=True)
        picked = self.values.gather(1, places.clamp(max=NUM_EXTREMES - 1))
        is_picked = (places < NUM_EXTREMES).view(noise.shape).permute(1, 2, 0)
        return draws.where(~is_picked, picked.view(noise.shape).permute(1, 2, 0))

    def mean_with(self, means: Tensor) -> Tensor:
        """(row, output)."""
        return (1 - self.chances.sum(1)) * means + (self.chances * self.values).sum(1)


def are_extreme(targets: np.ndarray) -> np.ndarray:
    """Those few of one output's that lie beyond a wide gap, on either side."""
    distances = abs(targets - np.median(targets))
    ranked = np.sort(distances)
    first = int((1 - _MOST_ROWS) * len(ranked))
    for place in first + np.flatnonzero(np.diff(ranked[first:]) > _LEAST_GAP * ranked[first:-1]):
        others = targets[distances <= ranked[place]]
        is_wide = ranked[place + 1] - ranked[place] > _LEAST_GAP * np.ptp(others)
        if is_wide and len(np.unique(others)) >= _FEWEST_OTHERS:
            return distances > ranked[place]
    return np.zeros(len(targets), bool)


def learn_extremes(
    targets: np.ndarray, is_extreme: np.ndarray, draws: np.ndarray, draws_there: np.ndarray
) -> np.ndarray:
    """(2, NUM_EXTREMES): values of one output, with the chances that the draws still owe them.

    The draws (draw, row) are of rows at large, and of the rows with those targets.
    """
    result = np.zeros((2, NUM_EXTREMES))
    others = targets[~is_extreme]
    values = np.sort(targets[is_extreme])
    medians = np.sort(np.median(draws, 0))
    ranks = np.searchsorted(medians, np.median(draws_there, 0)) / len(medians)
    is_high = targets[is_extreme][: len(ranks)] > others.max()
    if np.median(np.where(is_high, ranks, 1 - ranks)) > _EXPLAINED:
        return result  # they follow from the inputs, and other rows should not get them

    def excess(found: np.ndarray) -> float:
        return abs(found - found.clip(others.min(), others.max())).mean()

    owed = max(1 - excess(draws) / excess(targets), 0)
    for side, start in ((values < others.min(), 0), (values > others.max(), NUM_EXTREMES // 2)):
        for place, part in enumerate(np.array_split(values[side], NUM_EXTREMES // 2), start):
            if len(part):
                result[:, place] = part.mean(), owed * len(part) / len(targets)
    return result
