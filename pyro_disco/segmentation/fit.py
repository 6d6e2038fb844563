"""Fit the parts, weigh them, and calibrate the draws on held-out images."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from tqdm.auto import tqdm

from pyro_disco.images.data.hold_out import (
    Fold,
    Tile,
    ValidationTiles,
    choose_validation_tiles,
    group_folds,
    grouped_tiles,
)
from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.images.draws.calibration import USUAL_NOISE, Calibration, HeldOut, calibrate
from pyro_disco.images.measures.report import empty_report
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.blend import Blend, fit_blend
from pyro_disco.segmentation.marginals import Marginals, patch_by_patch, with_given
from pyro_disco.segmentation.parts import PARTS, USERS_PARTS
from pyro_disco.segmentation.parts.base import Part, Task, Training
from pyro_disco.segmentation.parts.trees import BoostedTrees
from pyro_disco.trees.training.strokes import UNCHECKED, learn_strokes

_NUM_FOLDS = 4  # the last group's is used, and the next but one
_USERS_NOTE = "This holds only if the network was trained on other images than these."


def fit_to_strokes(
    task: Task, examples: TrainingSet, rng: np.random.Generator
) -> tuple[Marginals, Calibration]:
    """A network has too little to learn from."""
    stage = learn_strokes(task.features, examples.shared, task.num_labels, rng)
    trees = BoostedTrees(task.features, stage, task.num_labels)
    marginals = Marginals({"trees": trees}, Blend.even(["trees"], task.num_labels))
    return current_team().gather(marginals)[0], Calibration(USUAL_NOISE, UNCHECKED)


def fit_parts(
    task: Task, examples: TrainingSet, num_steps: int | None, rng: np.random.Generator, bar: tqdm
) -> tuple[Marginals, Calibration]:
    """Every rank passes a generator in the same state, and gets the same result."""
    tiles = grouped_tiles(examples.shared)
    if task.module is None:
        last = max(tile.group for tile in tiles)
        every = group_folds(tiles, _NUM_FOLDS, examples.shared)
        folds = [every[last % _NUM_FOLDS], every[(last - 2) % _NUM_FOLDS]]
        folds = [fold for fold in folds if fold.held_out] or folds[:1]
    else:  # the user's network has seen none of the images
        folds = [Fold([], [tile._replace(group=0) for tile in tiles])]
    checked = folds if examples.is_scarce else folds[:1]
    training = Training(examples, tiles, folds, len(checked), num_steps, rng, bar)
    kinds = PARTS if task.module is None else USERS_PARTS
    fitted = {name: kind.fit(task, training) for name, kind in kinds.items()}

    bar.set_description("Fitting the noise")
    if folds[0].held_out:
        by_fold = [
            choose_validation_tiles(fold, examples.shared, task.num_labels, len(checked))
            for fold in checked
        ]
        parts = {name: part.by_fold for name, part in fitted.items()}
        weighed = _weigh(parts, by_fold, examples, rng, is_users=task.module is not None)
        blend, calibration = current_team().gather(weighed)[0]
    else:
        blend = Blend.even(fitted, task.num_labels)
        calibration = Calibration(USUAL_NOISE, empty_report("Label each class in more images."))
    return Marginals({name: fitted[name].finish() for name in blend.weights}, blend), calibration


def _weigh(
    parts: Mapping[str, Sequence[Part]],
    by_fold: Sequence[ValidationTiles],
    examples: TrainingSet,
    rng: np.random.Generator,
    is_users: bool,
) -> tuple[Blend, Calibration]:
    """Each fold's version of a part predicts the tiles that the fold holds out."""
    tiles = [tile for validation in by_fold for tile in validation.tiles]
    truths = [examples.shared[tile.image].targets(tile.window) for tile in tiles]
    logits: dict[str, list[np.ndarray]] = {name: [] for name in parts}
    for name, versions in parts.items():
        for part, validation in zip(versions, by_fold, strict=False):
            logits[name] += _logits_in(validation.tiles, examples.shared, part)

    def at_targets(by_tile: list[np.ndarray]) -> np.ndarray:
        pairs = zip(by_tile, truths, strict=True)
        return np.concatenate([values[truth >= 0] for values, truth in pairs])

    pooled = {name: at_targets(by_tile) for name, by_tile in logits.items()}
    blend = fit_blend(pooled, at_targets(truths), fits_biases=is_users)
    held_out = []
    for number, tile in enumerate(tiles):
        probabilities = blend({name: by_tile[number] for name, by_tile in logits.items()})
        given = examples.shared[tile.image].given[tile.window]
        held_out.append(HeldOut(with_given(probabilities, given), truths[number]))
    num_images = sum(validation.num_images for validation in by_fold)
    note = _USERS_NOTE if is_users else ""
    return blend, calibrate(held_out, examples.code.classes, num_images, rng, note)


def _logits_in(tiles: Sequence[Tile], examples: Sequence[Example], part: Part) -> list[np.ndarray]:
    """The part sees each image as it will at prediction, and not cut into tiles."""
    by_tile = []
    for image, its_tiles in groupby(tiles, lambda tile: tile.image):
        example = examples[image]
        logits = patch_by_patch(part.logits, example.image, example.given, example.patch)
        by_tile += [logits[tile.window].copy() for tile in its_tiles]
    return by_tile
