"""Bring numbers of any size and tail to the scale that a network likes."""

import torch
from torch import Tensor, nn

from pyro_disco.runtime.scaling import RobustScaling

_KNEE = 3.0
_MOST_ROWS = 20_000


class Scaling(nn.Module):
    """A robust scaling of the last axis, by the median and the median distance from it."""

    centre: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))

    def fit(self, values: Tensor) -> None:
        rows = values.flatten(0, -2)
        if len(rows) > _MOST_ROWS:
            rows = rows[torch.randint(len(rows), (_MOST_ROWS,))]
        rows = rows.double()
        self.centre = rows.nanmedian(0).values.nan_to_num()
        distances = (rows - self.centre).abs()
        # Those that differ from the centre, since most counts may be 0.
        typical = distances.masked_fill(distances == 0, torch.nan).nanmedian(0).values
        self.spread = 1.5 * typical.nan_to_num(1)

    def forward(self, values: Tensor) -> Tensor:
        return RobustScaling(self.centre, self.spread, _KNEE).apply(values.double()).float()

    def log_slopes(self, values: Tensor) -> Tensor:
        standard = (values.double() - self.centre) / self.spread
        return -self.spread.log() - (standard / _KNEE).square().log1p() / 2

    def inverse(self, scaled: Tensor) -> Tensor:
        return RobustScaling(self.centre, self.spread, _KNEE).invert(scaled.double())
