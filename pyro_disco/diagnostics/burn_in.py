"""Find where the draws stop depending on their start."""

import numpy as np
from scipy.stats import norm

from pyro_disco.diagnostics.agreement import MEMORY_MARGIN, memory_of, normal_scores, with_folded


def drifting(series: np.ndarray, false_alarms: float) -> np.ndarray:
    """Which of the series (chain, draw, quantity) begin at ranks that they later leave.

    R-hat can miss this: a few wild first draws inflate the variance within chains too.
    """
    num_chains, num_draws, count = series.shape
    if not count:
        return np.zeros(0, bool)
    windows = 2 ** np.arange(max(num_draws // 4, 1).bit_length())
    limit, found = norm.isf(false_alarms / (4 * len(windows) * count)), np.zeros(count, bool)
    for part in with_folded(series):
        scores = normal_scores(part)
        memory = MEMORY_MARGIN * memory_of(normal_scores(part[:, num_draws // 4 :]))
        means = scores.mean(0).cumsum(0)[windows - 1] / windows[:, None]
        found |= (
            abs(means) > limit * np.sqrt(np.minimum(memory / windows[:, None], 1) / num_chains)
        ).any(0)
    return found


def settling_step(series: np.ndarray, num_late: int) -> int:
    """The step by which every series of every chain has reached the middle half of its last ``num_late`` draws."""
    low, high = np.quantile(series[:, -num_late:], [0.25, 0.75], axis=1, keepdims=True)
    has_arrived = np.maximum.accumulate(series >= low, 1) & np.maximum.accumulate(series <= high, 1)
    return int(has_arrived.argmax(1).max())
