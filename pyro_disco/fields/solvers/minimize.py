"""Search for labellings of low energy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import annealing, typical_gaps
from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.magnitudes import lowered_graph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.fields.solvers.trws import DEFAULT_ITERATIONS, is_open, trws

_DEFAULT_SWEEPS = 1000
_CHEAP_SWEEPS = 300
_MAX_DESCENT_SWEEPS = 100
_LEAST_PLAIN_GAP = 1 / 16
_MOST_SCALED_GAP = 1e10


class Minimum(NamedTuple):
    labels: np.ndarray  # (B, V)
    energies: np.ndarray
    bounds: np.ndarray


def in_plain_units(search: Callable[[Potentials], Minimum], potentials: Potentials) -> Minimum:
    """Search without constants and with tiny energies scaled up, neither of which moves a minimum."""
    unit = _unit_of(potentials)
    if unit == 1 and not potentials.has_large_energies:
        return search(potentials)
    unary, factors = lowered_graph(potentials.unary, potentials.factors)
    shifted = replace(potentials, unary=unary, factors=factors)
    best = search(_divided(shifted, unit))
    paid = shifted.energies(best.labels[None])[0]
    shifted.check_precision(paid, only_order_matters=True)
    energies = potentials.energies(best.labels[None])[0]
    return Minimum(
        best.labels, energies, np.minimum(unit * best.bounds + potentials.floor, energies)
    )


def _unit_of(potentials: Potentials) -> float:
    """A power of two, so that dividing by it rounds nothing."""
    gaps = [gap for gap in typical_gaps(potentials) if gap] or [1.0]
    unit = max(min(gaps), max(gaps) / _MOST_SCALED_GAP)
    return 1.0 if unit >= _LEAST_PLAIN_GAP else 2.0 ** math.floor(math.log2(unit))


def _divided(potentials: Potentials, unit: float) -> Potentials:
    def divide(energies: Tensor) -> Tensor:
        finite = (energies.detach() / unit).clamp(max=FORBIDDEN / 10)
        return finite.masked_fill(energies >= FORBIDDEN, torch.inf)

    return replace(potentials.with_tables(divide), unary=divide(potentials.unary))


def by_elimination(potentials: Potentials, exact: Exact) -> Minimum:
    labels = exact.minimize()
    energies = potentials.energies(labels[None])[0]
    return Minimum(labels, energies, energies)


def by_annealing(
    potentials: Potentials, num_chains: int, num_sweeps: int | None, rng: np.random.Generator
) -> Minimum:
    """The best end of several chains, each cooled over the range that the couplings call for."""
    chains = start_chains(potentials, num_chains, rng, metropolis=True)
    chains.sweep(annealing(potentials, num_sweeps or _DEFAULT_SWEEPS))
    return _descend(chains)


def by_message_passing(
    potentials: Potentials, max_iterations: int | None, rng: np.random.Generator
) -> Minimum:
    labels, bounds = trws(potentials, max_iterations or DEFAULT_ITERATIONS)
    polished = _descend(start_chains(potentials, 1, rng, labels[None]))
    return _anneal_some(
        potentials,
        polished._replace(bounds=bounds),
        np.isinf(polished.energies),
        1,
        _CHEAP_SWEEPS,
        rng,
    )


def by_any_means(
    potentials: Potentials, num_chains: int, num_sweeps: int | None, rng: np.random.Generator
) -> Minimum:
    """TRW-S, and annealing too wherever that leaves a gap, as it does on frustrated graphs."""
    if not potentials.is_pairwise:
        return by_annealing(potentials, num_chains, num_sweeps, rng)
    best = by_message_passing(potentials, None, rng)
    unproved = is_open(potentials, best.energies - best.bounds, best.energies - potentials.floor)
    return _anneal_some(potentials, best, unproved, num_chains, num_sweeps or _CHEAP_SWEEPS, rng)


def _anneal_some(
    potentials: Potentials,
    best: Minimum,
    chosen: np.ndarray,
    num_chains: int,
    num_sweeps: int,
    rng: np.random.Generator,
) -> Minimum:
    if chosen.any():
        graphs = np.flatnonzero(chosen)
        annealed = by_annealing(potentials.select(graphs), num_chains, num_sweeps, rng)
        better = annealed.energies < best.energies[graphs]
        best.labels[graphs[better]], best.energies[graphs[better]] = (
            annealed.labels[better],
            annealed.energies[better],
        )
    return best._replace(bounds=np.minimum(best.bounds, best.energies))


def _descend(chains: BaseChains) -> Minimum:
    """Take the best label at each variable until nothing changes (iterated conditional modes)."""
    for _ in range(_MAX_DESCENT_SWEEPS):
        before = chains.labels.copy(order="K")
        chains.sweep(np.zeros(1))
        if np.array_equal(before, chains.labels):
            break
    energies = chains.energies()
    return Minimum(
        chains.labels_of(energies.argmin(0)[None])[0],
        energies.min(0),
        np.full(energies.shape[1], -np.inf),
    )
