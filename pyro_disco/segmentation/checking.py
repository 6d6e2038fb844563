"""Weigh the parts and fit the noise, on images that the parts did not learn from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pyro_disco.images.folds import Tile, Witnesses
from pyro_disco.images.noise import SmoothNoise
from pyro_disco.images.noise_fitting import Case
from pyro_disco.images.report import Report, report_on
from pyro_disco.images.training_set import Example, TrainingSet
from pyro_disco.images.validation import fit_and_examine
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.blend import Blend, fit_blend
from pyro_disco.segmentation.marginals import patch_by_patch, with_given
from pyro_disco.segmentation.parts import BoostedTrees, TrainedNetwork, UsersNetwork

Part = TrainedNetwork | UsersNetwork | BoostedTrees


class Calibration(NamedTuple):
    blend: Blend
    noise: SmoothNoise
    validation: Report


def calibrate(
    trials: Sequence[tuple[Mapping[str, Part], Witnesses]],
    examples: TrainingSet,
    rng: np.random.Generator,
    *,
    fits_biases: bool = False,
    note: str = "",
) -> Calibration:
    """Each trial has parts of the same names, and tiles that they did not learn from."""
    tiles = [tile for _, witnesses in trials for tile in witnesses.tiles]
    truths = [examples.shared[tile.image].targets(tile.window) for tile in tiles]
    logits: dict[str, list[np.ndarray]] = defaultdict(list)
    for parts, witnesses in trials:
        for name, part in parts.items():
            logits[name] += _logits_in(witnesses.tiles, examples.shared, part)

    def of_targets(by_tile: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([own[truth >= 0] for own, truth in zip(by_tile, truths, strict=True)])

    at_targets = {name: of_targets(own) for name, own in logits.items()}
    blend = fit_blend(at_targets, of_targets(truths), fits_biases)

    cases = []
    for number, tile in enumerate(tiles):
        probabilities = blend({name: own[number] for name, own in logits.items()})
        given = examples.shared[tile.image].given[tile.window]
        cases.append(Case(with_given(probabilities, given), truths[number]))
    noise, findings = fit_and_examine(cases, rng)
    num_images = sum(witnesses.num_images for _, witnesses in trials)
    report = report_on(findings, examples.code.classes, num_images, note)
    return current_team().gather(Calibration(blend, noise, report))[0]


def _logits_in(tiles: Sequence[Tile], examples: Sequence[Example], part: Part) -> list[np.ndarray]:
    """The part sees each image as it will at prediction, and not cut into tiles."""
    by_tile = []
    for image, own_tiles in groupby(tiles, lambda tile: tile.image):
        example = examples[image]
        logits = patch_by_patch(part.logits, example.image, example.given, example.patch)
        by_tile += [logits[tile.window].copy() for tile in own_tiles]
    return by_tile
