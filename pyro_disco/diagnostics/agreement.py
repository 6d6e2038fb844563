"""Test whether chains agree, at a known rate of false alarms however many quantities there are."""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.stats import chi2, norm, rankdata

from pyro_disco.diagnostics.library import import_arviz
from pyro_disco.mcmc.label_statistics import IndicatorStatistics, split_chains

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
        """ArviZ's rank-normalised R-hat and bulk ESS of (chain, draw, quantity). Constants get NaN."""
        arviz = import_arviz()
        if not series.shape[2]:
            return cls(*np.empty((3, 0)))
        results = np.full((2, series.shape[2]), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            for number in np.flatnonzero(np.ptp(series, axis=(0, 1)) > 0):
                column = series[..., number]
                is_stuck = not np.ptp(split_chains(column), axis=1).any()
                results[:, number] = np.inf if is_stuck else arviz.rhat(column), arviz.ess(column)
        return cls(
            results[0],
            results[1],
            np.maximum(*(memory_of(normal_scores(part)) for part in with_folded(series))),
        )

    def disagree(self, shape: tuple[int, ...], false_alarms: float) -> np.ndarray:
        """Where R-hat is above what chains with this much memory give by chance. Memory past a limit is no excuse.

        For m half-chains of n draws with autocorrelation time τ, n·(R² − 1 + 1/n)/τ is about χ²(m − 1)/(m − 1).
        """
        if not len(self.r_hat):
            return np.zeros(0, bool)
        freedom, length = 2 * shape[0] - 1, shape[1] // 2
        memory = MEMORY_MARGIN * np.maximum(self.memory, max(np.quantile(self.memory, 0.5), 1))
        memory = np.minimum(memory, max(shape[0] * shape[1] / LEAST_ESS, MEMORY_MARGIN))
        chance = chi2.isf(false_alarms / len(self.r_hat), freedom) / freedom
        return self.r_hat > np.maximum(np.sqrt(1 + chance * memory / length), _LEAST_R_HAT)


def lagging(found: IndicatorStatistics) -> np.ndarray:
    """Indicators with too few effective draws, and so many fewer than the rest that chance is not the cause."""
    return found.ess < min(LEAST_ESS, np.median(found.ess) / _CLEAR_LAG if len(found.ess) else 0)


def with_folded(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return series, abs(series - np.median(series, (0, 1)))


def normal_scores(series: np.ndarray) -> np.ndarray:
    ranks = rankdata(series.reshape(-1, series.shape[2]), axis=0)
    return norm.ppf((ranks - 0.375) / (len(ranks) + 0.25)).reshape(series.shape)


def memory_of(series: np.ndarray) -> np.ndarray:
    halves = split_chains(series)
    length, centred = halves.shape[1], halves - halves.mean(1, keepdims=True)
    size = fft.next_fast_len(2 * length, real=True)
    covariance = fft.irfft((abs(fft.rfft(centred, size, axis=1)) ** 2).mean(0), size, axis=0)[
        : length // 2 * 2
    ]
    pairs = (covariance[::2] + covariance[1::2]) / np.maximum(covariance[0], 1e-20)
    return np.maximum(2 * np.minimum.accumulate(pairs).clip(min=0).sum(0) - 1, 1)
