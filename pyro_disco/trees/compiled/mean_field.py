"""The two halves of a mean-field update. Beliefs and energies are (variable, lane)."""

import numpy as np

from pyro_disco.runtime.elementary import exp_of_negative
from pyro_disco.runtime.jit import compiled
from pyro_disco.runtime.simd import Width, load, smallest, store, sum_of


@compiled
def add_expected_energies(
    members: np.ndarray,
    leaves: np.ndarray,
    lines: np.ndarray,
    beliefs: np.ndarray,
    width: Width,
    energies: np.ndarray,
) -> None:
    """Give each member of each pair the energies that it expects, by the other's belief.

    ``lines`` is (leaf, the other's label, member, lane).
    """
    padded = len(width)
    num_labels = lines.shape[1]
    for factor in range(len(members)):
        first = np.uint32(members[factor, 0])
        second = np.uint32(members[factor, 1])
        of_first = load(energies, first * padded, width)
        of_second = load(energies, second * padded, width)
        for label in range(num_labels):
            position = 2 * (leaves[factor] * num_labels + label) * padded
            of_first = of_first + beliefs[second, label] * load(lines, position, width)
            of_second = of_second + beliefs[first, label] * load(lines, position + padded, width)
        store(energies, first * padded, of_first)
        store(energies, second * padded, of_second)


@compiled
def move_beliefs(energies: np.ndarray, rate: float, width: Width, beliefs: np.ndarray) -> None:
    """Part of the way to the softmax of the negated energies."""
    for variable in range(len(beliefs)):
        position = variable * len(width)
        energy = load(energies, position, width)
        odds = exp_of_negative(energy - smallest(energy))
        kept = (1 - rate) * load(beliefs, position, width)
        store(beliefs, position, kept + odds * (rate / sum_of(odds)))
