"""Turn draws into points among which to look for modes."""

import numpy as np

from pyro_disco.mcmc.label_statistics import IndicatorStatistics

_MOST_ENTRIES = 2**22
_STUCK = 1.5  # an R-hat that chance does not give


def label_points(labels: np.ndarray, statistics: IndicatorStatistics) -> np.ndarray:
    """As many indicators of labels (draw, variable) as fit: the stuck, then the liveliest.

    Choosing by slight differences between chains would make modes out of noise.
    """
    variables = statistics.variables
    variances = np.round(statistics.means * (1 - statistics.means), 9)
    # A column's own history breaks ties, so that the names of the labels decide nothing.
    order = np.lexsort((statistics.ess, variables, -variances))
    is_mixing = statistics.r_hat[order] < _STUCK
    order = order[np.argsort(is_mixing, kind="stable")]
    chosen = order[: max(_MOST_ENTRIES // len(labels), 256)]
    chosen = chosen[np.argsort(variables[chosen], kind="stable")]
    return (labels.take(variables[chosen], 1) == statistics.labels[chosen]).astype(np.float32)


def continuous_points(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standardised, with rounding undone and outliers drawn in, so they choose no direction."""
    values = values[:, np.ptp(values, axis=0) > 0].astype(np.float64)
    values += _lattice_steps(values) * rng.uniform(-0.5, 0.5, values.shape)
    low, middle, high = np.quantile(values, [0.03, 0.5, 0.97], axis=0)
    scales = np.where(high > low, high - low, np.ptp(values, axis=0)) / 4
    standard = (values - middle) / scales
    return 4 * np.arcsinh(standard / 4) if values.shape[1] > 1 else standard


def _lattice_steps(values: np.ndarray) -> np.ndarray:
    """The spacing of each column whose many ties lie on a grid, as counts do; else 0."""
    steps = np.zeros(values.shape[1])
    gaps = np.diff(np.sort(values, 0), axis=0)
    for column in np.flatnonzero((gaps == 0).mean(0) > 0.25):
        nonzero_gaps = gaps[:, column][gaps[:, column] > 0]
        if (values[:, column] == values[:, column].round()).all():
            steps[column] = 1
        if len(nonzero_gaps) > 4 and np.median(nonzero_gaps) < 1.01 * nonzero_gaps.min():
            steps[column] = nonzero_gaps.min()
    return steps


def without_copies(points: np.ndarray, are_labels: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, and each row's place among them.

    Copies, as from resampling, would pass for peaks. But a value that is very common is a real
    peak, and labels that have such a value have no mere copies.
    """
    keys = np.einsum("ij,j->i", points, np.random.default_rng(0).normal(size=points.shape[1]))
    _, firsts, groups, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_real = counts > max(0.02 * len(points), 15)
    is_real |= are_labels and (is_real.any() or points.shape[1] < 100)
    stand_ins = np.where(is_real[groups], np.arange(len(points)), firsts[groups])
    return np.unique(stand_ins, return_inverse=True)
