"""The whole of training: boosted stages, then trees, then their tables."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from pyro_disco.checks import warn
from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.forest import factor_type_of_nodes, grow_forests
from pyro_disco.trees.model import Structure
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.selection import WeightFitter
from pyro_disco.trees.stages import banks_after_a_stage, fit_stage, num_marginal_planes
from pyro_disco.trees.tiles import Tile, cut_into_tiles, group_of_pixels, held_out_groups
from pyro_disco.trees.unrolled import Tables, Unrolled, unroll

MAX_TABLE_SIZE = 2**16


def learn(
    recipe: Recipe,
    features: FeatureTests,
    images: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    given: Sequence[np.ndarray],
    num_labels: int,
    rng: np.random.Generator,
) -> tuple[Structure, Tables]:
    spare = num_marginal_planes(features, num_labels) if recipe.num_stages else 0
    data = Dataset.build(features, images, labels, given, num_labels, spare)
    _check_task(recipe, data, labels, given)
    tiles = cut_into_tiles(data, max(int(np.ptp(kind.offsets, 0).max()) for kind in recipe.factor_types))
    groups = group_of_pixels(data, tiles)
    held_out = held_out_groups(tiles) if recipe.refines else []
    with tqdm(total=recipe.num_stages + 2, leave=False, disable=not recipe.progress) as bar:
        stages = []
        for number in range(recipe.num_stages):
            bar.set_description(f"Boosting unaries, stage {number + 1}")
            stages.append(fit_stage(data, groups, features, number == 0, rng))
            bar.update()

        bar.set_description("Growing trees")
        banks = banks_after_a_stage(features, num_labels) if stages else features.banks()
        pixels = np.flatnonzero(data.is_target & ~np.isin(groups, held_out))
        forests = grow_forests(data, pixels, recipe.factor_types, banks, features.num_tests, rng)
        if not recipe.refines:  # tiles serve as minibatches, at the price of the factors across their edges
            tiles = [Tile(image) for image in dict.fromkeys(tile.image for tile in tiles)]
        graphs = thread_map(partial(unroll, forests, data), tiles)
        _warn_of_untrained_types(recipe, forests, graphs)
        del data
        bar.update()

        bar.set_description("Fitting tables")
        training = [graph for graph, tile in zip(graphs, tiles, strict=True) if tile.group not in held_out]
        validation = [graph for graph, tile in zip(graphs, tiles, strict=True) if tile.group in held_out]
        fitter = WeightFitter(recipe, forests, training, validation, rng, bar.set_postfix_str)
        factor_types, weights = fitter.search() if recipe.refines else fitter.convex_fit()
    expects_given = any((image >= 0).any() for image in given)
    background = _background_label(features, images, labels)
    return Structure(features, factor_types, stages, forests, num_labels, background, expects_given), weights


def _check_task(recipe: Recipe, data: Dataset, labels: Sequence[np.ndarray], given: Sequence[np.ndarray]) -> None:
    for number, (truth, known) in enumerate(zip(labels, given, strict=True)):
        if ((truth != known) & (truth >= 0) & (known >= 0)).any():
            raise ValueError(
                f"given[{number}] contradicts labels[{number}]. It must hold true labels, and ignore_label elsewhere; "
                "it is not a mask."
            )
    if not data.is_target.any():
        raise ValueError("No labelled pixel is left to predict. Set given to ignore_label wherever it will be unknown.")
    arity = max(kind.arity for kind in recipe.factor_types)
    if data.num_labels**arity > MAX_TABLE_SIZE:
        raise ValueError(
            f"A factor of {arity} pixels with {data.num_labels} classes has over {MAX_TABLE_SIZE:,} table entries. "
            "Use smaller factors."
        )


def _warn_of_untrained_types(recipe: Recipe, forests: list[Forest], graphs: list[Unrolled]) -> None:
    unseen = set(range(len(recipe.factor_types)))
    for graph in graphs:
        for forest, members, leaves in zip(forests, graph.members, graph.leaves, strict=True):
            unseen -= set(factor_type_of_nodes(forest)[leaves[(graph.labels[members] >= 0).all(1)]].tolist())
        if not unseen:
            return
    offsets = [list(recipe.factor_types[number].offsets) for number in sorted(unseen)]
    warn(f"No fully labelled factor has the offsets {offsets}, so those learn nothing. Drop them, or label more.")


def _background_label(features: FeatureTests, images: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> int:
    """The commonest label on the background, which may be −1."""
    found = np.concatenate([truth[features.background_of(image)] for image, truth in zip(images, labels, strict=True)])
    return int(np.bincount(found + 1, minlength=1).argmax()) - 1
