"""The verdict on a run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import chi2

from pyro_disco.diagnostics.draws import Draws, is_labels, read_draws
from pyro_disco.diagnostics.modes import assign_modes
from pyro_disco.mcmc.label_statistics import indicators, label_statistics

_FEWEST_DRAWS = 20
_LEAST_ESS = 100
_ENERGY_ROUNDING = 1e-3
_FALSE_ALARM_RATE = 0.005


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """``burn_in`` counts steps from the start of the warm-up. It is None without an energy trace."""

    converged: bool
    burn_in: int | None
    r_hat: float
    ess: float
    num_modes: int
    findings: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self.findings)


def diagnose(source: Any) -> Diagnosis:
    """Say whether a run has burnt in, whether its chains agree, and how many modes they found.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}.
    """
    draws = read_draws(source)
    if reason := _why_undecidable(draws):
        return Diagnosis(False, None, np.nan, np.nan, 0, (f"Cannot tell: {reason}",))
    statistics = [*map(_statistics, draws.sites.values()), _energy_statistics(draws)]
    r_hats, sizes = (np.concatenate([np.ravel(pair[side]) for pair in statistics]) for side in range(2))
    r_hats, ess = r_hats[~np.isnan(r_hats)], float(np.nanmin(sizes))
    num_bad = int((r_hats > _r_hat_limit(len(r_hats), draws.shape[0])).sum())
    burn_in, num_modes = _burn_in(draws), _count_modes(draws)
    findings = [
        f"Not converged: the chains disagree on {num_bad} of {len(r_hats)} quantities. Run longer."
        if num_bad
        else "Converged: the chains agree.",
        f"Worst R-hat {r_hats.max():.3f}; least effective sample size {ess:.0f}.",
        *([] if burn_in is None else [f"The energy had burnt in by step {burn_in}, counting the warm-up."]),
        f"Modes found: {num_modes}.",
    ]
    return Diagnosis(not num_bad, burn_in, float(r_hats.max()), ess, num_modes, tuple(findings))


def _why_undecidable(draws: Draws) -> str | None:
    num_chains, num_draws = draws.shape
    if not draws.is_posterior:
        return "annealing keeps the best state it has seen, which is no posterior. Sample with Gibbs."
    if num_chains < 2:
        return "one chain cannot show what it missed. Run with num_chains=4."
    if num_draws < _FEWEST_DRAWS:
        return f"{num_draws} draws a chain are too few. Keep 100 or more."
    if all((values == values[:1, :1]).all() for values in draws.sites.values()):
        return "every draw is the same, so the state is certain or the chains are frozen. Start them apart."
    return None


def _energy_statistics(draws: Draws) -> tuple[Any, Any]:
    """Not by ranks: a field's tracked energies carry rounding errors, which would break their many ties."""
    import arviz

    energies = draws.stats.get("energy")
    if energies is None or np.ptp(energies) <= _ENERGY_ROUNDING:
        return np.nan, np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        return arviz.rhat(energies, method="split"), arviz.ess(energies, method="mean")


def _statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import arviz

    if is_labels(values):
        return label_statistics(values)
    columns = np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        pairs = [(arviz.rhat(c), arviz.ess(c)) if np.ptp(c) else (np.nan, np.nan) for c in columns]
    return np.array([pair[0] for pair in pairs]), np.array([pair[1] for pair in pairs])


def _r_hat_limit(num_quantities: int, num_chains: int) -> float:
    """What the worst of this many R-hats would rarely pass if each quantity had enough effective draws."""
    freedom = 2 * num_chains - 1
    ratio = chi2.isf(_FALSE_ALARM_RATE / num_quantities, freedom) / freedom
    return float(np.sqrt(1 + ratio * 2 * num_chains / _LEAST_ESS))


def _burn_in(draws: Draws) -> int | None:
    """The step by which every chain's energy has crossed the median of the run's second half."""
    if "energy" not in draws.stats:
        return None
    kept = draws.stats["energy"]
    trace = np.concatenate([draws.warmup_stats.get("energy", kept[:, :0]), kept], 1)
    excess = trace - np.median(kept[:, kept.shape[1] // 2 :])
    sides = np.sign(excess) * (abs(excess) > _ENERGY_ROUNDING)
    crossed = sides * sides[:, :1] <= 0
    return int(crossed.argmax(1).max()) if crossed.any(1).all() else None


def _count_modes(draws: Draws) -> int:
    counts = []
    for values in draws.sites.values():
        points = indicators(values) if is_labels(values) else values
        points = points.reshape(draws.shape[0] * draws.shape[1], -1).astype(np.float32)
        counts.append(assign_modes(points, float(is_labels(values)), np.random.default_rng(0)).max() + 1)
    return int(max(counts))
