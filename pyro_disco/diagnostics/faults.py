"""Test a run for what would make it unconverged."""

from typing import NamedTuple

import numpy as np

from pyro_disco.diagnostics.agreement import LEAST_ESS, Quantities, lagging
from pyro_disco.diagnostics.burn_in import drifting
from pyro_disco.diagnostics.draws import Arrays, Draws
from pyro_disco.diagnostics.summaries import Series
from pyro_disco.mcmc.label_statistics import IndicatorStatistics

_FALSE_ALARMS = 0.01 / 3  # for each of the three tests: labels, other series, and drift
_MOST_DIVERGENCES = 0.01


class Faults(NamedTuple):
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


def find_faults(
    draws: Draws, by_label: dict[str, IndicatorStatistics], series: Series, quantities: Quantities
) -> Faults:
    """``quantities`` holds the statistics of ``series``."""
    places = {name: np.zeros(values.shape[2:], bool) for name, values in draws.sites.items()}
    for name, found in by_label.items():
        indicators = Quantities.of_indicators(found)
        is_bad = indicators.disagree(draws.shape, _FALSE_ALARMS / len(by_label)) | lagging(found)
        places[name].flat[found.variables[is_bad]] = True

    is_bad_series = quantities.disagree(draws.shape, _FALSE_ALARMS / 2)
    site_ends = np.cumsum(list(series.sizes.values()), dtype=int)
    *by_site, in_totals = np.split(is_bad_series, site_ends)
    for name, is_bad in zip(series.sizes, by_site, strict=True):
        places[name] |= is_bad.reshape(places[name].shape)

    num_chains, num_draws = draws.shape
    least_ess = min(LEAST_ESS, num_chains * num_draws / 8) / 2
    return Faults(
        places=places,
        in_totals=bool(in_totals.any()),
        drifts=bool(drifting(series.values, _FALSE_ALARMS).any()),
        is_slow=bool((quantities.ess < least_ess).any()),
        divergences=float(np.mean(draws.stats.get("diverging", 0.0))),
        inner_chains_mix=bool(np.all(draws.stats.get("inner_chains_mix", True))),
    )
