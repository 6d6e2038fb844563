"""Look inside one tree of a fitted field."""

from typing import Any, NamedTuple

import numpy as np

from pyro_disco.checks import check_count
from pyro_disco.trees.compiled.layout import REFERENCE_DEPTH, Forest
from pyro_disco.trees.field import DecisionTreeField
from pyro_disco.trees.tiles import Tile
from pyro_disco.trees.unrolled import route_factors


class Tree(NamedTuple):
    forest: Forest  # with this tree's root alone; nodes keep their numbers
    tables: np.ndarray  # each node's own, not summed along the path


def pick_tree(dtf: DecisionTreeField, factor_type: int, tree: int) -> Tree:
    structure = dtf._fitted()
    kind = structure.factor_types[check_count("factor_type", factor_type, 0, len(structure.factor_types) - 1)]
    check_count("tree", tree, 0, kind.num_trees - 1)
    forest, tables = next(
        pair for pair in zip(structure.forests, dtf.weights, strict=True) if factor_type in pair[0].factor_types
    )
    one = np.flatnonzero(forest.factor_types == factor_type)[[tree]]
    alone = forest._replace(offsets=forest.offsets[one], roots=forest.roots[one], factor_types=forest.factor_types[one])
    return Tree(alone, tables.numpy(force=True))


def mean_patches(
    dtf: DecisionTreeField, tree: Tree, images: Any, given: Any, radius: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leaves that are reached, how often, and the mean patch (leaf, side, side, C) around their factors."""
    _, images, given = dtf._read("images", images, given)
    structure, side = dtf._fitted(), 2 * radius + 1
    if structure.features.num_axes != 2:
        raise ValueError("dtf labels volumes, whose patches cannot be drawn. Use plot_tree_tables.")
    sums = np.zeros((len(tree.tables), side, side, images[0].shape[2]))
    counts = np.zeros(len(tree.tables), int)
    for image, known in zip(images, given, strict=True):
        data = structure.read([image], [known])
        members, leaves = route_factors(tree.forest, data, Tile(0), ~data.view(data.is_given, 0))
        kept = ~data.background_of(0).ravel()[members].any(1)
        rows, columns = np.divmod(members[kept, 0], image.shape[1])
        is_depth = structure.features.depth_plane is not None
        picture = ~data.background_of(0)[..., None] if is_depth else image
        scales = (
            REFERENCE_DEPTH / data.planes.values[members[kept, 0], 0].clip(min=1) if is_depth else np.ones(len(rows))
        )
        steps = np.rint(scales[:, None] * np.arange(-radius, radius + 1)).astype(int)
        across = (columns[:, None] + steps).clip(0, image.shape[1] - 1)
        for line, down in enumerate((rows[:, None] + steps).clip(0, image.shape[0] - 1).T):
            np.add.at(sums[:, line], leaves[kept], picture[down[:, None], across].astype(float))
        counts += np.bincount(leaves[kept], minlength=len(counts))
    reached = np.flatnonzero(counts)
    return reached, counts[reached], sums[reached] / counts[reached, None, None, None]
