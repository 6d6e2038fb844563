"""The standardised rows of training, and batches of them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_MEMBERS

_BATCHES_AT_ONCE = 64


class Examples(NamedTuple):
    inputs: Tensor  # compact
    boosted: Tensor  # the trees' predictions, if the members read them
    targets: Tensor
    weights: Tensor
    expand: Callable[[Tensor], Tensor]

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(member, feature, row) and (member, output, row), of rows (member, row)."""
        inputs = torch.cat([self.boosted[rows].mT, self.expand(self.inputs[rows]).mT], 1)
        targets = self.targets[rows]
        return inputs, targets.mT.contiguous()


def draw_batches(
    data: Examples, is_unseen: Tensor, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each member's inputs and targets, of rows drawn by their weights."""
    totals = data.weights.where(~is_unseen, 0).cumsum(1)
    last_row = totals.shape[1] - 1
    shape = (NUM_MEMBERS, _BATCHES_AT_ONCE * size)
    while True:
        uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
        rows = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
        for batch in rows.clamp(max=last_row).split(size, 1):
            yield data.take(batch)
