"""Choose the fastest compiled sweep for a graph and a number of chains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from pyro_disco.fields.compiled.binary import (
    fill_local_fields,
    sweep_chains_in_lanes,
    sweep_with_cached_fields,
)
from pyro_disco.fields.compiled.layout import HigherOrder, Ising, Pairwise
from pyro_disco.fields.compiled.multilabel import sweep_labels_in_lanes
from pyro_disco.fields.packing import (
    Rewriter,
    higher_order_values,
    pack_higher_order,
    pack_ising,
    pack_pairwise,
    share_variables,
    write_ising,
)
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import aligned, padded_size, width_of

_CHAINS_WORTH_LANES = 4


class Sweeper(ABC):
    """A packed graph and its loop. Labels are laid out as (group of chains, variable, lane)."""

    graph: Pairwise | Ising
    higher: HigherOrder | None = None
    num_lanes = 1
    sweep: Callable[..., None]  # takes the arguments that all the loops end with, from blocks on
    _writer: Rewriter | None = None  # made on demand, since most graphs never change

    @abstractmethod
    def adopt(self, labels: np.ndarray) -> None:
        """Note that the labels or the energies were set from outside."""

    @abstractmethod
    def set_energies(self, potentials: Potentials) -> None:
        """Overwrite the packed unaries, tables and weights."""


class LabelLaneSweeper(Sweeper):
    graph: Pairwise

    def __init__(self, potentials: Potentials) -> None:
        self._padded = padded_size(potentials.max_labels)
        self.higher = pack_higher_order(potentials)
        self._use(pack_pairwise(potentials, self._padded))

    def _use(self, graph: Pairwise) -> None:
        self.graph = graph
        self.sweep = partial(sweep_labels_in_lanes, graph, self.higher, width_of(self._padded))

    def adopt(self, labels: np.ndarray) -> None:
        """This loop keeps nothing beside the labels."""

    def set_energies(self, potentials: Potentials) -> None:
        if self._writer is None:
            self._writer = Rewriter(potentials, self._padded)
            self._use(self._writer.graph)
        self._writer.write(potentials)
        if self.higher is not None:
            self.higher.values[:] = higher_order_values(potentials)


class IsingSweeper(Sweeper):
    graph: Ising

    def set_energies(self, potentials: Potentials) -> None:
        if self._writer is None:  # the Ising form has overwritten the pairwise one
            self._writer = Rewriter(potentials, padded=2)
        self._writer.write(potentials)
        write_ising(self._writer.graph, self.graph)


class ChainLaneSweeper(IsingSweeper):
    def __init__(self, potentials: Potentials, num_chains: int, metropolis: bool) -> None:
        self.graph = pack_ising(potentials)
        self.num_lanes = 8 if num_chains <= 8 else 16
        num_groups = -(-num_chains // self.num_lanes)
        self.floats = aligned((num_groups, len(self.graph.bias), self.num_lanes), 0)
        width = width_of(self.num_lanes)
        self.sweep = partial(sweep_chains_in_lanes, self.graph, self.floats, width, metropolis)

    def adopt(self, labels: np.ndarray) -> None:
        self.floats[:] = labels


class CachedFieldSweeper(IsingSweeper):
    def __init__(self, potentials: Potentials, num_chains: int, metropolis: bool) -> None:
        self.graph = pack_ising(potentials)
        # In float64, so that updates do not drift.
        self.fields = np.empty((num_chains, len(self.graph.bias)))
        self.sweep = partial(sweep_with_cached_fields, self.graph, self.fields, metropolis)

    def adopt(self, labels: np.ndarray) -> None:
        share_variables(
            partial(fill_local_fields, self.graph, labels, self.fields), labels.shape[1]
        )


def choose_sweeper(potentials: Potentials, num_chains: int, metropolis: bool) -> Sweeper:
    """``metropolis`` asks for that rule where a loop has it. It anneals better, but can cycle."""
    is_ising = (
        potentials.max_labels == 2
        and potentials.is_pairwise
        and not potentials.has_hard_factors
        and not potentials.needs_float64
    )
    if not is_ising:
        return LabelLaneSweeper(potentials)
    if num_chains >= _CHAINS_WORTH_LANES:
        return ChainLaneSweeper(potentials, num_chains, metropolis)
    return CachedFieldSweeper(potentials, num_chains, metropolis)
