"""Objects that touch: their masks, their numbers in draws, and the table with a row for each."""

import csv
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from skimage.measure import label, regionprops_table

from pyro_disco import DecisionTreeField, DiscoField, PyroDiscoWarning, load, save
from pyro_disco.cli.main import main
from pyro_disco.images.compiled.objects import number_objects
from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.objects import Parting
from pyro_disco.images.io.masks import read_mask
from pyro_disco.images.io.objects import read_objects, with_seams
from pyro_disco.images.measures.objects import Sightings
from pyro_disco.images.measures.report import Coverage
from tests.benchmarks.object_scores import count_objects, matched_areas, object_f1
from tests.benchmarks.recalibration import covered
from tests.segmentation.toys import discs_that_touch

pytestmark = pytest.mark.filterwarnings("ignore:The (90% )?intervals")

IMAGES, MASKS = discs_that_touch(40, seed=1)


@pytest.fixture(scope="module")
def field():
    options = {"objects": True, "random_state": 0, "num_steps": 150, "normalize": False}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("pyro_disco.segmentation.unet.crops._PIXELS_PER_BATCH", 4096)
        return DiscoField(**options).fit(*discs_that_touch(40))


def read(mask, ignore_label=-1):
    return read_objects("mask", read_mask("mask", mask, 2, ignore_label), ignore_label)


def test_objects_are_read_however_they_are_painted():
    numbers = np.array([[1, 1, 2, 0, 3, 0, 4, 0, 5]] * 9)
    colours = np.array([[255] * 3, [9, 0, 0], [0, 9, 0], [0, 0, 9], [9, 9, 0], [0, 9, 9]], np.uint8)
    reused = np.array([0, 1, 2, 1, 2, 1])[numbers]
    for mask in (numbers, 70_000 * numbers, numbers.astype(float), colours[numbers], reused):
        assert object_f1([read(mask)], [numbers]) == 1
    assert read(numbers > 0).max() == 4
    assert read(np.where(numbers == 5, 1, numbers).repeat(3, 1)).max() == 5
    strays = np.pad(np.array([[1, 2]]).repeat(6, 0).repeat(6, 1), 3)
    strays[0, :2] = 1, 2
    assert read(strays).max() == 2
    painted = colours[numbers]
    painted[0, 3] = 0
    for picture in (painted, Image.fromarray(painted).convert("P", palette=Image.Palette.ADAPTIVE)):
        assert_array_equal(read(picture)[1:] > 0, numbers[1:] > 0)
    with pytest.raises(ValueError, match="one object or none"):
        read(colours[0 * numbers])
    assert_array_equal(read(numbers, ignore_label=5) < 0, numbers == 5)
    with pytest.raises(ValueError, match=r"holds -2.*ignore_label"):
        read(numbers - 2)


@pytest.mark.parametrize("shape", [(20, 37), (1, 30), (5, 6, 19)])
def test_objects_are_the_pieces_of_the_joined_fragments_without_the_specks(shape):
    rng = np.random.default_rng(0)
    foreground, fragments = rng.random(shape) < 0.8, rng.integers(1, 5, shape, np.int32)
    joined = np.array([0, 1, 2, 1, 2], np.int32)
    pieces = label(foreground * joined[fragments], connectivity=1)
    pieces[np.bincount(pieces.ravel())[pieces] < 3] = 0
    expected = np.unique(pieces, return_inverse=True)[1].reshape(shape)
    assert_array_equal(number_objects(foreground, fragments, joined, 3), expected)


def test_true_seams_give_back_the_true_objects_and_each_cut_adds_one():
    marginals = np.eye(3, dtype=np.float32)[[with_seams(mask) for mask in MASKS]]
    assert (
        object_f1([Parting().best_objects(one, Fragments.of(one)) for one in marginals], MASKS)
        > 0.97
    )
    fragments = Fragments.of(marginals[0])
    cuts = np.tri(len(fragments.terms), dtype=bool)
    assert set(np.diff([fragments.joined(row).max() for row in cuts])) == {1}


def test_objects_match_as_by_all_their_overlaps():
    others = [np.roll(MASKS[0], shift, 1) for shift in range(5)]
    seen = Sightings.of(MASKS[0], others).seen
    assert_array_equal(seen, [matched_areas(MASKS[0], other) for other in others])
    assert 0 < (seen > 0).mean() < 1


def test_objects_that_touch_are_parted_and_counted(field):
    truth = count_objects(MASKS)
    assert sum(ndimage.label(mask)[1] for mask in MASKS) < 0.7 * truth.sum()
    assert object_f1(field.predict(IMAGES), MASKS) > 0.9
    counts = field.measure(IMAGES, "count", label=1, num_samples=39)
    assert counts.total().mean == pytest.approx(truth.sum(), rel=0.04)
    assert covered(counts.draws.T, truth).mean() > 0.8
    assert_array_equal(counts.draws[0], count_objects(field.sample(IMAGES[0], 39)))
    assert field.evaluate(IMAGES, MASKS).count_coverage.num_intervals == len(IMAGES)
    assert field.classes_.tolist() == list(field.validation_.iou) == [0, 1]


def test_counts_that_failed_on_held_out_images_get_no_interval(field, monkeypatch):
    failed = replace(field.validation_, count_coverage=Coverage(0.5, 0.05, 40))
    monkeypatch.setattr(field, "_validation", failed)
    with pytest.warns(PyroDiscoWarning, match="cover 50%.*They are withheld"):
        counts = field.measure(IMAGES[:2], "count", label=1, num_samples=39)
    assert np.isnan([counts.low, counts.high]).all()
    assert np.isfinite(field.measure(IMAGES[:2], label=1, num_samples=39).low).all()


def test_draws_of_objects_keep_the_probabilities_also_in_a_model(field):
    probabilities = field.predict_proba(IMAGES[0])
    for draws in (field.sample(IMAGES[0], 300), field.decode(field(IMAGES[0]).sample((300,)))):
        assert abs((draws > 0).mean(0) - probabilities[..., 1]).max() < 0.15
        assert count_objects(draws).mean() == pytest.approx(MASKS[0].max(), abs=1)


def test_the_table_describes_the_predicted_objects_and_its_intervals_hold(field):
    table = field.measure_objects(IMAGES, num_samples=39, spacing=(2, 0.25, "um"))
    masks = field.predict(IMAGES)
    names = "label", "area", "centroid", "intensity_mean"
    expected = regionprops_table(masks[3], IMAGES[3], names)
    rows = table[table.image == 3]
    columns = ["object", "area", "centre_0", "centre_1", "intensity_0"]
    assert_allclose(rows[columns].T, list(expected.values()), rtol=1e-5)
    inner = np.pad(masks[3][1:-1, 1:-1], 1)
    assert_array_equal(rows.touches_border, np.isin(rows.object, masks[3] - inner))
    assert_array_equal(table["size_high"], table.area_high / 2)
    assert set(table.unit) == {"µm²"}

    true = np.hstack(list(map(matched_areas, masks, MASKS)))
    assert table.chance.mean() == pytest.approx((true > 0).mean(), abs=0.05)
    found = table[true > 0].assign(true=true[true > 0])
    assert 0.82 < found.true.between(found.area_low, found.area_high).mean() < 0.98
    assert ((found.area_high - found.area_low) / found.true).median() < 0.5


@pytest.mark.filterwarnings("ignore:.*values from")
def test_an_image_without_objects_has_no_rows_and_an_unlike_one_no_chances(field):
    empty = np.random.default_rng(0).normal(0, 0.15, (32, 32))
    table = field.measure_objects([empty, IMAGES[0]])
    assert set(table.image) == {1}
    assert list(field.measure_objects([])) == list(table)
    assert table["size"].isna().all()
    with pytest.warns(PyroDiscoWarning, match="adapt"):
        table = field.measure_objects(IMAGES[0] + 30 * (np.indices((32, 32)).sum(0) % 2))
    assert table[["chance", "area_low"]].isna().all(axis=None)


def test_a_function_may_take_the_image_too(field):
    def brightness(labels, image):
        return image[labels > 0].mean()

    draws = field.sample(IMAGES[0], 19)
    measured = field.measure(IMAGES[0], brightness, num_samples=19)
    assert_array_equal(measured.draws, [brightness(draw, IMAGES[0]) for draw in draws])
    assert_array_equal(field.measure(IMAGES[0], np.max, num_samples=19).draws, draws.max((1, 2)))


def test_a_model_of_objects_survives_saving_and_adapting(field, tmp_path):
    save(field, tmp_path / "model")
    for twin in (load(tmp_path / "model"), pickle.loads(pickle.dumps(field))):
        assert twin.objects
        assert twin.measure_objects(IMAGES[0]).equals(field.measure_objects(IMAGES[0]))
    adapted = field.adapt(IMAGES[:3], MASKS[:3])
    assert object_f1(adapted.predict(IMAGES[3:]), MASKS[3:]) > 0.85


def test_a_stored_model_keeps_its_objects_and_its_grid():
    folder = Path(__file__).parents[1] / "format_4"
    model, case = load(folder / "objects.safetensors"), np.load(folder / "objects.npz")
    assert_array_equal(model.predict(case["image"], spacing=(0.25, "µm")), case["objects"])
    table = model.measure_objects(case["image"], spacing=(0.25, "µm"))
    assert_allclose(table[["chance", "size_low", "size_high"]], case["table"], rtol=0.1)


def test_holes_get_no_object_and_given_labels_are_refused(field):
    image = IMAGES[0].copy()
    image[:4] = np.nan
    for labels in (field.predict(image), *field.sample(image, 3)):
        assert_array_equal(labels < 0, np.isnan(image))
    with pytest.raises(ValueError, match="given cannot go"):
        field.predict(image, MASKS[0])


@pytest.mark.parametrize("touch", [True, False])
@pytest.mark.parametrize("kind", ["trees", "tool", "network"])
def test_every_kind_of_model_parts_objects(kind, touch):
    masks = MASKS if touch else np.array([ndimage.label(mask)[0] for mask in MASKS])
    images = np.eye(3)[[with_seams(mask) for mask in masks]]
    images += np.random.default_rng(0).normal(0, 0.1, images.shape)
    if kind == "trees":
        model = DecisionTreeField(objects=True, random_state=0)
    elif kind == "tool":
        images, model = masks, DiscoField("probabilities", objects=True, ignore_label=3)
        masks = masks + (masks >= 3)
    else:
        model = DiscoField(torch.nn.ReLU(), objects=True, random_state=0)
    model.fit(images[:20], masks[:20])
    assert object_f1(model.predict(images[20:]), masks[20:]) > 0.97
    assert object_f1(model.sample(images[20:], 1)[:, 0], masks[20:]) > 0.95
    assert kind != "tool" or 3 not in model.predict(images)


def test_objects_in_a_volume_are_parted():
    masks = MASKS[:12, None].repeat(6, 1)
    masks[:, 3:] += 20 * (masks[:, 3:] > 0)
    model = DiscoField("probabilities", objects=True, spatial_dims=3).fit(masks[:10], masks[:10])
    table = model.measure_objects(masks[10], num_samples=19)
    assert len(table) == 2 * MASKS[10].max()
    assert set(table.centre_0.round()) == {1, 4}


def test_one_failed_image_widens_a_total_of_counts_and_does_not_shift_it():
    maps = MASKS.copy()
    maps[0] = 1 + np.arange(64).reshape(8, 8).repeat(4, 0).repeat(4, 1)
    models = (
        DiscoField("probabilities", objects=True, random_state=0).fit(x, MASKS)
        for x in (MASKS, maps)
    )
    sound, failed = (
        model.measure(MASKS, "count", label=1, num_samples=39).total() for model in models
    )
    assert failed.mean == pytest.approx(count_objects(MASKS).sum(), rel=0.04)
    assert failed.high - failed.low > 2 * (sound.high - sound.low)


def test_what_does_not_suit_objects_is_refused():
    with pytest.raises(ValueError, match="Leave out classes"):
        DiscoField(objects=True, classes=[0, 1])
    with pytest.raises(ValueError, match="lacks objects"):
        DiscoField(objects=True).fit(IMAGES, 0 * MASKS)
    with pytest.raises(ValueError, match="where objects touch"):
        DiscoField("probabilities", objects=True).fit(MASKS > 0, MASKS)
    with pytest.raises(ValueError, match="objects=True"):
        DiscoField("probabilities").fit(MASKS > 0, MASKS > 0).measure_objects(MASKS > 0)


def test_the_command_writes_numbered_masks_and_a_table_of_objects(field, tmp_path, monkeypatch):
    def read_table(path):
        return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))

    monkeypatch.chdir(tmp_path)
    save(field, "model")
    Image.fromarray(IMAGES[0]).save("a.tif")
    command = "predict model a.tif -o out --overlays --spacing 0.5um "
    main((command + "--objects objects.csv --table areas.csv --totals totals.csv").split())
    assert_array_equal(Image.open("out/a_mask.png"), field.predict(IMAGES[0]))
    expected = field.measure_objects(IMAGES[0], spacing=(0.5, "um"))
    for name in ("object", "chance", "size_low", "centre_1"):
        cells = [float(row[name]) for row in read_table("objects.csv")]
        assert_allclose(cells, expected[name], rtol=1e-5)
    for row in (read_table("areas.csv")[1], read_table("totals.csv")[-1]):
        assert float(row["count"]) == pytest.approx(MASKS[0].max(), abs=1)
        assert (float(row["size"]), row["unit"]) == (
            pytest.approx(float(row["area"]) / 4, 1e-3),
            "µm²",
        )
    with pytest.raises(SystemExit, match="2"):
        main((command + "--objects areas.csv").split())
