"""Whether predictions are as sure as they should be. Bands hold 95% of calibrated results on independent data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import binom

from pyro_disco.plots.canvas import axes_or_new
from pyro_disco.runtime.checks import as_array, check_count

_BAND: dict[str, Any] = {"color": "0.85", "label": "95% band if calibrated", "zorder": 0}


def plot_pit(samples: Any, target: Any, *, num_bins: int = 20, ax: Axes | None = None) -> Axes:
    """The histogram of the targets' ranks among their draws. A U means too sure, a hump too unsure, a slope biased.

    :param samples: (num_samples, *target.shape). Each coordinate counts as a datum.
    """
    ranks, ax = _ranks(samples, target), axes_or_new(ax, (5, 3.6))
    counts, edges = np.histogram(ranks, check_count("num_bins", num_bins), (0, 1))
    low, high = np.array(binom.interval(0.95, len(ranks), 1 / num_bins)) * num_bins / len(ranks)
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
    samples: Any, target: Any, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """How often central intervals hold the target, against how often they should. Below the diagonal is too sure."""
    ranks, levels, ax = _ranks(samples, target), np.linspace(0, 1, 51), axes_or_new(ax, (4.4, 4))
    if not ax.has_data():
        ax.fill_between(
            levels, *np.array(binom.interval(0.95, len(ranks), levels)) / len(ranks), **_BAND
        )
    ax.plot(levels, np.searchsorted(np.sort(abs(2 * ranks - 1)), levels) / len(ranks), label=label)
    return _finish(ax, "level of the central interval", "share of the targets inside")


def plot_reliability(
    probabilities: Any,
    labels: Any,
    *,
    num_bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often a class occurs against its predicted probability, over all classes.

    :param probabilities: (*labels.shape, L); or for two classes, those of class 1 in the labels' shape.
    :param labels: indices on that last axis, as ``dtf.encode`` gives them. −1 is left out.
    """
    chances, truth = as_array("probabilities", probabilities), as_array("labels", labels)
    classes = np.array([1]) if chances.shape == truth.shape else np.arange(chances.shape[-1])
    if (
        truth.shape not in (chances.shape, chances.shape[:-1])
        or not ((chances >= 0) & (chances <= 1 + 1e-5)).all()
    ):
        raise ValueError(
            f"probabilities must lie in [0, 1], with the labels' shape {truth.shape} and an axis of classes."
        )
    if not np.isin(truth, range(-1, classes[-1] + 1)).all() or not (truth >= 0).any():
        raise ValueError(
            f"labels must hold indices from 0 to {classes[-1]}, or -1. Convert them with dtf.encode."
        )
    chances, occurs = chances[truth >= 0].ravel(), (truth[truth >= 0, None] == classes).ravel()
    bins = np.minimum(chances * check_count("num_bins", num_bins), num_bins - 1).astype(int)
    counts = np.bincount(bins)
    predicted, seen = (
        np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (chances, occurs)
    )
    ax, counts = axes_or_new(ax, (4.4, 4)), counts[counts > 0]
    if not ax.has_data():
        ax.fill_between(
            predicted,
            *np.array(binom.interval(0.95, counts, predicted.clip(0, 1))) / counts,
            **_BAND,
        )
    ax.plot(predicted, seen, "o-", label=label)
    return _finish(ax, "predicted probability", "observed frequency")


def _finish(ax: Axes, across: str, up: str) -> Axes:
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=0.8, linestyle="--")
    ax.set(xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1), aspect="equal")
    ax.legend(fontsize="small")
    return ax


def _ranks(samples: Any, target: Any) -> np.ndarray:
    """Spread at random within ties and between ranks, which makes them uniform for any number of calibrated draws."""
    samples, target = as_array("samples", samples), as_array("target", target)
    if samples.shape[1:] != target.shape or not samples.ndim:
        raise ValueError(
            f"samples has shape {samples.shape}. Pass (num_samples, *target.shape), for {target.shape}."
        )
    if not samples.size:
        raise ValueError(f"samples has shape {samples.shape}: nothing to plot. Pass some data.")
    if np.isnan(samples).any() or np.isnan(target).any():
        raise ValueError("samples or target holds NaN. Drop those data.")
    spread = np.random.default_rng(0).random(target.shape) * (1 + (samples == target).sum(0))
    return np.ravel(((samples < target).sum(0) + spread) / (len(samples) + 1))
