"""The whole of training: boosted stages, then the field's trees, then their tables."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from pyro_disco.images.data.hold_out import (
    Fold,
    Tile,
    choose_validation_tiles,
    group_folds,
    grouped_tiles,
)
from pyro_disco.images.data.training_set import Example, TrainingSet, check_has_targets
from pyro_disco.images.draws.calibration import Calibration
from pyro_disco.images.draws.held_out import Units
from pyro_disco.images.draws.noise_fit import USUAL_NOISE
from pyro_disco.images.measures.report import empty_report
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import current_team
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.factor_types import FactorType, reach_of
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.filters import FilterTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.features.marginals import banks_after_a_stage, num_marginal_planes
from pyro_disco.trees.model.forests import Tables, energies_of
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Stage
from pyro_disco.trees.model.structure import Structure
from pyro_disco.trees.model.unrolling import Unrolled, compact, unroll
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.training import limits
from pyro_disco.trees.training.cross_fitting import fit_stage
from pyro_disco.trees.training.draws import HeldOutGraph, choose_draws
from pyro_disco.trees.training.field_trees import grow_forests
from pyro_disco.trees.training.selection import WeightFitter
from pyro_disco.trees.training.strokes import UNCHECKED, learn_strokes

_FIRST_HELD_OUT = 3  # of the groups; fewer can spare none
_STROKES_COUPLING = 0.1
_UNCHECKED = empty_report("Use evaluate() on other images, or fit with the default settings.")


class Fit(NamedTuple):
    structure: Structure
    weights: Tables
    calibration: Calibration


def fit_field(
    recipe: Recipe, features: FeatureTests, examples: TrainingSet, rng: np.random.Generator
) -> Fit:
    """Every rank passes the same calibrated features and generator, and gets the same result."""
    team = current_team()
    table = _pixel_table(recipe, features, examples)
    tiles = _tiles(recipe, examples.shared, table)
    fold = _hold_out(recipe, tiles, examples)

    shows_progress = recipe.progress and team.rank == 0
    with progress_bar(show=shows_progress, total=recipe.num_stages + 3, leave=False) as bar:
        stages, forests = _grow(recipe, features, table, tiles, fold.train, rng, bar)
        structure = Structure(
            features=features,
            factor_types=recipe.factor_types,
            stages=stages,
            forests=forests,
            num_labels=table.num_labels,
            background_label=_background_label(features, examples.shared),
            expects_given=examples.has_given(),
        )
        kept = _units(recipe, fold.train)
        training = _unroll(forests, table, team.share_of(kept))
        validation = _unroll(forests, table, fold.held_out)
        # Boosted unaries are cross-fitted, so given plenty of data all is as good as held out.
        if recipe.refines and recipe.num_stages and not examples.is_scarce:
            fold = Fold([], tiles)
        checked = choose_validation_tiles(fold, examples.shared, table.num_labels)
        to_check = thread_map(partial(HeldOutGraph.of, forests, table, examples), checked.tiles)
        del table
        training += _unroll_private(recipe, structure, examples.private)
        limits.check_every_rank_has_graphs(training)
        limits.warn_of_untrained_types(recipe.factor_types, forests, training + validation)

        bar.set_description("Fitting tables")
        own_rng = rng if team.size == 1 else rng.spawn(team.size)[team.rank]
        fitter = WeightFitter(recipe, forests, training, validation, own_rng, bar.set_postfix_str)
        factor_types, weights = fitter.search() if recipe.refines else fitter.convex_fit()
        team.follow_first_(weights.tensors())
        if not weights.are_finite():
            raise FloatingPointError("Training diverged. Use prior scales between 0.001 and 100.")
        structure = replace(structure, factor_types=factor_types)
        if not to_check:
            return Fit(structure, weights, Calibration(None, _UNCHECKED))

        bar.update()
        bar.set_description("Checking the draws")
        energies = energies_of(forests, fitter.before_refit or weights)
        has_only_pairs = all(kind.arity <= 2 for kind in factor_types)
        may_use_mean_field = bool(stages) and has_only_pairs
        units = Units.of(examples, *checked)
        draws = choose_draws(to_check, units, energies, examples, rng, may_use_mean_field)
    chosen = team.gather(draws)[0]
    structure = replace(structure, mean_field_share=chosen.mean_field_share)
    return Fit(structure, weights, chosen.calibration)


def fit_to_strokes(
    calibrated: IntensityTests, examples: TrainingSet, rng: np.random.Generator
) -> Fit:
    """Strokes hold no boundary to learn pairs from, so neighbours get a weak Potts coupling."""
    features = FilterTests.like(calibrated)
    num_labels = len(examples.code.classes)
    stage = learn_strokes(features, examples.shared, num_labels, rng)
    origin = (0,) * features.num_axes
    kinds = [
        FactorType([origin, tuple(step)], max_depth=1)
        for step in np.eye(len(origin), dtype=int).tolist()
    ]
    count = len(kinds)
    roots = Forest(
        offsets=np.array([kind.offsets for kind in kinds], np.int64),
        roots=np.arange(count),
        factor_types=np.arange(count),
        tests=np.zeros((count, 2 * len(origin) + 5), np.int32),
        thresholds=np.zeros(count, np.float32),
        left_children=np.zeros(count, np.uint32),
    )
    potts = -_STROKES_COUPLING / count * torch.eye(num_labels, dtype=torch.float32, device="cpu")
    weights = Tables([potts.repeat(count, 1, 1)], potts.new_ones(()))
    structure = Structure(features, kinds, [stage], [roots], num_labels, -1, False, 1.0)
    return current_team().gather(Fit(structure, weights, Calibration(USUAL_NOISE, UNCHECKED)))[0]


def _pixel_table(recipe: Recipe, features: FeatureTests, examples: TrainingSet) -> PixelTable:
    num_labels = len(examples.code.classes)
    spare = num_marginal_planes(features, num_labels) if recipe.num_stages else 0
    table = PixelTable.of_examples(features, examples.shared, num_labels, spare)
    num_targets = int(table.is_target.sum())
    check_has_targets(num_targets)
    limits.check_planned_tables(recipe.factor_types, num_labels, num_targets)
    return table


def _tiles(recipe: Recipe, examples: list[Example], table: PixelTable) -> list[Tile]:
    reach = reach_of(recipe.factor_types)
    return grouped_tiles(examples, table.views(table.is_target), reach)


def _grow(
    recipe: Recipe,
    features: FeatureTests,
    table: PixelTable,
    tiles: list[Tile],
    train: list[Tile],
    rng: np.random.Generator,
    bar: tqdm,
) -> tuple[list[Stage], list[Forest]]:
    stages = []
    banks = features.banks()
    for number in range(recipe.num_stages):
        bar.set_description(f"Boosting unaries, stage {number + 1}")
        stages.append(fit_stage(table, tiles, features, banks, rng))
        banks = banks_after_a_stage(features, table.num_labels)
        bar.update()

    bar.set_description("Growing trees")
    pixels = np.flatnonzero(table.targets_in(train))
    forests = grow_forests(table, pixels, recipe.factor_types, banks, features.num_tests, rng)
    limits.check_grown_tables(forests, table.num_labels)
    bar.update()
    return stages, forests


def _hold_out(recipe: Recipe, tiles: list[Tile], examples: TrainingSet) -> Fold:
    """For the tables. Boosted stages learn from all groups, so with them these can spare more."""
    if not recipe.refines or max(tile.group for tile in tiles) < _FIRST_HELD_OUT:
        return Fold(tiles, [])
    num_folds = 3 if recipe.num_stages and examples.is_scarce else 7
    return group_folds(tiles, num_folds, examples.shared)[_FIRST_HELD_OUT % num_folds]


def _units(recipe: Recipe, tiles: list[Tile]) -> list[Tile]:
    """Tiles serve the refinement as minibatches, at the price of the factors across their edges."""
    if recipe.refines:
        return tiles
    return [Tile(image) for image in dict.fromkeys(tile.image for tile in tiles)]


def _unroll(forests: list[Forest], table: PixelTable, tiles: list[Tile]) -> list[Unrolled]:
    return thread_map(lambda tile: compact(unroll(forests, table, tile)), tiles)


def _unroll_private(
    recipe: Recipe, structure: Structure, examples: list[Example]
) -> list[Unrolled]:
    """The boosted stages have not seen these, so they need no cross-fitting."""
    if not examples:
        return []
    images, labels, given, patches, *_ = zip(*examples, strict=True)
    table = structure.read(images, given, patches, labels)
    if not table.is_target.any():
        return []
    return _unroll(structure.forests, table, _units(recipe, _tiles(recipe, examples, table)))


def _background_label(features: FeatureTests, examples: list[Example]) -> int:
    """The commonest label on the background, which may be −1. Halos have no labels, and no vote."""
    votes = []
    for example in examples:
        core = example.patch.inner
        votes.append(example.labels[core][features.background_of(example.image[core])])
    counts = np.bincount(np.concatenate(votes) + 1, minlength=1)
    return int(counts.argmax()) - 1
