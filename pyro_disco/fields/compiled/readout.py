"""Read energies and label counts off the chains."""

import numpy as np

from pyro_disco.runtime.jit import compiled


@compiled
def sum_unaries(unary: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(chain, graph), of ``unary`` (graph, variable, label) at ``labels``."""
    totals = np.empty(labels.shape[:2])
    for chain in range(labels.shape[0]):
        for graph in range(labels.shape[1]):
            total = 0.0
            for v in range(labels.shape[2]):
                total += unary[graph, v, labels[chain, graph, v]]
            totals[chain, graph] = total
    return totals


@compiled
def add_factor_energies(
    variables: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray | None,
    tables: np.ndarray,
    sizes: np.ndarray,
    labels: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add one group's energies at ``labels`` (chain, graph, variable) to ``totals``.

    The tables are flattened. Only pair factors may have weights.
    """
    for chain in range(labels.shape[0]):
        for graph in range(labels.shape[1]):
            state = labels[chain, graph]
            table_of = index[graph % len(index)]
            total = 0.0
            if len(sizes) == 2:
                for factor in range(len(variables)):
                    entry = state[variables[factor, 0]] * sizes[1] + state[variables[factor, 1]]
                    energy = tables[table_of[factor], np.uint64(entry)]
                    if weights is not None:
                        energy *= weights[graph % len(weights), factor]
                    total += energy
            else:
                for factor in range(len(variables)):
                    entry = 0
                    for position in range(len(sizes)):
                        entry = entry * sizes[position] + state[variables[factor, position]]
                    total += tables[table_of[factor], entry]
            totals[chain, graph] += total


@compiled
def tally(labels: np.ndarray, num_chains: int, counts: np.ndarray, variables: np.ndarray) -> None:
    """Add the labels (group, variable, lane) of ``variables`` to ``counts`` (variable, label)."""
    num_groups, _, num_lanes = labels.shape
    for group in range(num_groups):
        lanes_in_use = min(num_lanes, num_chains - group * num_lanes)
        if num_lanes == 1:
            for v in variables:
                counts[v, labels[group, v, 0]] += 1
            continue
        for v in variables:  # only binary chains share lanes
            ones = 0
            for lane in range(lanes_in_use):
                ones += labels[group, v, lane]
            counts[v, 0] += lanes_in_use - ones
            counts[v, 1] += ones
