"""Find where the draws stop depending on their start."""

import numpy as np
from scipy.stats import norm

from pyro_disco.diagnostics.convergence.series import (
    MEMORY_MARGIN,
    folded,
    normal_scores,
    without_rounding,
)
from pyro_disco.diagnostics.draws import Draws
from pyro_disco.mcmc.autocorrelation import memory_of


def drifting(series: np.ndarray, false_alarms: float) -> np.ndarray:
    """Which of the series (chain, draw, quantity) begin at ranks that they later leave.

    R-hat can miss this: a few wild first draws inflate the variance within chains too.
    """
    num_chains, num_draws, count = series.shape
    if not count:
        return np.zeros(0, bool)
    windows = 2 ** np.arange(max(num_draws // 4, 1).bit_length())
    limit = norm.isf(false_alarms / (4 * len(windows) * count))
    drifts = np.zeros(count, bool)
    for part in (series, folded(series)):
        scores = normal_scores(part)
        memory = MEMORY_MARGIN * memory_of(normal_scores(part[:, num_draws // 4 :]))
        means = scores.mean(0).cumsum(0)[windows - 1] / windows[:, None]
        standard_errors = np.sqrt(np.minimum(memory / windows[:, None], 1) / num_chains)
        drifts |= (abs(means) > limit * standard_errors).any(0)
    return drifts


def date_burn_in(draws: Draws, series: np.ndarray, drifts: bool) -> int | None:
    """The steps that it took, counting the warm-up. None if it did not end."""
    num_late = draws.shape[1] // 2
    num_warmup = draws.num_warmup
    if drifts:
        step = _settling_step(series, num_late)
        if num_warmup:
            step = max(step, 1)  # a drift outlasts any warm-up
        # One that ends only as the reference draws begin has not been seen to end at all.
        return num_warmup + step if step < num_late else None
    if not num_warmup:
        return 0
    energies = without_rounding(np.hstack([draws.warmup_stats["energy"], draws.stats["energy"]]))
    return min(_settling_step(energies[..., None], num_late), num_warmup)


def _settling_step(series: np.ndarray, num_late: int) -> int:
    """The step by which each chain's every series has reached the middle half of its late draws."""
    low, high = np.quantile(series[:, -num_late:], [0.25, 0.75], axis=1, keepdims=True)
    has_risen = np.maximum.accumulate(series >= low, 1)
    has_fallen = np.maximum.accumulate(series <= high, 1)
    return int((has_risen & has_fallen).argmax(1).max())
