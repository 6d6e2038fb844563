"""R-hat and effective sample size for labels. Label numbers have no order, so each gets its own indicator.

An indicator's history is packed into bits, so that an autocovariance is a shift, an AND and a count.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_WORDS_AT_ONCE = 2**16


class IndicatorStatistics(NamedTuple):
    """One entry for each label that a variable takes, but not always."""

    variables: np.ndarray
    labels: np.ndarray
    means: np.ndarray
    r_hat: np.ndarray  # ArviZ's method="split"; infinite where chains are stuck apart
    ess: np.ndarray  # ArviZ's method="mean"
    memory: (
        np.ndarray
    )  # the autocorrelation time within half-chains, which ignores how far apart they lie


def split_chains(values: np.ndarray) -> np.ndarray:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, values.shape[1] - half :]])


def label_statistics(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's worst split R-hat and least ESS over its labels; NaN for one that never changes."""
    found = indicator_statistics(labels)
    r_hat, ess = np.full((2, labels[0, 0].size), np.nan)
    np.fmax.at(r_hat, found.variables, found.r_hat)
    np.fmin.at(ess, found.variables, found.ess)
    return r_hat.reshape(labels.shape[2:]), ess.reshape(labels.shape[2:])


def distinct_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != np.uint8:
        return np.unique(labels)
    return np.array(
        [label for label in range(int(labels.max()) + 1) if (labels == label).any()], np.uint8
    )


def indicator_statistics(labels: np.ndarray) -> IndicatorStatistics:
    """Of labels (chain, draw, ...)."""
    halves = split_chains(labels.reshape(*labels.shape[:2], -1))
    length, parts = (
        halves.shape[1],
        [(np.empty(0, int), np.empty(0, labels.dtype), *np.empty((4, 0)))],
    )
    for variables, label, bits in _packed_indicators(halves):
        parts.append((variables, np.full(len(variables), label), *_statistics(bits, length)))
    return IndicatorStatistics(*map(np.concatenate, zip(*parts, strict=True)))


def _packed_indicators(halves: np.ndarray) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Blocks (word, half-chain, variable) of uint64, in which bit t is draw t."""
    num_halves, length, num_variables = halves.shape
    num_words = -(-length // 64)
    step = max(_WORDS_AT_ONCE // (num_halves * num_words), 1)
    for first in range(0, num_variables, step):
        histories = np.ascontiguousarray(halves[..., first : first + step].transpose(0, 2, 1))
        matches = np.zeros((*histories.shape[:2], 64 * num_words), bool)
        for label in distinct_labels(histories):
            np.equal(histories, label, out=matches[..., :length])
            bits = (
                np.packbits(matches.ravel(), bitorder="little")
                .view("<u8")
                .reshape(num_halves, -1, num_words)
            )
            bits = np.ascontiguousarray(bits.transpose(2, 0, 1))
            counts = _count(bits).sum(0)
            varying = np.flatnonzero((counts > 0) & (counts < num_halves * length))
            yield first + varying, label, bits.take(varying, 2)


def _count(bits: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bits).sum(0, dtype=np.int32)


def _statistics(bits: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    means = _count(bits) / length
    variance = (means * (1 - means)).mean(0)
    within, pooled = variance * length / (length - 1), variance + means.var(0, ddof=1)
    times, memory = _correlation_times(_Lags(bits, length), variance, within, pooled)
    size = len(means) * length
    with np.errstate(divide="ignore"):
        return (
            means.mean(0),
            np.sqrt(pooled / within),
            size / np.maximum(times, 1 / np.log10(size)),
            memory,
        )


class _Lags:
    """The autocovariances at lags 1, 2, …, averaged over half-chains, of a shrinking set of indicators."""

    def __init__(self, bits: np.ndarray, length: int) -> None:
        self.length, self._lag = length, 0
        self._bits, self._later = bits, bits.copy()
        self._means = _count(bits) / length
        self._dropped = np.zeros(
            self._means.shape, np.uint8 if length < 128 else np.uint32
        )  # ones at either end

    def next(self) -> np.ndarray:
        self._lag += 1
        word, bit = divmod(self.length - self._lag, 64)
        self._dropped += ((self._later[0] & 1) + (self._bits[word] >> bit & 1)).astype(
            self._dropped.dtype
        )
        carried = self._later[1:] << 63
        self._later >>= 1
        self._later[:-1] |= carried
        both = _count(self._bits & self._later)
        return (
            both + self._means * (self._dropped - (self.length + self._lag) * self._means)
        ).mean(0) / self.length

    def keep(self, chosen: np.ndarray) -> None:
        self._bits, self._later, self._means, self._dropped = (
            part.compress(chosen, -1)
            for part in (self._bits, self._later, self._means, self._dropped)
        )


def _correlation_times(
    lags: _Lags, variance: np.ndarray, within: np.ndarray, pooled: np.ndarray
) -> np.ndarray:
    """By Geyer's initial monotone sequence: with the differences between chains counted, and without."""
    times, active = np.full((2, len(variance)), -1.0), np.arange(len(variance))
    offsets, scales = (
        np.stack([1 - within / pooled, 0 * variance]),
        np.stack([pooled, np.maximum(variance, 1e-300)]),
    )
    last_lag, least = max(lags.length - 3, 0) // 2 * 2, np.full(times.shape, np.inf)
    for lag in range(0, last_lag + 1, 2):
        even = offsets + lags.next() / scales if lag else np.ones(times.shape)
        pairs = even + offsets + lags.next() / scales
        is_frozen = variance[active] == 0  # every correlation is 1
        times[0, active[is_frozen]] = 2 * last_lag
        goes_on = (pairs[0] > 0) & (lag < last_lag) & ~is_frozen
        least = np.minimum(least, pairs).clip(min=0)
        ends = ~goes_on & ~is_frozen
        times[0, active] += np.where(
            goes_on, 2 * least[0], ends * np.where(pairs[0] >= 0, even[0], even[0].clip(min=0))
        )
        times[1, active] += 2 * least[1]
        active, offsets, scales, least = (
            part.compress(goes_on, -1) for part in (active, offsets, scales, least)
        )
        if not len(active):
            break
        lags.keep(goes_on)
    return times
