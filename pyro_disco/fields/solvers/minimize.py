"""Search for labellings of low energy."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import annealing
from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.compiled.fusion import fuse
from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.magnitudes import lowered_graph
from pyro_disco.fields.packing import pack_pairwise
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.fields.solvers.trws import DEFAULT_ITERATIONS, is_open, is_wide, range_of_gaps, trws
from pyro_disco.fields.tables import DenseTables, WeightedTables
from pyro_disco.runtime.simd import padded_size
from pyro_disco.runtime.threads import share_out

_DEFAULT_SWEEPS = 1000
_CHEAP_SWEEPS = 300
_MAX_DESCENT_SWEEPS = 100
_LEAST_PLAIN_GAP = 1 / 16
_MOST_SCALED_GAP = 1e10


class Minimum(NamedTuple):
    labels: np.ndarray  # (B, V)
    energies: np.ndarray  # (B,)
    bounds: np.ndarray  # (B,), on the least energy


def by_elimination(exact: Exact) -> Minimum:
    labels = exact.minimize()
    energies = _energies(exact.potentials, labels)
    return Minimum(labels, energies, energies)


def by_annealing(
    potentials: Potentials, num_chains: int, num_sweeps: int | None, rng: np.random.Generator
) -> Minimum:
    """Chains cool over the range that the couplings call for. Each region takes its best end."""
    chains = start_chains(potentials, num_chains, rng, metropolis=True)
    chains.sweep(annealing(potentials, num_sweeps or _DEFAULT_SWEEPS))
    best = _descend(chains)
    if num_chains == 1 or not potentials.is_pairwise:
        return best
    graph = pack_pairwise(potentials, padded_size(potentials.max_labels))
    labels = np.ascontiguousarray(best.labels)
    ends = zip(np.ascontiguousarray(chains.labels), np.isfinite(chains.energies()), strict=True)
    for end, is_feasible in ends:
        arguments = graph, labels.shape[1], labels.reshape(-1), end.reshape(-1), best.energies
        share_out(partial(fuse, *arguments), np.flatnonzero(is_feasible), labels.size)
    return Minimum(labels, _energies(potentials, labels), best.bounds)


def by_message_passing(
    potentials: Potentials,
    num_sweeps: int | None,
    rng: np.random.Generator,
    may_settle: bool = False,
) -> Minimum:
    """At most ``num_sweeps`` iterations of TRW-S. Annealing steps in where a constraint breaks."""
    labels, bounds = trws(potentials, num_sweeps or DEFAULT_ITERATIONS, may_settle=may_settle)
    chains = start_chains(potentials, 1, rng, labels[None])
    best = _descend(chains)._replace(bounds=bounds)
    is_infeasible = np.isinf(best.energies)
    return _anneal_some(potentials, best, is_infeasible, 1, _CHEAP_SWEEPS, rng)


def by_any_means(
    potentials: Potentials, num_chains: int, num_sweeps: int | None, rng: np.random.Generator
) -> Minimum:
    """TRW-S, and annealing too wherever that leaves a gap, as it does on frustrated graphs."""
    if not potentials.is_pairwise:
        return by_annealing(potentials, num_chains, num_sweeps, rng)
    may_settle = num_sweeps is None and num_chains == 1  # the user has asked for no more effort
    best = by_message_passing(potentials, None, rng, may_settle)
    gaps = best.energies - best.bounds
    is_worth_more = is_wide if may_settle else is_open
    is_unproved = is_worth_more(potentials, gaps, best.energies - potentials.floor)
    return _anneal_some(potentials, best, is_unproved, num_chains, num_sweeps or _CHEAP_SWEEPS, rng)


def in_plain_units(
    search: Callable[..., Minimum], potentials: Potentials, **options: object
) -> Minimum:
    """Search without constants and with tiny energies scaled up. Neither moves a minimum."""
    unit = _unit_of(potentials)
    if unit == 1 and not potentials.has_large_energies:
        return search(potentials, **options)
    unary, factors = lowered_graph(potentials.unary, potentials.factors)
    shifted = replace(potentials, unary=unary, factors=factors)
    best = search(_divided(shifted, unit), **options)
    shifted.check_precision(_energies(shifted, best.labels), only_order_matters=True)
    energies = _energies(potentials, best.labels)
    bounds = unit * best.bounds + potentials.floor
    return Minimum(best.labels, energies, np.minimum(bounds, energies))


def _unit_of(potentials: Potentials) -> float:
    """A power of two, so that dividing by it rounds nothing."""
    least_gap, greatest_gap = range_of_gaps(potentials)
    unit = max(least_gap, greatest_gap / _MOST_SCALED_GAP)
    if unit >= _LEAST_PLAIN_GAP:
        return 1.0
    return 2.0 ** math.floor(math.log2(unit))


def _divided(potentials: Potentials, unit: float) -> Potentials:
    def divide(energies: Tensor) -> Tensor:
        finite = (energies.detach() / unit).clamp(max=FORBIDDEN / 10)
        return finite.masked_fill(energies >= FORBIDDEN, torch.inf)

    factors = []
    for group in potentials.factors:
        tables = group.tables
        if isinstance(tables, WeightedTables):
            tables = replace(tables, weights=tables.weights.detach() / unit)
        else:
            tables = DenseTables(divide(tables.dense()))
        factors.append(Factors.trusted(group.variables, tables, group.index))
    return replace(potentials, unary=divide(potentials.unary), factors=tuple(factors))


def _energies(potentials: Potentials, labels: np.ndarray) -> np.ndarray:
    """(B,), of one labelling of each graph."""
    return potentials.energies(labels[None])[0]


def _anneal_some(
    potentials: Potentials,
    best: Minimum,
    is_chosen: np.ndarray,
    num_chains: int,
    num_sweeps: int,
    rng: np.random.Generator,
) -> Minimum:
    """Anneal the chosen graphs, and keep what improves on ``best``."""
    if is_chosen.any():
        graphs = np.flatnonzero(is_chosen)
        annealed = by_annealing(potentials.select(graphs), num_chains, num_sweeps, rng)
        is_better = annealed.energies < best.energies[graphs]
        improved = graphs[is_better]
        best.labels[improved] = annealed.labels[is_better]
        best.energies[improved] = annealed.energies[is_better]
    return best._replace(bounds=np.minimum(best.bounds, best.energies))


def _descend(chains: BaseChains) -> Minimum:
    """Take the best label at each variable until nothing changes (iterated conditional modes)."""
    for _ in range(_MAX_DESCENT_SWEEPS):
        before = chains.labels.copy(order="K")
        chains.sweep(np.zeros(1))
        if np.array_equal(before, chains.labels):
            break
    energies = chains.energies()
    best_chains = energies.argmin(0)
    labels = chains.labels_of(best_chains[None])[0]
    no_bounds = np.full(len(labels), -np.inf)
    return Minimum(labels, energies.min(0), no_bounds)
