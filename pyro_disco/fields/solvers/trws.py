"""TRW-S: a labelling of a pairwise graph, and a lower bound on its least energy."""

from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import typical_gaps
from pyro_disco.fields.compiled.message_passing import Messages, pass_messages
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT64
from pyro_disco.fields.packing import pack_numbered_pairwise
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.precision import in_float64
from pyro_disco.runtime.simd import aligned, padded_size, width_of
from pyro_disco.runtime.threads import WORK_PER_CALL, share_out

DEFAULT_ITERATIONS = 300
_TOLERANCE = 1e-6  # of the gap, relative to the energy above its trivial bound
_PATIENCE = 20
_LEAST_PROGRESS = 0.002  # the share of the gap that the bound must close in that many iterations
_CAP = 1e3  # in typical energy differences


def trws(potentials: Potentials, max_iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """The best labels of any iteration (B, V), which may break hard constraints, and the bounds (B,)."""
    if not potentials.is_pairwise:
        raise ValueError(
            'TRW-S takes factors of at most two variables. Use map("anneal") or map("exact").'
        )
    capped = _cap_tables(potentials)
    padded = padded_size(capped.max_labels)
    graph, factors = pack_numbered_pairwise(capped, padded)
    messages = Messages(
        aligned((len(factors) // 2, padded), 0, graph.unary.dtype),
        factors,
        int(np.diff(graph.starts).max()),
    )
    labels, results = np.maximum(capped.fixed, 0).astype(np.uint8), np.empty((2, capped.num_graphs))
    visit = partial(
        pass_messages, graph, messages, width_of(padded), capped.fixed < 0, labels.reshape(-1)
    )
    num_calls = 1 + capped.fixed.size * capped.work_per_visit * capped.max_labels // (
        4 * WORK_PER_CALL
    )
    forwards, backwards = (
        np.array_split(np.arange(capped.num_variables)[::step].copy(), num_calls)
        for step in (1, -1)
    )
    best_labels, best_energies = labels.copy(), np.full(capped.num_graphs, np.inf)
    bounds, unfinished = deque([-best_energies], _PATIENCE + 1), np.arange(capped.num_graphs)
    for _ in range(max_iterations):
        results[:, unfinished] = 0
        for totals, parts in zip(results, (forwards, backwards), strict=True):
            for places in parts:
                share_out(
                    partial(visit, totals, places, parts is forwards), unfinished, len(factors)
                )
        improved = results[0] < best_energies
        best_labels[improved], best_energies[improved] = labels[improved], results[0, improved]
        bounds.append(np.maximum(bounds[-1], results[1]))
        gaps = best_energies - bounds[-1]
        unfinished = np.flatnonzero(
            is_open(capped, gaps, best_energies) & (bounds[-1] - bounds[0] > _LEAST_PROGRESS * gaps)
        )
        if not len(unfinished):
            break
    # Packing shifted the energies by a constant, which the gap does not see.
    return best_labels, capped.energies(best_labels[None])[0] - np.maximum(
        gaps, 0
    ) - _rounding_margin(messages.values)


def is_open(potentials: Potentials, gaps: np.ndarray, above_floor: np.ndarray) -> np.ndarray:
    """Where a gap between an energy and its bound is more than rounding explains."""
    if potentials.needs_float64:  # a huge penalty that must be paid excuses no gap
        above_floor = np.minimum(above_floor, potentials.num_variables)
    return gaps > _TOLERANCE * above_floor


def _rounding_margin(messages: np.ndarray) -> float:
    """What rounding may have added to a bound where messages grew huge."""
    return (
        2
        * float(np.finfo(messages.dtype).eps)
        * float(messages[(messages > _CAP) & (messages < FORBIDDEN / 2)].sum(dtype=np.float64))
    )


def _cap_tables(potentials: Potentials) -> Potentials:
    """Messages are differences, which huge energies would ruin. Lowering them keeps a bound valid."""
    gaps = [gap for gap in typical_gaps(potentials) if gap] or [1.0]
    cap = min(_CAP * max(gaps), MOST_IN_FLOAT64 * max(min(gaps), 1.0))
    if potentials.widest_table <= cap and not potentials.has_hard_factors:
        return potentials

    def lower(tables: Tensor) -> Tensor:
        tables = in_float64(tables)
        lowest = tables.amin((1, 2), keepdim=True)
        return torch.minimum(tables, torch.where(lowest < FORBIDDEN, lowest, 0) + cap)

    return potentials.with_tables(lower)
