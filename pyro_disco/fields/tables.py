"""Table families: the ways in which a group of factors can store its energies."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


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
class DenseTables:
    """Tables that store every entry."""

    energies: Tensor  # (T, L, …, L)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.energies.shape

    def dense(self) -> Tensor:
        return self.energies
