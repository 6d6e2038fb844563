"""Search for labellings of low energy."""

import math

import numpy as np

from pyro_disco.fields.chains import Chains
from pyro_disco.fields.feasibility import start_chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.schedules import cooling, coupling_strengths

DEFAULT_ANNEALING_SWEEPS = 1000
_MAX_DESCENT_SWEEPS = 100


def anneal(potentials: Potentials, num_chains: int, num_sweeps: int, rng: np.random.Generator) -> np.ndarray:
    """(B, V): the best end of several chains, each cooled over the range that the couplings call for."""
    chains = start_chains(potentials, num_chains, rng, metropolis=True)
    per_factor, per_variable = coupling_strengths(potentials)
    chains.sweep(cooling(0.5 * math.sqrt(per_factor * per_variable), 0.05 * per_factor, num_sweeps - 1))
    descend(chains)
    return chains.labels_of(chains.energies().argmin(0)[None])[0]


def descend(chains: Chains) -> None:
    """Take the best label at each variable until nothing changes (iterated conditional modes)."""
    for _ in range(_MAX_DESCENT_SWEEPS):
        before = chains.labels.copy()
        chains.sweep(np.zeros(1))
        if np.array_equal(before, chains.labels):
            break
