"""Short chains inside another algorithm, which persist, and a test of how long they must be."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from pyro.ops.stats import effective_sample_size

from pyro_disco.fields.chains.clusters import has_clusters
from pyro_disco.fields.chains.state import Chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains

MOST_TEST_STEPS = 4096
_FIRST_TEST_STEPS = 64
_STEPS_TO_TRY_SWEEPS = 256  # alone, which are ten times cheaper than cluster moves
_NUM_TEST_CHAINS = 4
_LEAST_EFFECTIVE_DRAWS = 48
_STEPS_PER_AUTOCORRELATION_TIME = 2.5  # what is then left of the start widens a posterior by 1–2%
_FEWEST_STEPS = 10
_MOST_STEPS = 400
_CHEAP_VISITS = 2**13  # they cost less than a call

Statistics = Callable[[np.ndarray], np.ndarray]  # labels (C, B, V) -> (C, statistic)


class Mixing(NamedTuple):
    has_mixed: bool
    num_steps: int  # after which a chain has forgotten its start
    statistics: np.ndarray  # (draw, statistic)


class InnerChain:
    """One chain on each graph of a batch. Its packed graph is kept while only energies change."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.labels: np.ndarray | None = None  # (1, B, V), where the next draw starts
        self._rng = rng
        self._chains: Chains | None = None
        self._may_move_clusters = True
        self.tries_sweeps_alone = False  # for a caller that stays near the fields that it tests

    def draw(self, potentials: Potentials, temperatures: np.ndarray) -> np.ndarray:
        """(1, B, V): where these steps lead. Set ``labels`` to go on from there."""
        potentials = _on_cpu(potentials)
        labels = self.labels if _are_possible(potentials, self.labels) else None
        chains = self._chains
        if labels is not None and chains is not None and chains.can_set_energies(potentials):
            chains.set_energies(potentials)
            chains.labels = labels
        else:
            chains = self._chains = _start(potentials, 1, self._rng, labels)
        chains.may_move_clusters = self._may_move_clusters
        chains.mix(temperatures)
        return chains.labels.copy()

    def test(
        self, potentials: Potentials, statistics: Statistics, most_steps: int = MOST_TEST_STEPS
    ) -> Mixing:
        """Run chains from here, from noise and from blank images, until their statistics agree."""
        potentials = _on_cpu(potentials)
        if self.tries_sweeps_alone and has_clusters(potentials):
            self._may_move_clusters = False
            mixing = self._test(potentials, statistics, _STEPS_TO_TRY_SWEEPS)
            if mixing.has_mixed:
                return mixing
        self._may_move_clusters, self.tries_sweeps_alone = True, False
        return self._test(potentials, statistics, most_steps)

    def _test(self, potentials: Potentials, statistics: Statistics, most_steps: int) -> Mixing:
        chains = _start(potentials, _NUM_TEST_CHAINS, self._rng, None)
        chains.may_move_clusters = self._may_move_clusters
        labels = chains.labels.copy()
        for chain, start in enumerate([self.labels, *_blank_labellings(potentials)]):
            if _are_possible(potentials, start):
                labels[chain] = start
        chains.labels = labels

        history: list[np.ndarray] = []
        at_one = np.ones(1)
        while True:
            for _ in range(len(history) or _FIRST_TEST_STEPS):
                chains.mix(at_one)
                history.append(statistics(chains.labels))
            later_half = np.stack(history[len(history) // 2 :], 1)
            effective_draws = _effective_draws(later_half)
            has_mixed = effective_draws >= _LEAST_EFFECTIVE_DRAWS
            if has_mixed or len(history) >= most_steps:
                break

        self.labels = chains.labels[:1].copy()
        draws = later_half.reshape(-1, later_half.shape[-1])
        needed = math.ceil(_STEPS_PER_AUTOCORRELATION_TIME * len(draws) / effective_draws)
        fewest = max(_FEWEST_STEPS, min(_CHEAP_VISITS // potentials.fixed.size, 5 * _FEWEST_STEPS))
        return Mixing(has_mixed, min(max(needed, fewest), _MOST_STEPS), draws)


def _on_cpu(potentials: Potentials) -> Potentials:
    return potentials if potentials.is_on_cpu else replace(potentials, unary=potentials.unary.cpu())


def _start(
    potentials: Potentials, num_chains: int, rng: np.random.Generator, labels: np.ndarray | None
) -> Chains:
    chains = start_chains(potentials, num_chains, rng, labels)
    assert isinstance(chains, Chains)
    return chains


def _are_possible(potentials: Potentials, labels: np.ndarray | None) -> bool:
    if labels is None or labels.shape[1:] != potentials.fixed.shape:
        return False
    if potentials.allowed.all() and not potentials.has_hard_factors:
        return True
    is_allowed = np.take_along_axis(potentials.allowed[None], labels[..., None], -1).all()
    return bool(is_allowed and np.isfinite(potentials.energies(labels)).all())


def _blank_labellings(potentials: Potentials) -> list[np.ndarray]:
    """The first and the last label everywhere, as far as they are allowed."""
    first = potentials.allowed.argmax(-1)
    last = potentials.max_labels - 1 - potentials.allowed[..., ::-1].argmax(-1)
    return [labels[None].astype(np.uint8) for labels in (first, last)]


def _effective_draws(history: np.ndarray) -> float:
    """The least over the statistics (chain, step, statistic). Chains that differ lower it."""
    num_draws = history.shape[0] * history.shape[1]
    varies = np.ptp(history, axis=(0, 1)) > 1e-9 * abs(history).max((0, 1))
    if not varies.any():
        return num_draws
    sizes = effective_sample_size(torch.from_numpy(history[..., varies])).numpy()
    # An estimate is negative where successive draws alternate, and NaN if every chain stands still.
    sizes = np.where(sizes < 0, num_draws, np.nan_to_num(sizes, nan=1.0))
    return float(np.clip(sizes.min(), 1, num_draws))
