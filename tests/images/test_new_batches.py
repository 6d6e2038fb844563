"""Images unlike those of training: wider intervals, none, or a model that is adapted to them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.ndimage import gaussian_filter

from pyro_disco import DecisionTreeField, DiscoField, PyroDiscoWarning, load
from tests.benchmarks.recalibration import covered
from tests.segmentation.toys import overconfident_network, wells

pytestmark = pytest.mark.filterwarnings("ignore:The (90% )?intervals")


def grainy(count, seed, **options):
    images, masks = wells(count, seed, shape=(24, 24), **options)
    return images + np.random.default_rng(seed).normal(0, 0.1, images.shape), masks


IMAGES, MASKS = grainy(60, 1)


@pytest.fixture(scope="module")
def field():
    return DiscoField(overconfident_network(), random_state=0).fit(*grainy(30, 0))


def cover(measured, masks):
    return covered(measured.draws.T, masks.sum((1, 2))).mean()


def test_images_like_those_of_training_and_their_tiles_are_not_unlike(field):
    assert np.quantile(field.measure(IMAGES, num_samples=19).unlikeness, 0.85) < 1
    mosaic = np.block([list(IMAGES[:3]), list(IMAGES[3:6])])
    mosaic[:10, :10] = np.nan
    assert 0 < field.measure(mosaic).unlikeness < 10


def test_intervals_widen_on_blurred_images_and_hold_there(field):
    blurred = field.measure(gaussian_filter(IMAGES, (0, 2, 2)), label=1)
    usual = field.measure(IMAGES, label=1)
    assert np.median(blurred.unlikeness) > 1.5
    assert np.median(blurred.high - blurred.low) > 1.2 * np.median(usual.high - usual.low)
    assert cover(blurred, MASKS) > 0.8
    report = field.evaluate(gaussian_filter(IMAGES[:5], (0, 2, 2)), MASKS[:5])
    assert "adapt" in report.doubt()


def test_an_image_that_is_too_unlike_gets_no_interval_and_nor_does_its_total(field):
    images = IMAGES[:4].copy()
    images[2] = 2 * (np.indices((24, 24)).sum(0) % 2) - 1
    with pytest.warns(PyroDiscoWarning, match=r"images\[2\].*no interval.*adapt"):
        measured = field.measure(images, label=1)
    assert np.isnan(measured.low).tolist() == [False, False, True, False]
    assert np.isnan(measured.draws[2]).all()
    assert "no interval" in repr(measured)
    with pytest.warns(PyroDiscoWarning, match="adapt"):
        assert np.isnan(measured.total(by=list("aabb")).high).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"images\[2\].*no draws.*adapt"):
        field.sample(images, 3)
    with pytest.raises(ValueError, match=r"image is .*no draws.*adapt"):
        field(images[2])


@pytest.mark.parametrize("kind", ["network", "heads", "trees", "strokes"])
def test_adapt_mends_labels_and_totals_and_leaves_the_model_as_it_was(kind, field):
    images, masks = grainy(30, 0)
    if kind == "strokes":
        images, masks = images[0], np.where(np.arange(24)[:, None] % 12 == 5, masks[0], -1)
    estimator = DecisionTreeField if kind == "trees" else DiscoField
    model = field if kind == "network" else estimator(random_state=0).fit(images, masks)
    new, truth = grainy(72, 2, lean=0.7)
    before = model.predict_proba(new)
    adapted = pickle.loads(pickle.dumps(model.adapt(new[:12], truth[:12])))
    assert_array_equal(model.predict_proba(new), before)
    errors = [(labels != truth)[12:].mean() for labels in (before.argmax(-1), adapted.predict(new))]
    assert errors[1] < errors[0] / 2
    measured = adapted.measure(new[12:], label=1, level=0.98)
    total = measured.total()
    assert total.low < truth[12:].sum() < total.high < 3 * truth[12:].sum()
    assert cover(measured, truth[12:]) > 0.75
    assert adapted.validation_.num_images == 12


@pytest.mark.long
def test_after_adapt_on_five_images_intervals_and_totals_hold(field):
    covers = []
    for seed in range(60):
        images, masks = grainy(45, seed + 10, lean=0.5)
        measured = field.adapt(images[:5], masks[:5]).measure(images[5:], label=1, num_samples=39)
        covers.append(
            [cover(measured, masks[5:]), covered(measured.total().draws, masks[5:].sum())]
        )
    assert np.mean(covers, 0) == pytest.approx([0.9, 0.9], abs=0.08)


def test_adapt_teaches_the_heads_what_no_offset_could():
    images, masks = grainy(30, 0)
    model = DiscoField(random_state=0).fit(images, masks)
    adapted = model.adapt(-IMAGES[:5], MASKS[:5])
    assert (adapted.predict(-IMAGES[5:]) == MASKS[5:]).mean() > 0.85
    with pytest.raises(ValueError, match=r"has learned from images\[0\]"):
        adapted.adapt(-IMAGES[:5], MASKS[:5])
    with pytest.raises(ValueError, match=r"has learned from images\[1\]"):
        model.adapt([IMAGES[0], images[7]], [MASKS[0], masks[7]])


def test_images_that_agree_by_chance_do_not_make_a_total_sure(field, monkeypatch):
    def width():
        adapted = field.adapt(IMAGES[:5], IMAGES[:5] > 0.3)  # with none of the hidden thresholds
        total = adapted.measure(IMAGES, label=1).total()
        return total.high - total.low

    heeding = width()
    monkeypatch.setattr("pyro_disco.images.estimator.heeding", lambda own, earlier: own)
    assert heeding > 2 * width()


def test_adapt_refuses_what_shows_too_little(field):
    with pytest.raises(ValueError, match="One image"):
        field.adapt(IMAGES[[0, 0]], MASKS[:2])
    with pytest.raises(ValueError, match=r"images\[1\] has no labelled pixel"):
        field.adapt(IMAGES[:2], [MASKS[0], np.full((24, 24), -1)])


def test_a_model_of_the_first_release_still_notices_another_exposure():
    folder = Path(__file__).parents[1] / "format_3"
    model = pickle.loads(pickle.dumps(load(folder / "disco.safetensors")))
    image = np.load(folder / "disco.npz")["image"]
    assert not model.normalizes_
    assert model.measure(image).unlikeness < 1 < model.measure(image + 4).unlikeness


def test_the_suggested_images_span_the_doubt(field):
    doubts = 1 - field.predict_proba(IMAGES).max(-1).mean((1, 2))
    ranks = doubts.argsort().argsort()[field.suggest_images(IMAGES)]
    assert sorted(ranks // 12) == [0, 1, 2, 3, 4]
    assert field.suggest_images(IMAGES[:2]) == [0, 1]


@pytest.mark.long
@pytest.mark.full_training
def test_an_object_that_some_annotators_leave_out_is_absent_as_a_whole():
    rng = np.random.default_rng(0)
    rows, columns = np.indices((32, 32))
    centres = rng.integers(-2, 3, (24, 2, 2)) + np.array([(9, 9), (22, 22)])
    discs = np.hypot(rows - centres[..., :1, None], columns - centres[..., 1:, None]) < 5
    images = rng.normal(discs.any(1), 0.1)
    is_marked = rng.random((20, 4, 2, 1, 1)) < 0.6
    masks = (discs[:20, None] & is_marked).any(2).reshape(80, 32, 32)
    model = DiscoField(random_state=0, num_steps=100).fit(images[:20].repeat(4, 0), masks)
    assert model.validation_.num_images == 20
    draws = model.sample(images[20:], 200)
    shares = (draws[:, :, None] & discs[20:, None]).sum((-1, -2)) / discs[20:, None].sum((-1, -2))
    assert np.mean(shares < 0.1) == pytest.approx(0.4, abs=0.15)
    assert np.mean((shares > 0.1) & (shares < 0.9)) < 0.15
    assert abs(np.corrcoef(shares.reshape(-1, 2).T)[0, 1]) < 0.4
