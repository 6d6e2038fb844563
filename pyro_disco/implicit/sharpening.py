"""Under SVI, raise the order of a site's spacings as the fit settles."""

import math
from statistics import fmean, stdev

_WINDOW = 20  # steps


class Sharpening:
    """A high order follows the density closely, and so has its false optima. A low one has few."""

    def __init__(self) -> None:
        self._order = 2
        self._log_densities: list[float] = []
        self._last_mean = -math.inf

    def order(self, highest: int) -> int:
        return min(self._order, highest)

    def note(self, log_density: float, highest: int) -> None:
        if self._order >= highest or not math.isfinite(log_density):
            return
        self._log_densities.append(log_density)
        if len(self._log_densities) < _WINDOW:
            return
        mean = fmean(self._log_densities)
        error = stdev(self._log_densities) / _WINDOW**0.5
        self._log_densities = []
        if mean < self._last_mean + error:
            self._order *= 2
            mean = -math.inf  # scores of two orders cannot be compared
        self._last_mean = mean
