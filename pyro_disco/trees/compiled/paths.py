"""Sums over the relatives of each node. Tables are (node, entry), and are changed in place."""

import numpy as np

from pyro_disco.runtime.jit import compiled


@compiled
def add_ancestors(left_children: np.ndarray, tables: np.ndarray) -> None:
    """Turn each node's table into the sum over its path from the root."""
    for node, left in enumerate(left_children):
        if left:
            for entry in range(tables.shape[1]):
                tables[left, entry] += tables[node, entry]
                tables[left + 1, entry] += tables[node, entry]


@compiled
def add_descendants(left_children: np.ndarray, tables: np.ndarray) -> None:
    """The transpose of :func:`add_ancestors`: each node's table becomes its subtree's sum."""
    for node in range(len(left_children) - 1, -1, -1):
        left = left_children[node]
        if left:
            for entry in range(tables.shape[1]):
                tables[node, entry] += tables[left, entry] + tables[left + 1, entry]


@compiled
def newton_steps(
    left_children: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray, precision: float
) -> np.ndarray:
    """A Newton step for each node that starts from its parent's, so that a small leaf stays near
    its parent.
    """
    steps = np.zeros_like(slopes)
    for node, left in enumerate(left_children):
        for entry in range(slopes.shape[1]):
            remaining = slopes[node, entry] + curvatures[node, entry] * steps[node, entry]
            steps[node, entry] -= remaining / (curvatures[node, entry] + precision)
            if left:
                steps[left, entry] = steps[left + 1, entry] = steps[node, entry]
    return steps
