"""Numbers that sum up a draw. They show slow, joint changes that no single pixel gives away."""

from typing import NamedTuple

import numpy as np
from scipy.stats import norm, rankdata

from pyro_disco.diagnostics.draws import Draws
from pyro_disco.mcmc.label_statistics import IndicatorStatistics, distinct_labels

MEMORY_MARGIN = 1.5  # autocorrelation times from short chains are noisy and low
_ENERGY_ROUNDING = 1e-3
_MOST_LABELS = 32
_FEWEST_COUNT_VALUES = 12
_MOST_COUNTS = 2000  # in one site; a larger one is tested by its sum


class Series(NamedTuple):
    """A run's real numbers: the continuous sites, then the energy, then the labels' summaries."""

    values: np.ndarray  # (chain, draw, series)
    sizes: dict[str, int]  # of the continuous sites, and of those that may be counts
    num_reported: int  # all but the summaries, which the user has never seen


def gather_series(draws: Draws, by_label: dict[str, IndicatorStatistics]) -> Series:
    parts = []
    sizes = {}
    for name, values in draws.sites.items():
        if name not in by_label or _may_be_counts(name, draws):
            parts.append(values.reshape(*draws.shape, -1))
            sizes[name] = parts[-1].shape[2]
    if "energy" in draws.stats:
        parts.append(without_rounding(draws.stats["energy"])[..., None])
    num_reported = sum(part.shape[2] for part in parts)
    parts += [label_summaries(draws.sites[name], found) for name, found in by_label.items()]
    return Series(np.concatenate(parts, 2, dtype=np.float64), sizes, num_reported)


def _may_be_counts(name: str, draws: Draws) -> bool:
    """A shift of counts with many values changes the share of no single value much."""
    flat = draws.sites[name].reshape(np.prod(draws.shape), -1)
    if name in draws.fields or flat.shape[1] > _MOST_COUNTS:
        return False
    return bool((np.diff(np.sort(flat, 0), axis=0) != 0).sum(0).max() >= _FEWEST_COUNT_VALUES)


def label_summaries(labels: np.ndarray, statistics: IndicatorStatistics) -> np.ndarray:
    """(chain, draw, summary): each label's count, the usual labels, and the equal neighbours."""
    flat = labels.reshape(*labels.shape[:2], -1)
    if flat.shape[2] == 1:
        return np.empty((*labels.shape[:2], 0))
    present = distinct_labels(flat)
    counted = present if len(present) <= _MOST_LABELS else ()
    counts = [(flat == label).sum(2, np.uint32) for label in counted]
    order = np.lexsort((statistics.ess, statistics.means))  # a variable's last entry wins
    usual = flat[0, 0].copy()
    usual[statistics.variables[order]] = statistics.labels[order]
    counts += [
        (flat == usual).sum(2, np.uint32),
        (flat[..., 1:] == flat[..., :-1]).sum(2, np.uint32),
    ]
    if len(present) > _MOST_LABELS:
        counts.append(flat.sum(2))
    return np.stack(counts, 2).astype(np.float64)


def without_rounding(energies: np.ndarray) -> np.ndarray:
    """Tracked energies carry rounding errors, which would break their many ties in time order."""
    values, places = np.unique(energies, return_inverse=True)
    groups = np.append(0, np.cumsum(np.diff(values) > _ENERGY_ROUNDING))
    least_of_group = values[np.searchsorted(groups, groups)]
    return least_of_group[places].reshape(energies.shape)


def folded(series: np.ndarray) -> np.ndarray:
    """The distances from the median, which show differences in spread."""
    return abs(series - np.median(series, (0, 1)))


def normal_scores(series: np.ndarray) -> np.ndarray:
    ranks = rankdata(series.reshape(-1, series.shape[2]), axis=0)
    return norm.ppf((ranks - 0.375) / (len(ranks) + 0.25)).reshape(series.shape)
