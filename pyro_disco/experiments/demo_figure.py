"""The demo's picture."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pyro_disco.experiments.digits import HALF, Digits
from pyro_disco.plots import plot_burn_in

_NUM_DIGITS = 5
_SHOWN = {"Random forest": (1, None), "DISCO Net": (3, "MEU"), "Decision Tree Field": (3, "MAP")}


class Completions(NamedTuple):
    samples: Tensor  # (draw, digit, 24, 24)
    marginals: Tensor  # the probability of ink
    decision: Tensor


def draw_figure(test: Digits, methods: dict[str, Completions], chains: Any) -> Figure:
    groups = {"Data": {"input": test.occluded(0), "truth": test.ink}}
    groups |= {name: _columns(completions, *_SHOWN[name]) for name, completions in methods.items()}
    figure = Figure(figsize=(11.5, 7), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[2.1, 1], squeeze=False).flat
    panels = top.subfigures(
        1, len(groups), width_ratios=[len(columns) for columns in groups.values()], wspace=0.04
    )
    for panel, (name, columns) in zip(panels, groups.items(), strict=True):
        panel.suptitle(name, fontweight="bold")
        grid = panel.subplots(_NUM_DIGITS, len(columns))
        for column, (title, images) in zip(grid.T, columns.items(), strict=True):
            column[0].set_title(title, fontsize=9)
            for axes, image in zip(column, images, strict=False):
                _draw_digit(axes, image.float().numpy(), hidden=title == "input")
    axes = plot_burn_in(chains, ax=bottom.subplots())
    axes.set_title("Gibbs chains on the field of the first digit", fontweight="bold")
    return figure


def _columns(completions: Completions, num_samples: int, decision: str | None) -> dict[str, Tensor]:
    spaced = completions.samples[:: len(completions.samples) // num_samples][:num_samples]
    columns = {f"sample {number}": sample for number, sample in enumerate(spaced, 1)}
    return (
        columns
        | {"P(ink)": completions.marginals}
        | ({decision: completions.decision} if decision else {})
    )


def _draw_digit(axes: Axes, ink: np.ndarray, hidden: bool) -> None:
    """Visible ink in black, and the lower half in blue, or in grey where it is hidden."""
    colours = np.repeat(1 - ink[..., None], 3, 2)
    colours[HALF:] = 0.8 if hidden else 1 - ink[HALF:, :, None] * np.array([0.9, 0.6, 0.25])
    axes.imshow(colours)
    axes.set(xticks=[], yticks=[])
    for spine in axes.spines.values():
        spine.set_color("0.8")
