"""Fit a boosted stage so that later steps see it as it will be on new images.

A stage is far more accurate on the images that it learned from. Trees that learned from those
outputs would trust it blindly, so each of several ensembles leaves one fold of the images out and
labels only that fold. New images get the ensembles' mean.
"""

from collections.abc import Sequence

import numpy as np

from pyro_disco.images.data.hold_out import MOST_IN_ONE_FOLD, Tile, group_folds
from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.planes import Bank
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Stage, join_stages, set_energies, show_marginals
from pyro_disco.trees.training.boosting import Pixels, boost
from pyro_disco.trees.training.oblivious import boost_oblivious
from pyro_disco.trees.training.one_tree import subsample

NUM_FOLDS = 4
_TRAINING_PIXELS = 200_000
_HELD_OUT_PIXELS = 40_000


def fit_stage(
    table: PixelTable,
    tiles: Sequence[Tile],
    features: FeatureTests,
    banks: Sequence[tuple[Bank, float]],
    rng: np.random.Generator,
) -> Stage:
    """Leaves the held-out energies and marginals in ``table``."""
    held_out = [fold.held_out for fold in group_folds(tiles, NUM_FOLDS) if fold.held_out]
    num_folds = len(held_out)
    folds = np.zeros(len(table.labels), np.uint8)
    for fold, its_tiles in enumerate(held_out):
        for tile in its_tiles:
            table.view(folds, tile.image)[tile.window] = fold
    is_target = table.is_target
    is_never_held_out = np.isin(table.labels, _classes_of_one_fold(table, folds)) | (num_folds == 1)
    rngs = rng.spawn(num_folds)

    def fit_fold(fold: int) -> Stage:
        is_inside = folds == fold
        is_trained_on = is_target & (~is_inside | is_never_held_out)
        return _boost_among(
            table, is_trained_on, is_target & is_inside, features, banks, rngs[fold]
        )

    ensembles = current_team().map(fit_fold, range(num_folds))
    for fold, ensemble in enumerate(ensembles):
        set_energies(table, ensemble, (folds == fold) & ~table.is_given)
    show_marginals(table, features)
    return join_stages(ensembles, 1 / num_folds)


def _boost_among(
    table: PixelTable,
    is_trained_on: np.ndarray,
    is_held_out: np.ndarray,
    features: FeatureTests,
    banks: Sequence[tuple[Bank, float]],
    rng: np.random.Generator,
) -> Stage:
    """On samples of the pixels of two masks (pixel,)."""
    train = draw_pixels(table, is_trained_on, _TRAINING_PIXELS, rng)
    held_out = draw_pixels(table, is_held_out, _HELD_OUT_PIXELS, rng)
    booster = boost_oblivious if features.suits_oblivious_trees else boost
    return booster(table.planes, train, held_out, banks, features.num_tests, rng)


def _classes_of_one_fold(table: PixelTable, folds: np.ndarray) -> np.ndarray:
    """Holding these out would teach later steps, wrongly, that the stage never predicts them."""
    is_target = table.is_target
    cells = table.labels[is_target] * NUM_FOLDS + folds[is_target]
    counts = np.bincount(cells, minlength=table.num_labels * NUM_FOLDS).reshape(-1, NUM_FOLDS)
    return np.flatnonzero(counts.max(1) > MOST_IN_ONE_FOLD * counts.sum(1))


def draw_pixels(
    table: PixelTable, among: np.ndarray, count: int, rng: np.random.Generator
) -> Pixels:
    pixels = subsample(np.flatnonzero(among), count, rng)
    return Pixels(table.sites(pixels), table.labels[pixels], table.num_labels)
