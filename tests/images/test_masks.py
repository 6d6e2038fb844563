"""Masks as people have them."""

import io

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy import ndimage

from pyro_disco import CategoryTests, load, save
from pyro_disco.images.masks import read_mask
from pyro_disco.images.survey import Survey, choose_code
from tests.segmentation.toys import cells
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(6, 3)
COLOURS = np.array([[0, 0, 0], [0, 200, 30], [255, 0, 0]], np.uint8)
CELLS, SHAPES = cells(4, (64, 64))


def read_all(masks, ignore_label=-1):
    survey = Survey()
    masks = [read_mask("mask", mask, 2) for mask in masks]
    for mask in masks:
        survey.add(mask)
    code = choose_code([survey], ignore_label)
    return code, np.stack([code.read("mask", mask) for mask in masks])


def through_jpeg(mask, quality=85):
    buffer = io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(buffer, "JPEG", quality=quality)
    return np.array(Image.open(buffer))


def with_palette(labels, order):
    image = Image.fromarray(np.argsort(order)[labels].astype(np.uint8))
    image.putpalette(COLOURS[order].tobytes())
    return image


@pytest.mark.parametrize("quality", [60, 75, 95])
def test_jpeg_masks_are_restored(quality):
    with pytest.warns(UserWarning, match="JPEG"):
        code, found = read_all([through_jpeg(255 * own, quality) for own in SHAPES])
    assert code.classes.tolist() == [0, 255]
    assert_array_equal(found, SHAPES)


@pytest.mark.parametrize("values", [np.array([0, 128, 255]), COLOURS], ids=["greys", "colours"])
def test_jpeg_masks_of_three_classes_get_no_wrong_label(values):
    labels = (SHAPES * (1 + (np.arange(64) > 30)))[:, 10:50, 10:50].repeat(5, 1).repeat(5, 2)
    with pytest.warns(UserWarning, match="JPEG"):
        code, found = read_all([through_jpeg(values[own]) for own in labels])
    assert abs(code.values.astype(int) - values).max() < 10
    assert (found == labels)[found >= 0].all()
    assert (found >= 0).mean() > 0.6


def test_anti_aliased_masks_are_rounded():
    large = Image.new("L", (400, 400))
    ImageDraw.Draw(large).ellipse((50, 90, 330, 300), fill=255)
    mask = np.array(large.reduce(8))
    with pytest.warns(UserWarning, match="anti-aliasing"):
        _, found = read_all([mask])
    assert_array_equal(found[0], mask > 127)
    with pytest.warns(UserWarning, match="3 stray values .* count as classes"):
        read_all([np.array(large.reduce(2))])


@pytest.mark.parametrize("saved", [np.asarray, through_jpeg])
def test_masks_of_0_and_1_join_those_of_0_and_255(saved):
    masks = [*SHAPES[:2], 0 * SHAPES[2], saved(255 * SHAPES[3])]
    with pytest.warns(UserWarning, match="1 is read as 255"):
        _, found = read_all(masks)
    assert_array_equal(found, SHAPES * np.array([1, 1, 0, 1])[:, None, None])


def test_smudges_that_cannot_be_mended_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="JPEG"):
        read_all([through_jpeg(255 * (np.eye(64) + np.eye(64, k=1)))])
    Image.fromarray(2 * SHAPES[0].astype(np.uint8)).save(tmp_path / "small.jpg")
    with pytest.warns(UserWarning, match="JPEG"):
        read_all([tmp_path / "small.jpg"])


@pytest.mark.parametrize("unpainted", [-1, 255])
def test_one_thin_stroke_of_each_class_is_clean(unpainted):
    mask = np.full((64, 64), unpainted)
    mask[:10, :10] = 0 if unpainted == 255 else 1
    mask[20:60:8, 5:60] = np.arange(40, 201, 40)[:, None]
    assert len(read_all([mask], unpainted)[0].classes) == 6


def test_tiff_masks_are_read_as_they_look(tmp_path):
    with_palette(LABELS[1], [2, 0, 1]).save(tmp_path / "palette.tif")
    with pytest.warns(UserWarning, match="read by colour"):
        _, found = read_all([with_palette(LABELS[0], [0, 1, 2]), tmp_path / "palette.tif"])
    assert_array_equal(found, LABELS[:2])
    tifffile.imwrite(tmp_path / "bits.tif", SHAPES[0] == 0, photometric="miniswhite")
    assert_array_equal(read_all([tmp_path / "bits.tif"])[1][0], SHAPES[0])


def test_palettes_and_transparency_that_leave_doubt_get_a_warning():
    red, green = with_palette(2 * SHAPES[0], [0, 2, 1]), with_palette(SHAPES[1], [0, 1, 2])
    with pytest.warns(UserWarning, match="read by number"):
        read_all([red, green])
    with pytest.warns(UserWarning, match="transparency"):
        read_all([np.dstack([COLOURS[LABELS[0]], 255 * np.tri(16, dtype=np.uint8)])])


def test_255_for_unknown_is_not_taken_for_1():
    with pytest.warns(UserWarning, match="pass ignore_label=255"):
        read_all([SHAPES[0], np.where(SHAPES[1], 255, SHAPES[2])])
    _, found = read_all([SHAPES[0], 255 * SHAPES[1]], ignore_label=255)
    assert_array_equal(found[1], -SHAPES[1])


def test_one_number_for_each_object_gets_a_message():
    masks = [ndimage.label(own > 0.8)[0] for own in CELLS]
    with pytest.warns(UserWarning, match="each object its own number"):
        read_all(masks)
    with pytest.raises(ValueError, match="each object its own number"):
        read_all([np.arange(400).reshape(20, 20).repeat(3, 0).repeat(3, 1)])


def test_the_parts_of_a_body_are_not_taken_for_objects():
    body = np.pad(np.arange(1, 13).reshape(3, 4).repeat(4, 0).repeat(4, 1), 5)
    assert len(read_all([body, body[::-1]])[0].classes) == 13


@pytest.mark.parametrize("name", ["membranes", "camvid", "nuclei", "cwfid"])
def test_real_masks_pass_in_silence(name, data_folder):
    data = np.load(data_folder / "images" / f"{name}.npz")
    images, labels = data["x_train"][::5][:8], data["y_train"][::5][:8]
    field = quick_field(normalize=False, subsample=0.01).fit(images, labels)
    assert_array_equal(field.classes_, np.unique(labels[labels >= 0]))


def test_strokes_on_0_get_a_message():
    rng = np.random.default_rng(0)
    image = rng.normal(np.arange(64) > 31, 0.3, (64, 64))
    strokes = np.zeros((64, 64), int)
    strokes[10:50, 10:13] = 1
    strokes[10:50, 50:53] = 2
    with pytest.warns(UserWarning, match="unpainted, pass ignore_label=0"):
        quick_field().fit(image, strokes)
    assert len(quick_field().fit(image + strokes, strokes).classes_) == 3  # thin, but real


def test_palettes_in_another_order_are_read_by_colour():
    orders = [[0, 1, 2], [2, 0, 1], [0, 2, 1]] * 2
    masks = list(map(with_palette, LABELS, orders))
    with pytest.warns(UserWarning, match="read by colour"):
        field = quick_field().fit(IMAGES, masks)
    assert_array_equal(field.predict(IMAGES), quick_field().fit(IMAGES, LABELS).predict(IMAGES))
    assert field.evaluate(IMAGES, masks).accuracy == field.evaluate(IMAGES, LABELS).accuracy


def test_colour_masks_come_back_in_their_colours(tmp_path):
    plain = quick_field().fit(IMAGES, LABELS)
    save(quick_field().fit(IMAGES, COLOURS[LABELS]), tmp_path / "model")
    field = load(tmp_path / "model")
    assert_array_equal(field.classes_, COLOURS)
    assert_array_equal(field.predict(IMAGES), COLOURS[plain.predict(IMAGES)], strict=True)
    assert_array_equal(field.encode(COLOURS[LABELS]), LABELS)
    assert field.predict(IMAGES[:0]).shape == (0, 16, 16, 3)
    assert field.evaluate(IMAGES, COLOURS[LABELS]).brier == plain.evaluate(IMAGES, LABELS).brier

    given = np.full((16, 16, 3), -1)
    given[0] = COLOURS[2]
    assert (field.predict(IMAGES[0], given)[0] == COLOURS[2]).all()
    with pytest.warns(UserWarning, match="unchecked"):
        areas = field.measure(IMAGES[0], label=(255, 0, 0)), plain.measure(IMAGES[0], label=2)
    assert_array_equal(areas[0].draws, areas[1].draws)


def test_a_mask_of_greys_may_lie_among_masks_in_colour():
    colours = np.array([[255, 255, 255], [0, 0, 255]], np.uint8)
    masks = [colours[SHAPES[0]], colours[0 * SHAPES[0]]]
    code, found = read_all(masks)
    assert_array_equal(code.decode(found), masks)


def test_other_features_take_colour_masks_too():
    field = quick_field(CategoryTests()).fit(LABELS, COLOURS[LABELS])
    assert_array_equal(field.predict(LABELS), COLOURS[LABELS])
