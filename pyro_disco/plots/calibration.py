"""Whether predictions are as sure as they should be.

Bands hold 95% of calibrated results on independent data.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.stats import binom
from torch import Tensor

from pyro_disco.plots.canvas import axes_or_new
from pyro_disco.runtime.checks import as_array, check_count

_BAND: dict[str, Any] = {"color": "0.85", "label": "95% band if calibrated", "zorder": 0}


def plot_pit(
    samples: ArrayLike | Tensor,
    target: ArrayLike | Tensor,
    *,
    num_bins: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """The histogram of the targets' ranks among their draws.

    A U means too sure, a hump too unsure, and a slope biased.

    :param samples: ``(num_samples, *target.shape)``.
    :param target: the truth, of any shape. Each coordinate counts as a datum.
    :param num_bins: of the histogram.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    ranks = _ranks(samples, target)
    counts, edges = np.histogram(ranks, check_count("num_bins", num_bins), (0, 1))
    low, high = _band(len(ranks), 1 / num_bins) * num_bins
    ax = axes_or_new(ax, (5, 3.6))
    ax.fill_between([0, 1], low, high, **_BAND)
    ax.stairs(counts * num_bins / len(ranks), edges, linewidth=2, baseline=None)
    ax.set(
        xlabel="share of the draws below the target (PIT)",
        ylabel="density",
        xlim=(0, 1),
        ylim=(0, 1.2 * ax.get_ylim()[1]),
    )
    ax.legend(loc="upper center")
    return ax


def plot_coverage(
    samples: ArrayLike | Tensor,
    target: ArrayLike | Tensor,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often central intervals hold the target, against how often they should.

    A curve below the diagonal is too sure.

    :param samples: ``(num_samples, *target.shape)``.
    :param target: the truth, of any shape. Each coordinate counts as a datum.
    :param label: the curve's name in the legend, for several models on one ``ax``.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    ranks = _ranks(samples, target)
    levels = np.linspace(0, 1, 51)
    levels_needed = np.sort(abs(2 * ranks - 1))
    coverage = np.searchsorted(levels_needed, levels) / len(ranks)
    ax = axes_or_new(ax, (4.4, 4))
    if not ax.has_data():
        ax.fill_between(levels, *_band(len(ranks), levels), **_BAND)
    ax.plot(levels, coverage, label=label)
    return _finish(ax, "level of the central interval", "share of the targets inside")


def plot_reliability(
    probabilities: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    *,
    num_bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often a class occurs against its predicted probability, over all classes.

    :param probabilities: ``(*labels.shape, L)``; or for two classes, those of class 1 in the
        labels' shape.
    :param labels: indices on that last axis, as ``dtf.encode`` gives them. −1 is left out.
    :param num_bins: of equal width, into which the probabilities are grouped.
    :param label: the curve's name in the legend, for several models on one ``ax``.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    chances, occurs = _chances_and_outcomes(probabilities, labels)
    check_count("num_bins", num_bins)
    bins = np.minimum(chances * num_bins, num_bins - 1).astype(int)
    counts = np.bincount(bins)
    is_used = counts > 0
    counts = counts[is_used]
    predicted = np.bincount(bins, chances)[is_used] / counts
    seen = np.bincount(bins, occurs)[is_used] / counts

    ax = axes_or_new(ax, (4.4, 4))
    if not ax.has_data():
        ax.fill_between(predicted, *_band(counts, predicted.clip(0, 1)), **_BAND)
    ax.plot(predicted, seen, "o-", label=label)
    return _finish(ax, "predicted probability", "observed frequency")


def _chances_and_outcomes(probabilities: object, labels: object) -> tuple[np.ndarray, np.ndarray]:
    """Flat, with an entry for each class of each known label."""
    chances = as_array("probabilities", probabilities)
    truth = as_array("labels", labels)
    classes = np.array([1]) if chances.shape == truth.shape else np.arange(chances.shape[-1])
    is_in_range = (chances >= 0) & (chances <= 1 + 1e-5)
    if truth.shape not in (chances.shape, chances.shape[:-1]) or not is_in_range.all():
        raise ValueError(
            f"probabilities must lie in [0, 1], with the labels' shape {truth.shape} and an axis "
            "of classes."
        )
    if not np.isin(truth, range(-1, classes[-1] + 1)).all() or not (truth >= 0).any():
        raise ValueError(
            f"labels must hold indices from 0 to {classes[-1]}, or -1. Convert them with "
            "dtf.encode."
        )
    is_known = truth >= 0
    occurs = truth[is_known, None] == classes
    return chances[is_known].ravel(), occurs.ravel()


def _band(num_trials: int | np.ndarray, chance: float | np.ndarray) -> np.ndarray:
    """The lower and upper share of successes."""
    return np.array(binom.interval(0.95, num_trials, chance)) / num_trials


def _finish(ax: Axes, across: str, up: str) -> Axes:
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=0.8, linestyle="--")
    ax.set(xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.legend(fontsize="small")
    return ax


def _ranks(draws: object, truth: object) -> np.ndarray:
    """Spread at random within ties and between ranks, so that calibrated ones are uniform."""
    samples = as_array("samples", draws)
    target = as_array("target", truth)
    if samples.shape[1:] != target.shape or not samples.ndim:
        raise ValueError(
            f"samples has shape {samples.shape}. Pass (num_samples, *target.shape), for "
            f"{target.shape}."
        )
    if not samples.size:
        raise ValueError(f"samples has shape {samples.shape}: nothing to plot. Pass some data.")
    if np.isnan(samples).any() or np.isnan(target).any():
        raise ValueError("samples or target holds NaN. Drop those data.")
    num_below = (samples < target).sum(0)
    num_tied = (samples == target).sum(0)
    spread = np.random.default_rng(0).random(target.shape) * (1 + num_tied)
    return np.ravel((num_below + spread) / (len(samples) + 1))
