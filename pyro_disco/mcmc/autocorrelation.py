"""Autocorrelation times: how many steps of a chain are worth one independent draw."""

from typing import Protocol

import numpy as np
from scipy import fft


class Lags(Protocol):
    """The autocovariances of a shrinking set of series, averaged over half-chains."""

    length: int  # of a half-chain

    def next(self) -> np.ndarray:
        """(series,), at lag 1, then 2, and so on."""

    def keep(self, chosen: np.ndarray) -> None:
        """Go on with only the series that this mask marks."""


def split_chains(values: np.ndarray) -> np.ndarray:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, values.shape[1] - half :]])


def correlation_times(
    lags: Lags, variance: np.ndarray, within: np.ndarray, pooled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By Geyer's initial monotone sequence: counting the differences between chains, and not.

    ``variance`` is the autocovariance at lag 0. ``within`` and ``pooled`` are those of R-hat.
    """
    overall = np.full(len(variance), -1.0)
    memory = np.full(len(variance), -1.0)
    active = np.arange(len(variance))
    # A correlation is offset + covariance / scale. Row 0 is for overall, and row 1 for memory.
    offsets = np.stack([1 - within / pooled, np.zeros_like(variance)])
    scales = np.stack([pooled, np.maximum(variance, 1e-300)])
    least = np.full(offsets.shape, np.inf)
    last_lag = max(lags.length - 3, 0) // 2 * 2
    for lag in range(0, last_lag + 1, 2):
        even = offsets + lags.next() / scales if lag else np.ones(offsets.shape)
        pairs = even + offsets + lags.next() / scales
        least = np.minimum(least, pairs).clip(min=0)
        memory[active] += 2 * least[1]

        is_frozen = variance[active] == 0  # every correlation is 1
        goes_on = (pairs[0] > 0) & (lag < last_lag) & ~is_frozen
        last_term = np.where(pairs[0] >= 0, even[0], even[0].clip(min=0))
        overall[active] += np.where(goes_on, 2 * least[0], last_term)
        overall[active[is_frozen]] = 2 * last_lag

        if not goes_on.any():
            break
        active = active[goes_on]
        offsets = offsets.compress(goes_on, 1)
        scales = scales.compress(goes_on, 1)
        least = least.compress(goes_on, 1)
        lags.keep(goes_on)
    return overall, memory


def memory_of(series: np.ndarray) -> np.ndarray:
    """The autocorrelation times within the half-chains of (chain, draw, series); at least 1."""
    lags = _FourierLags(split_chains(series))
    scale = np.maximum(lags.variance, 1e-300)
    _, memory = correlation_times(lags, lags.variance, within=scale, pooled=scale)
    return np.maximum(memory, 1)


class _FourierLags:
    """:class:`Lags` of real numbers (half-chain, draw, series), all worked out at once."""

    def __init__(self, halves: np.ndarray) -> None:
        self.length = halves.shape[1]
        centred = halves - halves[:, :1]  # so that a stuck half-chain is exactly 0
        centred -= centred.mean(1, keepdims=True)
        size = fft.next_fast_len(2 * self.length, real=True)
        power = (abs(fft.rfft(centred, size, axis=1)) ** 2).mean(0)
        self._covariances = fft.irfft(power, size, axis=0) / self.length
        self._kept = np.arange(halves.shape[2])
        self._lag = 0
        self.variance = self._covariances[0]

    def next(self) -> np.ndarray:
        self._lag += 1
        return self._covariances[self._lag, self._kept]

    def keep(self, chosen: np.ndarray) -> None:
        self._kept = self._kept[chosen]
