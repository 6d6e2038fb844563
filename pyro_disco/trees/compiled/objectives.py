"""The passes over the data that the weights' objectives need."""

import math

import numpy as np

from pyro_disco.runtime.elementary import exp_of_negative
from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import (
    Vector,
    Width,
    lane_numbers,
    load,
    smallest,
    store,
    sum_of,
    to_float,
    where,
)


@compiled
def fill_lines(
    members: np.ndarray,
    leaves: np.ndarray,
    labels: np.ndarray,
    num_labels: int,
    first_lines: np.ndarray,
    term_of_variable: np.ndarray,
    lines: np.ndarray,
    num_filled: np.ndarray,
) -> None:
    """For each member with a term, note the *line* of the factor's table that the other members'
    labels pick.
    """
    arity = members.shape[1]
    for factor in range(len(members)):
        for member in range(arity):
            term = term_of_variable[members[factor, member]]
            line = np.int64(leaves[factor])
            for other in range(arity):
                label = labels[members[factor, other]]
                if label < 0:
                    term = -1
                elif other != member:
                    line = line * num_labels + label
            if term >= 0:
                lines[term, num_filled[term]] = first_lines[member] + line
                num_filled[term] += 1


@inlined
def _log_loss(energies: Vector, truth: int, width: Width) -> tuple[float, Vector]:
    """−ln p(truth), and its slopes in the energies. The padded lanes must hold huge energies."""
    shifted = energies - smallest(energies)
    is_truth = to_float(lane_numbers(width)) == truth
    odds = exp_of_negative(shifted)
    total = sum_of(odds)
    return sum_of(where(is_truth, shifted, 0)) + math.log(total), where(
        is_truth, 1, 0
    ) - odds / total


@compiled
def softmax_slopes(
    energies: np.ndarray,
    truths: np.ndarray,
    width: Width,
    slopes: np.ndarray,
    curvatures: np.ndarray,
    sizes: np.ndarray,
) -> float:
    """The mean of −ln p(truth) over rows of ``energies``.

    Notes each row's slopes, curvature and squared slope.
    """
    total = 0.0
    for row in range(len(truths)):
        loss, slope = _log_loss(load(energies, row * len(width), width), truths[row], width)
        store(slopes, row * len(width), slope)
        total += loss
        sizes[row] = sum_of(slope * slope)
        curvatures[row] = sum_of(_curvature(slope))
    return total / max(len(truths), 1)


@inlined
def _curvature(slope: Vector) -> Vector:
    size = where(slope < 0, 0 - slope, slope)  # p, or 1 − p at the truth
    return size * (1 - size)


@compiled
def sum_by_leaf(
    leaves: np.ndarray,
    slopes: np.ndarray,
    width: Width,
    slope_sums: np.ndarray,
    curvature_sums: np.ndarray,
) -> None:
    for row in range(len(slopes)):
        slope = load(slopes, row * len(width), width)
        position = leaves[row] * len(width)
        store(slope_sums, position, load(slope_sums, position, width) + slope)
        store(curvature_sums, position, load(curvature_sums, position, width) + _curvature(slope))


@compiled
def pseudolikelihood_pass(
    energies: np.ndarray,
    lines: np.ndarray,
    base: np.ndarray,
    trust: float,
    truths: np.ndarray,
    width: Width,
    gradient: np.ndarray,
) -> tuple[float, float]:
    """Σᵢ −ln p(yᵢ | y₋ᵢ), where term i sums trust·base[i] and its lines of ``energies`` (line,
    padded label).

    Adds the gradient for ``energies``, and returns the sum with its slope in ``trust``. The last
    line holds only the padding.
    """
    padded = len(width)
    loss = 0.0
    trust_slope = 0.0
    padding = load(energies, energies.size - padded, width)
    for term in range(len(lines)):
        own_base = load(base, term * padded, width)
        total = padding + trust * own_base
        for place in range(lines.shape[1]):
            total = total + load(energies, lines[term, place] * padded, width)
        own_loss, slope = _log_loss(total, truths[term], width)
        loss += own_loss
        trust_slope += sum_of(slope * own_base)
        for place in range(lines.shape[1]):
            store(
                gradient,
                lines[term, place] * padded,
                load(gradient, lines[term, place] * padded, width) + slope,
            )
    return loss, trust_slope


@compiled
def add_contrast(
    members: np.ndarray,
    leaves: np.ndarray,
    truth: np.ndarray,
    draws: np.ndarray,
    num_labels: int,
    contrast: np.ndarray,
) -> None:
    """Add to ``contrast`` (node, entry) how much more often the truth uses each entry than the
    draws do.

    Factors with an unknown label are left out of both counts.
    """
    share = np.float32(1 / len(draws))
    for draw in draws:
        for factor in range(len(members)):
            true_entry = 0
            drawn_entry = 0
            known = True
            for position in range(members.shape[1]):
                v = members[factor, position]
                true_entry = true_entry * num_labels + truth[v]
                drawn_entry = drawn_entry * num_labels + draw[v]
                known &= truth[v] >= 0
            if known and true_entry != drawn_entry:
                contrast[leaves[factor], true_entry] += share
                contrast[leaves[factor], drawn_entry] -= share
