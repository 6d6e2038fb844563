"""What the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter


def axes_or_new(ax: Axes | None, size: tuple[float, float]) -> Axes:
    return ax or plt.figure(figsize=size, layout="constrained").subplots()


def show_map(
    ax: Axes | None, values: np.ndarray, title: str, ticks: list[float] | None = None, **style: Any
) -> Axes:
    ax = axes_or_new(ax, (5, 4))
    image = ax.imshow(values, interpolation="none", **style)
    bar = ax.figure.colorbar(image, ax=ax, label=title, ticks=ticks, format="%g")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    ax.set(xlabel="column", ylabel="row", facecolor="0.8")
    ax.locator_params(integer=True)
    return ax
