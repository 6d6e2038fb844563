"""Test whether chains have mixed, at a known rate of false alarms for any number of quantities."""

from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from pyro_disco.diagnostics.convergence.burn_in import drifting
from pyro_disco.diagnostics.convergence.series import MEMORY_MARGIN, Series, folded, normal_scores
from pyro_disco.diagnostics.draws import Arrays, Draws
from pyro_disco.diagnostics.lazy_arviz import import_arviz
from pyro_disco.mcmc.autocorrelation import memory_of, split_chains
from pyro_disco.mcmc.label_statistics import IndicatorStatistics

_LEAST_R_HAT = 1.01  # below this, a difference between chains does not matter even if it is real
_RARE_LABEL_MARGIN = 1.7  # a few long spells of a label have heavier tails than χ²
_CLEAR_LAG = 15
_LEAST_ESS = 40

_FALSE_ALARMS = 0.01 / 3  # for each of the three tests: labels, other series, and drift
_MOST_DIVERGENCES = 0.01


class ChainStatistics(NamedTuple):
    """Flat arrays. ``memory`` is the autocorrelation time within half-chains."""

    r_hat: np.ndarray
    ess: np.ndarray
    memory: np.ndarray

    @classmethod
    def of_indicators(cls, found: IndicatorStatistics) -> "ChainStatistics":
        return cls(found.r_hat, found.ess, _RARE_LABEL_MARGIN * np.maximum(found.memory, 1))

    @classmethod
    def of_series(cls, series: np.ndarray) -> "ChainStatistics":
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
        most_excused = max(num_chains * num_draws / _LEAST_ESS, MEMORY_MARGIN)
        memory = MEMORY_MARGIN * np.maximum(self.memory, typical_memory)
        memory = np.minimum(memory, most_excused)
        chance = chi2.isf(false_alarms / len(self.r_hat), freedom) / freedom
        limit = np.sqrt(1 + chance * memory / (num_draws // 2))
        return self.r_hat > np.maximum(limit, _LEAST_R_HAT)


def _lagging(found: IndicatorStatistics) -> np.ndarray:
    """Indicators with too few effective draws, and too far behind the rest for chance."""
    if not len(found.ess):
        return np.zeros(0, bool)
    return found.ess < min(_LEAST_ESS, np.median(found.ess) / _CLEAR_LAG)


class Mixing(NamedTuple):
    """What the tests found. Unlike the standards, they do not ask for a long run."""

    places: Arrays  # for each site, true where the chains disagree
    in_totals: bool  # the chains disagree on the energy, or on a sum over pixels
    drifts: bool
    is_slow: bool
    divergences: float  # the share of NUTS's steps
    inner_chains_mix: bool = True  # of the exchange algorithm, in a run stored by 0.1

    @property
    def disagree(self) -> bool:
        return self.in_totals or any(place.any() for place in self.places.values())

    @property
    def diverges(self) -> bool:
        return self.divergences > _MOST_DIVERGENCES

    @property
    def converged(self) -> bool:
        has_a_fault = self.disagree or self.drifts or self.is_slow or self.diverges
        return self.inner_chains_mix and not has_a_fault


def check_mixing(
    draws: Draws,
    by_label: dict[str, IndicatorStatistics],
    series: Series,
    statistics: ChainStatistics,
) -> Mixing:
    """``statistics`` are those of ``series``."""
    places = {name: np.zeros(values.shape[2:], bool) for name, values in draws.sites.items()}
    for name, found in by_label.items():
        indicators = ChainStatistics.of_indicators(found)
        is_bad = indicators.disagree(draws.shape, _FALSE_ALARMS / len(by_label)) | _lagging(found)
        places[name].flat[found.variables[is_bad]] = True

    is_bad_series = statistics.disagree(draws.shape, _FALSE_ALARMS / 2)
    site_ends = np.cumsum(list(series.sizes.values()), dtype=int)
    *by_site, in_totals = np.split(is_bad_series, site_ends)
    for name, is_bad in zip(series.sizes, by_site, strict=True):
        places[name] |= is_bad.reshape(places[name].shape)

    num_chains, num_draws = draws.shape
    least_ess = min(_LEAST_ESS, num_chains * num_draws / 8) / 2
    return Mixing(
        places=places,
        in_totals=bool(in_totals.any()),
        drifts=bool(drifting(series.values, _FALSE_ALARMS).any()),
        is_slow=bool((statistics.ess < least_ess).any()),
        divergences=float(np.mean(draws.stats.get("diverging", 0.0))),
        inner_chains_mix=bool(np.all(draws.stats.get("inner_chains_mix", True))),
    )
