"""The state of several Markov chains over a batch of graphs, and the sweeps that move it."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from pyro_disco.fields.chains.clusters import ClusterMoves, has_clusters
from pyro_disco.fields.chains.colouring import colour_blocks, split_into_blocks
from pyro_disco.fields.chains.products import pack_batches
from pyro_disco.fields.chains.sweepers import choose_sweeper
from pyro_disco.fields.compiled.layout import Blocks, Pairwise
from pyro_disco.fields.compiled.products import BATCH, Batches, sweep_by_products
from pyro_disco.fields.compiled.readout import tally
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT32, MOST_IN_FLOAT64
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import width_of
from pyro_disco.runtime.threads import WORK_PER_CALL, share_out

_SWEEPS_BETWEEN_EXACT_ENERGIES = 1000


class BaseChains(ABC):
    """C chains over each of B graphs. Set ``labels``, (C, B, V) uint8, before the first sweep."""

    potentials: Potentials
    num_chains: int
    labels: Any
    may_move_clusters = True

    @abstractmethod
    def sweep(self, temperatures: np.ndarray) -> None:
        """Visit every variable once per temperature. The shape is (sweeps,), or (sweeps, B, C)."""

    @abstractmethod
    def count_labels(self, num_sweeps: int) -> np.ndarray:
        """(B, V, L): the free variables' labels, counted after each sweep at temperature 1."""

    def mix(self, temperatures: np.ndarray) -> None:
        """As :meth:`sweep` for (sweeps,), with whatever other moves help at temperature 1."""
        self.sweep(temperatures)

    def labels_of(self, chains: np.ndarray) -> np.ndarray:
        """(N, B, V): for each graph, the labels of its own choice of chains, (N, B)."""
        return self.labels[chains, np.arange(self.potentials.num_graphs)]

    def energies(self) -> np.ndarray:
        """(C, B)"""
        return self.potentials.energies(self.labels)

    def check_precision(self) -> None:
        """Refuse if the chains have settled where huge energies conflict."""
        if self.potentials.widest > MOST_IN_FLOAT64:
            shifted, _ = self.potentials.without_constants()
            shifted.check_precision(shifted.energies(self.labels))


class Chains(BaseChains):
    """Chains that the compiled loops sweep."""

    def __init__(
        self,
        potentials: Potentials,
        num_chains: int,
        rng: np.random.Generator,
        *,
        metropolis: bool = False,
    ) -> None:
        self.potentials = potentials
        self.num_chains = num_chains
        self._sweeper = choose_sweeper(potentials, num_chains, metropolis)
        self._blocks = split_into_blocks(potentials.fixed)
        num_lanes = self._sweeper.num_lanes
        num_groups = -(-num_chains // num_lanes)
        self._plan_turns(num_groups)
        self.raw_state = np.zeros((num_groups, potentials.fixed.size, num_lanes), np.uint8)
        self._changes = np.zeros((len(self._blocks.graphs), num_groups * num_lanes))
        self._first_blocks = np.searchsorted(self._blocks.graphs, np.arange(potentials.num_graphs))
        self._clusters: ClusterMoves | None = None  # made on demand
        self._has_new_energies = False
        self._has_new_labels = False
        self.reseed(rng)

    def _plan_turns(self, num_groups: int) -> None:
        """Cut a sweep into turns, whose jobs (group of chains, block) can run at once."""
        colours = colour_blocks(self._blocks, self._sweeper.graph, self._sweeper.higher)
        visits_per_call = 1 + WORK_PER_CALL // self.potentials.work_per_visit
        self._visits_per_sweep = num_groups * (len(self._blocks.free) + len(self._blocks.graphs))
        self._sweeps_per_call = 1
        if len(colours) == 1:
            self._sweeps_per_call = max(visits_per_call // self._visits_per_sweep, 1)

        visits_per_job = 1 + np.diff(self._blocks.starts).max()
        jobs_per_call = max(visits_per_call // visits_per_job, torch.get_num_threads())
        self._turns: list[np.ndarray] = []
        for blocks in colours:
            jobs = np.stack(np.meshgrid(np.arange(num_groups), blocks), -1).reshape(-1, 2)
            self._turns += np.array_split(jobs, 1 + len(jobs) // (2 * jobs_per_call))

    def reseed(self, rng: np.random.Generator) -> None:
        """Go on with the noise that new chains would take from this generator."""
        self._seed = int(rng.integers(2**62))
        self._num_sweeps = 0
        self._exact_until = -1

    def can_set_energies(self, potentials: Potentials) -> bool:
        return potentials.packs_like(self.potentials)

    def set_energies(self, potentials: Potentials) -> None:
        """Move to ``potentials`` without packing them. Ask :meth:`can_set_energies` first."""
        self.potentials = potentials
        self._has_new_energies = True
        self._batches = None  # packing them for a few sweeps would not pay
        self._exact_until = -1

    @property
    def labels(self) -> np.ndarray:
        """(C, B, V) uint8. It may be a view, which the next sweep changes."""
        by_chain = self.raw_state.transpose(0, 2, 1).reshape(-1, *self.potentials.fixed.shape)
        return by_chain[: self.num_chains]

    @labels.setter
    def labels(self, labels: np.ndarray) -> None:
        num_groups, _, num_lanes = self.raw_state.shape
        by_chain = labels[np.arange(num_groups * num_lanes) % self.num_chains]
        self.raw_state[:] = by_chain.reshape(num_groups, num_lanes, -1).transpose(0, 2, 1)
        self._has_new_labels = True
        self._exact_until = -1

    def labels_of(self, chains: np.ndarray) -> np.ndarray:
        num_groups, _, num_lanes = self.raw_state.shape
        state = self.raw_state.reshape(num_groups, *self.potentials.fixed.shape, num_lanes)
        return state[
            chains // num_lanes, np.arange(self.potentials.num_graphs), :, chains % num_lanes
        ]

    def energies(self) -> np.ndarray:
        """(C, B): an exact evaluation now and then, plus the changes that sweeps have reported."""
        if self._num_sweeps > self._exact_until:
            self._exact_energies = self.potentials.energies(self.labels)
            self._changes[:] = 0
            trackable = (
                self.potentials.widest <= MOST_IN_FLOAT32
                and np.isfinite(self._exact_energies).all()
            )
            self._exact_until = self._num_sweeps + trackable * _SWEEPS_BETWEEN_EXACT_ENERGIES
        changes = self._changes
        if len(changes) > len(self._first_blocks):
            changes = np.add.reduceat(changes, self._first_blocks)
        return self._exact_energies + changes.T[: self.num_chains]

    def mix(self, temperatures: np.ndarray) -> None:
        clusters = self._cluster_moves()
        if clusters is None:
            self.sweep(temperatures)
            return
        for temperature, run in groupby(temperatures):
            count = len(list(run))
            if temperature != 1:
                self.sweep(np.full(count, temperature))
            elif clusters.replace_sweeps:
                self._move_clusters(clusters, count)
            else:
                self._alternate(clusters, count)

    def mix_once(self, *, backwards: bool) -> None:
        """One step at temperature 1, or its reverse in time."""
        clusters = self._cluster_moves()
        is_due = clusters is not None and clusters.is_due()
        if not backwards:
            self.sweep_in_order(np.ones(1))
        if clusters and is_due:
            self._move_clusters(clusters, 1)
        if backwards:
            self.sweep_in_order(np.ones(1), backwards=True)

    @cached_property
    def _reversed_blocks(self) -> Blocks:
        parts = np.split(self._blocks.free, self._blocks.starts[1:-1])
        return self._blocks._replace(free=np.concatenate([part[::-1] for part in parts]))

    def _cluster_moves(self) -> ClusterMoves | None:
        if not self.may_move_clusters or not has_clusters(self.potentials):
            return None
        self._clusters = self._clusters or ClusterMoves(self.potentials, self.num_chains)
        if self._clusters.potentials is not self.potentials:
            self._clusters.set_energies(self.potentials)
        return self._clusters

    def _alternate(self, clusters: ClusterMoves, num_steps: int) -> None:
        num_waiting = 0
        for _ in range(num_steps):
            num_waiting += 1
            if clusters.is_due():
                self.sweep(np.ones(num_waiting))
                self._move_clusters(clusters, 1)
                num_waiting = 0
        if num_waiting:
            self.sweep(np.ones(num_waiting))

    def _move_clusters(self, clusters: ClusterMoves, num_moves: int) -> None:
        changes = clusters.move(self.raw_state, num_moves, self._seed, self._num_sweeps)
        self._changes[self._first_blocks, : self.num_chains] += changes.T
        self._num_sweeps += num_moves
        self._has_new_labels = True

    def sweep(self, temperatures: np.ndarray) -> None:
        if temperatures.ndim > 1 or not (temperatures == 1).any() or self._batches is None:
            self.sweep_in_order(temperatures)
            return
        for is_one, run in groupby(temperatures, lambda temperature: temperature == 1):
            part = np.fromiter(run, float)
            (self._sweep_by_products if is_one else self.sweep_in_order)(part)

    @cached_property
    def _batches(self) -> Batches | None:
        graph = self._sweeper.graph
        if not isinstance(graph, Pairwise):
            return None
        return pack_batches(self.potentials, graph, self._blocks)

    def _sweep_by_products(self, temperatures: np.ndarray) -> None:
        assert self._batches is not None
        padded = self._batches.unary.shape[-1]
        loop = partial(sweep_by_products, self._batches, width_of(padded), width_of(BATCH * padded))
        for first in range(0, len(temperatures), self._sweeps_per_call):
            count = min(self._sweeps_per_call, len(temperatures) - first)
            arguments = self.raw_state, self._changes, count, self._seed, self._num_sweeps
            for jobs in self._turns:
                share_out(partial(loop, *arguments), jobs, self._visits_per_sweep * count)
            self._num_sweeps += count

    def sweep_in_order(self, temperatures: np.ndarray, *, backwards: bool = False) -> None:
        """Backwards, each sweep is the reverse in time of one forwards."""
        blocks = self._reversed_blocks if backwards else self._blocks
        turns = self._turns[::-1] if backwards else self._turns
        # The sweeper hears of changes only now, since cluster moves may never need it.
        if self._has_new_energies:
            self._sweeper.set_energies(self.potentials)
        if self._has_new_energies or self._has_new_labels:
            self._sweeper.adopt(self.raw_state)
        self._has_new_energies = self._has_new_labels = False
        for first in range(0, len(temperatures), self._sweeps_per_call):
            part = temperatures[first : first + self._sweeps_per_call]
            shape = (len(part), self.potentials.num_graphs, self._changes.shape[1])
            per_lane = np.zeros(shape, np.float32)
            per_lane[..., : self.num_chains] = part if part.ndim == 3 else part[:, None, None]
            run = partial(self._run, blocks, per_lane)
            for jobs in turns:
                share_out(run, jobs, self._visits_per_sweep * len(part))
            self._num_sweeps += len(part)

    def count_labels(self, num_sweeps: int) -> np.ndarray:
        counts = np.zeros((self.potentials.fixed.size, self.potentials.max_labels), np.uint32)
        count = partial(tally, self.raw_state, self.num_chains, counts)
        at_one = np.ones(1)
        for _ in range(num_sweeps):
            self.mix(at_one)
            share_out(count, self._blocks.free, self._visits_per_sweep // 32)
        return counts.reshape(self.potentials.unary.shape)

    def _run(self, blocks: Blocks, temperatures: np.ndarray, jobs: np.ndarray) -> None:
        self._sweeper.sweep(
            blocks,
            self.raw_state,
            self._changes,
            jobs,
            temperatures,
            self._seed,
            self._num_sweeps,
        )


def random_labels(potentials: Potentials, num_chains: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform on each variable's allowed labels."""
    shape = (num_chains, *potentials.fixed.shape)
    labels = rng.integers(potentials.max_labels, size=shape, dtype=np.uint8)
    if potentials.allowed.all():
        return labels
    labels = np.where(potentials.fixed < 0, labels, potentials.fixed.astype(np.uint8))
    restricted = (potentials.fixed < 0) & ~potentials.allowed.all(-1)
    allowed = potentials.allowed[restricted]
    allowed_first = np.argsort(~allowed, axis=1, kind="stable")
    ranks = rng.integers(allowed.sum(1), size=(num_chains, len(allowed)))
    labels[:, restricted] = allowed_first[np.arange(len(allowed)), ranks]
    return labels
