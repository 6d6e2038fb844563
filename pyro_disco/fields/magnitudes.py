"""Keep small differences of energy alive beside huge energies, or say that they are lost."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN, Factors
from pyro_disco.fields.tables import WeightedTables
from pyro_disco.runtime.precision import in_float64

# Sums of energies up to these sizes resolve differences of about 10⁻⁴.
MOST_IN_FLOAT32 = 1e3
MOST_IN_FLOAT64 = 1e11


def lost_precision(size: float) -> ValueError:
    return ValueError(
        f"Huge energies conflict: labellings pay {size:.3g}, beside which the small energies are "
        "lost to rounding. Use +inf to forbid labels and clamp() to force them, or keep "
        f"penalties below {MOST_IN_FLOAT64:.0e}."
    )


def lowered(energies: Tensor, num_axes: int) -> tuple[Tensor, Tensor]:
    """Shift each block of the last axes to a minimum of 0. Also return the minima."""
    lowest = energies.detach().flatten(-num_axes).amin(-1)
    lowest = lowest.masked_fill(lowest >= FORBIDDEN, 0)
    shifted = energies - lowest.reshape(lowest.shape + (1,) * num_axes)
    return shifted.masked_fill(energies >= FORBIDDEN, torch.inf), lowest


def lowered_graph(unary: Tensor, factors: Sequence[Factors]) -> tuple[Tensor, tuple[Factors, ...]]:
    """The same distribution in float64, with every unary and table shifted to a minimum of 0."""
    groups = []
    for group in factors:
        groups.append(Factors.trusted(group.variables, _lowered_tables(group), group.index))
    unary, _ = lowered(in_float64(unary), 1)
    return unary, tuple(groups)


def _lowered_tables(group: Factors) -> Tensor | WeightedTables:
    if not isinstance(group.tables, WeightedTables):
        return lowered(in_float64(group.tables.dense()), group.arity)[0]
    positive = group.tables.without_signs()
    base, _ = lowered(in_float64(positive.base), group.arity)
    return WeightedTables(base, positive.choice, in_float64(positive.weights))


def finite_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest finite energy of each row; 0 where it has none."""
    highest = rows.max(-1, initial=-np.inf)
    if highest.max(initial=0) < FORBIDDEN:
        return rows.min(-1), highest
    highest = rows.max(-1, where=rows < FORBIDDEN, initial=-np.inf)
    has_any = highest > -np.inf
    lowest = rows.min(-1)
    return np.where(has_any, lowest, 0), np.where(has_any, highest, 0)
