"""R-hat and effective sample size for labels, which have no order, so each gets an indicator.

An indicator's history is packed into bits, so an autocovariance is a shift, an AND and a count.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyro_disco.mcmc.autocorrelation import correlation_times, split_chains

_WORDS_AT_ONCE = 2**16


class IndicatorStatistics(NamedTuple):
    """One entry for each label that a variable takes, but not always."""

    variables: np.ndarray
    labels: np.ndarray
    means: np.ndarray
    r_hat: np.ndarray  # ArviZ's method="split"; infinite where chains are stuck apart
    ess: np.ndarray  # ArviZ's method="mean"
    memory: np.ndarray  # the autocorrelation time within half-chains, however far apart they lie


def label_statistics(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's worst split R-hat and least ESS over its labels; NaN if it never changes."""
    found = indicator_statistics(labels)
    r_hat, ess = np.full((2, labels[0, 0].size), np.nan)
    np.fmax.at(r_hat, found.variables, found.r_hat)
    np.fmin.at(ess, found.variables, found.ess)
    return r_hat.reshape(labels.shape[2:]), ess.reshape(labels.shape[2:])


def distinct_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != np.uint8:
        return np.unique(labels)
    present = [label for label in range(int(labels.max()) + 1) if (labels == label).any()]
    return np.array(present, np.uint8)


def indicator_statistics(labels: np.ndarray) -> IndicatorStatistics:
    """Of labels (chain, draw, ...)."""
    halves = split_chains(labels.reshape(*labels.shape[:2], -1))
    length = halves.shape[1]
    nothing = IndicatorStatistics(np.empty(0, int), np.empty(0, labels.dtype), *np.empty((4, 0)))
    blocks = [nothing]
    for variables, label, bits in _packed_indicators(halves):
        names = np.full(len(variables), label)
        blocks.append(IndicatorStatistics(variables, names, *_statistics(bits, length)))
    return IndicatorStatistics(*(np.concatenate(parts) for parts in zip(*blocks, strict=True)))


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
            packed = np.packbits(matches.ravel(), bitorder="little")
            words = packed.view("<u8").reshape(num_halves, -1, num_words)
            bits = np.ascontiguousarray(words.transpose(2, 0, 1))
            counts = _count(bits).sum(0)
            varying = np.flatnonzero((counts > 0) & (counts < num_halves * length))
            yield first + varying, label, bits.take(varying, 2)


def _count(bits: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bits).sum(0, dtype=np.int32)


def _statistics(bits: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    means = _count(bits) / length
    variance = (means * (1 - means)).mean(0)
    within = variance * length / (length - 1)
    pooled = variance + means.var(0, ddof=1)
    times, memory = correlation_times(_BitLags(bits, length), variance, within, pooled)
    num_draws = len(means) * length
    with np.errstate(divide="ignore"):
        r_hat = np.sqrt(pooled / within)
        ess = num_draws / np.maximum(times, 1 / np.log10(num_draws))
    return means.mean(0), r_hat, ess, memory


class _BitLags:
    """The ``Lags`` of packed indicators (word, half-chain, indicator)."""

    def __init__(self, bits: np.ndarray, length: int) -> None:
        self.length = length
        self._lag = 0
        self._bits = bits
        self._later = bits.copy()
        self._means = _count(bits) / length
        # The ones at either end that have no partner at this lag.
        self._dropped = np.zeros(self._means.shape, np.uint8 if length < 128 else np.uint32)

    def next(self) -> np.ndarray:
        self._lag += 1
        word, bit = divmod(self.length - self._lag, 64)
        at_start = self._later[0] & 1
        at_end = self._bits[word] >> bit & 1
        self._dropped += (at_start + at_end).astype(self._dropped.dtype)

        carried = self._later[1:] << 63
        self._later >>= 1
        self._later[:-1] |= carried

        both = _count(self._bits & self._later)
        centring = self._means * (self._dropped - (self.length + self._lag) * self._means)
        return (both + centring).mean(0) / self.length

    def keep(self, chosen: np.ndarray) -> None:
        self._bits = self._bits.compress(chosen, -1)
        self._later = self._later.compress(chosen, -1)
        self._means = self._means.compress(chosen, -1)
        self._dropped = self._dropped.compress(chosen, -1)
