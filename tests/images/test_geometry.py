"""Spacings, orientations and sizes, from the file that is read to the one that is written."""

import csv
import gzip
import pickle
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco import CategoryTests, DiscoField, load, save
from pyro_disco.cli.main import main
from pyro_disco.images.io.files import open_all
from pyro_disco.images.io.image import Layout
from tests.segmentation.toys import overconfident_network, save_tiny_backbone, wells
from tests.trees.toys import blocks, quick_field

pytestmark = pytest.mark.filterwarnings("ignore:The (90% )?intervals", "ignore:No image was held")

EXTENT = np.array([24, 20, 18])  # mm
THICK = (1, 1, 3)


def ball(seed, steps=THICK):
    """A scan, its mask and its affine. The ball's half of greater x is class 2, and looks alike."""
    rng = np.random.default_rng(seed)
    centre, radius = EXTENT / 2 + rng.uniform(-2, 2, 3), rng.uniform(5.5, 7)
    shape = (EXTENT / steps).round().astype(int)
    offsets = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) * steps - centre
    depth = radius - np.linalg.norm(offsets, axis=-1)
    image = rng.normal(np.tanh(depth), 0.05).astype(np.float32)
    mask = ((depth > 0) * (1 + (offsets[..., 0] > 0))).astype(np.uint8)
    return image, mask, np.diag([*steps, 1.0])


def write(path, values, affine, axes=None):
    image = nibabel.Nifti1Image(values, affine)
    if axes:
        turn = nibabel.orientations.axcodes2ornt(axes)
        image = image.as_reoriented(
            nibabel.orientations.ornt_transform(nibabel.io_orientation(affine), turn)
        )
    Path(path).parent.mkdir(exist_ok=True)
    nibabel.save(image, path)
    return path


def run(command):
    main(command.split())


def write_pairs(folder, count):
    pairs = []
    for seed in range(count):
        image, mask, affine = ball(seed, (1, 1, 1.5) if seed == 1 else THICK)
        pairs.append(
            [
                write(
                    folder / f"images/{seed}_0000.nii.gz",
                    image,
                    affine,
                    "LPS" if seed == 2 else None,
                ),
                write(folder / f"masks/{seed}.nii.gz", mask, affine, "ILA" if seed == 3 else None),
            ]
        )
    return map(list, zip(*pairs, strict=True))


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Of files with mixed spacings and orientations."""
    model = DiscoField(random_state=0, num_steps=120, normalize=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("pyro_disco.segmentation.unet.crops._PIXELS_PER_BATCH", 8192)
        return model.fit(*write_pairs(tmp_path_factory.mktemp("scans"), 16))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("steps", [THICK, (1, 1, 1), (0.5, 0.5, 2), (4 / 3, 1.25, 3)])
def test_a_scan_of_any_spacing_gets_its_true_volume_on_its_own_grid(field, steps):
    image, mask, affine = ball(100, steps)
    path = write("scan.nii", image, affine)
    size = field.measure(path, "size", num_samples=39)
    assert size.unit == size.total().unit == "mm³"
    assert size.mean[1:].sum() == pytest.approx((mask > 0).sum() * np.prod(steps), rel=0.06)
    assert_allclose(size.draws, field.measure(path, num_samples=39).draws * np.prod(steps), 1e-6)
    assert (field.predict(path) == mask).mean() > 0.97
    assert_allclose(field.predict_proba(path).sum(-1), 1, 1e-5)
    assert field(path).sample().shape == field.sample(path, 1)[0].shape == mask.shape
    assert field.evaluate(path, mask).accuracy > 0.97
    assert_array_equal(field.predict(image, spacing=(*steps, "mm")), field.predict(path))


@pytest.mark.parametrize("axes", ["LAS", "SPL"])
def test_a_scan_that_is_stored_another_way_round_gets_the_same_draws(field, axes):
    image, _, affine = ball(100)
    expected = field.sample(write("plain.nii", image, affine), 2)
    found = field.sample(write("turned.nii", image, affine, axes), 2)
    for one, other in zip(expected, found, strict=True):
        assert_array_equal(nibabel.load(write("draw.nii", one, affine, axes)).dataobj, other)


def test_the_grid_is_saved_and_serves_adapt(field):
    twin = pickle.loads(pickle.dumps(field))
    assert twin.spacing_ == field.spacing_ == (1, 1, 3, "mm")
    assert twin.marginals.network.by_slices
    images, masks, _ = zip(*(ball(seed, (1, 1, 2)) for seed in range(100, 103)), strict=True)
    spacing = (1000, 1000, 2000), "µm"
    assert_array_equal(*(one.sample(images[0], 2, spacing=spacing) for one in (twin, field)))
    adapted = twin.adapt(images[:2], masks[:2], spacing=spacing)
    assert (adapted.predict(images[2], spacing=spacing) == masks[2]).mean() > 0.97
    assert adapted.measure(images[2], "size", spacing=spacing).unit == "mm³"


def test_holes_and_given_labels_survive_resampling(field):
    image, _, _ = ball(100, (0.5, 0.5, 1))
    given = np.full(image.shape, -1)
    image[:7, :, 1:], given[21, 21, 9] = np.nan, 0
    options = {"given": given, "spacing": (0.5, 0.5, 1)}
    for labels in (field.predict(image, **options), *field.sample(image, 2, **options)):
        assert_array_equal(labels < 0, np.isnan(image))
        assert labels[21, 21, 9] == 0


def test_thick_slices_are_labelled_in_patches_as_a_whole_and_with_an_encoder(tmp_path, monkeypatch):
    images, masks, _ = zip(*(ball(seed, (1, 1, 2)) for seed in range(8)), strict=True)
    monkeypatch.setattr("pyro_disco.segmentation.fit._ENCODERS_COST", -10)
    model = DiscoField(spatial_dims=3, encoder=save_tiny_backbone(tmp_path), random_state=0)
    save(model.fit(images, masks, spacing=(1, 1, 2)), "model")
    expected = model.predict_proba(images[0])
    monkeypatch.setattr("pyro_disco.segmentation.scene.LARGEST_WHOLE_IMAGE", 100)
    assert model.encoder_
    assert_allclose(load("model").predict_proba(images[0]), expected, atol=1e-4)


def test_a_spacing_that_is_missing_or_in_doubt_is_refused(field):
    image, mask, affine = ball(100)
    path = write("scan.nii", image, affine)
    with pytest.raises(ValueError, match=r"declares no spacing.*spacing="):
        field.measure(image, "size")
    with pytest.raises(ValueError, match="declares a spacing of 1 × 1 × 3 mm"):
        field.predict(path, spacing=1)
    with pytest.raises(ValueError, match="Check its numbers and its unit"):
        field.predict(image, spacing=(*THICK, "m"))
    for spacing in [(1, 1), 0, np.nan, "mm", (1, "parsec"), [THICK, THICK]]:
        with pytest.raises(ValueError, match="spacing"):
            field.predict(image, spacing=spacing)
    with pytest.raises(ValueError, match=r"images\[2\] declares no spacing"):
        DiscoField(spatial_dims=3).fit([image] * 3, [mask] * 3, spacing=[THICK, 1, None])

    with pytest.raises(ValueError, match="each axis or for each image"):
        field.predict([image] * 3, spacing=[1, 1, 3])
    with pytest.raises(ValueError, match="different axes"):
        field.predict(image.T, spacing=THICK[::-1])
    with pytest.raises(ValueError, match="belong together"):
        field.evaluate(path, write("mask.nii", mask, np.diag([2, 2, 3, 1])))
    with pytest.raises(TypeError, match="path of its file"):
        field.predict(nibabel.load(path))
    tifffile.imwrite("flat.tif", image, imagej=True, metadata={"axes": "ZYX", "unit": "cm"})
    with pytest.raises(ValueError, match="no step between its slices"):
        field.predict("flat.tif")

    torn = nibabel.Nifti1Image(image, np.eye(4))
    torn.header.set_zooms(THICK)
    nibabel.save(torn, "torn.nii")
    with pytest.raises(ValueError, match="pixdim"):
        field.predict("torn.nii")
    assert_array_equal(field.predict("torn.nii", spacing=THICK), field.predict(path))
    with pytest.raises(ValueError, match="different places"):
        field.evaluate(path, write("mask.nii", mask, np.diag([-1, 1, 3, 1])))


def test_a_damaged_scan_is_refused():
    data = Path(write("scan.nii.gz", *ball(0)[::2])).read_bytes()
    plain = gzip.decompress(data)
    for name, damaged in [
        ("a.nii.gz", data[:-99]),
        ("b.nii.gz", data[:-8] + bytes(8)),
        ("c.nii", plain[:-4]),
    ]:
        Path(name).write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot be read"):
            open_all(name, Layout(3))
    with pytest.raises(ValueError, match="is a volume"):
        open_all("scan.nii.gz", Layout(2))


def test_a_fourth_axis_is_channels_if_the_model_or_the_mask_says_so():
    values = np.arange(120, dtype=np.int16).reshape(3, 4, 5, 2)
    path = write("scan.nii", values, np.eye(4))
    assert_array_equal(open_all(path, Layout(3))[1].pixels, values[..., 1:])
    for layout in (Layout(3, num_channels=2), Layout(3, label_shape=(1, 3, 4, 5))):
        assert_array_equal(open_all(path, layout)[0].pixels, values)


def test_a_mask_that_nibabel_scaled_has_whole_numbers():
    mask = np.float32(ball(0)[1] > 0)
    nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), "mask.nii", dtype="u1")
    assert_array_equal(open_all("mask.nii", Layout(3))[0].pixels[..., 0], mask)


def test_a_tilted_gantry_leaves_a_voxel_its_volume():
    affine = np.array([[1, 0, 0, 0], [0, 1, 1.5, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    (image,) = open_all(write("scan.nii", ball(0)[0], affine), Layout(3))
    assert image.header.spacing == (THICK, "mm")


def test_categories_are_never_blended_and_a_graph_is_only_for_its_own_grid():
    _, labels = blocks(6, 3)
    model = quick_field(CategoryTests(max_offset=1)).fit(10 * labels, labels, spacing=2)
    fine = labels[0].repeat(2, 0).repeat(2, 1)
    assert_array_equal(model.predict(10 * fine, spacing=1), fine)
    save(model, "model")
    tifffile.imwrite("a.tif", 10 * fine.astype(np.uint8), imagej=True, metadata={"unit": "um"})
    with pytest.raises(ValueError, match="another spacing"):
        load("model")("a.tif")


def test_sizes_in_different_units_are_not_subtracted():
    model = DiscoField(overconfident_network(), random_state=0).fit(*wells(20))
    image = wells(1, 1)[0][0]
    both = model.measure([image] * 2, "size", spacing=[(2, "mm"), (2000, "um")])
    assert_allclose(both.draws[0], both.draws[1])
    with pytest.raises(ValueError, match="units"):
        model.measure(image, "size", spacing=(2, "um")) - both.total()


def test_the_command_takes_scans_without_a_flag_and_writes_them_alike(tmp_path):
    write_pairs(tmp_path, 8)
    run("fit images masks -o model")
    run("predict model images -o out --probabilities --overlays --table t.csv --totals s.csv")
    model, scan = load("model"), nibabel.load("images/2_0000.nii.gz")
    for kind, expected in [("mask", model.predict), ("probabilities", model.predict_proba)]:
        written = nibabel.load(f"out/2_0000_{kind}.nii.gz")
        assert_array_equal(written.affine, scan.affine)
        assert_array_equal(written.dataobj, expected("images/2_0000.nii.gz"))
    rows, totals = (
        list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))
        for name in ("t.csv", "s.csv")
    )
    for table in (rows, totals[-3:]):
        assert sum(float(row["size"]) for row in table) == pytest.approx(8 * EXTENT.prod(), 1e-4)
        assert {row["unit"] for row in table} == {"mm³"}


GEOREFERENCE = [
    (33550, "d", 3, (30.0, 20.0, 0.0)),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32618)),
    (34737, "s", 0, "WGS 84|"),
]
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0}
IMAGEJ = {"unit": "micron", "spacing": 2}
TIFFS = {
    "geotiff": ((), {"extratags": GEOREFERENCE}),
    "ome": ((3, 2), {"ome": True, "metadata": {"axes": "ZTYX", **OME}}),
    "one of ome": ((), {"ome": True, "metadata": OME}),
    "imagej": (
        (2, 3),
        {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "TZYX", **IMAGEJ}},
    ),
    "slices": ((3,), {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", **IMAGEJ}}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_results_keep_a_tiffs_axes_spacing_and_georeference(kind):
    def opened(path, num_channels=1):
        pages = open_all(path, Layout(2, num_channels=num_channels))
        order = [axis for axis, _ in pages[0].header.pages]
        sizes = dict(pages[0].header.pages)
        stack = np.reshape([page.pixels for page in pages], (*sizes.values(), 16, 16, -1))
        return stack.transpose(*np.argsort(order), -3, -2, -1).squeeze(), pages[0].header

    model = DiscoField("probabilities", random_state=0).fit(*wells(20))
    save(model, "model")
    shape, options = TIFFS[kind]
    images = wells(int(np.prod(shape)), 1)[0].reshape(*shape, 16, 16)
    images[..., 0, 0] = np.nan
    tifffile.imwrite("a.tif", images, photometric="minisblack", **options)
    run("predict model a.tif -o out --probabilities --overlays")
    images, source = opened("a.tif")
    assert source.spacing == (((20, 30), "m") if kind == "geotiff" else ((0.25, 0.5), "µm"))
    for name, count, predict in [("mask", 1, model.predict), ("prob", 2, model.predict_proba)]:
        written, header = opened(*Path("out").glob(f"a_{name}*.tif"), count)
        assert_array_equal(written, predict(images.reshape(-1, 16, 16)).reshape(written.shape))
        assert written.shape[: images.ndim] == images.shape
        for part in ("stored_spacing", "georeference"):
            assert getattr(header, part) == getattr(source, part)
        assert header.flavour == source.flavour


def test_a_real_scan_is_read_as_nibabel_reads_it(data_folder):
    path = data_folder / "formats/hippocampus_001.nii.gz"
    (image,) = open_all(path, Layout(3))
    assert_array_equal(image.pixels[..., 0], nibabel.load(path).get_fdata())
    assert (image.header.spacing, image.header.directions) == (((1, 1, 1), "mm"), "RAS")
