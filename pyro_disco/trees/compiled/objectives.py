"""The passes over the data that the weights' objectives need."""

import math

import numpy as np

from pyro_disco.fields.compiled import compiled
from pyro_disco.fields.compiled.simd import Width, full, load, store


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


@compiled
def pseudolikelihood_pass(
    energies: np.ndarray,
    num_labels: int,
    width: Width,
    lines: np.ndarray,
    truths: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """Σᵢ −ln p(yᵢ | y₋ᵢ), where term i sums its lines of ``energies`` (line, padded label). Adds the gradient."""
    padded = energies.shape[1]
    conditional, loss = np.zeros(padded, np.float32), 0.0
    for term in range(len(lines)):
        for first_label in range(0, padded, len(width)):
            total = full(0, width)
            for place in range(lines.shape[1]):
                total = total + load(energies, lines[term, place] * padded + first_label, width)
            store(conditional, first_label, total)
        lowest, normaliser = conditional[0], np.float32(0)
        for label in range(num_labels):
            lowest = min(lowest, conditional[label])
        loss += conditional[truths[term]] - lowest
        for label in range(num_labels):
            conditional[label] = math.exp(lowest - conditional[label])
            normaliser += conditional[label]
        loss += math.log(normaliser)
        for label in range(num_labels):
            conditional[label] = np.float32(label == truths[term]) - conditional[label] / normaliser
        for first_label in range(0, padded, len(width)):
            residual = load(conditional, first_label, width)
            for place in range(lines.shape[1]):
                position = lines[term, place] * padded + first_label
                store(gradient, position, load(gradient, position, width) + residual)
    return loss


@compiled
def add_contrast(
    members: np.ndarray,
    leaves: np.ndarray,
    truth: np.ndarray,
    draws: np.ndarray,
    num_labels: int,
    contrast: np.ndarray,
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
                true_entry, drawn_entry = (
                    true_entry * num_labels + truth[v],
                    drawn_entry * num_labels + draw[v],
                )
                known &= truth[v] >= 0
            if known and true_entry != drawn_entry:
                contrast[leaves[factor], true_entry] += share
                contrast[leaves[factor], drawn_entry] -= share
