"""Find the modes of draws, as points with a coordinate for each number or label."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.diagnostics.draws import Draws, Source, compact, is_labels, is_run, read_draws
from pyro_disco.diagnostics.modes.valleys import assign_modes
from pyro_disco.mcmc.label_statistics import (
    IndicatorStatistics,
    distinct_labels,
    indicator_statistics,
)
from pyro_disco.runtime.checks import as_array

_FEWEST_DRAWS = 4
_LEAST_ESS = 20  # of a mode's indicator, for its weight to mean anything

_MOST_ENTRIES = 2**22
_STUCK = 1.5  # an R-hat that chance does not give


@dataclass(frozen=True, repr=False)
class Modes:
    """The modes, heaviest first."""

    weights: np.ndarray  # (mode,) shares of the draws
    centers: np.ndarray  # (mode, *event) medians, or each variable's commonest label
    assignments: np.ndarray  # (chain, draw), or (draw,) for independent draws
    reliable: bool  # whether the chains cross often enough for the weights to be probabilities
    site: str | None

    def __repr__(self) -> str:
        if len(self.weights) == 1:
            return "One mode."
        shares = ", ".join(f"{weight:.0%}" for weight in self.weights)
        summary = f"{len(self.weights)} modes, with {shares} of the draws."
        if self.reliable:
            return summary
        return (
            f"{summary} These are unreliable: the chains seldom or never cross between the modes."
        )


def find_modes(
    source: Source | ArrayLike | Tensor, site: str | None = None, *, num_chains: int | None = None
) -> Modes:
    """Group draws that a real dip in density separates. Skew and heavy tails make no such dip.

    :param source: a finished MCMC, an ArviZ object, {name: array of shape (chain, draw, ...)}, or
        independent draws ``(num_draws, *event)``. Integers are labels.
    :param site: the name of the site to read; by default, the one that has the most modes.
    :param num_chains: of a dict. Needed if its draws are flat, as from ``get_samples()``, or if it
        has over 16 chains.

    >>> rng = np.random.default_rng(0)
    >>> find_modes(np.append(rng.normal(size=300), rng.normal(8, size=100)))
    2 modes, with 75%, 25% of the draws.
    """
    if not is_run(source):
        values = as_array("source", source)
        draws = read_draws({"source": values[None]}, 1)
        found = modes_of(draws.sites["source"], None)
        return replace(found, assignments=found.assignments[0], reliable=True)
    draws = read_draws(source, num_chains)
    if site is not None and site not in draws.sites:
        raise ValueError(f"source has no site {site!r}. Choose from {list(draws.sites)}.")
    chosen = draws if site is None else Draws({site: draws.sites[site]})
    found = most_modes(chosen, {})
    return found if draws.is_posterior else replace(found, reliable=False)


def most_modes(draws: Draws, statistics: dict[str, IndicatorStatistics]) -> Modes:
    """``statistics`` holds those of the label sites that are already worked out."""
    found = (modes_of(values, name, statistics.get(name)) for name, values in draws.sites.items())
    return max(found, key=lambda modes: len(modes.weights))


def modes_of(
    values: np.ndarray, site: str | None, statistics: IndicatorStatistics | None = None
) -> Modes:
    if values.shape[1] < _FEWEST_DRAWS:
        raise ValueError(
            f"{values.shape[1]} draws cannot show a mode. Put 100 or more on the draws' axis."
        )
    center_type = np.int64 if values.dtype.kind in "iu" else values.dtype
    values = compact(values)
    flat = values.reshape(values.shape[0] * values.shape[1], -1)
    rng = np.random.default_rng(0)
    if is_labels(values):
        points = _label_points(flat, statistics or indicator_statistics(values))
    else:
        points = _continuous_points(flat, rng)
    assignments = _assign_heaviest_first(points, is_labels(values), rng)

    counts = np.bincount(assignments)
    centers = np.stack([_center(flat[assignments == mode]) for mode in range(len(counts))])
    centers = centers.reshape(len(counts), *values.shape[2:]).astype(center_type)
    by_chain = assignments.reshape(values.shape[:2])
    return Modes(counts / len(flat), centers, by_chain, _chains_cross(by_chain), site)


def _assign_heaviest_first(
    points: np.ndarray, are_labels: bool, rng: np.random.Generator
) -> np.ndarray:
    kept, stand_ins = _without_copies(points, are_labels)
    if len(kept) < len(points):
        points = points[kept]
    blur = 1.0 if are_labels else 0.0
    found = assign_modes(points, blur, rng)[stand_ins]
    order = np.argsort(-np.bincount(found), kind="stable")
    return np.argsort(order)[found]


def _center(members: np.ndarray) -> np.ndarray:
    if not is_labels(members):
        return np.median(members, 0)
    labels = distinct_labels(members)
    counts = [(members == label).sum(0, np.uint32) for label in labels]
    return labels[np.argmax(counts, 0)]


def _chains_cross(assignments: np.ndarray) -> bool:
    visits_all = all(len(np.unique(chain)) > assignments.max() for chain in assignments)
    return visits_all and bool((indicator_statistics(assignments).ess >= _LEAST_ESS).all())


def _label_points(labels: np.ndarray, statistics: IndicatorStatistics) -> np.ndarray:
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


def _continuous_points(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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


def _without_copies(points: np.ndarray, are_labels: bool) -> tuple[np.ndarray, np.ndarray]:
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
