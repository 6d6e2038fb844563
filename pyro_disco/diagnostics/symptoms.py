"""Recognise the usual causes of a bad run in its draws."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from pyro_disco.diagnostics.draws import Draws, is_labels
from pyro_disco.diagnostics.standards import entry_name
from pyro_disco.mcmc.label_statistics import distinct_labels

_MOST_SITES = 20
_MOST_SCALES = 8  # entries of one site that are tried as a funnel's scale
_LEAST_FUNNEL = 0.5  # rank correlation between a scale and a spread
_FAR_APART = 3  # sds within a chain


class Funnel(NamedTuple):
    scale: str  # with its index
    site: str  # whose spread it sets


def find_funnel(draws: Draws) -> Funnel | None:
    real = [(name, values) for name, values in draws.sites.items() if not is_labels(values)][
        :_MOST_SITES
    ]
    flat = {name: values.reshape(np.prod(draws.shape), -1) for name, values in real}
    spreads = {name: _ranks(_spread(values)) for name, values in flat.items()}
    scales = {
        name: _ranks(values) for name, values in flat.items() if values.shape[1] <= _MOST_SCALES
    }
    best = _LEAST_FUNNEL
    funnel = None
    for scale, site in permutations(flat, 2):
        if scale not in scales:
            continue
        correlations = abs(spreads[site] @ scales[scale])
        if correlations.max() > best:
            best = correlations.max()
            shape = draws.sites[scale].shape[2:]
            funnel = Funnel(entry_name(scale, int(correlations.argmax()), shape), site)
    return funnel


def _spread(values: np.ndarray) -> np.ndarray:
    """Of each draw: among its entries, which may share a moving mean, or else about the median."""
    if values.shape[1] > 2:
        return values.std(1)
    return abs(values - np.median(values, 0)).sum(1)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Centred, and of length 1."""
    centred = rankdata(values, axis=0) - (len(values) + 1) / 2
    return centred / np.linalg.norm(centred, axis=0).clip(min=1e-12)


def site_with_swapped_entries(draws: Draws) -> str | None:
    """One whose chains differ much as they are, and far less once its entries are sorted."""
    for name, values in draws.sites.items():
        if is_labels(values) or values.ndim < 3:
            continue
        means = values.mean(1)
        sd = np.median(values.std(1))
        apart = np.ptp(means, axis=0).max()
        axes = range(1, means.ndim)
        apart_if_sorted = min(np.ptp(np.sort(means, axis), axis=0).max() for axis in axes)
        if apart > _FAR_APART * sd and apart_if_sorted < apart / 5:
            return name
    return None


def switches_labels(labels: np.ndarray) -> bool:
    """Whether two chains' last draws differ much as they are, and far less after renaming."""
    last_draws = labels[:, -1].reshape(len(labels), -1)
    present = distinct_labels(last_draws)
    if not 1 < len(present) <= 256 or last_draws.shape[1] <= 4 * len(present):
        return False
    first, *others = np.searchsorted(present, last_draws)
    for other in others:
        shares = np.zeros((len(present), len(present)))
        np.add.at(shares, (first, other), 1 / len(first))
        matches_as_named = shares.trace()
        matches_renamed = min(shares.max(0).sum(), shares.max(1).sum())
        has_many_labels = 1.05 * shares.max() < 0.9
        if matches_as_named < 0.7 and matches_renamed > 0.9 and has_many_labels:
            return True
    return False
