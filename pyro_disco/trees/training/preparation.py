"""Get the training images ready for either estimator, and note what they were like."""

from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.hold_out import units_of_images
from pyro_disco.images.data.label_checks import check_not_objects, check_not_strokes
from pyro_disco.images.data.likeness import Likeness
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.data.training_set import Example, TrainingSet
from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.training.strokes import are_strokes
from pyro_disco.trees.training.trials import Choices, run_trials

Features = TypeVar("Features", bound=FeatureTests)


class Prepared(NamedTuple, Generic[Features]):
    examples: TrainingSet
    features: Features  # calibrated
    profile: InputProfile
    are_strokes: bool


def prepare(
    features: Features,
    normalize: bool | None,
    examples: TrainingSet,
    is_boosted: bool,
    rng: np.random.Generator,
    tries_position: bool = True,
) -> Prepared[Features]:
    """Every rank passes a generator in the same state, and gets the same result.

    :param is_boosted: whether the model is ours to choose, and not the user's structure or network.
    """
    team = current_team()
    shapes = {example.patch.image_shape for example in examples.shared}
    profile = InputProfile(
        shape=shapes.pop() if len(shapes) == 1 else None,
        channels=examples.channels,
        takes_grey=examples.has_grey,
        grid=examples.grid,
    )
    check_not_objects(examples.shared, examples.code)
    if not isinstance(features, IntensityTests):
        examples.check_has_targets()
        calibrated = features.calibrate([example.image for example in examples.shared])
        return Prepared(examples, calibrated, profile, False)

    examples = examples.map(Example.unlabelled_in_holes)
    examples.check_has_targets()
    check_not_strokes(examples.shared, examples.code)
    learns_freely = is_boosted and not examples.has_given()
    has_strokes = learns_freely and features == IntensityTests() and are_strokes(examples.shared)
    choices = Choices(bool(normalize), bool(features.position))
    if not has_strokes:
        seed = int(rng.integers(2**62))
        tried = features if tries_position else features.with_measurements(position=False)
        choices = team.gather(run_trials(tried, normalize, examples, seed))[0]
    if choices.normalizes:
        examples = examples.map(Example.normalized)

    images = [example.image for example in examples.shared]
    background = None
    if choices.normalizes:
        background = Background.of(images, None if has_strokes else examples.count_classes())
    settled = features.with_measurements(position=choices.tests_position)
    profile = replace(
        profile,
        likeness=team.gather(Likeness.of(images, units_of_images(examples.shared)))[0],
        normalizes=choices.normalizes,
        background=background,
        tests_position=choices.tests_position,
        spreads_corrections=learns_freely,
    )
    return Prepared(examples, settled.calibrate(images), profile, has_strokes)
