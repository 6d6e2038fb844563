"""Sort pair factors into each variable's slots.

The passes touch only the variables from ``first`` to ``last``.
"""

import numpy as np

from pyro_disco.fields.compiled.layout import Pairwise, set_weight
from pyro_disco.runtime.jit import compiled


@compiled
def fill_unary(
    source: np.ndarray, forbidden: float, unary: np.ndarray, first: int, last: int
) -> None:
    """Shift each row to a minimum of 0 while in float64, so that an offset costs no precision."""
    for v in range(np.uint64(first), np.uint64(last)):
        lowest = forbidden
        for label in range(source.shape[1]):
            lowest = min(lowest, source[v, label])
        for label in range(source.shape[1]):
            energy = source[v, label]
            unary[v, label] = min(energy - lowest, forbidden) if energy < forbidden else np.inf


@compiled
def count_slots(
    pairs: np.ndarray, fixed: np.ndarray, degrees: np.ndarray, first: int, last: int
) -> None:
    """Count the factors that join two free variables.

    ``fixed`` is (graph, variable), and −1 where free.
    """
    size = fixed.shape[1]
    for graph in range(first // size, (last + size - 1) // size):
        known = fixed[graph]
        for factor in range(len(pairs)):
            if known[pairs[factor, 0]] < 0 and known[pairs[factor, 1]] < 0:
                for side in range(2):
                    v = graph * size + pairs[factor, side]
                    if first <= v < last:
                        degrees[np.uint64(v)] += 1


@compiled
def fill_slots(
    pairs: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray | None,
    first_table: int,
    first_factor: int,
    fixed: np.ndarray,
    packed: Pairwise,
    next_slot: np.ndarray,
    factor_of_slot: np.ndarray | None,
    first: int,
    last: int,
) -> None:
    """Give slots to the factors of free variables. Those with a fixed end join the unaries."""
    unary, _, neighbours, rows, tables, slot_weights = packed
    size = fixed.shape[1]
    for graph in range(first // size, (last + size - 1) // size):
        known = fixed[graph]
        table_of = index[graph % len(index)]
        for factor in range(len(pairs)):
            weight = 1.0
            if weights is not None:
                weight = weights[graph % len(weights), factor]
            for side in range(2):
                variable = pairs[factor, side]
                other = pairs[factor, 1 - side]
                v = np.uint64(graph * size + variable)
                if not first <= np.int64(v) < last or known[variable] >= 0:
                    continue
                row = 2 * (first_table + table_of[factor]) + side
                if known[other] >= 0:
                    for label in range(tables.shape[1]):
                        unary[v, label] += weight * tables[row, known[other], label]
                    continue
                slot = next_slot[v]
                neighbours[slot] = graph * size + other
                rows[slot] = row
                set_weight(slot_weights, slot, weight)
                next_slot[v] = slot + 1
                if factor_of_slot is not None:
                    factor_of_slot[slot] = first_factor + graph * len(pairs) + factor


@compiled
def colour_greedily(starts: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Give each variable in turn the least colour that no earlier neighbour has."""
    colours = np.zeros(len(starts) - 1, np.int64)
    taken_at = np.full(len(starts), -1)
    for v in range(len(colours)):
        for neighbour in neighbours[starts[v] : starts[v + 1]]:
            if neighbour < v:
                taken_at[colours[neighbour]] = v
        while taken_at[colours[v]] == v:
            colours[v] += 1
    return colours
