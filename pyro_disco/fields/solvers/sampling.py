"""Approximate draws and marginals from Gibbs chains with the annealed burn-in of Algorithm 1."""

import numpy as np

from pyro_disco.fields.chains.schedules import burn_in
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains

DEFAULT_SWEEPS = 200


def gibbs_draws(
    potentials: Potentials, num_draws: int, num_sweeps: int, rng: np.random.Generator
) -> np.ndarray:
    """(num_draws, B, V): the last states of independent chains. The first half of their sweeps cool."""
    chains = start_chains(potentials, num_draws, rng)
    schedule = burn_in(num_sweeps // 2)
    chains.sweep(np.append(schedule, np.ones(num_sweeps - len(schedule))))
    chains.check_precision()
    return chains.labels


def gibbs_marginals(
    potentials: Potentials, num_chains: int, num_sweeps: int, rng: np.random.Generator
) -> np.ndarray:
    """(B, V, L): label frequencies. A fifth of the sweeps cool, and the next tenth let the chains settle."""
    chains = start_chains(potentials, num_chains, rng)
    num_cooling, num_settling = num_sweeps // 5, num_sweeps // 10
    chains.sweep(np.append(burn_in(num_cooling)[:-1], np.ones(num_settling)))
    num_kept = num_sweeps - num_cooling - num_settling
    frequencies = chains.count_labels(num_kept) / (num_kept * num_chains)
    chains.check_precision()
    is_fixed = potentials.fixed >= 0
    frequencies[is_fixed] = potentials.allowed[is_fixed]
    return frequencies
