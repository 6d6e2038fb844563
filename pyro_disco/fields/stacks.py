"""A group of factors as the NumPy arrays that compiled loops read, and the shapes of its tables."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, finite_range
from pyro_disco.fields.tables import FORBIDDEN, WeightedTables

_MOST_WEIGHT = 1e6  # times FORBIDDEN, which pads the packed tables, it still fits in float32


def to_numpy(tensor: Tensor) -> np.ndarray:
    """The values as a contiguous array. Integers become unsigned, which numba indexes faster."""
    if tensor.is_floating_point():
        return tensor.detach().cpu().double().contiguous().numpy()
    return tensor.to("cpu", torch.int32).contiguous().numpy().view(np.uint32)


class Stack:
    """Factor e of graph b has the table ``weights[b, e] * tables[index[b, e]]``.

    ``weights`` is None unless the loops gain by them, and is never negative.
    """

    def __init__(self, group: Factors, num_labels: int) -> None:
        self.arity = group.arity
        self._group = group
        self._num_labels = num_labels
        self._choice: np.ndarray | None = None
        self._scales: np.ndarray | None = None
        family = group.tables
        if isinstance(family, WeightedTables) and _suits_weights(family, num_labels):
            family = family.without_signs()
            self.tables = to_numpy(family.base)
            self._choice = to_numpy(family.choice)
            self._scales = to_numpy(family.weights)
        else:
            self.tables = to_numpy(family.dense())

    @cached_property
    def variables(self) -> np.ndarray:
        return to_numpy(self._group.variables)

    @cached_property
    def index(self) -> np.ndarray:
        """(B or 1, E)"""
        index = to_numpy(self._group.index)
        return index if self._choice is None else self._choice[index]

    @cached_property
    def weights(self) -> np.ndarray | None:
        """(B or 1, E)"""
        return None if self._scales is None else self._scales[to_numpy(self._group.index)]

    def packs_like(self, other: "Stack") -> bool:
        """Whether the two differ at most in their energies and weights."""
        return self is other or (
            self.tables.shape == other.tables.shape
            and (self._scales is None) == (other._scales is None)
            and np.array_equal(self.variables, other.variables)
            and np.array_equal(self.index, other.index)
        )

    def dense(self, numbers: np.ndarray) -> np.ndarray:
        """Some of the group's own tables, with their weights."""
        if self._choice is None or self._scales is None:
            return self.tables[numbers]
        return self._scales[numbers, None, None] * self.tables[self._choice[numbers]]

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest finite energy of each of the group's own tables."""
        lowest, highest = finite_range(self.tables.reshape(len(self.tables), -1))
        if self._choice is None or self._scales is None:
            return lowest, highest
        return self._scales * lowest[self._choice], self._scales * highest[self._choice]

    def potts_couplings(self) -> np.ndarray | None:
        """(B or 1, E), if every table has one energy for equal labels and one for the rest."""
        size = self._num_labels
        if size < 2 or self.tables.shape[1:] != (size, size):
            return None
        agreeing = self.tables[:, 0, 0]
        differing = self.tables[:, 0, 1]
        if (self.tables[:, 1, 1] != agreeing).any() or (agreeing >= FORBIDDEN).any():
            return None
        is_diagonal = np.eye(size, dtype=bool)
        potts = np.where(is_diagonal, agreeing[:, None, None], differing[:, None, None])
        if not np.array_equal(self.tables, potts):
            return None
        couplings = np.minimum(differing - agreeing, FORBIDDEN)[self.index]
        return couplings if self.weights is None else couplings * self.weights


def _suits_weights(family: WeightedTables, num_labels: int) -> bool:
    """With two labels, the loops turn every table into one number anyway."""
    if family.is_small or num_labels <= 2 or family.shape[1:] != (num_labels, num_labels):
        return False
    largest_entry = float(family.base.detach().abs().max())
    largest_weight = float(family.weights.detach().abs().max())
    return largest_entry <= MOST_IN_FLOAT32**2 and largest_weight <= _MOST_WEIGHT
