"""Make the draws less certain for rows that are unlike those of training."""

import numpy as np
import torch
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_MEMBERS
from pyro_disco.regression.reading.categories import RARE
from pyro_disco.regression.reading.columns import Columns

_SPREAD_PER_REACH = 2.0  # in the target's sds. A trend moves about 3.5 across a column's range
_MOST_REACHES = 100.0
_CLEAR_OF_THE_RANGE = 0.1  # of the reach


class Novelty:
    """It is made from the columns' traits, and has no state of its own to save."""

    def __init__(self, columns: Columns) -> None:
        traits = columns.traits
        self._is_coded = np.array([known is not None for known in columns.categories])
        self._ranges = np.array(
            [
                (each.low, each.high, each.reach) if each.kind else (-np.inf, np.inf, 0)
                for each in traits
            ]
        ).T
        # Each column starts at another member, so that two unknown values do not move as one.
        self._stand_ins = np.stack(
            [
                np.roll(each.stand_ins or [np.nan] * NUM_MEMBERS, 2 * number)
                for number, each in enumerate(traits)
            ],
            1,
        )

    def completions(self, matrix: Tensor) -> list[Tensor]:
        """A matrix for each member, with stand-ins for what is unknown; or one, if nothing is."""
        stand_ins = torch.as_tensor(self._stand_ins, device=matrix.device)
        is_coded = torch.as_tensor(self._is_coded, device=matrix.device)
        is_unknown = (matrix.isnan() | (is_coded & (matrix == RARE))) & ~stand_ins[0].isnan()
        if not is_unknown.any():
            return [matrix]
        return [matrix.where(~is_unknown, values) for values in stand_ins]

    def extra_spread(self, matrix: Tensor) -> Tensor:
        """(row,) sds to add to the standardised target's, since a trend may go on, stop or turn."""
        reaches = self._reaches(matrix)
        farthest = np.where(reaches > 1, reaches, 0).max(1).clip(max=_MOST_REACHES)
        return torch.as_tensor(_SPREAD_PER_REACH * farthest, device=matrix.device)

    def is_outside(self, matrix: Tensor) -> np.ndarray:
        """(row, column): whether a value is clearly beyond the range of a column that varied."""
        return (self._reaches(matrix) > _CLEAR_OF_THE_RANGE) & (self._ranges[2] > 0)

    def _reaches(self, matrix: Tensor) -> np.ndarray:
        low, high, reach = self._ranges
        values = matrix.numpy(force=True)
        distances = np.fmax(np.maximum(low - values, values - high), 0)
        # A column that was constant has no scale, so any other value is just out of reach.
        return np.divide(distances, reach, out=1.01 * (distances > 0), where=reach > 0)
