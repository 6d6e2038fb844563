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
    """The B + 1 temperatures start·αᵇ of Algorithms 1 and 2, with α = (end / start)^(1/B).

    >>> cooling(4.0, 1.0, 2)
    array([4., 2., 1.])
    """
    return np.geomspace(start, end, num_steps + 1) if num_steps else np.array([float(end)])


def burn_in(num_steps: int) -> np.ndarray:
    return cooling(START_TEMPERATURE, 1.0, num_steps)


def coupling_strengths(potentials: Potentials) -> tuple[float, float]:
    """The mean range of a factor's energies, and its sum over an average variable's factors."""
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
    for group, stack in zip(potentials.factors, potentials.stacks, strict=True):
        used, counts = np.unique(group.index.flatten()[::step].numpy(), return_counts=True)
        in_factors.append(_gaps(stack.dense(used).reshape(len(used), -1)).repeat(counts))
    in_unaries = _gaps(unary[:: 1 + len(unary) // _SAMPLE_SIZE])
    return _median_of_positive(in_unaries), _median_of_positive(np.concatenate(in_factors))


def _median_of_positive(gaps: np.ndarray) -> float:
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def _gaps(rows: np.ndarray) -> np.ndarray:
    """The lower median of each row's finite, positive excesses over its minimum; else 0."""
    excess = np.minimum(rows, FORBIDDEN) - np.minimum(rows.min(1, keepdims=True), FORBIDDEN)
    counts = (excess > 0) & (rows < FORBIDDEN)
    ordered = np.sort(np.where(counts, excess, np.inf), axis=1)
    return np.where(counts.any(1), ordered[np.arange(len(rows)), (counts.sum(1) - 1) // 2], 0)


def annealing(potentials: Potentials, num_sweeps: int) -> np.ndarray:
    """Cool mostly where typical factors freeze, after huge energies and before tiny unaries."""
    per_factor, per_variable = coupling_strengths(potentials)
    in_unary, in_factor = typical_gaps(potentials)
    gap = in_factor or in_unary or 1.0

    hot = 0.8 * gap * math.sqrt(per_variable / per_factor)
    hottest = max(0.5 * math.sqrt(per_factor * per_variable), hot)
    cold = 0.15 * gap
    coldest = min(0.15 * (in_unary or gap), cold)

    knots = np.log([hottest, hot, cold, coldest])
    shares = np.minimum(-np.diff(knots) * [0.03, np.inf, 0.05], [0.1, 0.7, 0.2]) + 1e-9
    times = np.linspace(0, shares.sum(), num_sweeps)
    return np.exp(np.interp(times, np.append(0, shares.cumsum()), knots))
