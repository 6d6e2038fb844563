"""Estimate the log partition function by annealed importance sampling (Neal 2001)."""

import math
from itertools import pairwise

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from pyro_disco.fields.chains.schedules import coupling_strengths
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.errors import InfeasibleError
from pyro_disco.fields.solvers.feasibility import start_chains

_FEWEST_EFFECTIVE_CHAINS = 8
_LABELS_PER_SWEEP = 2**19


def estimate_log_partition(
    potentials: Potentials, num_chains: int | None, num_sweeps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The estimates (B,) and their standard errors. The path scales the energies by β, 0 to 1."""
    if num_chains is None:
        num_chains = int(np.clip(_LABELS_PER_SWEEP // potentials.unary.numel(), 64, 2048))
    potentials, constants = potentials.without_constants()
    softened = _soften(potentials)
    chains = start_chains(softened, num_chains, rng)  # uniform on the allowed labels, as at β = 0
    log_num_labellings = np.log(softened.allowed.sum(-1)).sum(-1)
    log_weights = np.tile(log_num_labellings, (num_chains, 1))
    betas = _schedule(softened, num_sweeps)
    for previous, beta in pairwise(betas):
        log_weights -= (beta - previous) * chains.energies()
        chains.sweep(np.array([1 / beta]))
    if softened is not potentials:
        log_weights += chains.energies() - potentials.energies(chains.labels)
    value, stderr = _average(log_weights)
    return value - constants, stderr


def _soften(potentials: Potentials) -> Potentials:
    """Turn hard constraints into penalties, as nobody can count the feasible labellings at β = 0.

    A chain that ends up breaking one gets weight 0, so the estimate is still of the true graph.
    """
    if not potentials.has_hard_factors:
        return potentials
    num_factors = sum(len(group.variables) for group in potentials.factors)
    _, per_variable = coupling_strengths(potentials)
    penalty = 5 + math.log(num_factors) + per_variable + min(potentials.widest_unary, 50)

    def penalise(tables: Tensor) -> Tensor:
        allowed = tables < FORBIDDEN
        highest = float(tables[allowed].max()) if allowed.any() else 0.0
        return torch.where(allowed, tables, highest + penalty)

    return potentials.with_tables(penalise)


def _schedule(potentials: Potentials, num_sweeps: int) -> np.ndarray:
    """Even steps while all energy differences are small against the temperature, then geometric."""
    widest = max(potentials.widest, 1.0)
    growth = math.log1p(min(widest, 1e3))
    progress = np.linspace(0, 1, num_sweeps + 1)
    betas = np.expm1(growth * progress) / math.expm1(growth)
    # Huge energies that stand in for infinities are frozen out first, in a few steps.
    num_decades = math.ceil(math.log10(widest))
    rushed = np.geomspace(0.1 / widest, betas[1], 2 + 20 * num_decades)[:-1]
    return np.concatenate([[0], rushed[rushed < betas[1]], betas[1:]])


def _average(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    num_chains = len(log_weights)
    if np.isinf(log_weights).all(0).any():
        raise InfeasibleError(
            "No chain ended at a labelling of finite energy. Raise num_sweeps, or relax the +inf "
            "entries."
        )
    value = logsumexp(log_weights, 0) - math.log(num_chains)
    weights = np.exp(log_weights - value)
    effective_chains = num_chains / (weights**2).mean(0)
    effective = float(effective_chains.min())
    if effective < _FEWEST_EFFECTIVE_CHAINS:
        raise ValueError(
            f"About {effective:.0f} of {num_chains} chains carry all the weight, so the estimate "
            "would be too low and its standard error too small. Raise num_sweeps or num_chains."
        )
    stderr = weights.std(0, ddof=1) / math.sqrt(num_chains)
    return value, stderr
