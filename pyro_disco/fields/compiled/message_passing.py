"""Sequential tree-reweighted message passing (Kolmogorov 2006), with labels in the SIMD lanes.

Each factor stores one message, which points at whichever of its ends is visited next.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.layout import Pairwise
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import (
    FLOATS_PER_CACHE_LINE,
    Width,
    first_true,
    full_like,
    load,
    minimum,
    prefetch,
    smallest,
    store,
)


class Messages(NamedTuple):
    values: np.ndarray  # (factor, padded label)
    factors: np.ndarray  # (slot,)
    max_degree: int


@inlined
def _choose_label(
    graph: Pairwise,
    messages: Messages,
    v: np.uint32,
    labels: np.ndarray,
    scratch: np.ndarray,
    width: Width,
) -> float:
    """Label v given the earlier labels and the later messages.

    Returns the energy that this settles.
    """
    unary, starts, neighbours, rows, tables = graph
    settled = load(unary, v * len(width), width)
    ahead = full_like(settled, 0)
    for slot in range(starts[v], starts[v + 1]):
        if neighbours[slot] < v:
            line = rows[slot] * tables.shape[1] + labels[neighbours[slot]]
            settled = settled + load(tables, line * len(width), width)
        else:
            ahead = ahead + load(messages.values, messages.factors[slot] * len(width), width)
    labels[v] = first_true(settled + ahead == smallest(settled + ahead))
    store(scratch, 0, settled)
    return scratch[labels[v]]


@inlined
def _send_messages(
    graph: Pairwise,
    messages: Messages,
    v: np.uint32,
    forward: bool,
    ahead: np.ndarray,
    source: np.ndarray,
    width: Width,
) -> float:
    """Update v's messages to the variables ahead.

    Returns the constants taken out, which sum to the bound.
    """
    unary, starts, neighbours, rows, tables = graph
    values, factors, _ = messages
    num_labels = tables.shape[1]
    padded = len(width)
    belief = load(unary, v * padded, width)
    num_ahead = 0
    for slot in range(starts[v], starts[v + 1]):
        belief = belief + load(values, factors[slot] * padded, width)
        ahead[num_ahead] = slot
        num_ahead += (neighbours[slot] > v) == forward
    bound = np.float64(smallest(belief))
    num_behind = starts[v + 1] - starts[v] - num_ahead
    share = (belief - bound) / max(num_ahead, num_behind, 1)  # of each chain through v
    for place in range(num_ahead):
        slot = ahead[place]
        next_slot = ahead[min(place + 1, num_ahead - 1)]
        table = (rows[slot] ^ 1) * num_labels
        next_table = (rows[next_slot] ^ 1) * num_labels
        store(source, 0, share - load(values, factors[slot] * padded, width))
        message = full_like(share, np.inf)
        for label in range(num_labels):
            through_label = source[label] + load(tables, (table + label) * padded, width)
            message = minimum(message, through_label)
            # Large tables outgrow the near caches.
            for line in range(padded // FLOATS_PER_CACHE_LINE):
                prefetch(tables, (next_table + label) * padded + line * FLOATS_PER_CACHE_LINE)
        store(values, factors[slot] * padded, message - smallest(message))
        bound += smallest(message)
    return bound


@compiled
def pass_messages(
    graph: Pairwise,
    messages: Messages,
    width: Width,
    is_free: np.ndarray,
    labels: np.ndarray,
    totals: np.ndarray,
    places: np.ndarray,
    forward: bool,
    graphs: np.ndarray,
) -> None:
    """Visit ``places`` in each of ``graphs``.

    ``totals`` gains the labels' energy forwards, and the bound backwards.
    """
    size = is_free.shape[1]
    scratch = np.empty(len(width), graph.unary.dtype)
    slots = np.empty(messages.max_degree + 1, np.uint32)
    for number in graphs:
        total = 0.0
        for place in places:
            if is_free[number, place]:
                v = np.uint32(number * size + place)
                energy = 0.0
                if forward:
                    energy = _choose_label(graph, messages, v, labels, scratch, width)
                bound = _send_messages(graph, messages, v, forward, slots, scratch, width)
                total += energy if forward else bound
        totals[number] += total
