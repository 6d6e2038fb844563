"""R-hat and effective sample size for labels. Label numbers have no order, so each gets its own indicator."""

from collections.abc import Iterator

import numpy as np
from scipy import fft

_VALUES_AT_ONCE = 2**20


def indicators(labels: np.ndarray) -> np.ndarray:
    """(chain, draw, column) booleans: a column for each label that a variable takes, but not always."""
    return np.concatenate(
        [column for _, column in _indicators_by_label(labels)] or [np.zeros((*labels.shape[:2], 0), bool)], 2
    )


def _indicators_by_label(labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    flat = labels.reshape(*labels.shape[:2], -1)
    for label in np.unique(flat):
        is_label = flat == label
        varying = np.flatnonzero(is_label.any((0, 1)) & ~is_label.all((0, 1)))
        yield varying, is_label[..., varying]


def split_chains(values: np.ndarray) -> np.ndarray:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, values.shape[1] - half :]])


def label_statistics(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's worst split R-hat and least ESS over its labels.

    Both are NaN for a variable that never changes. R-hat is infinite where chains are stuck apart.
    """
    r_hat, ess = np.full((2, labels[0, 0].size), np.nan)
    for variables, columns in _indicators_by_label(split_chains(labels)):
        r_hat[variables] = np.fmax(r_hat[variables], _r_hat(columns))
        step = max(_VALUES_AT_ONCE // (labels.shape[0] * labels.shape[1]), 1)
        for first in range(0, len(variables), step):
            part = variables[first : first + step]
            ess[part] = np.fmin(ess[part], _ess(columns[..., first : first + step]))
    return r_hat.reshape(labels.shape[2:]), ess.reshape(labels.shape[2:])


def _variances(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance within chains, and the pooled estimate that adds the variance between them."""
    length, means = columns.shape[1], columns.mean(1)
    biased = (means * (1 - means)).mean(0)
    return biased * length / (length - 1), biased + means.var(0, ddof=1)


def _r_hat(columns: np.ndarray) -> np.ndarray:
    within, pooled = _variances(columns)
    with np.errstate(divide="ignore"):
        return np.sqrt(pooled / within)


def _ess(columns: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    num_chains, length, _ = columns.shape
    within, pooled = _variances(columns)
    centred = columns.astype(np.float32)
    centred -= centred.mean(1, keepdims=True)
    size = fft.next_fast_len(2 * length, real=True)
    covariance = fft.irfft((np.abs(fft.rfft(centred, size, axis=1)) ** 2).mean(0), size, axis=0)[:length] / length
    correlation = 1 - (within - covariance) / pooled
    correlation[0] = 1
    pairs = correlation[: length // 2 * 2].reshape(length // 2, 2, -1).sum(1)
    time = 2 * np.minimum.accumulate(pairs).clip(min=0).sum(0) - 1
    return num_chains * length / np.maximum(time, 1 / np.log10(num_chains * length))
