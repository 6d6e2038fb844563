"""Start chains at labellings of finite energy when some factors forbid combinations."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from pyro_disco.fields.chains.device import DeviceChains
from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.fields.chains.state import BaseChains, Chains, random_labels
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.errors import InfeasibleError
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.trws import DEFAULT_ITERATIONS, trws
from pyro_disco.runtime.memory import check_fits

_BYTES_PER_LABEL = 4  # of the state, and the copies that starting it makes


def start_chains(
    potentials: Potentials,
    num_chains: int,
    rng: np.random.Generator,
    labels: np.ndarray | None = None,
    *,
    metropolis: bool = False,
) -> BaseChains:
    """Chains at ``labels``, or else at random labellings of finite energy.

    A sweep never leaves such labellings.
    """
    num_bytes = _BYTES_PER_LABEL * num_chains * potentials.num_graphs * potentials.num_variables
    check_fits(num_bytes, f"{num_chains:,} chains on each graph", "Ask for fewer at a time.")
    chains: BaseChains
    if potentials.is_on_cpu or potentials.needs_float64:
        chains = Chains(potentials, num_chains, rng, metropolis=metropolis)
    else:
        chains = DeviceChains(potentials, num_chains)
    if labels is None:
        labels = random_labels(potentials, num_chains, rng)
        if potentials.has_hard_factors:
            labels = _feasible_labels(potentials, labels, rng)
    chains.labels = labels
    return chains


def _feasible_labels(
    potentials: Potentials, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace those of the labellings (C, B, V) that break a constraint."""
    violations = _count_violations(potentials)
    found = violations.energies(labels) == 0
    candidates = _candidates(violations, len(labels), rng)
    while not found.all():
        candidate = next(candidates, None)
        if candidate is None:
            break
        candidate = np.broadcast_to(candidate, labels.shape).astype(np.uint8)
        accepted = ~found & (violations.energies(candidate) == 0)
        labels[accepted] = candidate[accepted]
        found |= accepted
    if not found.any(0).all():
        raise InfeasibleError(
            "No labelling of finite energy was found, so the +inf entries and the clamped labels "
            "may contradict each other. Relax them to large finite energies, or give a kernel a "
            "feasible start through initial_params."
        )
    first_found = labels[found.argmax(0), np.arange(potentials.num_graphs)]
    return np.where(found[..., None], labels, first_found)


def _count_violations(potentials: Potentials) -> Potentials:
    """The graph whose energy is the number of forbidden combinations."""
    unary = torch.from_numpy(np.where(potentials.allowed, 0, np.inf))
    counting = potentials.with_tables(lambda tables: (tables >= FORBIDDEN).float())
    return replace(counting, unary=unary)


def _candidates(
    violations: Potentials, num_chains: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Labellings to try: first those that differ between chains, and so can reveal poor mixing."""
    search = start_chains(violations, num_chains, rng)
    yield _anneal(search, 10)
    yield _anneal(search, 100)
    hard = violations.with_tables(lambda tables: torch.where(tables > 0, torch.inf, 0.0))
    if exact := Exact.within_budget(hard, {}):
        yield exact.sample(num_chains, rng)
    yield from _nearly_constant(violations, num_chains, rng)
    if violations.is_pairwise:
        yield _pass_messages(violations, rng)
    yield _anneal(search, 2000)


def _nearly_constant(
    violations: Potentials, num_chains: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """One label wherever it is allowed, which satisfies most constraints on images."""
    preferences = rng.permutation(violations.max_labels) + np.arange(num_chains)[:, None]
    for shift in range(violations.max_labels):
        ranks = (preferences + shift) % violations.max_labels
        favourites = [(violations.allowed * (1 + rank)).argmax(-1) for rank in ranks]
        yield np.stack(favourites)


def _pass_messages(violations: Potentials, rng: np.random.Generator) -> np.ndarray:
    """Message passing follows long chains of implications. The noise breaks ties."""
    noise = rng.random(violations.unary.shape) / (violations.num_variables + 1)
    noisy = replace(violations, unary=violations.unary + torch.from_numpy(noise))
    labels, _ = trws(noisy, DEFAULT_ITERATIONS)
    return labels


def _anneal(search: BaseChains, num_steps: int) -> np.ndarray:
    search.sweep(cooling(0.5, 0.04, num_steps))
    return search.labels
