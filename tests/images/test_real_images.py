"""Images as people have them."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from pyro_disco import (
    DecisionTreeField,
    DepthTests,
    DiscoField,
    IntensityTests,
    PyroDiscoWarning,
    load,
    save,
)
from pyro_disco.images.data.exposure import levels_of
from tests.trees.toys import BLOCKS_FILL_WINDOWS, blocks, discs, quick_field

IMAGES, LABELS = blocks(8, channels=1, noise=10)
ESTIMATORS = [quick_field, lambda **options: DiscoField(random_state=0, num_steps=20, **options)]
TRAINED_LONGER = [quick_field, lambda: DiscoField(random_state=0, num_steps=60)]


@pytest.mark.filterwarnings("ignore:No fully labelled factor")
def test_a_stack_of_columns_is_no_single_image():
    images, labels = IMAGES[..., :1], LABELS[..., :1]
    field = quick_field().fit(list(images), list(labels))
    assert field.predict(images).shape == (8, 16, 1)
    assert quick_field().fit(images[..., None], labels).predict(images).shape == (8, 16, 1)
    assert quick_field().fit(IMAGES[0, ..., None], LABELS[0, ..., None]).predict(IMAGES).ndim == 3


@pytest.mark.parametrize("make", TRAINED_LONGER)
@pytest.mark.parametrize(("place", "value"), [((0, 5, 5), 1e6), ((slice(6), 0), -9999)])
def test_far_values_do_no_harm(make, place, value):
    images = IMAGES / 2550
    images[place] = value
    field = make().fit(images[:6], LABELS[:6])
    assert (field.predict(images[6:]) == LABELS[6:]).mean() > 0.97
    images[7, 0, 0] = value
    assert (field.predict(images[7]) == LABELS[7]).mean() > 0.95


@pytest.mark.parametrize("brightest", [4095, 65535])
def test_bright_objects_and_their_background_are_no_outliers(brightest):
    rng = np.random.default_rng(0)
    image = np.where(np.tri(64, k=-35), rng.poisson(20_000, (64, 64)), rng.poisson(100, (64, 64)))
    image = image.clip(max=brightest)[..., None]
    assert_allclose(levels_of(image)[:, 0], np.percentile(image, [1, 50, 99.5]))


def test_classes_far_from_a_narrow_background_stay_apart():
    labels = blocks(8, 3)[1]
    images = np.where(labels == 0, np.random.default_rng(0).normal(0, 1e-3, labels.shape), labels)
    assert (quick_field().fit(images, labels).predict(images) == labels).mean() > 0.97


@pytest.mark.parametrize("make", TRAINED_LONGER)
def test_pixels_without_data_get_no_label_and_count_in_no_area(make):
    is_hole = np.zeros(IMAGES.shape, bool)
    is_hole[:, 3:7, 2:9] = True
    with_nan = np.where(is_hole, np.nan, IMAGES)
    field = make().fit(with_nan, LABELS)
    predicted = field.predict(with_nan)
    assert (predicted[is_hole] == -1).all()
    assert (predicted == LABELS)[~is_hole].mean() > 0.99
    assert_array_equal(field.predict(np.ma.array(IMAGES, mask=is_hole)), predicted)
    assert (field.predict(np.full((16, 16), np.nan)) == -1).all()
    with warnings.catch_warnings(action="ignore", category=PyroDiscoWarning):  # of few images
        assert_allclose(field.measure(with_nan).draws.sum(-1), 16 * 16 - 28)


def test_depths_that_are_clipped_are_pointed_out():
    images, labels = discs([1000, 1200, 1500])
    field = quick_field(DepthTests()).fit(images, labels)
    images[:, :3] = 20_000
    with pytest.warns(UserWarning, match="cannot tell those apart"):
        field.predict(images[0])
    with pytest.raises(ValueError, match=r"cannot tell those apart\. Set far="):
        quick_field(DepthTests()).fit(images, labels)


@pytest.mark.filterwarnings("ignore::pyro_disco.PyroDiscoWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda images: images[..., ::-1],
        lambda images: np.roll(images, 1, -1),
        lambda images: 0.7 * images,
        lambda images: images + 35,
    ],
)
def test_another_order_of_channels_exposure_or_offset_is_unlike(change, tmp_path):
    grey, labels = blocks(30, channels=1, noise=10, side=32)
    images = np.random.default_rng(0).normal([0, 110, 80], 12, (*grey.shape, 3))
    images[..., 0] = grey
    save(quick_field().fit(images[:10], labels[:10]), tmp_path / "model")
    field = load(tmp_path / "model")
    assert field.measure(images[10:], num_samples=19).unlikeness.max() < 1.25
    assert np.isnan(field.measure(images[10:, :4, :4], num_samples=19).unlikeness).all()
    assert field.measure(change(images[10:13]), num_samples=19).unlikeness.min() > 2


@pytest.mark.parametrize("make", ESTIMATORS)
@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
def test_normalising_is_chosen_where_exposure_varies(make, tmp_path):
    images, labels = blocks(24, channels=1, noise=25)
    assert not make(normalize=None).fit(images, labels).normalizes_
    rng = np.random.default_rng(0)
    varied = images * rng.uniform(0.3, 3, (24, 1, 1)) + rng.uniform(0, 300, (24, 1, 1))
    save(make(normalize=None).fit(varied, labels), tmp_path / "model")
    field = load(tmp_path / "model")
    assert field.normalizes_
    assert (field.predict(7.0 * images - 100) == labels).mean() > 0.95
    assert not make(normalize=False).fit(varied, labels).normalizes_


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The 90% intervals")  # of so short a fit
def test_half_the_exposure_keeps_the_area_of_real_nuclei(data_folder):
    """Their exposure varies so much that a darker batch does not look unlike them."""
    data = np.load(data_folder / "images/nuclei.npz")
    field = DiscoField(random_state=0, num_steps=60).fit(data["x_train"], data["y_train"])
    usual, dark = (field.predict(data["x_test"] // divisor).sum() for divisor in (1, 2))
    assert dark == pytest.approx(usual, rel=0.02)


@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
def test_images_of_unlike_ranges_are_left_alone_where_brightness_tells_the_class():
    images = blocks(24, 4, channels=1, noise=25)[0] * np.linspace(0.5, 1.5, 24)[:, None, None]
    assert not quick_field(normalize=None).fit(images, images > 110).normalizes_


@pytest.mark.parametrize("sign", [1, -1])
def test_normalising_does_not_make_objects_of_an_empty_images_noise(sign, tmp_path):
    rng = np.random.default_rng(0)
    masks = (blocks(16, 8, side=32)[1] == 0).astype(int)
    gains = rng.uniform(0.5, 2, (16, 1, 1))
    images = rng.normal(sign * 100.0 * masks, 3) * gains + rng.uniform(200, 900, (16, 1, 1))
    save(quick_field(normalize=True).fit(images, masks), tmp_path / "model")
    field = load(tmp_path / "model")
    noise = rng.normal(500, 3, (72, 72))
    for empty in (noise, 9 * noise + np.linspace(0, 400, 72), noise.round()):
        assert not field.predict(empty).any()
    with pytest.warns(PyroDiscoWarning, match="unlike"):  # no camera is so free of noise
        assert not field.predict(0 * noise).any()
    assert not field.predict(noise + rng.normal(0, 10, (72, 1))).any()
    with pytest.raises(ValueError, match="one even texture"):
        field.predict(gaussian_filter(noise, 3))
    speck = np.pad(np.ones((4, 4)), (32, 36))  # too small to move the percentiles
    assert_array_equal(field.predict(noise + sign * 100 * speck), speck)
    for dim in rng.normal(sign * 30.0 * masks[..., None], 3):
        assert_array_equal(field._profile.background.levels_for("dim", dim), levels_of(dim))


def test_an_empty_image_is_refused_if_normalising_leaves_its_class_open():
    field = quick_field(normalize=True).fit(IMAGES, LABELS)
    with pytest.raises(ValueError, match=r"nothing but noise.*normalize=False"):
        field.predict(np.random.default_rng(0).normal(70, 10, (32, 32)))


def test_position_is_tested_only_where_it_clearly_helps():
    images, labels = blocks(12, channels=1, side=32)
    undecided = IntensityTests(max_offset=2, num_tests=20)
    assert quick_field(undecided).fit(images, labels).features_.position is False
    labels[:, 10:20] = 2
    field = quick_field(undecided).fit(images, labels)
    assert field.features_.position is True
    with pytest.warns(UserWarning, match="If it is a tile"):
        field.predict(images[0, :16, :16])
    assert (
        quick_field(IntensityTests(position=False)).fit(images, labels).features_.position is False
    )
    with pytest.raises(ValueError, match="normalize is for IntensityTests"):
        DecisionTreeField(features=DepthTests(), normalize=True)
