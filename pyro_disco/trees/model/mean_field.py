"""Marginals by mean field, at a small share of the cost of sweeps.

It is close only where the unaries outweigh the pairs, so ``fit`` first tries it on held-out images.
"""

import numpy as np

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.potentials import Potentials
from pyro_disco.runtime.simd import aligned, padded_size, width_of
from pyro_disco.runtime.threads import stop_if_cancelled
from pyro_disco.trees.compiled.mean_field import add_expected_energies, move_beliefs

_RATES = (1.0, 0.7, 0.7, 0.7, 0.7, 1.0)  # neighbours that all move at once would oscillate


def mean_field(potentials: Potentials) -> np.ndarray:
    """(variable, label), for one graph of pairs."""
    num_labels = potentials.max_labels
    width = width_of(padded_size(num_labels))
    unary = aligned((potentials.unary.shape[1], len(width)), FORBIDDEN)
    unary[:, :num_labels] = np.minimum(potentials.unary[0].numpy(), FORBIDDEN)
    groups = [
        (group.variables.numpy(), group.index[0].numpy(), _lines(group.energies.numpy()))
        for group in potentials.factors
    ]
    beliefs = aligned(unary.shape, 0)
    move_beliefs(unary, 1.0, width, beliefs)
    energies = aligned(unary.shape, 0)
    for rate in _RATES:
        stop_if_cancelled()
        energies[:] = unary
        for group in groups:
            add_expected_energies(*group, beliefs, width, energies)
        move_beliefs(energies, rate, width, beliefs)
    return beliefs[:, :num_labels]


def _lines(tables: np.ndarray) -> np.ndarray:
    num_leaves, num_labels, _ = tables.shape
    lines = aligned((num_leaves, num_labels, 2, padded_size(num_labels)), 0)
    lines[:, :, 0, :num_labels] = tables.swapaxes(1, 2)
    lines[:, :, 1, :num_labels] = tables
    return lines
