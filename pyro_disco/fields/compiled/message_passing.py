"""Sequential tree-reweighted message passing (Kolmogorov 2006), with labels in the SIMD lanes.

Each factor stores one message, which points at whichever of its ends is visited next.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.distances import DENSE, Distances, message_by_distance
from pyro_disco.fields.compiled.layout import Pairwise, weight_of
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import (
    FLOATS_PER_CACHE_LINE,
    Vector,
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
    unary, starts, neighbours, rows, tables, weights = graph
    settled = load(unary, v * len(width), width)
    ahead = full_like(settled, 0)
    for slot in range(starts[v], starts[v + 1]):
        if neighbours[slot] < v:
            line = rows[slot] * tables.shape[1] + labels[neighbours[slot]]
            settled = settled + weight_of(weights, slot) * load(tables, line * len(width), width)
        else:
            ahead = ahead + load(messages.values, messages.factors[slot] * len(width), width)
    labels[v] = first_true(settled + ahead == smallest(settled + ahead))
    store(scratch, 0, settled)
    return scratch[labels[v]]


@inlined
def _dense_message(
    tables: np.ndarray,
    row: int,
    next_row: int,
    weight: np.float32,
    source: Vector,
    scratch: np.ndarray,
    width: Width,
) -> Vector:
    num_labels = tables.shape[1]
    padded = len(width)
    store(scratch, 0, source)
    message = full_like(source, np.inf)
    for label in range(num_labels):
        line = load(tables, (row * num_labels + label) * padded, width)
        message = minimum(message, scratch[label] + weight * line)
        # Large tables outgrow the near caches.
        for part in range(padded // FLOATS_PER_CACHE_LINE):
            next_line = (next_row * num_labels + label) * padded
            prefetch(tables, next_line + part * FLOATS_PER_CACHE_LINE)
    return message


@inlined
def _send_messages(
    graph: Pairwise,
    messages: Messages,
    distances: Distances | None,
    v: np.uint32,
    forward: bool,
    ahead: np.ndarray,
    scratch: np.ndarray,
    width: Width,
) -> float:
    """Update v's messages to the variables ahead.

    Returns the constants taken out, which sum to the bound.
    """
    unary, starts, neighbours, rows, tables, weights = graph
    values, factors, _ = messages
    padded = len(width)
    belief = load(unary, v * padded, width)
    num_ahead = 0
    for slot in range(starts[v], starts[v + 1]):
        belief = belief + load(values, factors[slot] * padded, width)
        ahead[num_ahead] = slot
        num_ahead += (neighbours[slot] > v) == forward
    num_behind = starts[v + 1] - starts[v] - num_ahead
    fraction = np.float64(1) / max(num_ahead, num_behind, 1)  # of each chain through v
    share = belief * fraction
    bound = (1 - num_ahead * fraction) * smallest(belief)  # the chains that end here
    for place in range(num_ahead):
        slot = ahead[place]
        row = rows[slot] ^ 1
        weight = weight_of(weights, slot)
        source = share - load(values, factors[slot] * padded, width)
        if distances is not None and distances.reach[row] != DENSE:
            least = smallest(source)
            message = message_by_distance(distances, row, weight, source, least)
        else:
            next_row = rows[ahead[min(place + 1, num_ahead - 1)]] ^ 1
            message = _dense_message(tables, row, next_row, weight, source, scratch, width)
            least = smallest(message)
        store(values, factors[slot] * padded, message - least)
        bound += least
    return bound


@compiled
def pass_messages(
    graph: Pairwise,
    messages: Messages,
    distances: Distances | None,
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
                bound = _send_messages(
                    graph, messages, distances, v, forward, slots, scratch, width
                )
                total += energy if forward else bound
        totals[number] += total


@compiled
def extrapolate(
    values: np.ndarray,
    earlier: np.ndarray,
    first_factors: np.ndarray,
    momenta: np.ndarray,
    graphs: np.ndarray,
) -> None:
    """Push the messages on in the direction in which they moved since ``earlier``."""
    for number in graphs:
        momentum = momenta[number]
        messages = values[first_factors[number] : first_factors[number + 1]].reshape(-1)
        before = earlier[first_factors[number] : first_factors[number + 1]].reshape(-1)
        for place in range(len(messages)):
            present = messages[place]
            messages[place] = present + momentum * (present - before[place])
            before[place] = present
