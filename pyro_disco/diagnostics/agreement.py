"""Test whether chains agree, at a known rate of false alarms for any number of quantities."""

from typing import NamedTuple

import numpy as np
from scipy.stats import chi2, norm, rankdata

from pyro_disco.diagnostics.library import import_arviz
from pyro_disco.mcmc.autocorrelation import memory_of, split_chains
from pyro_disco.mcmc.label_statistics import IndicatorStatistics

_LEAST_R_HAT = 1.01  # below this, a difference between chains does not matter even if it is real
MEMORY_MARGIN = 1.5  # estimates from short chains are noisy and low
_RARE_LABEL_MARGIN = 1.7  # a few long spells of a label have heavier tails than χ²
_CLEAR_LAG = 15
LEAST_ESS = 40


class Quantities(NamedTuple):
    """Flat arrays. ``memory`` is the autocorrelation time within half-chains."""

    r_hat: np.ndarray
    ess: np.ndarray
    memory: np.ndarray

    @classmethod
    def of_indicators(cls, found: IndicatorStatistics) -> "Quantities":
        return cls(found.r_hat, found.ess, _RARE_LABEL_MARGIN * np.maximum(found.memory, 1))

    @classmethod
    def of_series(cls, series: np.ndarray) -> "Quantities":
        """ArviZ's rank R-hat and bulk ESS of (chain, draw, quantity). Constants get NaN."""
        arviz = import_arviz()
        if not series.shape[2]:
            return cls(*np.empty((3, 0)))
        r_hat, ess = np.full((2, series.shape[2]), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            for number in np.flatnonzero(np.ptp(series, axis=(0, 1)) > 0):
                column = series[..., number]
                is_stuck = not np.ptp(split_chains(column), axis=1).any()
                r_hat[number] = np.inf if is_stuck else arviz.rhat(column)
                ess[number] = arviz.ess(column)
        memory = np.maximum(
            memory_of(normal_scores(series)), memory_of(normal_scores(folded(series)))
        )
        return cls(r_hat, ess, memory)

    def disagree(self, shape: tuple[int, ...], false_alarms: float) -> np.ndarray:
        """Where R-hat is above what chains with this much memory give by chance.

        For m half-chains of n draws with autocorrelation time τ, n·(R² − 1 + 1/n)/τ is about
        χ²(m − 1)/(m − 1).
        """
        if not len(self.r_hat):
            return np.zeros(0, bool)
        num_chains, num_draws = shape
        freedom = 2 * num_chains - 1
        typical_memory = max(np.quantile(self.memory, 0.5), 1)
        most_excused = max(num_chains * num_draws / LEAST_ESS, MEMORY_MARGIN)
        memory = MEMORY_MARGIN * np.maximum(self.memory, typical_memory)
        memory = np.minimum(memory, most_excused)
        chance = chi2.isf(false_alarms / len(self.r_hat), freedom) / freedom
        limit = np.sqrt(1 + chance * memory / (num_draws // 2))
        return self.r_hat > np.maximum(limit, _LEAST_R_HAT)


def lagging(found: IndicatorStatistics) -> np.ndarray:
    """Indicators with too few effective draws, and too far behind the rest for chance."""
    if not len(found.ess):
        return np.zeros(0, bool)
    return found.ess < min(LEAST_ESS, np.median(found.ess) / _CLEAR_LAG)


def folded(series: np.ndarray) -> np.ndarray:
    """The distances from the median, which show differences in spread."""
    return abs(series - np.median(series, (0, 1)))


def normal_scores(series: np.ndarray) -> np.ndarray:
    ranks = rankdata(series.reshape(-1, series.shape[2]), axis=0)
    return norm.ppf((ranks - 0.375) / (len(ranks) + 0.25)).reshape(series.shape)
