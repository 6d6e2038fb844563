"""The passes over the data that the weights' objectives need."""

import math

import numpy as np

from pyro_disco.fields.compiled import compiled, inlined
from pyro_disco.fields.compiled.elementary import exp_of_negative
from pyro_disco.fields.compiled.simd import (
    Width,
    full,
    lane_numbers,
    load,
    minimum,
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
    """For each member with a term, note the *line* of the factor's table that the other members' labels pick."""
    arity = members.shape[1]
    for factor in range(len(members)):
        for own in range(arity):
            term, line = term_of_variable[members[factor, own]], np.int64(leaves[factor])
            for other in range(arity):
                label = labels[members[factor, other]]
                if label < 0:
                    term = -1
                elif other != own:
                    line = line * num_labels + label
            if term >= 0:
                lines[term, num_filled[term]] = first_lines[own] + line
                num_filled[term] += 1


@inlined
def _energies_to_slopes(values: np.ndarray, start: int, padded: int, truth: int, width: Width) -> float:
    """Replace the energies at ``start`` by the slopes of −ln p(truth), which is returned. Padding must be huge."""
    least = full(np.inf, width)
    for chunk in range(padded // len(width)):
        least = minimum(least, load(values, start + chunk * len(width), width))
    lowest, true_energy, total = smallest(least), values[np.uint64(start + truth)], full(0, width)
    for chunk in range(padded // len(width)):
        odds = exp_of_negative(load(values, start + chunk * len(width), width) - lowest)
        store(values, start + chunk * len(width), odds)
        total = total + odds
    normaliser = sum_of(total)
    for chunk in range(padded // len(width)):
        is_truth = where(to_float(lane_numbers(width)) == truth - chunk * len(width), 1, 0)
        store(
            values, start + chunk * len(width), is_truth - load(values, start + chunk * len(width), width) / normaliser
        )
    return true_energy - lowest + math.log(normaliser)


@compiled
def softmax_slopes(
    energies: np.ndarray,
    truths: np.ndarray,
    width: Width,
    slopes: np.ndarray,
    curvatures: np.ndarray,
    sizes: np.ndarray,
) -> float:
    """The mean of −ln p(truth) over rows of ``energies``. Notes each row's slopes, curvature and squared slope."""
    padded, flat, loss = energies.shape[1], slopes.reshape(-1), 0.0
    for row in range(len(truths)):
        start, truth = row * padded, truths[row]
        for chunk in range(padded // len(width)):
            store(flat, start + chunk * len(width), load(energies, start + chunk * len(width), width))
        loss += _energies_to_slopes(flat, start, padded, truth, width)
        squares = full(0, width)
        for chunk in range(padded // len(width)):
            slope = load(flat, start + chunk * len(width), width)
            squares = squares + slope * slope
        sizes[row] = sum_of(squares)
        curvatures[row] = max(2 * slopes[row, truth] - sizes[row], 0)  # 1 − Σp²
    return loss / max(len(truths), 1)


@compiled
def sum_by_leaf(
    leaves: np.ndarray, slopes: np.ndarray, width: Width, slope_sums: np.ndarray, curvature_sums: np.ndarray
) -> None:
    padded = slopes.shape[1]
    for row in range(len(slopes)):
        for chunk in range(padded // len(width)):
            slope, position = (
                load(slopes, row * padded + chunk * len(width), width),
                leaves[row] * padded + chunk * len(width),
            )
            size = where(slope < 0, 0 - slope, slope)  # p, or 1 − p at the truth
            store(slope_sums, position, load(slope_sums, position, width) + slope)
            store(curvature_sums, position, load(curvature_sums, position, width) + size * (1 - size))


@compiled
def add_leaf_tables(leaves: np.ndarray, tables: np.ndarray, energies: np.ndarray) -> None:
    for row in range(len(leaves)):
        for label in range(tables.shape[1]):
            energies[row, label] += tables[leaves[row], label]


@compiled
def add_unary_factors(members: np.ndarray, leaves: np.ndarray, tables: np.ndarray, unary: np.ndarray) -> None:
    for factor in range(len(leaves)):
        for label in range(tables.shape[1]):
            unary[members[factor, 0], label] += tables[leaves[factor], label]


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
    """Σᵢ −ln p(yᵢ | y₋ᵢ), where term i sums trust·base[i] and its lines of ``energies`` (line, padded label).

    Adds the gradient for ``energies``, and returns the sum with its slope in ``trust``. The last line holds
    only the padding.
    """
    padded = energies.shape[1]
    slopes, loss, trust_slope = np.empty(padded, np.float32), 0.0, 0.0
    for term in range(len(lines)):
        for chunk in range(padded // len(width)):
            first = chunk * len(width)
            total = load(energies, energies.size - padded + first, width) + trust * load(
                base, term * padded + first, width
            )
            for place in range(lines.shape[1]):
                total = total + load(energies, lines[term, place] * padded + first, width)
            store(slopes, first, total)
        loss += _energies_to_slopes(slopes, 0, padded, truths[term], width)
        for chunk in range(padded // len(width)):
            first = chunk * len(width)
            slope = load(slopes, first, width)
            trust_slope += sum_of(slope * load(base, term * padded + first, width))
            for place in range(lines.shape[1]):
                position = lines[term, place] * padded + first
                store(gradient, position, load(gradient, position, width) + slope)
    return loss, trust_slope


@compiled
def add_contrast(
    members: np.ndarray, leaves: np.ndarray, truth: np.ndarray, draws: np.ndarray, num_labels: int, contrast: np.ndarray
) -> None:
    """Add to ``contrast`` (node, entry) how much more often the truth uses each entry than the draws do.

    Factors with an unknown label are left out of both counts.
    """
    share = np.float32(1 / len(draws))
    for draw in draws:
        for factor in range(len(members)):
            true_entry, drawn_entry, known = 0, 0, True
            for position in range(members.shape[1]):
                v = members[factor, position]
                true_entry, drawn_entry = (true_entry * num_labels + truth[v], drawn_entry * num_labels + draw[v])
                known &= truth[v] >= 0
            if known and true_entry != drawn_entry:
                contrast[leaves[factor], true_entry] += share
                contrast[leaves[factor], drawn_entry] -= share
