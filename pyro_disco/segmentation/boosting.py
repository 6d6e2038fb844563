"""A DiscoField's boosted trees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pyro_disco.images.folds import Tile
from pyro_disco.images.training_set import Example
from pyro_disco.segmentation.parts import BoostedTrees
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import join_stages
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
    table = PixelTable.of_examples(features, examples, num_labels)

    def targets_of(tiles: Sequence[Tile]) -> np.ndarray:
        is_inside = np.zeros(len(table.labels), bool)
        for tile in tiles:
            table.view(is_inside, tile.image)[tile.window] = True
        return is_inside & table.is_target

    masks = targets_of(learned), targets_of(held_out or learned)
    ensemble = boost_among(table, *masks, features, features.banks(), rng)
    return BoostedTrees(features, ensemble, num_labels)


def averaged(all_trees: Sequence[BoostedTrees]) -> BoostedTrees:
    mean = join_stages([own.ensemble for own in all_trees], 1 / len(all_trees))
    return replace(all_trees[0], ensemble=mean)
