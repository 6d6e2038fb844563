"""A table as the members read it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    inputs: Tensor  # compact
    targets: Tensor
    weights: Tensor
    expand: Callable[[Tensor], Tensor]

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(member, feature, row) and (member, output, row), of rows (member, row)."""
        inputs = self.expand(self.inputs[rows])
        targets = self.targets[rows]
        return inputs.mT.contiguous(), targets.mT.contiguous()
