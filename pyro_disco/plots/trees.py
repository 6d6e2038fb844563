"""What a Decision Tree Field learned."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from pyro_disco.plots.canvas import axes_or_new
from pyro_disco.runtime.checks import check_count
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.inspection import Tree, mean_patches, pick_tree

_LEVEL_HEIGHT = 1.5


def plot_tree_tables(
    dtf: DecisionTreeField,
    factor_type: int,
    tree: int = 0,
    *,
    max_depth: int = 4,
    ax: Axes | None = None,
) -> Axes:
    """The top of a tree, each node showing the energies summed from the root down to it.

    Blue attracts and red repels. Rows are the first pixel's classes, and columns those of the other pixels.

    :param factor_type: a place in ``dtf.factor_types_``.
    """
    chosen = pick_tree(dtf, factor_type, tree)
    nodes = _lay_out(chosen, check_count("max_depth", max_depth, maximum=8))
    ax = axes_or_new(ax, (9, 5))
    colours = CenteredNorm(halfrange=max(abs(table).max() for _, table, _, _ in nodes) or 1)
    for node, table, (x, y), (parent_x, parent_y) in nodes:
        ax.plot([x, parent_x], [y, parent_y], color="0.6", linewidth=0.8, zorder=-1)
        height = 0.4 if table.ndim > 1 else 0.15
        image = ax.imshow(
            table.reshape(len(table) if table.ndim > 1 else 1, -1),
            "RdBu_r",
            colours,
            extent=(x - 0.4, x + 0.4, y - height, y + height),
        )
        ax.text(
            x,
            y - height - 0.05,
            str(node - chosen.forest.roots[0]),
            ha="center",
            va="top",
            fontsize=8,
        )
    places = np.array([place for _, _, place, _ in nodes])
    ax.set(
        xlim=(places[:, 0].min() - 0.5, places[:, 0].max() + 0.5),
        ylim=(places[:, 1].min() - 0.7, 0.5),
    )
    offsets, classes = list(dtf.factor_types_[factor_type].offsets), dtf.classes_.tolist()
    ax.set_title(
        f"Energies at each node for the pixels {offsets}\nover the classes {classes}", fontsize=10
    )
    ax.set_axis_off()
    ax.figure.colorbar(image, ax=ax, label="energy (blue attracts)", shrink=0.6)
    return ax


def _lay_out(
    tree: Tree, max_depth: int
) -> list[tuple[int, np.ndarray, tuple[float, float], tuple[float, float]]]:
    """Each node with its summed table, its place and its parent's place."""
    root = int(tree.forest.roots[0])
    nodes = [(root, tree.tables[root], (0.0, 0.0), (0.0, 0.0))]
    for node, table, (x, y), _ in nodes:
        depth, left = round(-y / _LEVEL_HEIGHT) + 1, int(tree.forest.left_children[node])
        if left and depth < max_depth:
            for child, side in ((left, -1), (left + 1, 1)):
                place = x + side * 2.0 ** (max_depth - depth - 2), y - _LEVEL_HEIGHT
                nodes.append((child, table + tree.tables[child], place, (x, y)))
    return nodes


def plot_leaf_patches(
    dtf: DecisionTreeField,
    images: Any,
    factor_type: int,
    tree: int = 0,
    *,
    given: Any = None,
    radius: int = 8,
    max_leaves: int = 32,
    ax: Axes | None = None,
) -> Axes:
    """The mean patch that reaches each of a tree's busiest leaves, as in figure 5 of the DTF supplement.

    Dots mark the factor's pixels. Depth images show their depth-normalised silhouettes; images that are not
    RGB show the mean of their channels.
    """
    chosen, side = pick_tree(dtf, factor_type, tree), 2 * check_count("radius", radius) + 1
    leaves, counts, patches = mean_patches(dtf, chosen, images, given, radius)
    if not len(leaves):
        raise ValueError(
            "No factor of this type fits in images. Pass larger ones, or leave more pixels free."
        )
    shown = np.argsort(-counts, kind="stable")[: check_count("max_leaves", max_leaves)]
    patches = (patches - patches[shown].min()) / (np.ptp(patches[shown]) or 1)
    pictures = patches if patches.shape[3] == 3 else patches.mean(3, keepdims=True).repeat(3, 3)
    ax = axes_or_new(ax, (9, 6))
    num_columns, offsets = math.ceil(math.sqrt(2 * len(shown))), chosen.forest.offsets[0]
    for place, leaf in enumerate(shown):
        y, x = 1.3 * side * (place // num_columns), 1.1 * side * (place % num_columns)
        ax.imshow(pictures[leaf], extent=(x - side / 2, x + side / 2, y + side / 2, y - side / 2))
        ax.plot(x + offsets[:, 1], y + offsets[:, 0], ".", color="tab:red", markersize=3)
        ax.text(
            x,
            y - side / 2,
            f"{leaves[leaf] - chosen.forest.roots[0]}: {counts[leaf] / counts.sum():.1%}",
            ha="center",
            va="bottom",
            fontsize=8,
        )
    ax.set(xlim=(-0.6 * side, (1.1 * num_columns - 0.5) * side), ylim=(y + 0.6 * side, -0.8 * side))
    ax.set_title("Mean patch at each leaf (node: share of the factors)", fontsize=10)
    ax.set_axis_off()
    return ax
