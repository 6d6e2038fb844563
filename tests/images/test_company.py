"""What an image gets does not depend on the other images in the call."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pyro_disco import CategoryTests, DecisionTreeField, DepthTests, DiscoField, PyroDiscoWarning
from tests.segmentation.toys import overconfident_network
from tests.short import shorten_training
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(8, noise=30)
STROKES = np.where(np.arange(16) % 12 == 1, LABELS[0], -1)
STROKES[8:] = -1


def as_is(images):
    return images


ESTIMATORS = {
    "sweeps": (quick_field, as_is),
    "categories": (lambda: quick_field(CategoryTests()), lambda images: images[..., :1] > 128),
    "depths": (lambda: quick_field(DepthTests()), lambda images: 900.0 + images[..., :1]),
    "trees": (lambda: DecisionTreeField(random_state=0, normalize=True), as_is),
    "disco": (lambda: DiscoField(random_state=0, num_steps=10), as_is),
    "network": (lambda: DiscoField(overconfident_network(3), random_state=0), as_is),
    "strokes": (lambda: DiscoField(random_state=0), as_is),
}
CHANGES = [
    as_is,
    lambda image: image[:9, 2:],
    lambda image: image // 3,
    lambda image: image[..., :1],
    lambda image: image * 40.0,
    lambda image: np.where(np.tri(16)[..., None], image, np.nan),
]


@pytest.fixture(scope="module", params=ESTIMATORS)
def case(request):
    make, convert = ESTIMATORS[request.param]
    data = (IMAGES[0], STROKES) if request.param == "strokes" else (convert(IMAGES), LABELS)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        shorten_training(patch)
        warnings.simplefilter("ignore", PyroDiscoWarning)
        return make().fit(*data), convert


def outcome(field, images, known):
    """The probabilities, or None for a refusal; and the warnings, by image."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            probabilities = field.predict_proba(images, known)
        except ValueError:
            return None, None
    texts = [re.fullmatch(r"images\[(\d)\](.*)", str(warning.message)) for warning in caught]
    return probabilities, [[t[2] for t in texts if int(t[1]) == n] for n in range(len(images))]


entries = st.tuples(st.integers(0, 7), st.sampled_from(CHANGES), st.sampled_from([0, 1, 12]))


@settings(max_examples=12)
@given(st.lists(entries, min_size=2, max_size=3))
def test_results_warnings_and_refusals_are_those_of_each_image_alone(case, drawn):
    field, convert = case
    images = [convert(change(IMAGES[number])) for number, change, _ in drawn]
    known = [np.full(image.shape[:2], -1) for image in images]
    for labels, (*_, num_rows) in zip(known, drawn, strict=True):
        labels[:num_rows] = 1
    alone = [outcome(field, [image], [labels]) for image, labels in zip(images, known, strict=True)]
    probabilities, texts = outcome(field, images, known)
    assert (probabilities is None) == any(found is None for found, _ in alone)
    for number, found in enumerate(probabilities or ()):
        assert_array_equal(found, alone[number][0][0])
        assert texts[number] == alone[number][1][0]
