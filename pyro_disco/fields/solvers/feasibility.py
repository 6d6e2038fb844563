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
from pyro_disco.fields.solvers.exact import Exact, InfeasibleError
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
    """Chains at ``labels``, or else at random labellings of finite energy, which a sweep never leaves."""
    num_labels = num_chains * potentials.num_graphs * potentials.num_variables
    check_fits(
        num_labels * _BYTES_PER_LABEL,
        f"{num_chains:,} chains on each graph",
        "Ask for fewer at a time.",
    )
    chains = (
        Chains(potentials, num_chains, rng, metropolis=metropolis)
        if potentials.is_on_cpu or potentials.needs_float64
        else DeviceChains(potentials, num_chains)
    )
    if labels is None:
        labels = random_labels(potentials, num_chains, rng)
        labels = (
            _feasible_labels(potentials, labels, rng) if potentials.has_hard_factors else labels
        )
    chains.labels = labels
    return chains


def _feasible_labels(
    potentials: Potentials, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    violations = _count_violations(potentials)
    found = violations.energies(labels) == 0
    candidates = _candidates(violations, len(labels), rng)
    while not found.all() and (candidate := next(candidates, None)) is not None:
        candidate = np.broadcast_to(candidate, labels.shape).astype(np.uint8)
        accepted = ~found & (violations.energies(candidate) == 0)
        labels[accepted], found = candidate[accepted], found | accepted
    if not found.any(0).all():
        raise InfeasibleError(
            "No labelling of finite energy was found, so the +inf entries and the clamped labels may contradict "
            "each other. Relax them to large finite energies, or give a kernel a feasible start through "
            "initial_params."
        )
    return np.where(found[..., None], labels, labels[found.argmax(0), np.arange(found.shape[1])])


def _count_violations(potentials: Potentials) -> Potentials:
    """The graph whose energy is the number of forbidden combinations."""
    unary = torch.from_numpy(np.where(potentials.allowed, 0, np.inf))
    return replace(
        potentials.with_tables(lambda tables: (tables >= FORBIDDEN).float()), unary=unary
    )


def _candidates(
    violations: Potentials, num_chains: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Labellings to try: first those that differ between chains, so that they can reveal poor mixing."""
    search = start_chains(violations, num_chains, rng)
    yield _anneal(search, 10)
    yield _anneal(search, 100)
    hard = violations.with_tables(lambda tables: torch.where(tables > 0, torch.inf, 0.0))
    if exact := Exact.within_budget(hard, {}):
        yield exact.sample(num_chains, rng)
    preferences = rng.permutation(violations.max_labels) + np.arange(num_chains)[:, None]
    for shift in range(
        violations.max_labels
    ):  # one label nearly everywhere satisfies most image constraints
        ranks = (preferences + shift) % violations.max_labels
        yield np.stack([(violations.allowed * (1 + rank)).argmax(-1) for rank in ranks])
    if (
        violations.is_pairwise
    ):  # message passing follows long chains of implications; the noise breaks ties
        noise = torch.from_numpy(
            rng.random(violations.unary.shape) / (violations.num_variables + 1)
        )
        yield trws(replace(violations, unary=violations.unary + noise), DEFAULT_ITERATIONS)[0]
    yield _anneal(search, 2000)


def _anneal(search: BaseChains, num_steps: int) -> np.ndarray:
    search.sweep(cooling(0.5, 0.04, num_steps))
    return search.labels
