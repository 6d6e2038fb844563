"""Table families: the ways in which a group of factors can store its energies."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pyro_disco.runtime.pickling import PicklesAsTensors

# Stands in for +inf wherever energies are subtracted, so that no NaN can arise. Sums of it fit in
# float32.
FORBIDDEN = 1e30
_FEW_TABLES = 16


class TableFamily(Protocol):
    """A stack of T energy tables, from which each factor's index picks one.

    A family with a weight for each factor has a table for each, and stores only the weights. Every
    solver can fall back on :meth:`dense`. One that has a fast path for a family tests for its type.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """(T, L, …, L): the shape of :meth:`dense`, without building it."""

    def dense(self) -> Tensor:
        """Every entry, in float32 or float64, and differentiable in the family's tensors.

        Do not cache it, because an optimiser may change those tensors in place.
        """


@dataclass(eq=False)
class DenseTables(PicklesAsTensors):
    """Tables that store every entry."""

    energies: Tensor  # (T, L, …, L)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.energies.shape

    def dense(self) -> Tensor:
        return self.energies


@dataclass(eq=False)
class WeightedTables(PicklesAsTensors):
    """Table t is ``weights[t] * base[choice[t]]``. A weight of 0 lifts what a table forbids."""

    base: Tensor  # (K, L, …, L)
    choice: Tensor  # (T,), int32 on the CPU
    weights: Tensor  # (T,)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.weights), *self.base.shape[1:]

    @property
    def is_small(self) -> bool:
        """Whether building the dense tables is the quicker way."""
        return len(self.weights) <= max(len(self.base), _FEW_TABLES)

    def dense(self) -> Tensor:
        chosen = self.base[self.choice]
        weights = self.weights.reshape(-1, *[1] * (chosen.dim() - 1))
        return weighted(weights, chosen)

    def without_signs(self) -> "WeightedTables":
        """The same tables with no negative weight. Those pick a negated base table instead."""
        is_negative = self.weights < 0
        if not is_negative.any():
            return self
        negated = torch.where(self.base < FORBIDDEN, -self.base, self.base)
        choice = self.choice + len(self.base) * is_negative.cpu().int()
        weights = torch.where(is_negative, -self.weights, self.weights)
        return WeightedTables(torch.cat([self.base, negated]), choice, weights)


def weighted(weights: Tensor, energies: Tensor) -> Tensor:
    """Their product, without the NaN that infinite energies would give it or its gradient."""
    weights = weights.to(energies.device)
    is_forbidden = energies >= FORBIDDEN
    if not is_forbidden.any():
        return weights * energies
    product = weights * energies.masked_fill(is_forbidden, 0)
    return product.masked_fill(is_forbidden & (weights > 0), torch.inf)


def stored_tensors(tables: TableFamily) -> list[Tensor]:
    """The tensors that decide the tables, without building more than the family stores."""
    if isinstance(tables, WeightedTables):
        return [tables.base, tables.choice, tables.weights]
    return [tables.dense()]
