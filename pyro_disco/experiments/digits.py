"""scikit-learn's handwritten digits, with their lower halves hidden."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import interpolate

NUM_TRAINING_DIGITS = 1500
SIDE = 24
HALF = SIDE // 2
HIDDEN = 2  # the third category of the field's input, beside paper and ink


@dataclass(frozen=True)
class Digits:
    grey: Tensor  # (N, 8, 8), from 0 to 1

    @property
    def upper(self) -> Tensor:
        return self.grey[:, :4].flatten(1)

    @property
    def lower(self) -> Tensor:
        return self.grey[:, 4:]

    @property
    def ink(self) -> Tensor:
        return enlarge(self.grey)

    def occluded(self, filler: int = HIDDEN) -> Tensor:
        return self.ink.index_fill(1, torch.arange(HALF, SIDE), filler)

    def __getitem__(self, rows: slice | np.ndarray) -> "Digits":
        return Digits(self.grey[rows])

    def __len__(self) -> int:
        return len(self.grey)


def load_split() -> tuple[Digits, Digits]:
    digits = Digits(torch.tensor(load_digits().images / 16, dtype=torch.float32))
    return digits[:NUM_TRAINING_DIGITS], digits[NUM_TRAINING_DIGITS:]


def enlarge(grey: Tensor) -> Tensor:
    """(N, 8, 8) grey levels as (N, 24, 24) labels, 1 for ink."""
    return (interpolate(grey[:, None], size=SIDE, mode="bilinear")[:, 0] > 0.45).long()
