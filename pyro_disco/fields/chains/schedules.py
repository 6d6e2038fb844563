"""Temperature schedules."""

import math

import numpy as np

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.potentials import Potentials

# From the supplement to Decision Tree Fields, section 3.
START_TEMPERATURE = 20.0
END_TEMPERATURE = 0.05

_SAMPLE_SIZE = 4096


def cooling(start: float, end: float, num_steps: int) -> np.ndarray:
    """The B + 1 temperatures start·αᵇ of Algorithms 1 and 2, with α = (end / start)^(1/B) and B steps.

    >>> cooling(4.0, 1.0, 2)
    array([4., 2., 1.])
    """
    return np.geomspace(start, end, num_steps + 1) if num_steps else np.array([float(end)])


def burn_in(num_steps: int) -> np.ndarray:
    return cooling(START_TEMPERATURE, 1.0, num_steps)


def coupling_strengths(potentials: Potentials) -> tuple[float, float]:
    """The mean range of a factor's energies, and its sum over the factors of an average variable."""
    total = num_ends = 0.0
    for group, spreads in zip(potentials.factors, potentials.table_spreads, strict=True):
        sample = group.index.flatten()[:: 1 + group.index.numel() // _SAMPLE_SIZE].numpy()
        total += spreads[sample].mean() * group.variables.numel()
        num_ends += group.variables.numel()
    if total == 0:
        return 1.0, 1.0
    return total / num_ends, max(total / potentials.num_variables, total / num_ends)


def typical_gaps(potentials: Potentials) -> tuple[float, float]:
    """A typical excess over the least energy in a unary, and in a factor; 0 if there is none.

    They are medians, so that huge energies that stand in for infinities do not count.
    """
    unary = potentials.unary_array.reshape(-1, potentials.max_labels)
    step = 1 + sum(group.index.numel() for group in potentials.factors) // _SAMPLE_SIZE
    in_factors = [np.empty(0)]
    for group, tables in zip(potentials.factors, potentials.table_arrays, strict=True):
        used, counts = np.unique(group.index.flatten()[::step].numpy(), return_counts=True)
        in_factors.append(_gaps(tables[used].reshape(len(used), -1)).repeat(counts))
    gaps = _gaps(unary[:: 1 + len(unary) // _SAMPLE_SIZE]), np.concatenate(in_factors)
    in_unary, in_factor = (float(np.median(part[part > 0])) if part.any() else 0.0 for part in gaps)
    return in_unary, in_factor


def _gaps(rows: np.ndarray) -> np.ndarray:
    """The lower median of each row's finite, positive excesses over its minimum; 0 if there is none."""
    excess = np.minimum(rows, FORBIDDEN) - np.minimum(rows.min(1, keepdims=True), FORBIDDEN)
    counts = (excess > 0) & (rows < FORBIDDEN)
    ordered = np.sort(np.where(counts, excess, np.inf), axis=1)
    return np.where(counts.any(1), ordered[np.arange(len(rows)), (counts.sum(1) - 1) // 2], 0)


def annealing(potentials: Potentials, num_sweeps: int) -> np.ndarray:
    """Cool mostly where typical factors freeze, after passing any huge energies and before any tiny unaries."""
    (per_factor, per_variable), (in_unary, in_factor) = (
        coupling_strengths(potentials),
        typical_gaps(potentials),
    )
    gap, hottest = in_factor or in_unary or 1.0, 0.5 * math.sqrt(per_factor * per_variable)
    hot, cold = 0.8 * gap * math.sqrt(per_variable / per_factor), 0.15 * gap
    knots = np.log([max(hottest, hot), hot, cold, min(0.15 * (in_unary or gap), cold)])
    shares = np.minimum(-np.diff(knots) * [0.03, np.inf, 0.05], [0.1, 0.7, 0.2]) + 1e-9
    return np.exp(
        np.interp(np.linspace(0, shares.sum(), num_sweeps), np.append(0, shares.cumsum()), knots)
    )
