"""Masks as people have them."""

import io

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy import ndimage

from pyro_disco import CategoryTests, IntensityTests, load, save
from pyro_disco.images.data.label_checks import check_not_objects, check_not_strokes
from pyro_disco.images.data.training_set import collect
from pyro_disco.images.io.image import Layout
from pyro_disco.images.io.labelled import LabelledImages, Reading
from tests.segmentation.toys import cells
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(6, 3)
COLOURS = np.array([[0, 0, 0], [0, 200, 30], [255, 0, 0]], np.uint8)
CELLS, SHAPES = cells(4, (64, 64))


def read_all(masks, ignore_label=-1, classes=None):
    masks = list(masks)
    source = LabelledImages(masks, masks, None, Layout(2), Reading(IntensityTests(), ignore_label))
    source.choose_grid()
    code = source.choose_code(classes)
    return code, np.stack([source.labels(number, code)[0] for number in range(len(masks))])


def check_against_images(images, masks, classes=None):
    """All that `fit` checks before it trains."""
    source = LabelledImages(list(images), list(masks), None, Layout(2), Reading(IntensityTests()))
    examples = collect(
        source, [-1] * len(masks), classes, lambda *_: 10**8, 1, np.random.default_rng(0)
    )
    check_not_objects(examples.shared, examples.code)
    check_not_strokes(examples.shared, examples.code)
    return examples.code.classes


def through_jpeg(mask, quality=85):
    buffer = io.BytesIO()
    Image.fromarray(mask.astype(np.uint8)).save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def with_palette(labels, order, colours=COLOURS):
    image = Image.fromarray(np.argsort(order)[labels].astype(np.uint8))
    image.putpalette(colours[order].tobytes())
    return image


def discs(count, num_discs, seed=0):
    """Numbered discs that stand apart."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((48, 48))
    masks = np.zeros((count, 48, 48), int)
    for mask in masks:
        for number, cell in enumerate(rng.permutation(9)[:num_discs], 1):
            centre = 8 + 16 * np.array(divmod(cell, 3))
            mask[np.hypot(rows - centre[0], columns - centre[1]) < rng.uniform(3, 6)] = number
    return masks


@pytest.mark.parametrize("form", [np.array, lambda picture: picture], ids=["array", "file"])
@pytest.mark.parametrize("quality", [60, 75, 95])
def test_jpeg_masks_are_restored_once_their_classes_are_named(quality, form):
    masks = [form(through_jpeg(255 * shape, quality)) for shape in SHAPES]
    with pytest.raises(ValueError, match=r"JPEG.*classes=\[0, 255\]"):
        read_all(masks)
    code, found = read_all(masks, classes=[0, 255])
    assert code.classes.tolist() == [0, 255]
    assert_array_equal(found, SHAPES)


@pytest.mark.parametrize("values", [np.array([0, 128, 255]), COLOURS], ids=["greys", "colours"])
def test_jpeg_masks_of_three_classes_get_no_wrong_label(values):
    labels = (SHAPES * (1 + (np.arange(64) > 30)))[:, 10:50, 10:50].repeat(5, 1).repeat(5, 2)
    code, found = read_all([through_jpeg(values[mask]) for mask in labels], classes=values)
    assert_array_equal(code.values, values)
    assert (found == labels)[found >= 0].all()
    assert (found >= 0).mean() > 0.8


@pytest.mark.parametrize("classes", [None, [0, 1], [0, 255]])
def test_small_numbers_that_went_through_jpeg_are_refused(classes):
    with pytest.raises(ValueError, match=r"JPEG|not among the classes"):
        read_all([through_jpeg(SHAPES[0]), through_jpeg(255 * SHAPES[1])], classes=classes)


@pytest.mark.parametrize("factor", [2, 3, 8])
@pytest.mark.parametrize("white", [100, 255])
def test_masks_that_were_shrunk_by_averaging(factor, white):
    large = Image.new("L", (400, 400))
    ImageDraw.Draw(large).ellipse((50, 90, 330, 300), fill=white)
    mask = np.array(large.reduce(factor)).astype(int)
    with pytest.raises(ValueError, match=r"shrinking.*classes="):
        read_all([mask])
    _, found = read_all([mask], classes=[0, white])
    assert_array_equal(found[0], np.where(abs(2 * mask - white) < 2, -1, mask > white / 2))


def test_named_classes_are_taken_at_their_word():
    trimap = np.where(ndimage.binary_erosion(SHAPES[0]), 255, 128 * SHAPES[0])
    assert_array_equal(read_all([trimap], classes=[255, 0, 128])[1][0], (trimap + 1) // 128)
    with pytest.raises(ValueError, match="holds 128, which is not among"):
        read_all([np.array([0, 128, 255])[LABELS[0]]], classes=[0, 255])
    with pytest.raises(ValueError, match="holds 2, which is not among"):
        read_all(LABELS, classes=[0, 1])
    with pytest.raises(ValueError, match=r"\[7\], which no mask shows"):
        read_all(LABELS, classes=[0, 1, 2, 7])
    for wrong in ([1], [0, 0, 1], [-1, 0, 1], 2):
        with pytest.raises(ValueError, match="classes must list"):
            quick_field(classes=wrong)


def test_masks_of_0_and_1_join_those_of_0_and_255_once_the_classes_are_named():
    masks = [SHAPES[0], SHAPES[1] > 0, 0 * SHAPES[2], 255 * SHAPES[3]]
    with pytest.raises(ValueError, match=r"ignore_label=255.*classes=\[0, 255\]"):
        read_all(masks)
    _, found = read_all(masks, classes=[0, 255])
    assert_array_equal(found, SHAPES * np.array([1, 1, 0, 1])[:, None, None])


@pytest.mark.parametrize("void", [255, 65535, -100])
def test_a_lone_far_value_may_be_unknown_or_a_class(void):
    masks = np.where(IMAGES[..., 0] < 40, void, LABELS)
    with pytest.raises(ValueError, match=f"ignore_label={void}"):
        read_all(masks)
    assert_array_equal(read_all(masks, void)[1], np.where(masks == void, -1, LABELS))
    assert len(read_all(masks, classes=[0, 1, 2, void])[0].classes) == 4
    with pytest.raises(ValueError, match="may be a class or mean unknown"):
        read_all(np.where(masks == 2, 254, masks))


@pytest.mark.parametrize("unpainted", [-1, 255])
def test_one_thin_stroke_of_each_class_is_clean(unpainted):
    mask = np.full((64, 64), unpainted)
    mask[:10, :10] = 0 if unpainted == 255 else 1
    mask[20:60:8, 5:60] = np.arange(40, 201, 40)[:, None]
    assert len(read_all([mask], unpainted)[0].classes) == 6


def test_a_masks_declared_no_data_is_unknown(tmp_path):
    def raster(code):
        mask = np.where(np.tri(16), LABELS[0], code).astype(np.uint8)
        tifffile.imwrite(tmp_path / "a.tif", mask, extratags=[(42113, "s", 0, str(code))])
        return [tmp_path / "a.tif"]

    assert_array_equal(read_all(raster(255))[1][0], np.where(np.tri(16), LABELS[0], -1))
    with pytest.raises(ValueError, match="declares 0 as no data"):
        read_all(raster(0))
    assert_array_equal(read_all(raster(0), classes=[0, 1, 2])[1][0], np.tri(16) * LABELS[0])
    assert_array_equal(read_all(raster(0), 0)[1][0], np.tri(16) * LABELS[0] - 1)


def test_adaptive_palettes_are_read_by_colour():
    labels = SHAPES * np.array([1, 2, 1, 2])[:, None, None]
    pictures = [Image.fromarray(COLOURS[mask]) for mask in labels]
    code, found = read_all(x.convert("P", palette=Image.Palette.ADAPTIVE) for x in pictures)
    assert_array_equal(code.decode(found), COLOURS[labels])


def test_palettes_in_another_order_are_read_by_colour(tmp_path):
    masks = list(map(with_palette, LABELS, [[0, 1, 2], [2, 0, 1], [0, 2, 1]] * 2))
    masks[1].save(tmp_path / "palette.tif")
    masks[1] = tmp_path / "palette.tif"
    field = quick_field().fit(IMAGES, masks)
    assert_array_equal(field.predict(IMAGES), quick_field().fit(IMAGES, LABELS).predict(IMAGES))
    assert field.evaluate(IMAGES, masks).accuracy == field.evaluate(IMAGES, LABELS).accuracy
    with pytest.raises(ValueError, match="which no training mask did"):
        field.evaluate(IMAGES[0], with_palette(LABELS[0], [0, 1, 2], COLOURS // 2))


def test_fixed_palettes_that_disagree_need_their_classes_named():
    masks = [with_palette(SHAPES[0], [0, 1, 2]), with_palette(2 * SHAPES[1], [0, 2, 1])]
    with pytest.raises(ValueError, match="one number several colours"):
        read_all(masks)
    assert_array_equal(read_all(masks, classes=[0, 1])[1], SHAPES[:2])
    assert_array_equal(read_all(masks, classes=COLOURS)[1], [SHAPES[0], 2 * SHAPES[1]])


@pytest.mark.parametrize("beneath", [(255, 255, 255), (255, 0, 0), (0, 0, 0)])
def test_what_is_transparent_is_blank_whatever_its_colour(beneath):
    colours = np.where(LABELS[..., None] > 0, COLOURS[LABELS], beneath)
    alpha = np.where(LABELS > 0, 120, 0)
    layers = np.concatenate([colours, alpha[..., None]], -1).astype(np.uint8)
    assert_array_equal(read_all(map(Image.fromarray, layers))[1], LABELS)
    assert_array_equal(read_all(layers, ignore_label=0)[1], LABELS - 1)
    assert_array_equal(read_all(layers, classes=COLOURS[1:])[1], LABELS - 1)


def test_black_paint_on_a_transparent_layer_needs_its_classes_named():
    layer = np.dstack([COLOURS[LABELS[0]], 255 * np.tri(16, dtype=np.uint8)])
    with pytest.raises(ValueError, match="black paint on a transparent layer"):
        read_all([layer])
    assert_array_equal(
        read_all([layer], classes=COLOURS)[1][0], np.where(np.tri(16), LABELS[0], -1)
    )


@pytest.mark.parametrize(("count", "num_discs"), [(8, 2), (8, 3), (1, 6), (5, 9)])
def test_numbered_objects_are_refused(count, num_discs):
    masks = discs(count, num_discs)
    images = np.random.default_rng(0).normal(masks > 0, 0.2)
    with pytest.raises(ValueError, match="each object its own number"):
        quick_field().fit(images, masks)
    assert len(check_against_images(images, masks, range(num_discs + 1))) == num_discs + 1


def test_hundreds_of_objects_and_swapped_arguments_are_refused():
    with pytest.raises(ValueError, match="each object has its own number"):
        read_all([np.arange(400).reshape(20, 20).repeat(3, 0).repeat(3, 1)])
    for noise in (3, 15, 50):
        images, labels = blocks(4, channels=1, noise=noise)
        with pytest.raises(ValueError, match="the images come first"):
            quick_field().fit(labels, images)
        with pytest.raises(ValueError, match="not among the classes"):
            quick_field(classes=[0, 255]).fit(labels, images)


def test_objects_are_noticed_however_they_are_numbered():
    rng = np.random.default_rng(0)
    seeds = rng.uniform(10, 38, (8, 6, 2, 1, 1))
    distances = np.linalg.norm(np.indices((48, 48)) - seeds, axis=2)
    touching = np.where(distances.min(1) < 8, 1 + distances.argmin(1), 0)
    one_each = discs(8, 1) * np.arange(1, 9)[:, None, None]
    on_white = np.vstack([[255] * 3, rng.integers(250, size=(5, 3))])[discs(8, 5)]
    for objects, masks in [(touching,) * 2, (one_each,) * 2, (discs(8, 5), on_white)]:
        with pytest.raises(ValueError, match="its own number"):
            check_against_images(rng.normal(objects > 0, 0.2), masks)


def test_classes_that_differ_only_in_shape_or_place_are_no_objects():
    rng = np.random.default_rng(0)
    shapes = discs(8, 2)
    for mask in shapes:
        mask[ndimage.find_objects(mask)[1]] = 2
    lungs = np.zeros((8, 48, 48), int)
    for mask, (top, left, right) in zip(lungs, rng.integers(5, size=(8, 3)), strict=True):
        mask[5 + top : 35, 4 + left : 14 + left] = 1
        mask[5 + top : 35, 28 + right : 38 + right] = 2
    for masks in (shapes, lungs):
        assert len(check_against_images(rng.normal(masks > 0, 0.2), masks)) == 3


def test_a_thin_ring_of_a_third_colour_is_no_blend():
    labels = SHAPES[0] + ndimage.binary_erosion(SHAPES[0])
    assert_array_equal(read_all([COLOURS[labels]])[1][0], labels)


def test_grey_masks_keep_their_values_through_a_palette():
    def through_gif(mask):
        buffer = io.BytesIO()
        Image.fromarray(mask.astype(np.uint8)).save(buffer, "GIF")
        return Image.open(buffer)

    voided = np.where(np.tri(64), SHAPES, 255)
    assert_array_equal(read_all(map(through_gif, voided), 255)[1], np.where(np.tri(64), SHAPES, -1))
    inverted = with_palette(SHAPES[1], [1, 0], np.array([[0] * 3, [255] * 3], np.uint8))
    assert_array_equal(read_all([255 * SHAPES[0], inverted])[1], SHAPES[:2])
    for classes in (None, [0, 1]):
        with pytest.raises(ValueError, match=r"classes=\[0, 255\]|made up in saving"):
            read_all([SHAPES[0], inverted], classes=classes)


def test_black_paint_alone_on_a_transparent_layer_is_the_foreground():
    layers = np.zeros((*SHAPES.shape, 4), np.uint8)
    layers[..., 3] = 255 * SHAPES
    assert_array_equal(read_all(layers)[1], SHAPES)


def test_classes_of_one_piece_each_are_not_taken_for_objects():
    masks = discs(8, 4)
    assert len(check_against_images(np.random.default_rng(0).normal(masks, 0.3), masks)) == 5
    body = np.pad(np.arange(1, 13).reshape(3, 4).repeat(4, 0).repeat(4, 1), 5)
    assert len(check_against_images([body > 0] * 4, [body, body[::-1]] * 2)) == 13


REAL_SETS = ["membranes", "camvid", "nuclei", "cwfid", "wbc", "crowded", "snakes", "lidc"]


@pytest.mark.parametrize("name", [*REAL_SETS, "hearts", "hippocampus"])
def test_real_masks_pass_in_silence(name, data_folder):
    data = np.load(data_folder / "images" / f"{name}.npz")
    images, labels = data["x_train"], data["y_train"]
    if name == "lidc":
        labels = labels[:, 0]
    elif name not in REAL_SETS:
        images, labels = (np.concatenate(volumes[:3]) for volumes in (images, labels))
    for start in range(4):
        some = slice(start, 80, 7)
        found = check_against_images(images[some], labels[some])
        assert_array_equal(found, np.setdiff1d(labels[some], -1))


@pytest.mark.parametrize("name", ["nuclei", "crowded"])
def test_real_numbered_nuclei_are_refused(name, data_folder):
    data = np.load(data_folder / "images" / f"{name}.npz")
    with pytest.raises(ValueError, match="its own number"):
        check_against_images(data["x_train"][:6], data["instances_train"][:6])


def test_strokes_on_0_are_refused_and_thin_or_faint_classes_are_not():
    rng = np.random.default_rng(0)
    image = rng.normal(np.arange(64) > 31, 0.3, (64, 64))
    strokes = np.zeros((64, 64), int)
    strokes[10:50, 10:13] = 1
    strokes[10:50, 50:53] = 2
    with pytest.raises(ValueError, match="unpainted, pass ignore_label=0"):
        quick_field().fit(image, strokes)
    assert quick_field(ignore_label=0).fit(image, strokes).classes_.tolist() == [1, 2]
    assert len(check_against_images([image + strokes], [strokes])) == 3

    masks = discs(8, 4).clip(max=2)
    for brightness in ([0, 0.1, 2], [0, 0.1, 0.2]):
        images = rng.normal(np.array(brightness)[masks], 1)
        assert len(check_against_images(images, masks)) == 3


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
