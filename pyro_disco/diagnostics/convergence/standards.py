"""Hold a run to the usual standards for continuous latents (Vehtari et al. 2021)."""

from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from pyro_disco.diagnostics.convergence.mixing import ChainStatistics
from pyro_disco.diagnostics.convergence.series import Series
from pyro_disco.diagnostics.draws import Draws
from pyro_disco.diagnostics.lazy_arviz import import_arviz

_R_HAT = 1.01
_ESS_PER_CHAIN = 100
_ESS_OF_FIELDS = 100  # over all chains
_MOST_DIVERGENCES = 0.0025
_MOST_SATURATED = 0.01
_LEAST_BFMI = 0.3
_MOST_NAMED = 3


class Check(NamedTuple):
    title: str
    found: str
    needed: str
    passes: bool
    where: str = ""


class Standards(NamedTuple):
    checks: dict[str, Check]
    shortfall: float  # how many times longer the run must be for its effective sample sizes

    def fails(self, *keys: str) -> bool:
        """Any of these checks; by default, any at all."""
        return any(not self.checks[key].passes for key in keys or self.checks if key in self.checks)


def apply_standards(draws: Draws, series: Series, statistics: ChainStatistics) -> Standards:
    num_chains = draws.shape[0]
    count = sum(series.sizes.values())
    checks = {}
    shortfalls = [0.0]

    varying = np.flatnonzero(~np.isnan(statistics.ess[:count]))
    if len(varying):
        names = _Names(draws, series, varying)
        least = _ESS_PER_CHAIN * num_chains
        bulk = statistics.ess[varying]
        tail = _tail_ess(series.values[..., varying], bulk)
        r_hat = statistics.r_hat[varying]
        limits = _r_hat_limits(np.minimum(bulk, tail).clip(min=least), num_chains)
        worst = np.argmax(r_hat - limits)
        figures = f"{r_hat[worst]:.3f}", f"under {limits[worst]:.3f}"
        passes = bool((r_hat < limits).all())
        checks["r_hat"] = Check("R-hat", *figures, passes, names.worst(r_hat - limits))
        for key, sizes in (("bulk", bulk), ("tail", tail)):
            figures = f"{int(sizes.min())}", f"at least {least}"
            passes = bool(sizes.min() >= least)
            checks[key] = Check(f"{key.title()} ESS", *figures, passes, names.worst(least - sizes))
            shortfalls.append(least / sizes.min())

    first_total = series.num_reported if draws.has_hamiltonian else count
    of_fields = np.nanmin(statistics.ess[first_total:], initial=np.inf)
    if np.isfinite(of_fields):
        figures = f"{int(of_fields)}", f"at least {_ESS_OF_FIELDS}"
        passes = bool(of_fields >= _ESS_OF_FIELDS)
        where = ", ".join(name for name in draws.sites if name not in series.sizes)
        checks["totals"] = Check("ESS of the energy and label counts", *figures, passes, where)
        shortfalls.append(_ESS_OF_FIELDS / of_fields)
    return Standards(checks | _checks_of_nuts(draws), float(max(shortfalls)))


def _tail_ess(values: np.ndarray, bulk: np.ndarray) -> np.ndarray:
    """A quantile on which many draws tie has no tail ESS, and gets that of the bulk."""
    arviz = import_arviz()
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = [
            float(arviz.ess(column, method="tail", prob=(0.05, 0.95)))
            for column in np.moveaxis(values, 2, 0)
        ]
    return np.where(np.isfinite(sizes), sizes, bulk)


def _r_hat_limits(ess: np.ndarray, num_chains: int) -> np.ndarray:
    """1.01 for one number. The worst of many passes that by chance, unless the run is long."""
    count = len(ess)
    if count == 1:
        return np.full(1, _R_HAT)
    freedom = 2 * num_chains - 1
    chance = chi2.isf(max(0.05 / count**2, 0.003 / count), freedom) / freedom
    return np.sqrt(1 + (chance - 1) * 2 * num_chains / ess).clip(min=_R_HAT)


def _checks_of_nuts(draws: Draws) -> dict[str, Check]:
    checks = {}
    total = int(np.prod(draws.shape))
    if "diverging" in draws.stats:
        most = max(int(_MOST_DIVERGENCES * total), 1)
        count = int(draws.stats["diverging"].sum())
        checks["divergences"] = Check("Divergences", f"{count}", f"at most {most}", count <= most)
    if "reached_max_treedepth" in draws.stats:
        share = float(draws.stats["reached_max_treedepth"].mean())
        figures = f"{share:.1%}", f"at most {_MOST_SATURATED:.0%}"
        checks["depth"] = Check("Steps at the depth limit", *figures, share <= _MOST_SATURATED)
    bfmi = _bfmi(draws)
    if np.isfinite(bfmi):
        checks["bfmi"] = Check("E-BFMI", f"{bfmi:.2f}", f"over {_LEAST_BFMI}", bfmi > _LEAST_BFMI)
    return checks


def _bfmi(draws: Draws) -> float:
    """Of the worst chain."""
    if draws.has_hamiltonian:
        energy = draws.stats["energy"]
        with np.errstate(divide="ignore", invalid="ignore"):
            return float((np.square(np.diff(energy)).mean(1) / energy.var(1, ddof=1)).min())
    if draws.num_momenta and "lp" in draws.stats:
        # Fresh momenta move the energy by a variance of D. Their own is D / 2.
        with np.errstate(invalid="ignore"):
            variance = draws.stats["lp"].var(1).max() + draws.num_momenta / 2
        return float(draws.num_momenta / variance)
    return np.nan


class _Names:
    def __init__(self, draws: Draws, series: Series, columns: np.ndarray) -> None:
        self._draws = draws
        self._sites = list(series.sizes)
        self._starts = np.cumsum([0, *series.sizes.values()])
        self._columns = columns

    def worst(self, excess: np.ndarray) -> str:
        """The entries that have an excess, or else the nearest to one."""
        num_failing = max(int((excess > 0).sum()), 1)
        order = np.argsort(-excess, kind="stable")[: min(num_failing, _MOST_NAMED)]
        named = ", ".join(self._of(column) for column in self._columns[order])
        return named + (
            f" and {num_failing - len(order):,} more" if num_failing > len(order) else ""
        )

    def _of(self, column: int) -> str:
        site = np.searchsorted(self._starts, column, "right") - 1
        name = self._sites[site]
        return entry_name(name, column - self._starts[site], self._draws.sites[name].shape[2:])


def entry_name(site: str, flat_index: int, shape: tuple[int, ...]) -> str:
    return f"{site}{list(map(int, np.unravel_index(flat_index, shape)))}" if shape else site
