"""The flat arrays that the compiled loops read.

A batch of graphs is laid out as one disconnected graph.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.runtime.jit import inlined


class Pairwise(NamedTuple):
    """Unaries and pair factors. Each pair factor fills one *slot* of each of its two variables."""

    unary: np.ndarray  # (variable, padded label) float32, or float64 where energies are huge
    starts: np.ndarray  # variable v owns slots starts[v] to starts[v + 1]
    neighbours: np.ndarray  # (slot,) the factor's other variable
    rows: np.ndarray  # (slot,) its table, turned towards the slot's owner
    tables: np.ndarray  # (row, neighbour's label, own padded label) of the same type
    weights: np.ndarray | None  # (slot,) by which its table is multiplied


@inlined
def weight_of(weights: np.ndarray | None, slot: int) -> np.float32:
    """Without weights, the compiler removes the multiplication by this."""
    if weights is None:
        return np.float32(1)
    return weights[slot]


@inlined
def set_weight(weights: np.ndarray | None, slot: int, weight: float) -> None:
    if weights is not None:
        weights[slot] = weight


class Ising(NamedTuple):
    """A graph of two labels.

    Raising y[v] from 0 to 1 costs bias[v] + Σ couplings[slot]·y[neighbours[slot]].
    """

    bias: np.ndarray
    starts: np.ndarray
    neighbours: np.ndarray
    couplings: np.ndarray


class HigherOrder(NamedTuple):
    """Factors of three or more variables.

    An energy is values[bases[f] + Σⱼ strides[f, j]·y[members[f, j]]].
    """

    starts: np.ndarray  # variable v is in the factors incident[starts[v]:starts[v + 1]]
    incident: np.ndarray
    members: np.ndarray  # (factor, position); short factors are padded with a stride of 0
    strides: np.ndarray
    bases: np.ndarray
    values: np.ndarray
    num_labels: np.ndarray  # (variable,)


class Blocks(NamedTuple):
    """Runs of free variables, each within one graph of the batch. A thread sweeps a whole block."""

    free: np.ndarray  # the variables that can take more than one label
    starts: np.ndarray  # block b is free[starts[b]:starts[b + 1]]
    graphs: np.ndarray  # (block,) its place in the batch
