"""Draws of a label image, and quantities measured on them."""

import math

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.images.measures.measurement import Measurement
from pyro_disco.plots.canvas import axes_or_new
from pyro_disco.runtime.checks import as_array, check_count

_MOST_IN_LEGEND = 12


def plot_draws(
    image: ArrayLike | Tensor,
    draws: ArrayLike | Tensor,
    *,
    num_shown: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """The outlines of some draws over their image. They spread where the model is in doubt.

    :param image: (H, W), or with channels last or first.
    :param draws: (num_samples, H, W) labels, as ``sample`` gives them for one image.
    :param num_shown: how many of the draws to outline.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    labels = as_array("draws", draws)
    if labels.ndim != 3 or not len(labels):
        raise ValueError(
            f"draws has shape {labels.shape}. Pass (num_samples, H, W), of one image or of one "
            "slice of a volume."
        )
    labels = labels[: check_count("num_shown", num_shown)]
    picture = _as_picture(as_array("image", image), labels.shape[1:])
    ax = axes_or_new(ax, (5, 5))
    ax.imshow(picture, cmap="gray", interpolation="none")
    classes = np.unique(labels)
    colours = plt.colormaps["tab10" if len(classes) <= 10 else "tab20"]
    opacity = 1 / math.sqrt(len(labels))
    handles = []
    # Two classes share one outline.
    for place, label in enumerate(classes[1:] if len(classes) == 2 else classes):
        colour = colours((place + 1) % colours.N)
        for mask in labels == label:
            if mask.any() and not mask.all():
                ax.contour(mask, [0.5], colors=[colour], linewidths=0.8, alpha=opacity)
        handles.append(Line2D([], [], color=colour, label=str(label)))
    if len(handles) <= _MOST_IN_LEGEND:
        ax.legend(handles=handles, title="class", loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlabel="column", ylabel="row", title=f"{len(labels)} draws")
    return ax


def plot_measurement(
    measurement: Measurement, truth: ArrayLike | Tensor, *, ax: Axes | None = None
) -> Axes:
    """Each measured value, with its interval, against the truth. Intervals that miss stand out.

    :param measurement: from ``measure``.
    :param truth: the true values, in the shape of ``measurement.low``.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    truths = as_array("truth", truth)
    if truths.shape != np.shape(measurement.low):
        raise ValueError(
            f"truth has shape {truths.shape}, but the measurement has {np.shape(measurement.low)}. "
            "Give a true value for each, or measure one class with label=."
        )
    values = truths, measurement.mean, measurement.low, measurement.high
    truths, mean, low, high = map(np.ravel, values)
    holds = (low <= truths) & (truths <= high)
    misses = (truths < low) | (high < truths)
    ax = axes_or_new(ax, (4.5, 4.5))
    if (is_withheld := np.isnan(low)).any():
        ax.plot(truths[is_withheld], mean[is_withheld], "x", color="0.5", label="no interval")
    for chosen, colour, name in ((holds, "C0", "holds the truth"), (misses, "C3", "misses it")):
        ax.vlines(truths[chosen], low[chosen], high[chosen], colour, linewidth=1, label=name)
        ax.plot(truths[chosen], mean[chosen], ".", color=colour)
    ax.axline((truths.min(), truths.min()), slope=1, color="0.7", linewidth=1, zorder=0)
    count = np.count_nonzero(~is_withheld)
    title = f"{holds.sum()} of {count} {100 * measurement.level:g}% intervals hold the truth"
    ax.set(xlabel="true value", ylabel="measured value", title=title)
    ax.legend()
    return ax


def _as_picture(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Grey or RGB, from 0 to 1."""
    if image.shape[:2] != shape and image.shape[1:] == shape:
        image = np.moveaxis(image, 0, -1)
    if image.shape[:2] != shape or image.ndim > 3:
        raise ValueError(f"image has shape {image.shape}, but a draw has {shape}. Pass its image.")
    if image.ndim == 3:
        image = image[..., :3] if image.shape[2] in (3, 4) else image.mean(2)
    lowered = np.nan_to_num(image.astype(float) - np.nanmin(image))
    return lowered / (lowered.max() or 1)
