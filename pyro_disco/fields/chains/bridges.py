"""Carry labels from one field to another, as a step of annealed importance sampling does.

With the heat of those sweeps added to its log ratio, a Metropolis–Hastings test of the two ends is
exact (Neal 2005). The slower the sweeps go, the less it depends on the labels.
"""

from functools import partial

import numpy as np

from pyro_disco.fields.chains.colouring import split_into_blocks
from pyro_disco.fields.compiled.bridges import sweep_along
from pyro_disco.fields.compiled.layout import Blocks
from pyro_disco.fields.packing import Rewriter
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import padded_size, width_of
from pyro_disco.runtime.threads import WORK_PER_CALL

CHEAP_VISITS = 2**15  # on a bridge: they take about as long as a few runs of a Pyro model


class Bridge:
    """It keeps its packed graphs while only energies change."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._packed: Potentials | None = None

    def cross(
        self, start: Potentials, end: Potentials, labels: np.ndarray, num_sweeps: int
    ) -> tuple[np.ndarray, float]:
        """The new labels (1, B, V), and the heat. Between unlike graphs, the labels stay."""
        if not num_sweeps or not start.is_pairwise or not end.packs_like(start):
            return labels, 0.0
        if self._packed is None or not start.packs_like(self._packed):
            self._pack(start)
        for side, potentials in enumerate((start, end)):
            self._writers[side].write(potentials)
        near, far, between = (writer.graph for writer in self._writers)
        loop = partial(sweep_along, near, far, between, self._width)

        # Either order of the variables is the reverse of the other, so a random one is reversible.
        block = self._orders[self._rng.integers(2)]
        labels = labels.copy()
        shares = np.arange(1, num_sweeps + 1) / (num_sweeps + 1)
        sweeps_per_call = 1 + WORK_PER_CALL // (labels.size * start.work_per_visit)
        heat = 0.0
        for first in range(0, num_sweeps, sweeps_per_call):
            part, seed = shares[first : first + sweeps_per_call], int(self._rng.integers(2**62))
            heat += loop(block, labels.reshape(1, -1, 1), part, seed)
        return labels, heat

    def _pack(self, potentials: Potentials) -> None:
        padded = padded_size(potentials.max_labels)
        self._packed, self._width = potentials, width_of(padded)
        self._writers = [Rewriter(potentials, padded) for _ in range(3)]
        free = split_into_blocks(potentials.fixed).free
        ends, graph = np.array([0, len(free)]), np.zeros(1, np.int64)
        self._orders = [Blocks(order, ends, graph) for order in (free, free[::-1].copy())]
