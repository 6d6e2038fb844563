"""Grow the trees of a field's factor types, by information gain on each factor's joint label."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.fields.grid import list_factors
from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.splits import Limits, classes_to_split
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.planes import Bank
from pyro_disco.trees.model.forests import arity_of, join_forests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.training.one_tree import draw_pool, grow_tree, subsample

MIN_LEAF_SIZE = 8
_EXAMPLES_PER_TREE = 100_000


def grow_forests(
    table: PixelTable,
    pixels: np.ndarray,
    factor_types: Sequence[FactorType],
    banks: Sequence[tuple[Bank, float]],
    num_tests: int,
    rng: np.random.Generator,
) -> list[Forest]:
    """On the factors at ``pixels``. There is a forest for each number of pixels in a factor."""
    owners = [number for number, kind in enumerate(factor_types) for _ in range(kind.num_trees)]
    rngs = rng.spawn(len(owners))

    def grow_one(number: int) -> Forest:
        kind = factor_types[owners[number]]
        offsets = np.array(kind.offsets)
        members = _draw_factors(table, pixels, offsets, rngs[number])
        table_shape = (table.num_labels,) * kind.arity
        joint_labels = np.ravel_multi_index(tuple(table.labels[members].T), table_shape)
        limits = Limits(kind.max_depth, MIN_LEAF_SIZE, num_tests)
        near_banks = [(bank.within(kind.max_offset), share) for bank, share in banks]
        pool = draw_pool(near_banks, offsets, limits, rngs[number])
        sites = table.sites(members[:, 0])
        target = classes_to_split(joint_labels)
        tree = grow_tree(table.planes, offsets, sites, target, pool, limits, rngs[number])
        return tree._replace(factor_types=np.array([owners[number]]))

    trees = current_team().map(grow_one, range(len(owners)))
    arities = sorted({kind.arity for kind in factor_types})
    return [join_forests([tree for tree in trees if arity_of(tree) == arity]) for arity in arities]


def _draw_factors(
    table: PixelTable, pixels: np.ndarray, offsets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(factor, member): fully labelled factors that touch a sample of ``pixels``, in order."""
    is_drawn = np.zeros(len(table.labels), bool)
    is_drawn[subsample(pixels, _EXAMPLES_PER_TREE // len(offsets), rng)] = True
    by_image = [
        first_pixel + list_factors(offsets, drawn)[0]
        for first_pixel, drawn in zip(table.images[:, 0], table.views(is_drawn), strict=True)
    ]
    members = np.concatenate(by_image)
    members = members[members[:, 0].argsort()]
    return members[(table.labels[members] >= 0).all(1)]
