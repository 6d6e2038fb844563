"""What a Decision Tree Field learned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.plots.canvas import axes_or_new
from pyro_disco.runtime.checks import check_count
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.inspection import Tree, mean_patches, pick_tree

_LEVEL_HEIGHT = 1.5


class _Node(NamedTuple):
    number: int
    table: np.ndarray  # summed from the root
    place: tuple[float, float]
    parent_place: tuple[float, float]
    depth: int


def plot_tree_tables(
    dtf: DecisionTreeField,
    factor_type: int,
    tree: int = 0,
    *,
    max_depth: int = 4,
    ax: Axes | None = None,
) -> Axes:
    """The top of a tree, each node showing the energies summed from the root down to it.

    Blue attracts and red repels. Rows are the first pixel's classes, and columns those of the other
    pixels.

    :param dtf: a fitted field.
    :param factor_type: a place in ``dtf.factor_types_``.
    :param tree: which of that type's trees, counted from 0.
    :param max_depth: the levels to show, from 1 (the root alone) to 8.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    chosen = pick_tree(dtf, factor_type, tree)
    nodes = _lay_out(chosen, check_count("max_depth", max_depth, maximum=8))
    ax = axes_or_new(ax, (9, 5))
    largest = max(abs(node.table).max() for node in nodes)
    colours = CenteredNorm(halfrange=largest or 1)
    for node in nodes:
        image = _draw_node(ax, node, str(node.number - nodes[0].number), colours)

    xs, ys = np.array([node.place for node in nodes]).T
    ax.set(xlim=(xs.min() - 0.5, xs.max() + 0.5), ylim=(ys.min() - 0.7, 0.5))
    offsets = list(dtf.factor_types_[factor_type].offsets)
    classes = dtf.classes_.tolist()
    title = f"Energies at each node for the pixels {offsets}\nover the classes {classes}"
    ax.set_title(title, fontsize=10)
    ax.set_axis_off()
    ax.figure.colorbar(image, ax=ax, label="energy (blue attracts)", shrink=0.6)
    return ax


def _draw_node(ax: Axes, node: _Node, name: str, colours: CenteredNorm) -> AxesImage:
    x, y = node.place
    parent_x, parent_y = node.parent_place
    ax.plot([x, parent_x], [y, parent_y], color="0.6", linewidth=0.8, zorder=-1)
    is_unary = node.table.ndim == 1
    height = 0.15 if is_unary else 0.4
    matrix = node.table.reshape(1 if is_unary else len(node.table), -1)
    image = ax.imshow(matrix, "RdBu_r", colours, extent=(x - 0.4, x + 0.4, y - height, y + height))
    ax.text(x, y - height - 0.05, name, ha="center", va="top", fontsize=8)
    return image


def _lay_out(tree: Tree, max_depth: int) -> list[_Node]:
    """Breadth first, from the root."""
    root = int(tree.forest.roots[0])
    nodes = [_Node(root, tree.tables[root], (0.0, 0.0), (0.0, 0.0), depth=1)]
    for parent in nodes:
        left = int(tree.forest.left_children[parent.number])
        if not left or parent.depth >= max_depth:
            continue
        x, y = parent.place
        reach = 2.0 ** (max_depth - parent.depth - 2)
        for child, side in ((left, -1), (left + 1, 1)):
            table = parent.table + tree.tables[child]
            place = (x + side * reach, y - _LEVEL_HEIGHT)
            nodes.append(_Node(child, table, place, parent.place, parent.depth + 1))
    return nodes


def plot_leaf_patches(
    dtf: DecisionTreeField,
    images: ArrayLike | Tensor | Sequence[ArrayLike | Tensor],
    factor_type: int,
    tree: int = 0,
    *,
    given: ArrayLike | Tensor | Sequence[ArrayLike | Tensor] | None = None,
    radius: int = 8,
    max_leaves: int = 32,
    ax: Axes | None = None,
) -> Axes:
    """The mean patch at each of a tree's busiest leaves, as in figure 5 of the DTF supplement.

    Dots mark the factor's pixels. Depth images show their depth-normalised silhouettes; images that
    are not RGB show the mean of their channels.

    :param dtf: a fitted field.
    :param images: (image, H, W) or (image, H, W, channel), as ``dtf.fit`` takes them.
    :param factor_type: a place in ``dtf.factor_types_``.
    :param tree: which of that type's trees, counted from 0.
    :param given: labels (image, H, W) that are known in advance, as ``dtf.fit`` takes them.
    :param radius: of a patch, in pixels. Its side is 2·radius + 1.
    :param max_leaves: how many leaves to show, the busiest first.
    :param ax: the matplotlib axes to draw on; by default new ones.
    """
    chosen = pick_tree(dtf, factor_type, tree)
    side = 2 * check_count("radius", radius) + 1
    leaves, counts, patches = mean_patches(dtf, chosen, images, given, radius)
    if not len(leaves):
        raise ValueError(
            "No factor of this type fits in images. Pass larger ones, or leave more pixels free."
        )
    shown = np.argsort(-counts, kind="stable")[: check_count("max_leaves", max_leaves)]
    patches = (patches - patches[shown].min()) / (np.ptp(patches[shown]) or 1)
    pictures = patches if patches.shape[3] == 3 else patches.mean(3, keepdims=True).repeat(3, 3)
    ax = axes_or_new(ax, (9, 6))
    num_columns = math.ceil(math.sqrt(2 * len(shown)))
    offsets = chosen.forest.offsets[0]
    for place, leaf in enumerate(shown):
        row, column = divmod(place, num_columns)
        x = 1.1 * side * column
        y = 1.3 * side * row
        ax.imshow(pictures[leaf], extent=(x - side / 2, x + side / 2, y + side / 2, y - side / 2))
        ax.plot(x + offsets[:, 1], y + offsets[:, 0], ".", color="tab:red", markersize=3)
        node = leaves[leaf] - chosen.forest.roots[0]
        share = counts[leaf] / counts.sum()
        ax.text(x, y - side / 2, f"{node}: {share:.1%}", ha="center", va="bottom", fontsize=8)
    ax.set(xlim=(-0.6 * side, (1.1 * num_columns - 0.5) * side), ylim=(y + 0.6 * side, -0.8 * side))
    ax.set_title("Mean patch at each leaf (node: share of the factors)", fontsize=10)
    ax.set_axis_off()
    return ax
