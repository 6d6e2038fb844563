"""A table as the members read it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_EXPANDED = 2**24


class Rows(NamedTuple):
    inputs: Tensor  # compact
    opinions: Tensor  # of the trees
    targets: Tensor
    weights: Tensor
    expand: Callable[[Tensor], Tensor]

    def expanded_if_small(self) -> "Rows":
        """Saves expanding each batch."""
        if len(self.inputs) * self.expand(self.inputs[:1]).numel() > _MOST_EXPANDED:
            return self
        return self._replace(inputs=self.expand(self.inputs), expand=lambda inputs: inputs)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(member, feature, row) and (member, output, row), of rows (member, row)."""
        inputs = torch.cat([self.opinions[rows].mT, self.expand(self.inputs[rows]).mT], 1)
        targets = self.targets[rows]
        return inputs, targets.mT.contiguous()
