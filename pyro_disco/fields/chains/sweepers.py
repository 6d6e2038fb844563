"""Choose the fastest compiled sweep for a graph and a number of chains."""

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
    pack_higher_order,
    pack_ising,
    pack_pairwise,
    share_variables,
)
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import aligned, padded_size, width_of

_CHAINS_WORTH_LANES = 4


class Sweeper:
    """A packed graph and its loop. Labels are laid out as (group of chains, variable, lane)."""

    graph: Pairwise | Ising
    higher: HigherOrder | None = None
    num_lanes = 1
    sweep: Callable[..., None]  # takes the arguments that all the loops end with, from blocks on

    def adopt(self, labels: np.ndarray) -> None:
        """Note that the labels were set from outside."""


class LabelLaneSweeper(Sweeper):
    def __init__(self, potentials: Potentials) -> None:
        padded = padded_size(potentials.max_labels)
        self.graph, self.higher = pack_pairwise(potentials, padded), pack_higher_order(potentials)
        self.sweep = partial(sweep_labels_in_lanes, self.graph, self.higher, width_of(padded))


class ChainLaneSweeper(Sweeper):
    graph: Ising

    def __init__(self, potentials: Potentials, num_chains: int, metropolis: bool) -> None:
        self.graph = pack_ising(potentials)
        self.num_lanes = 8 if num_chains <= 8 else 16
        self.floats = aligned(
            (-(-num_chains // self.num_lanes), len(self.graph.bias), self.num_lanes), 0
        )
        self.sweep = partial(
            sweep_chains_in_lanes, self.graph, self.floats, width_of(self.num_lanes), metropolis
        )

    def adopt(self, labels: np.ndarray) -> None:
        self.floats[:] = labels


class CachedFieldSweeper(Sweeper):
    graph: Ising

    def __init__(self, potentials: Potentials, num_chains: int, metropolis: bool) -> None:
        self.graph = pack_ising(potentials)
        self.fields = np.empty(
            (num_chains, len(self.graph.bias))
        )  # float64, so that updates do not drift
        self.sweep = partial(sweep_with_cached_fields, self.graph, self.fields, metropolis)

    def adopt(self, labels: np.ndarray) -> None:
        share_variables(
            partial(fill_local_fields, self.graph, labels, self.fields), labels.shape[1]
        )


def choose_sweeper(potentials: Potentials, num_chains: int, metropolis: bool) -> Sweeper:
    """``metropolis`` asks for that rule where a loop has it. It anneals better than Gibbs, but can cycle."""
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
