"""Cluster moves for Potts factors, and the decision how often they are worth their cost."""

from functools import partial

import numpy as np

from pyro_disco.fields.compiled.clusters import Potts, move_clusters
from pyro_disco.fields.packing import padded_unary
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import padded_size, width_of
from pyro_disco.runtime.threads import WORK_PER_CALL, share_out

_FIRST_DECISION = 3  # in steps. Each later one waits four times as long, so that they die out
_RARELY = 32
_FEWEST_BONDS = 1.2  # of a variable whose neighbours all agree with it
_LEAST_HELPFUL_SIZE = 8  # of the cluster of a typical mobile variable
_LEAST_SIZE_WHERE_CHEAP = 1.5
_CHEAP_VISITS = 4096  # below, a step's time goes on calls


def has_clusters(potentials: Potentials) -> bool:
    """Whether all factors are Potts factors, which in some graph attract enough to form any."""
    couplings = potentials.potts_couplings
    if couplings is None or not potentials.attracts.any() or potentials.needs_float64:
        return False
    num_neighbours = max(2 * couplings.shape[1] / potentials.num_variables, 2)
    return -np.expm1(-couplings.max()) * num_neighbours >= _FEWEST_BONDS


class ClusterMoves:
    """The moves of all chains over those graphs of a batch whose couplings attract."""

    def __init__(self, potentials: Potentials, num_chains: int) -> None:
        pairs = np.concatenate([stack.variables for stack in potentials.stacks])
        self._ends = pairs[:, 0].copy(), pairs[:, 1].copy()
        self._num_chains = num_chains
        self._mobility = np.zeros((num_chains, potentials.num_graphs, 2))
        self._interval = 1
        self._num_steps = 0
        self._next_decision = _FIRST_DECISION
        self.set_energies(potentials)

    def set_energies(self, potentials: Potentials) -> None:
        self.potentials = potentials
        self._packed: tuple[Potts, np.ndarray | None, np.ndarray] | None = None  # on demand
        self._visits = self._num_chains * int(potentials.attracts.sum()) * potentials.num_variables
        self._is_flat = potentials.widest_unary == 0 and bool(potentials.allowed.all())
        self.replace_sweeps = self._is_flat and bool(potentials.attracts.all())

    def _pack(self, padded: int) -> tuple[Potts, np.ndarray | None, np.ndarray]:
        """The factors, any unaries, and the jobs (chain, graph)."""
        potentials = self.potentials
        couplings = potentials.potts_couplings
        assert couplings is not None
        sizes = potentials.num_variables, potentials.max_labels
        potts = Potts(*self._ends, couplings.astype(np.float32), *sizes)
        unary = None
        if not self._is_flat:
            unary = padded_unary(potentials, padded).reshape(*potentials.fixed.shape, padded)
        jobs = np.argwhere(np.tile(potentials.attracts, (self._num_chains, 1)))
        return potts, unary, np.ascontiguousarray(jobs)  # each layout would be compiled anew

    def is_due(self) -> bool:
        """Count a step, and say whether it should have a cluster move."""
        if self._num_steps == self._next_decision:
            self._decide()
        self._num_steps += 1
        return self._num_steps % self._interval == 0

    def _decide(self) -> None:
        """Strong unaries pin large clusters, and single sites move faster by sweeps."""
        sizes, squares = self._mobility.sum(0).T
        least = _LEAST_SIZE_WHERE_CHEAP if self._visits < _CHEAP_VISITS else _LEAST_HELPFUL_SIZE
        helps = self._is_flat or (squares > least * sizes).any()
        self._interval = 1 if helps else _RARELY
        self._mobility[:] = 0
        self._next_decision = 4 * max(self._next_decision, _RARELY // 2)

    def move(self, labels: np.ndarray, num_moves: int, seed: int, first_move: int) -> np.ndarray:
        """Change the labels (group of chains, variable, lane). Returns the energies' changes."""
        potentials = self.potentials
        padded = padded_size(potentials.max_labels)
        self._packed = self._packed or self._pack(padded)
        potts, unary, jobs = self._packed
        changes = np.zeros(self._mobility.shape[:2])
        arguments = potts, unary, width_of(padded), labels, changes, self._mobility

        work = self._visits * potentials.work_per_visit
        moves_per_call = 1 + WORK_PER_CALL // work
        jobs_per_call = 2 + len(jobs) * WORK_PER_CALL // work
        for done in range(0, num_moves, moves_per_call):
            count = min(moves_per_call, num_moves - done)
            run = partial(move_clusters, *arguments, count, seed, first_move + done)
            for first in range(0, len(jobs), jobs_per_call):
                share_out(run, jobs[first : first + jobs_per_call], count * self._visits)
        return changes
