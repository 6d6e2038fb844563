"""A DiscoField's boosted trees."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.images.folds import Tile
from pyro_disco.images.training_set import Example
from pyro_disco.segmentation.parts import BoostedTrees
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.training.boosting import join_ensembles
from pyro_disco.trees.training.cross_fitting import boost_among


def boost_trees(
    features: IntensityTests,
    examples: Sequence[Example],
    num_labels: int,
    learned: Sequence[Tile],
    held_out: Sequence[Tile],
    rng: np.random.Generator,
) -> BoostedTrees:
    """The held-out tiles say when to stop."""
    images, labels, given, patches = zip(*examples, strict=True)
    table = PixelTable.build(features, images, labels, given, num_labels, 0, patches)

    def targets_of(tiles: Sequence[Tile]) -> np.ndarray:
        is_inside = np.zeros(len(table.labels), bool)
        for tile in tiles:
            table.view(is_inside, tile.image)[tile.window] = True
        return is_inside & table.is_target

    masks = targets_of(learned), targets_of(held_out or learned)
    return BoostedTrees(features, boost_among(table, *masks, features, features.banks(), rng))


def averaged(first: BoostedTrees, second: BoostedTrees) -> BoostedTrees:
    return BoostedTrees(first.features, join_ensembles([first.ensemble, second.ensemble], 0.5))
