"""Images as people have them."""

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pyro_disco import DecisionTreeField, DepthTests, DiscoField, IntensityTests, load, save
from pyro_disco.images.exposure import levels_of
from pyro_disco.images.files import ImageFiles, open_all
from pyro_disco.images.layout import Layout
from tests.trees.toys import blocks, discs, quick_field

IMAGES, LABELS = blocks(8, channels=1, noise=10)
STACK = np.random.default_rng(0).integers(1000, size=(2, 5, 3, 6, 7), dtype=np.uint16)  # TZCYX
ESTIMATORS = [quick_field, lambda **options: DiscoField(random_state=0, num_steps=20, **options)]


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"ome": True}),
        ("CZTYX", {"ome": True, "compression": "lzw"}),
        ("ZTCYX", {}),
    ],
)
def test_tiff_files_are_read_by_their_axes(axes, options, tmp_path):
    stored = np.einsum(f"TZCYX->{axes}", STACK)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stored, photometric="minisblack", metadata={"axes": axes}, **options)
    assert_array_equal(open_all(path, Layout(3)), np.moveaxis(STACK, 2, -1))
    pages = np.einsum(f"TZCYX->{axes.replace('C', '')}C", STACK).reshape(10, 6, 7, 3)
    assert_array_equal(list(ImageFiles([path], Layout(2))), pages)


def test_every_page_of_a_tiff_file_is_read(tmp_path):
    for name, stack in {"x.tif": IMAGES, "y.tif": LABELS.astype(np.uint8)}.items():
        first, *others = map(Image.fromarray, stack)
        first.save(tmp_path / name, save_all=True, append_images=others)
    field = quick_field().fit(tmp_path / "x.tif", str(tmp_path / "y.tif"))
    expected = quick_field().fit(IMAGES, LABELS).predict_proba(IMAGES)
    with Image.open(tmp_path / "x.tif") as opened:
        assert_array_equal(field.predict_proba(opened), expected)
        with pytest.warns(UserWarning, match="only the first is read"):
            field.predict([opened])
    with pytest.raises(ValueError, match="a file of 8 images"):
        field.predict([tmp_path / "x.tif"])


@pytest.mark.filterwarnings("ignore:No fully labelled factor")
def test_a_stack_of_columns_is_no_single_image():
    images, labels = IMAGES[..., :1], LABELS[..., :1]
    field = quick_field().fit(list(images), list(labels))
    assert field.predict(images).shape == (8, 16, 1)
    assert quick_field().fit(images[..., None], labels).predict(images).shape == (8, 16, 1)
    with pytest.warns(UserWarning, match="stack of images one pixel wide"):
        quick_field().fit(images, labels)


@pytest.mark.parametrize("make", ESTIMATORS)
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


def test_a_png_keeps_its_16_bits_of_colour(tmp_path):
    pixels = np.ascontiguousarray(np.moveaxis(STACK[0, 0], 0, -1))
    (tmp_path / "a.png").write_bytes(png_encode(pixels))
    assert_array_equal(open_all(tmp_path / "a.png", Layout(2)), [pixels])


def test_classes_far_from_a_narrow_background_stay_apart():
    labels = blocks(8, 3)[1]
    images = np.where(labels == 0, np.random.default_rng(0).normal(0, 1e-3, labels.shape), labels)
    assert (quick_field().fit(images, labels).predict(images) == labels).mean() > 0.97


@pytest.mark.parametrize("make", ESTIMATORS)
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
    with pytest.warns(UserWarning, match="intervals"):
        assert_allclose(field.measure(with_nan).draws.sum(-1), 16 * 16 - 28)


def test_depths_that_are_clipped_get_a_warning():
    images, labels = discs([1000, 1200, 1500])
    field = quick_field(DepthTests()).fit(images, labels)
    images[:, :3] = 20_000
    with pytest.warns(UserWarning, match="cannot tell those apart"):
        field.predict(images[0])
    with pytest.warns(UserWarning, match="cannot tell those apart"):
        quick_field(DepthTests()).fit(images, labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images[..., ::-1], "reverse order"),
        (lambda images: np.roll(images, 1, -1), "order of channels"),
        (lambda images: 0.7 * images, "exposure"),
        (lambda images: images + 35, "offset"),
    ],
)
def test_images_unlike_those_of_training_get_one_warning(change, message, tmp_path):
    grey, labels = blocks(30, channels=1, noise=10, side=32)
    images = np.random.default_rng(0).normal([0, 110, 80], 12, (*grey.shape, 3))
    images[..., 0] = grey
    save(quick_field().fit(images[:10], labels[:10]), tmp_path / "model")
    field = load(tmp_path / "model")
    field.predict(images[10:])
    field.predict(images[10:, :4, :4])  # of one class each
    with pytest.warns(UserWarning, match=message) as caught:
        field.predict(change(images[10:]))
    assert len(caught) == 1


@pytest.mark.parametrize("make", ESTIMATORS)
def test_normalising_is_chosen_where_exposure_varies(make, tmp_path):
    images, labels = blocks(24, channels=1, noise=25)
    assert not make().fit(images, labels).normalizes_
    rng = np.random.default_rng(0)
    varied = images * rng.uniform(0.3, 3, (24, 1, 1)) + rng.uniform(0, 300, (24, 1, 1))
    save(make().fit(varied, labels), tmp_path / "model")
    field = load(tmp_path / "model")
    assert field.normalizes_
    assert (field.predict(7.0 * images - 100) == labels).mean() > 0.95
    assert not make(normalize=False).fit(varied, labels).normalizes_


def test_position_is_tested_only_where_it_clearly_helps():
    images, labels = blocks(12, channels=1, side=32)
    assert quick_field().fit(images, labels).features_.position is False
    labels[:, 10:20] = 2
    field = quick_field().fit(images, labels)
    assert field.features_.position is True
    with pytest.warns(UserWarning, match="If it is a tile"):
        field.predict(images[0, :16, :16])
    assert (
        quick_field(IntensityTests(position=False)).fit(images, labels).features_.position is False
    )
    with pytest.raises(ValueError, match="normalize is for IntensityTests"):
        DecisionTreeField(features=DepthTests(), normalize=True)
