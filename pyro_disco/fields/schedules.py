"""Temperature schedules."""

import numpy as np

from pyro_disco.fields.potentials import Potentials

# From the supplement to Decision Tree Fields, section 3.
START_TEMPERATURE = 20.0
END_TEMPERATURE = 0.05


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
        sample = group.index.flatten()[:: 1 + group.index.numel() // 4096].numpy()
        total += spreads[sample].mean() * group.variables.numel()
        num_ends += group.variables.numel()
    if total == 0:
        return 1.0, 1.0
    return total / num_ends, max(total / potentials.num_variables, total / num_ends)
