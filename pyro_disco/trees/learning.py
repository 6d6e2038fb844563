"""The whole of training: boosted stages, then trees, then their tables."""

from dataclasses import replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from pyro_disco.checks import warn
from pyro_disco.memory import check_fits
from pyro_disco.progress import progress_bar
from pyro_disco.ranks import Team
from pyro_disco.threads import thread_map
from pyro_disco.trees.boosting import Ensemble
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.examples import Example, TrainingSet
from pyro_disco.trees.factor_types import reach_of
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.forest import MIN_LEAF_SIZE, arity_of, factor_type_of_nodes, grow_forests
from pyro_disco.trees.model import Structure
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.selection import WeightFitter
from pyro_disco.trees.stages import banks_after_a_stage, fit_stage, num_marginal_planes
from pyro_disco.trees.tiles import Tile, cut_into_tiles, group_of_pixels, held_out_groups
from pyro_disco.trees.unrolled import Tables, Unrolled, unroll

MAX_TABLE_SIZE = 2**16
_BYTES_PER_ENTRY = 320  # measured: gradients, the optimisers' histories and the trials' copies
_USUAL_DEPTH = 6
_NO_TARGET = "No labelled pixel is left to predict. Set given to ignore_label wherever it will be unknown."


def learn(
    recipe: Recipe, features: FeatureTests, examples: TrainingSet, team: Team, rng: np.random.Generator
) -> tuple[Structure, Tables]:
    """Every rank passes a generator in the same state, and gets the same result."""
    if not examples.shared:
        raise ValueError(_NO_TARGET)
    (images, labels, given, patches), num_labels = zip(*examples.shared, strict=True), len(examples.code.classes)
    features = features.calibrate(images)
    spare = num_marginal_planes(features, num_labels) if recipe.num_stages else 0
    data = Dataset.build(features, images, labels, given, num_labels, spare, patches)
    _check_task(recipe, data)
    tiles = cut_into_tiles(data, reach_of(recipe.factor_types))
    held_out = held_out_groups(tiles) if recipe.refines else []
    expects_given = any(team.gather(any((own.given >= 0).any() for own in examples.shared + examples.private)))
    with progress_bar(show=recipe.progress and team.rank == 0, total=recipe.num_stages + 2, leave=False) as bar:
        stages, forests = _grow(recipe, features, data, group_of_pixels(data, tiles), held_out, team, rng, bar)
        _check_tables_fit(sum(len(own.tests) * num_labels ** arity_of(own) for own in forests))
        background = _background_label(features, examples.shared)
        structure = Structure(features, recipe.factor_types, stages, forests, num_labels, background, expects_given)
        kept = _units(recipe, [tile for tile in tiles if tile.group not in held_out])
        training = thread_map(partial(unroll, forests, data), team.own(kept))
        validation = thread_map(partial(unroll, forests, data), [tile for tile in tiles if tile.group in held_out])
        del data
        training += _unroll_private(recipe, structure, examples.private)
        if not all(team.gather(bool(training))):
            raise ValueError(f"The labelled images are too few to share among {team.size} ranks. Use fewer ranks.")
        _warn_of_untrained_types(recipe, forests, training + validation, team)

        bar.set_description("Fitting tables")
        own_rng = rng if team.size == 1 else rng.spawn(team.size)[team.rank]
        fitter = WeightFitter(recipe, forests, training, validation, own_rng, bar.set_postfix_str, team)
        factor_types, weights = fitter.search() if recipe.refines else fitter.convex_fit()
    team.follow_first_(weights.tensors())
    if not all(tensor.isfinite().all() for tensor in weights.tensors()):
        raise FloatingPointError("Training diverged. Use prior scales between 0.001 and 100.")
    return replace(structure, factor_types=factor_types), weights


def _grow(
    recipe: Recipe,
    features: FeatureTests,
    data: Dataset,
    groups: np.ndarray,
    held_out: list[int],
    team: Team,
    rng: np.random.Generator,
    bar: tqdm,
) -> tuple[list[Ensemble], list[Forest]]:
    stages = []
    for number in range(recipe.num_stages):
        bar.set_description(f"Boosting unaries, stage {number + 1}")
        stages.append(fit_stage(data, groups, features, number == 0, rng, team))
        bar.update()
    bar.set_description("Growing trees")
    banks = banks_after_a_stage(features, data.num_labels) if stages else features.banks()
    pixels = np.flatnonzero(data.is_target & ~np.isin(groups, held_out))
    forests = grow_forests(data, pixels, recipe.factor_types, banks, features.num_tests, rng, team)
    bar.update()
    return stages, forests


def _units(recipe: Recipe, tiles: list[Tile]) -> list[Tile]:
    """Tiles serve the refinement as minibatches, at the price of the factors across their edges."""
    return tiles if recipe.refines else [Tile(image) for image in dict.fromkeys(tile.image for tile in tiles)]


def _unroll_private(recipe: Recipe, structure: Structure, examples: list[Example]) -> list[Unrolled]:
    """The boosted stages have not seen these, so they need no cross-fitting."""
    if not examples:
        return []
    images, labels, given, patches = zip(*examples, strict=True)
    data = structure.read(images, given, patches, labels)
    tiles = cut_into_tiles(data, reach_of(recipe.factor_types)) if data.is_target.any() else []
    return thread_map(partial(unroll, structure.forests, data), _units(recipe, tiles))


def _check_task(recipe: Recipe, data: Dataset) -> None:
    if not data.is_target.any():
        raise ValueError(_NO_TARGET)
    arity = max(kind.arity for kind in recipe.factor_types)
    if data.num_labels**arity > MAX_TABLE_SIZE:
        raise ValueError(
            f"A factor of {arity} pixels with {data.num_labels} classes has over {MAX_TABLE_SIZE:,} table entries. "
            "Use smaller factors."
        )
    # Deeper trees are seldom full, so they are counted again once they are grown.
    most_leaves = max(int(data.is_target.sum()) // MIN_LEAF_SIZE, 1)
    num_entries = 0
    for kind in recipe.factor_types:
        num_leaves = min(2 ** (min(kind.max_depth, _USUAL_DEPTH) - 1), most_leaves)
        num_entries += kind.num_trees * (2 * num_leaves - 1) * data.num_labels**kind.arity
    _check_tables_fit(num_entries)


def _check_tables_fit(num_entries: int) -> None:
    check_fits(
        _BYTES_PER_ENTRY * num_entries,
        f"Fitting tables of {num_entries:,} entries",
        "Use fewer classes, or factor_types with fewer pairs and a lower max_depth.",
    )


def _warn_of_untrained_types(recipe: Recipe, forests: list[Forest], graphs: list[Unrolled], team: Team) -> None:
    unseen = set(range(len(recipe.factor_types)))
    for graph in graphs:
        for forest, members, leaves in zip(forests, graph.members, graph.leaves, strict=True):
            unseen -= set(factor_type_of_nodes(forest)[leaves[(graph.labels[members] >= 0).all(1)]].tolist())
        if not unseen:
            break
    if offsets := [
        list(recipe.factor_types[number].offsets) for number in sorted(set.intersection(*team.gather(unseen)))
    ]:
        warn(f"No fully labelled factor has the offsets {offsets}, so those learn nothing. Drop them, or label more.")


def _background_label(features: FeatureTests, examples: list[Example]) -> int:
    """The commonest label on the background, which may be −1. Halos have no labels, and no vote."""
    cores = [(own.image[own.patch.inner], own.labels[own.patch.inner]) for own in examples]
    found = np.concatenate([truth[features.background_of(image)] for image, truth in cores])
    return int(np.bincount(found + 1, minlength=1).argmax()) - 1
