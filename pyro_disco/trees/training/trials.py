"""Settle by short trials whether to normalise the images, and whether trees may test position.

Either harms new images unless it is needed, so either must show a clear gain on held-out ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pyro_disco.images.training_set import Example, TrainingSet
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.training.cross_fitting import draw_pixels
from pyro_disco.trees.training.oblivious import boost_oblivious

_FEWEST_IMAGES = 3
_MOST_IMAGES = 120
_MOST_PIXELS = 1_600_000
_NUM_FOLDS = 2
_PIXELS_IN_A_FOLD = 30_000
NUM_ROUNDS = 30
# Of the Brier score. Position helps a few trees more than it helps many.
_CLEAR_GAINS = {"normalizes": 0.04, "tests_position": 0.06}
_LEAST_GAIN = 1e-3  # where nearly all is right, ratios mean nothing
_STANDARD_ERRORS = 2


class Choices(NamedTuple):
    normalizes: bool
    tests_position: bool


def run_trials(
    features: IntensityTests, normalize: bool | None, examples: TrainingSet, seed: int
) -> Choices:
    """What the user has set stays."""
    chosen = Choices(bool(normalize), bool(features.position))
    some = _some_images(examples.shared)
    # The patches of one image share its levels.
    if len({own.levels.tobytes() for own in some}) < _FEWEST_IMAGES:
        return chosen
    rivals = {"normalizes": normalize, "tests_position": features.position}
    errors = None
    for name in (name for name, value in rivals.items() if value is None):
        if errors is None:
            errors = _errors(features, chosen, some, len(examples.code.classes), seed)
        rival = chosen._replace(**{name: True})
        rival_errors = _errors(features, rival, some, len(examples.code.classes), seed)
        if _is_clearly_better(rival_errors, errors, _CLEAR_GAINS[name]):
            chosen = rival
            errors = rival_errors
    return chosen


def _some_images(examples: Sequence[Example]) -> list[Example]:
    labelled = [own for own in examples if (own.targets() >= 0).any()]
    affordable = _MOST_PIXELS / np.mean([own.labels.size for own in labelled])
    count = min(max(int(affordable), 2 * _NUM_FOLDS), _MOST_IMAGES, len(labelled))
    return [labelled[place * len(labelled) // count] for place in range(count)]


def _errors(
    features: IntensityTests,
    choices: Choices,
    examples: Sequence[Example],
    num_labels: int,
    seed: int,
) -> np.ndarray:
    """(image,): the Brier score of a few trees that learned from other images."""
    rng = np.random.default_rng(seed)
    if choices.normalizes:
        examples = [own.normalized() for own in examples]
    features = features.with_measurements(position=choices.tests_position)
    features = features.calibrate([own.image for own in examples])
    table = PixelTable.of_examples(features, examples, num_labels)
    owners = np.repeat(np.arange(len(examples)), [own.labels.size for own in examples])
    totals = np.zeros(len(examples))
    counts = np.zeros(len(examples))
    for fold in range(_NUM_FOLDS):
        is_held_out = owners % _NUM_FOLDS == fold
        train = draw_pixels(table, table.is_target & ~is_held_out, _PIXELS_IN_A_FOLD, rng)
        held_out = draw_pixels(table, table.is_target & is_held_out, _PIXELS_IN_A_FOLD, rng)
        banks = features.banks()
        boost_oblivious(table.planes, train, held_out, banks, features.num_tests, rng, NUM_ROUNDS)
        chances = softmax(-held_out.energies[:, :num_labels], 1)
        squares = ((chances - np.eye(num_labels)[held_out.labels]) ** 2).sum(1)
        images = owners[held_out.sites[:, 0]]
        totals += np.bincount(images, squares, len(examples))
        counts += np.bincount(images, minlength=len(examples))
    return totals / np.maximum(counts, 1)


def _is_clearly_better(errors: np.ndarray, others: np.ndarray, share: float) -> bool:
    gains = others - errors
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return gains.mean() > max(share * others.mean(), _LEAST_GAIN, _STANDARD_ERRORS * standard_error)
