"""Look inside one tree of a fitted field."""

from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.io.stacks import Images
from pyro_disco.runtime.checks import check_count
from pyro_disco.trees.compiled.layout import REFERENCE_DEPTH, Forest
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.unrolling import NO_LEAF, unroll


class Tree(NamedTuple):
    forest: Forest  # with this tree's root alone; nodes keep their numbers
    tables: np.ndarray  # each node's own, not summed along the path


def pick_tree(dtf: DecisionTreeField, factor_type: int, tree: int) -> Tree:
    structure = dtf._fitted()
    check_count("factor_type", factor_type, 0, len(structure.factor_types) - 1)
    check_count("tree", tree, 0, structure.factor_types[factor_type].num_trees - 1)
    place = [factor_type in forest.factor_types for forest in structure.forests].index(True)
    forest = structure.forests[place]
    one = np.flatnonzero(forest.factor_types == factor_type)[[tree]]
    alone = forest._replace(
        offsets=forest.offsets[one], roots=forest.roots[one], factor_types=forest.factor_types[one]
    )
    return Tree(alone, dtf.weights[place].numpy(force=True))


def mean_patches(
    dtf: DecisionTreeField, tree: Tree, images: Images, given: Images | None, radius: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leaves that are reached, how often, and their mean patches (leaf, side, side, C)."""
    query = dtf._read("images", images, given)
    structure = dtf._fitted()
    if structure.features.num_axes != 2:
        raise ValueError("dtf labels volumes, whose patches cannot be drawn. Use plot_tree_tables.")
    side = 2 * radius + 1
    sums = np.zeros((len(tree.tables), side, side, query.images[0].shape[2]))
    counts = np.zeros(len(tree.tables), int)
    for image, known in zip(query.images, query.given, strict=True):
        table = structure.read([image], [known])
        graph = unroll([tree.forest], table, Tile(0))
        counted = graph.leaves[0] != NO_LEAF
        leaves = graph.leaves[0][counted]
        _add_patches(sums, leaves, graph.members[0][counted, 0], image, table)
        counts += np.bincount(leaves, minlength=len(counts))
    reached = np.flatnonzero(counts)
    return reached, counts[reached], sums[reached] / counts[reached, None, None, None]


def _add_patches(
    sums: np.ndarray, leaves: np.ndarray, pixels: np.ndarray, image: np.ndarray, table: PixelTable
) -> None:
    """A depth image shows as its silhouette, with patches that shrink with distance."""
    scales = np.ones(len(pixels))
    if table.planes.depth_plane is not None:
        image = ~table.background_of(0)[..., None]
        depths = table.planes.values[table.planes.depth_plane, pixels]
        scales = REFERENCE_DEPTH / depths.clip(min=1)
    height, width = image.shape[:2]
    radius = sums.shape[1] // 2
    steps = np.rint(scales[:, None] * np.arange(-radius, radius + 1)).astype(int)
    rows = (pixels[:, None] // width + steps).clip(0, height - 1)
    columns = (pixels[:, None] % width + steps).clip(0, width - 1)
    for line, row in enumerate(rows.T):
        np.add.at(sums[:, line], leaves, image[row[:, None], columns].astype(float))
