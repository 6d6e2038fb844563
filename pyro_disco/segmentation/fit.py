"""Fit the heads, or take the user's network, and calibrate on held-out images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from pyro_disco.images.data.hold_out import (
    TO_REPORT_ON,
    Fold,
    Tile,
    choose_validation_tiles,
    group_folds,
    grouped_tiles,
    units_of_images,
)
from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.images.draws.calibration import Calibration, calibrate
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.noise_fit import USUAL_NOISE
from pyro_disco.images.measures.report import empty_report
from pyro_disco.runtime.ranks import current_team, side_by_side
from pyro_disco.segmentation.blend import Blend, fit_blend
from pyro_disco.segmentation.encoder.backbone import Backbone
from pyro_disco.segmentation.encoding import encode, knowing
from pyro_disco.segmentation.marginals import Marginals, with_given
from pyro_disco.segmentation.parts.base import Part, Task
from pyro_disco.segmentation.parts.heads import Heads
from pyro_disco.segmentation.scene import Scene, patch_by_patch

_NUM_FOLDS = 4
_ENCODERS_COST = 0.03  # the share of the held-out Brier score that it must save
_USERS_NOTE = "This holds only if the network or the tool was trained on other images than these."

Predict = Callable[[Scene], np.ndarray]  # gives logits (*shape, L)


class _Check(NamedTuple):
    """Logits of held-out tiles, and the temperature and offsets that suit them."""

    tiles: list[Tile]
    logits: list[np.ndarray]
    num_images: int
    blend: Blend
    brier: float


def fit_heads(
    task: Task,
    examples: TrainingSet,
    backbone: Backbone | None,
    num_steps: int | None,
    rng: np.random.Generator,
    bar: tqdm,
) -> tuple[Marginals, Calibration]:
    """Every rank passes a generator in the same state, and gets the same result."""
    team = current_team()
    every = group_folds(grouped_tiles(examples.shared), _NUM_FOLDS, examples.shared)
    folds = [fold for fold in every if fold.held_out] or every[:1]
    scenes = bare = _scenes_of(examples.shared + examples.private)
    encoder = None
    if backbone is not None and folds[0].held_out:  # else nothing could show that it helps
        encoder, scenes = encode(backbone, task, bare, len(examples.shared), rng, bar)
        task = task._replace(num_features=encoder.num_features)
    heads = Heads(task, len(folds), int(rng.integers(2**62)))
    heads.fit(examples, scenes, folds, num_steps, rng, bar)
    if not folds[0].held_out:
        report = empty_report("Label each class in more images.")
        blend = Blend({"network": 1.0}, (0.0,) * task.num_labels)
        return Marginals({"network": heads.cpu()}, blend), Calibration(USUAL_NOISE, report)

    bar.set_description("Fitting the noise")
    by_fold = [partial(heads.logits_of, number) for number in range(len(folds))]
    check = _check(by_fold, folds, bare, examples, task.by_slices)
    if heads.reads_features:
        with_encoder = _check(by_fold, folds, scenes, examples, task.by_slices)
        if team.gather(with_encoder.brier < (1 - _ENCODERS_COST) * check.brier)[0]:
            check = with_encoder
        else:
            heads.drop_features()
    if encoder and heads.reads_features:
        encoder = knowing(encoder, scenes[: len(examples.shared)], units_of_images(examples.shared))
        encoder = replace(encoder, content=team.gather(encoder.content)[0])
    else:
        encoder = None
    blend, calibration = team.gather((check.blend, _calibrate(check, examples, rng)))[0]
    return Marginals({"network": heads.cpu()}, blend, encoder), calibration


def calibrate_only(
    network: Part, examples: TrainingSet, rng: np.random.Generator
) -> tuple[Marginals, Calibration]:
    """The user's network, or another tool, has seen none of the images."""
    fold = Fold([], [tile._replace(group=0) for tile in grouped_tiles(examples.shared)])
    check = _check([network.logits], [fold], _scenes_of(examples.shared), examples)
    calibration = _calibrate(check, examples, rng, _USERS_NOTE)
    blend, calibration = current_team().gather((check.blend, calibration))[0]
    return Marginals({"network": network}, blend), calibration


def _scenes_of(examples: Sequence[Example]) -> list[Scene]:
    return [Scene(example.image, example.given, example.patch) for example in examples]


def _check(
    by_fold: Sequence[Predict],
    folds: Sequence[Fold],
    scenes: Sequence[Scene],
    examples: TrainingSet,
    by_slices: bool = False,
) -> _Check:
    """Each fold's predictor labels the tiles that the fold holds out."""
    num_labels = len(examples.code.classes)
    budget = TO_REPORT_ON.shared_by(len(folds))
    chosen = [choose_validation_tiles(fold, examples.shared, num_labels, budget) for fold in folds]
    by_tile = side_by_side(
        lambda number: _logits_in(chosen[number].tiles, scenes, by_fold[number], by_slices),
        range(len(folds)),
    )
    tiles = [tile for validation in chosen for tile in validation.tiles]
    logits = [values for of_fold in by_tile for values in of_fold]
    truths = [examples.shared[tile.image].targets(tile.window) for tile in tiles]
    blend, brier = fit_blend(logits, truths)
    return _Check(tiles, logits, sum(one.num_images for one in chosen), blend, brier)


def _logits_in(
    tiles: Sequence[Tile], scenes: Sequence[Scene], predict: Predict, by_slices: bool
) -> list[np.ndarray]:
    """Each image is seen as it will be at prediction, and not cut into tiles."""
    by_tile = []
    for image, its_tiles in groupby(tiles, lambda tile: tile.image):
        logits = patch_by_patch(predict, scenes[image], by_slices)
        by_tile += [logits[tile.window].copy() for tile in its_tiles]
    return by_tile


def _calibrate(
    check: _Check, examples: TrainingSet, rng: np.random.Generator, note: str = ""
) -> Calibration:
    cases = []
    for tile, logits in zip(check.tiles, check.logits, strict=True):
        example = examples.shared[tile.image]
        probabilities = with_given(check.blend({"network": logits}), example.given[tile.window])
        cases.append(
            HeldOut(probabilities, example.targets(tile.window), example.objects_in(tile.window))
        )
    units = Units.of(examples, check.tiles, check.num_images)
    return calibrate(cases, units, examples.code.reported, rng, examples.grid.aspect, note)
