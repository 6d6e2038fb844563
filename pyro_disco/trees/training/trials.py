"""Settle by short trials whether to normalise the images, and whether trees may test position.

Either harms new images unless it is needed, so either must show a clear gain on held-out ones.
But where the exposure already varies much, a darker batch would not look unlike the training
images, and its error would go unnoticed. There any gain speaks for normalising.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pyro_disco.images.data.hold_out import group_folds, grouped_tiles
from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.images.measures.scores import brier_scores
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
_WIDE_EXPOSURE = 1.5  # the ratio of the last decile of the images' ranges to the first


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
    if len({example.levels.tobytes() for example in some}) < _FEWEST_IMAGES:
        return chosen
    rivals = {"normalizes": normalize, "tests_position": features.position}
    errors = None
    for name in (name for name, value in rivals.items() if value is None):
        if errors is None:
            errors = _errors(features, chosen, some, len(examples.code.classes), seed)
        rival = chosen._replace(**{name: True})
        rival_errors = _errors(features, rival, some, len(examples.code.classes), seed)
        if name == "normalizes" and _exposure_varies(some):
            wins = rival_errors.mean() < errors.mean()
        else:
            wins = _is_clearly_better(rival_errors, errors, _CLEAR_GAINS[name])
        if wins:
            chosen = rival
            errors = rival_errors
    return chosen


def _some_images(examples: Sequence[Example]) -> list[Example]:
    labelled = [example for example in examples if (example.targets() >= 0).any()]
    affordable = _MOST_PIXELS / np.mean([example.labels.size for example in labelled])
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
        examples = [example.normalized() for example in examples]
    features = features.with_measurements(position=choices.tests_position)
    features = features.calibrate([example.image for example in examples])
    table = PixelTable.of_examples(features, examples, num_labels)
    owners = np.repeat(np.arange(len(examples)), [example.labels.size for example in examples])
    totals = np.zeros(len(examples))
    counts = np.zeros(len(examples))
    for fold in group_folds(grouped_tiles(examples), _NUM_FOLDS):
        if not fold.train or not fold.held_out:
            continue
        train, held_out = (
            draw_pixels(table, table.targets_in(tiles), _PIXELS_IN_A_FOLD, rng) for tiles in fold
        )
        banks = features.banks()
        boost_oblivious(table.planes, train, held_out, banks, features.num_tests, rng, NUM_ROUNDS)
        chances = softmax(-held_out.energies[:, :num_labels], 1)
        squares = brier_scores(chances, held_out.labels)
        images = owners[held_out.sites[:, 0]]
        totals += np.bincount(images, squares, len(examples))
        counts += np.bincount(images, minlength=len(examples))
    return totals / np.maximum(counts, 1)


def _exposure_varies(examples: Sequence[Example]) -> bool:
    ranges = [np.nansum(example.levels[-1] - example.levels[0]) for example in examples]
    low, high = np.quantile(ranges, [0.1, 0.9])
    return high > _WIDE_EXPOSURE * low


def _is_clearly_better(errors: np.ndarray, others: np.ndarray, share: float) -> bool:
    gains = others - errors
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return gains.mean() > max(share * others.mean(), _LEAST_GAIN, _STANDARD_ERRORS * standard_error)
