"""Validation curves, and sampled poses on their depth images."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import nn

from pyro_disco.experiments.hands.frames import BONES, HALF_CUBE, Frames, place_in_crop
from pyro_disco.experiments.hands.networks import draw_poses

Curves = dict[str, list[tuple[float, float]]]


def draw_curves(models: dict[str, Curves]) -> Figure:
    figure = Figure(figsize=(12, 6), layout="constrained")
    grid = figure.subplots(2, 4)
    for axes, (name, curves) in zip(grid.flat, models.items(), strict=False):
        for setting, curve in curves.items():
            axes.plot(
                *np.array(curve).T,
                ".-",
                label=setting + " (diverged)" * bool(np.isinf(curve[-1][1])),
            )
        axes.update_datalim([(0, 0)])
        axes.set(
            title=name, xlabel="epoch", ylabel="validation loss, mm", xlim=(0, None), ylim=(0, None)
        )
        axes.legend(fontsize=8)
    for axes in grid.flat[len(models) :]:
        axes.remove()
    return figure


def draw_samples(networks: dict[str, nn.Module], frames: Frames, num_draws: int = 20) -> Figure:
    figure = Figure(figsize=(2.1 * len(frames), 2.1 * len(networks) + 0.6), layout="constrained")
    figure.suptitle(f"{num_draws} sampled poses in orange, and the true pose in blue")
    grid = figure.subplots(len(networks), len(frames), squeeze=False)
    for row, (name, network) in zip(grid, networks.items(), strict=True):
        (draws,) = draw_poses(network, frames.crops, num_draws)
        row[0].set_ylabel(name)
        for number, axes in enumerate(row):
            axes.imshow(frames.crops[number], cmap="gray", vmin=-1, vmax=1)
            for poses, colour, alpha in (
                (draws[:, number] / HALF_CUBE, "C1", 0.3),
                (frames.poses[[number]], "C0", 1),
            ):
                places = place_in_crop(poses.numpy(), frames.centres[number].numpy())
                lines = list(places[:, BONES].reshape(-1, 2, 2))
                axes.add_collection(
                    LineCollection(lines, color=colour, alpha=alpha, linewidth=1), autolim=False
                )
            axes.set(xticks=[], yticks=[])
    return figure
