"""Approximate draws and marginals from Gibbs chains with the annealed burn-in of Algorithm 1."""

import numpy as np

from pyro_disco.fields.chains.schedules import burn_in
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains

DEFAULT_SWEEPS = 200


def gibbs_draws(
    potentials: Potentials, num_draws: int, num_sweeps: int, rng: np.random.Generator
) -> np.ndarray:
    """(num_draws, B, V): the ends of independent chains. The first half of their sweeps cool."""
    chains = start_chains(potentials, num_draws, rng)
    cooling = burn_in(num_sweeps // 2)
    settling = np.ones(num_sweeps - len(cooling))
    chains.mix(np.append(cooling, settling))
    chains.check_precision()
    return chains.labels


def gibbs_marginals(
    potentials: Potentials, num_chains: int, num_sweeps: int, rng: np.random.Generator
) -> np.ndarray:
    """(B, V, L): label frequencies. A fifth of the sweeps cool, and the next tenth settle."""
    chains = start_chains(potentials, num_chains, rng)
    cooling = burn_in(num_sweeps // 5)[:-1]
    settling = np.ones(num_sweeps // 10)
    chains.mix(np.append(cooling, settling))
    num_kept = num_sweeps - len(cooling) - len(settling)
    frequencies = chains.count_labels(num_kept) / (num_kept * num_chains)
    chains.check_precision()
    is_fixed = potentials.fixed >= 0
    frequencies[is_fixed] = potentials.allowed[is_fixed]
    return frequencies
