"""A few labelled images of a new batch: which to choose, and how they recalibrate a model."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.images.base import Query
from pyro_disco.images.data.hold_out import (
    TO_REPORT_ON,
    Fold,
    choose_validation_tiles,
    grouped_tiles,
)
from pyro_disco.images.data.patches import whole
from pyro_disco.images.data.training_set import Example
from pyro_disco.images.draws.bias import no_surer_than
from pyro_disco.images.draws.calibration import Calibration, calibrate
from pyro_disco.images.draws.correction import Correction, fit_correction
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.no_data import lacks_data


def new_examples(
    query: Query, truths: Sequence[np.ndarray], code: LabelCode, learnt_from: Sequence[int]
) -> list[Example]:
    """Each is a group of its own, with its copies, so that it is held out whole."""
    examples = []
    for number, name in enumerate(query.entries.names):
        image, key = query.images[number], query.keys[number]
        truth = query.originals[number].regridding.labels(truths[number])
        labels = np.where(lacks_data(image), np.int16(-1), code.for_model(truth))
        if not (labels >= 0).any():
            raise ValueError(f"{name} has no labelled pixel to learn from. Label some, or drop it.")
        if key in learnt_from:
            raise ValueError(
                f"The model has learned from {name}, so its errors there are too small to "
                "calibrate on. Pass other images, or adapt the model that came before."
            )
        patch = whole(labels.shape)
        example = Example(image, labels, query.given[number], patch, np.empty(0), key)
        examples.append(example._replace(objects=truth) if code.are_objects else example)
    if len(set(query.keys)) < 2:
        raise ValueError("One image cannot show how images differ. Pass about five to adapt().")
    return examples


def recalibrate(
    examples: Sequence[Example],
    probabilities: Sequence[np.ndarray],
    classes: np.ndarray,
    rng: np.random.Generator,
    aspect: tuple[float, float] = (1, 1),
) -> tuple[Correction, Calibration]:
    """:param probabilities: of each example, by a model that has not learned from it."""
    fold = Fold([], grouped_tiles(examples))
    tiles, num_images = choose_validation_tiles(fold, examples, len(classes), TO_REPORT_ON)
    cases = [
        HeldOut(
            probabilities[image][window],
            examples[image].labels[window],
            examples[image].objects_in(window),
        )
        for image, window, _ in tiles
    ]
    correction, _ = fit_correction(cases)
    cases = [case._replace(probabilities=correction.apply(case.probabilities)) for case in cases]
    units = Units([examples[tile.image].group for tile in tiles], num_images)
    return correction, calibrate(cases, units, classes, rng, aspect)


def heeding(calibration: Calibration, earlier: Calibration) -> Calibration:
    """What the first model's held-out images showed."""
    if calibration.errors is None or earlier.errors is None:
        return calibration
    ratio = earlier.report.num_images / calibration.report.num_images
    return calibration._replace(errors=no_surer_than(earlier.errors, calibration.errors, ratio))


def representatives(doubts: Sequence[float], count: int, rng: np.random.Generator) -> list[int]:
    """One at random from each stratum of doubt. The most doubtful alone would bias a total."""
    strata = np.array_split(np.argsort(doubts, kind="stable"), min(count, len(doubts)) or 1)
    return sorted(int(rng.choice(stratum)) for stratum in strata if len(stratum))
