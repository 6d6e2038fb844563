"""Paint, look, correct, and ask where to paint next."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from pyro_disco import DecisionTreeField, DiscoField, IntensityTests, load, save
from pyro_disco.images.suggestions import suggestion_for
from pyro_disco.trees.features.filters import FilterTests
from pyro_disco.trees.features.planes import UNIT
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import join_stages, set_energies
from pyro_disco.trees.training import strokes
from tests.segmentation.toys import cells

ESTIMATORS = [DecisionTreeField, DiscoField]


def textures(seed):
    """Three bands: dark, bright, and as bright but rough."""
    truth = np.arange(72)[None].repeat(48, 0) // 24
    image = np.random.default_rng(seed).normal(truth > 0, np.where(truth == 2, 1.0, 0.3))
    painted = np.full_like(truth, -1)
    painted[5:40, 12::24] = truth[5:40, 12::24]
    return image, painted, truth


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_few_strokes_label_the_image_and_its_mirror_image(estimator, tmp_path):
    image, painted, truth = textures(0)
    field = estimator(random_state=0).fit(image, painted)
    assert (field.predict(image) == truth).mean() > 0.93
    assert (field.predict(textures(1)[0][:, ::-1]) == truth[:, ::-1]).mean() > 0.9
    save(field, tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(image), field.predict_proba(image))
    with pytest.warns(UserWarning, match="unchecked"):
        field.measure(image)


def test_strokes_label_a_volume():
    truth = np.broadcast_to(np.arange(24) > 11, (8, 16, 24)).astype(int)
    volume = np.random.default_rng(0).normal(truth, 0.7)
    painted = np.full_like(truth, -1)
    painted[4, :, 5::13] = truth[4, :, 5::13]
    field = DecisionTreeField(spatial_dims=3, random_state=0).fit(volume, painted)
    assert (field.predict(volume) == truth).mean() > 0.95
    assert field(volume).event_shape == truth.shape


def test_the_trees_from_strokes_say_what_scikit_learns_models_say():
    image, _, truth = textures(0)
    features = FilterTests.like(IntensityTests().calibrate([image[..., None]]))
    table = PixelTable.build(features, [image[..., None]], [truth], [0 * truth - 1], 3)
    values = table.planes.values.T.astype(np.float32)
    some = values[::7], truth.ravel()[::7]

    set_energies(table, join_stages(strokes._random_trees(*some, 2, seed=0)), ~table.is_given)
    forest = ExtraTreesClassifier(50, max_features=0.25, random_state=0).fit(*some)
    assert_allclose(
        table.boosted / -strokes._WEIGHT_OF_TREES, forest.predict_proba(values), atol=0.021
    )

    set_energies(table, join_stages(strokes._linear_terms(*some, values, 2)), ~table.is_given)
    standard = (values - values.mean(0)) / values.std(0)
    logits = LogisticRegression(C=0.1).fit(standard[::7], some[1]).decision_function(standard)
    assert abs(table.boosted / -strokes._WEIGHT_OF_LINEAR - logits).mean() < 0.03 * logits.std()


def test_the_filters_find_the_curvatures_of_a_quadratic():
    rows, columns = np.indices((41, 41)) - 20
    image = (0.01 * (rows + columns) ** 2 - 0.005 * (rows - columns) ** 2)[..., None] / 4
    features = FilterTests.like(IntensityTests().calibrate([image]))
    _, _, largest, smallest = features.planes(image)[20, 20, 10:14] / UNIT * features.scales[0]
    assert_allclose([largest, smallest], 1.5**2 * np.array([0.01, -0.005]), rtol=0.05)


@pytest.fixture(scope="module", params=ESTIMATORS)
def field(request):
    image = np.random.default_rng(0).normal(np.arange(64) > 31, 0.1, (64, 64))
    painted = np.full((64, 64), -1)
    painted[:, 10] = 0
    painted[:, 50] = 1
    return request.param(random_state=0).fit(image, painted)


def two_discs(brightness=1.0):
    rows, columns = np.indices((64, 96))
    first, second = (np.hypot(rows - 32, columns - centre) < 18 for centre in (24, 72))
    return np.random.default_rng(1).normal(first + brightness * second, 0.1), first, second


def test_a_correction_fills_its_region_and_no_other(field, monkeypatch):
    image, first, second = two_discs()
    given = np.full(image.shape, -1)
    given[30:33, 18:30] = 0
    assert field.predict(image)[first].mean() > 0.9
    corrected = field.predict(image, given)
    assert corrected[first].mean() < 0.2
    assert_array_equal(corrected[:, 48:], field.predict(image)[:, 48:])

    probabilities = field.predict_proba(image, given)
    assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    assert (probabilities[given == 0, 0] == 1).all()
    monkeypatch.setattr("pyro_disco.images.draws.shared.ImageErrors.widening", 0)
    with pytest.warns(UserWarning, match="unchecked"):
        draws = field.sample(image, 200, given)
    assert abs(draws.mean(0) - probabilities[..., 1])[first | second].mean() < 0.03


def test_an_images_result_does_not_depend_on_what_is_given_in_another(field):
    image, first, _ = two_discs()
    stroke = np.full(image.shape, -1)
    stroke[30:33, 18:30] = 0
    everything = first.astype(int)
    together = field.predict_proba([image] * 3, [everything, stroke, everything])
    assert_allclose(together[1], field.predict_proba(image, stroke), atol=0.05)
    assert_array_equal(together[2].argmax(-1), everything)


def test_a_given_label_that_agrees_changes_little(field):
    image, _, _ = two_discs()
    given = np.full(image.shape, -1)
    given[30:33, 18:30] = 1
    assert_array_equal(field.predict(image, given), field.predict(image))


def test_the_image_and_the_place_in_most_doubt_are_suggested_first(field):
    doubtful, _, second = two_discs(brightness=0.5)
    first, last = field.suggest_labels([two_discs()[0], doubtful], side=16)
    assert (first.image, last.image) == (1, 0)
    assert first.doubt > last.doubt
    assert second[first.windows[0]].mean() > 0.9
    assert field.suggest_labels([]) == []


@pytest.mark.parametrize("side", [4, 5, 40])
def test_suggested_windows_match_a_naive_search(side):
    chances = 1 / (1 + np.exp(3 * gaussian_filter(cells(1)[0][0], 1)))
    windows = suggestion_for(0, np.dstack([chances, 1 - chances]), 3, side).windows
    doubts = np.minimum(chances, 1 - chances)
    side = min(side, 24)
    sums = np.lib.stride_tricks.sliding_window_view(doubts, (side, side)).sum((2, 3))
    for top, left in np.ndindex(sums.shape):
        around = doubts[max(top - 2, 0) : top + side + 2, max(left - 2, 0) : left + side + 2]
        sums[top, left] += side**2 * around.min()
    assert sums[windows[0][0].start, windows[0][1].start] == pytest.approx(sums.max())
    times_covered = np.zeros_like(doubts)
    for window in windows:
        times_covered[window] += 1
    assert times_covered.max() == 1
