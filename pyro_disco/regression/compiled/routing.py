"""Send rows down trees."""

import numpy as np

from pyro_disco.runtime.jit import compiled

LEAF = -1


@compiled
def sum_leaves(
    rows: np.ndarray,
    roots: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    children: np.ndarray,
) -> np.ndarray:
    """For each row. A node's value is its threshold or, where its column is LEAF, its result."""
    totals = np.zeros(len(rows))
    for root in roots:
        for row in range(len(rows)):
            node = root
            while columns[node] != LEAF:
                goes_right = rows[row, columns[node]] > values[node]
                node = children[node, int(goes_right)]
            totals[row] += values[node]
    return totals
