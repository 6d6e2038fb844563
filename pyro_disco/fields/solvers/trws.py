"""TRW-S: a labelling of a pairwise graph, and a lower bound on its least energy."""

from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import typical_gaps
from pyro_disco.fields.compiled.fusion import fuse
from pyro_disco.fields.compiled.message_passing import Messages, extrapolate, pass_messages
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT64
from pyro_disco.fields.packing import pack_numbered_pairwise
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.table_shapes import find_distances
from pyro_disco.runtime.precision import in_float64
from pyro_disco.runtime.simd import aligned, padded_size, width_of
from pyro_disco.runtime.threads import WORK_PER_CALL, share_out

DEFAULT_ITERATIONS = 300
_TOLERANCE = 1e-6  # of the gap, relative to the energy above its trivial bound
_PATIENCE = 20
_LEAST_PROGRESS = 0.002  # the share of the gap that the bound must close in that many iterations
_LARGE_GRAPH = 20_000  # variables
_SMALL_GAP = 5e-3  # of the energy above its trivial bound
_LEAST_FALL = 1e-5  # of the same, in half as many iterations as the patience
_MOST_FUSED_SHARE = 0.25  # where more variables change, they form one region anyway
_FIRST_PUSH = 6
_MOMENTUM = 0.8
_CAP = 1e3  # in typical energy differences


def trws(
    potentials: Potentials, max_iterations: int, *, may_settle: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The best labels that the iterations' own can be pieced into (B, V), and the bounds (B,).

    The graphs must be pairwise. The labels may break hard constraints. With ``may_settle``, a
    large graph stops at a small gap once its labels have stopped improving.
    """
    capped = _cap_tables(potentials)
    passes = _Passes(capped)
    bounds = np.full(capped.num_graphs, -np.inf)
    recent_bounds = deque([bounds], _PATIENCE + 1)
    recent_energies = deque([passes.best_energies.copy()], _PATIENCE // 2 + 1)
    unfinished = np.arange(capped.num_graphs)
    for iteration in range(max_iterations):
        if iteration >= _FIRST_PUSH and iteration % 2 == 0:
            passes.push_messages_on(unfinished)
        passes.iterate(unfinished)
        energies = passes.best_energies.copy()
        bounds = np.maximum(bounds, passes.bounds)
        recent_bounds.append(bounds)
        recent_energies.append(energies)

        gaps = energies - bounds
        is_rising = bounds - recent_bounds[0] > _LEAST_PROGRESS * gaps
        goes_on = is_open(capped, gaps, energies) & is_rising
        if may_settle:
            is_falling = recent_energies[0] - energies > _LEAST_FALL * energies
            goes_on &= is_falling | is_wide(capped, gaps, energies)
        unfinished = np.flatnonzero(goes_on)
        if not len(unfinished):
            break
    # Packing shifted the energies by a constant, which the gap does not see.
    energies = capped.energies(passes.best_labels[None])[0]
    return passes.best_labels, energies - np.maximum(gaps, 0) - passes.rounding_margin()


def is_open(potentials: Potentials, gaps: np.ndarray, above_floor: np.ndarray) -> np.ndarray:
    """Where a gap between an energy and its bound is more than rounding explains."""
    if potentials.needs_float64:  # a huge penalty that must be paid excuses no gap
        above_floor = np.minimum(above_floor, potentials.num_variables)
    return gaps > _TOLERANCE * above_floor


def is_wide(potentials: Potentials, gaps: np.ndarray, above_floor: np.ndarray) -> np.ndarray:
    """Where a gap is worth more work. On a small graph, that is any gap."""
    is_large = potentials.num_variables >= _LARGE_GRAPH
    return is_open(potentials, gaps / (_SMALL_GAP / _TOLERANCE if is_large else 1), above_floor)


def range_of_gaps(potentials: Potentials) -> tuple[float, float]:
    """The lesser and the greater of the typical energy differences in unaries and in factors."""
    gaps = [gap for gap in typical_gaps(potentials) if gap]
    return min(gaps, default=1.0), max(gaps, default=1.0)


class _Passes:
    """The messages of a batch, with the labels, energies and bounds of each graph's last passes."""

    def __init__(self, potentials: Potentials) -> None:
        padded = padded_size(potentials.max_labels)
        graph, factor_of_slot = pack_numbered_pairwise(potentials, padded)
        self._num_slots = len(factor_of_slot)
        self._values = aligned((self._num_slots // 2, padded), 0, graph.unary.dtype)
        self._earlier_values: np.ndarray | None = None
        self._earlier_bounds = np.full(potentials.num_graphs, np.inf)
        self._first_factors = graph.starts[:: potentials.num_variables] // 2
        max_degree = int(np.diff(graph.starts).max())
        messages = Messages(self._values, factor_of_slot, max_degree)

        self.labels = np.maximum(potentials.fixed, 0).astype(np.uint8)
        self.energies = np.empty(potentials.num_graphs)
        self.bounds = np.empty(potentials.num_graphs)
        self.best_labels = self.labels.copy()
        self.best_energies = np.full(potentials.num_graphs, np.inf)
        is_free = potentials.fixed < 0
        flat_labels = self.labels.reshape(-1)
        distances = find_distances(graph.tables)
        self._visit = partial(
            pass_messages, graph, messages, distances, width_of(padded), is_free, flat_labels
        )

        flat_best = self.best_labels.reshape(-1)
        size = potentials.num_variables
        self._fuse = partial(fuse, graph, size, flat_best, flat_labels, self.best_energies)

        work = potentials.fixed.size * potentials.work_per_visit * potentials.max_labels
        num_calls = 1 + work // (4 * WORK_PER_CALL)
        variables = np.arange(potentials.num_variables)
        self._forwards = np.array_split(variables, num_calls)
        self._backwards = np.array_split(variables[::-1].copy(), num_calls)

    def iterate(self, graphs: np.ndarray) -> None:
        """A pass forwards, which labels these graphs, and one backwards, which bounds them."""
        self._pass(graphs, self.energies, forward=True)
        self._pass(graphs, self.bounds, forward=False)

        num_changed = (self.labels[graphs] != self.best_labels[graphs]).sum(1)
        is_close = num_changed <= _MOST_FUSED_SHARE * self.labels.shape[1]
        can_fuse = is_close & np.isfinite(self.best_energies[graphs])
        share_out(self._fuse, graphs[can_fuse], self._num_slots)
        others = graphs[~can_fuse]
        improved = others[self.energies[others] < self.best_energies[others]]
        self.best_labels[improved] = self.labels[improved]
        self.best_energies[improved] = self.energies[improved]

    def push_messages_on(self, graphs: np.ndarray) -> None:
        """Momentum carries evidence across flat regions several times as fast.

        A backward pass gives a valid bound from any messages. Where the bound fell, they rest.
        """
        if self._values.dtype == np.float64:  # huge energies would be blown up
            return
        if self._earlier_values is None:
            self._earlier_values = self._values.copy()
        else:
            has_risen = self.bounds > self._earlier_bounds
            momenta = (_MOMENTUM * has_risen).astype(np.float32)
            arrays = self._values, self._earlier_values, self._first_factors, momenta
            share_out(partial(extrapolate, *arrays), graphs, self._num_slots)
        self._earlier_bounds = self.bounds.copy()

    def rounding_margin(self) -> float:
        """What rounding may have added to a bound where messages grew huge."""
        is_huge = (self._values > _CAP) & (self._values < FORBIDDEN / 2)
        total = float(self._values[is_huge].sum(dtype=np.float64))
        return 2 * float(np.finfo(self._values.dtype).eps) * total

    def _pass(self, graphs: np.ndarray, totals: np.ndarray, forward: bool) -> None:
        totals[graphs] = 0
        for places in self._forwards if forward else self._backwards:
            share_out(partial(self._visit, totals, places, forward), graphs, self._num_slots)


def _cap_tables(potentials: Potentials) -> Potentials:
    """Messages are differences, which huge energies would ruin. A cap keeps the bound valid."""
    least_gap, greatest_gap = range_of_gaps(potentials)
    cap = min(_CAP * greatest_gap, MOST_IN_FLOAT64 * max(least_gap, 1.0))
    if potentials.widest_table <= cap and not potentials.has_hard_factors:
        return potentials

    def lower(tables: Tensor) -> Tensor:
        tables = in_float64(tables)
        lowest = tables.amin((1, 2), keepdim=True)
        lowest = torch.where(lowest < FORBIDDEN, lowest, 0)
        return torch.minimum(tables, lowest + cap)

    return potentials.with_tables(lower)
