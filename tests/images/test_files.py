"""Image files as other programs write them."""

import io
import shutil
import uuid

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from pyro_disco import load, save
from pyro_disco.images.io.channels import places_by_name
from pyro_disco.images.io.files import open_all
from pyro_disco.images.io.image import Layout, as_stored
from tests.trees.toys import blocks, quick_field

IMAGES, LABELS = blocks(8, channels=1, noise=10)
COLOUR = blocks(8, noise=10)[0]
STACK = np.random.default_rng(0).integers(1000, size=(2, 5, 3, 6, 7), dtype=np.uint16)  # TZCYX


def pixels_of(file, num_axes=2):
    return np.stack([image.pixels for image in open_all(file, Layout(num_axes))])


@pytest.fixture(scope="module")
def grey_field():
    return quick_field().fit(IMAGES, LABELS)


@pytest.fixture(scope="module")
def colour_field():
    return quick_field().fit(COLOUR, LABELS)


@pytest.fixture
def write(tmp_path):
    def write(array, name=None, **options):
        path = tmp_path / (name or f"{uuid.uuid4().hex}.tif")
        tifffile.imwrite(path, array, **options)
        return path

    return write


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"ome": True}),
        ("CZTYX", {"ome": True, "compression": "lzw"}),
        ("ZTCYX", {"bigtiff": True, "byteorder": ">"}),
    ],
)
def test_tiff_files_are_read_by_their_axes(axes, options, write):
    stored = np.einsum(f"TZCYX->{axes}", STACK)
    path = write(stored, photometric="minisblack", metadata={"axes": axes}, **options)
    assert_array_equal(pixels_of(path, 3), np.moveaxis(STACK, 2, -1))
    pages = np.einsum(f"TZCYX->{axes.replace('C', '')}C", STACK).reshape(10, 6, 7, 3)
    assert_array_equal(pixels_of(path), pages)


def test_every_page_of_a_tiff_file_is_read(tmp_path):
    for name, stack in {"x.tif": IMAGES, "y.tif": LABELS.astype(np.uint8)}.items():
        first, *others = map(Image.fromarray, stack)
        first.save(tmp_path / name, save_all=True, append_images=others)
    field = quick_field().fit(tmp_path / "x.tif", str(tmp_path / "y.tif"))
    expected = quick_field().fit(IMAGES, LABELS).predict_proba(IMAGES)
    assert_array_equal(pixels_of(tmp_path / "x.tif", 3)[0, ..., 0], IMAGES)
    for source in (tmp_path / "x.tif", io.BytesIO((tmp_path / "x.tif").read_bytes())):
        with Image.open(source) as opened:
            assert_array_equal(field.predict_proba(opened), expected)
            with pytest.raises(ValueError, match="a file of 8 images"):
                field.predict([opened])
            opened.seek(3)
            assert_array_equal(field.predict_proba(opened), expected[3])


@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"metadata": None}])
@pytest.mark.parametrize("count", [3, 4])
def test_a_few_grey_pages_are_no_colours(count, options, write, grey_field):
    images = write(IMAGES[:count], **options)
    assert_array_equal(grey_field.predict(images), grey_field.predict(IMAGES[:count]))
    field = quick_field().fit(images, write(LABELS[:count].astype(np.uint8), **options))
    expected = quick_field().fit(IMAGES[:count], LABELS[:count])
    assert_array_equal(field.predict_proba(IMAGES), expected.predict_proba(IMAGES))


@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_an_array_with_channels_is_read_as_the_array(count, axis, write):
    images = blocks(4, channels=count, side=24)[0]
    labels = blocks(4, side=24)[1]
    stored = np.moveaxis(images, -1, axis)
    expected = quick_field().fit(images, labels).predict_proba(images)
    for source in (list(map(write, stored)), write(stored)):
        field = quick_field().fit(source, list(labels))
        assert_array_equal(field.predict_proba(source), expected)
    assert_array_equal(field.predict_proba(write(stored[0])), expected[0])


def test_channels_are_not_taken_for_a_stack_of_narrow_images(write, grey_field):
    with pytest.raises(ValueError, match="5 channels"):
        grey_field.predict(write(blocks(1, channels=5, side=24)[0][0]))


def test_booleans_are_read_as_they_were_written(write, tmp_path):
    mask = LABELS[0] > 0
    Image.fromarray(mask).save(tmp_path / "pillow.tif", compression="group4")
    by_the_standard = tmp_path / "fax.tif"
    Image.fromarray(mask).save(by_the_standard, compression="group4", tiffinfo={262: 0})
    with pytest.raises(ValueError, match="Save it with 8 bits"):
        pixels_of(write(mask, software="unknown", metadata=None))
    for path in (write(mask), write(mask, metadata=None), tmp_path / "pillow.tif", by_the_standard):
        assert_array_equal(pixels_of(path)[0, ..., 0], mask)
        with Image.open(path) as opened:
            opened.load()
            assert_array_equal(pixels_of(opened)[0, ..., 0], mask)


def test_a_picture_that_was_changed_after_opening_is_not_read_from_its_file(write):
    with Image.open(write(IMAGES[0])) as opened:
        opened.paste(7, (0, 0, 16, 16))
        assert (pixels_of(opened) == 7).all()


def test_other_encodings_give_the_same_labels(write, tmp_path, grey_field, colour_field):
    inverted = write(255 - IMAGES[0], photometric="miniswhite")
    assert_array_equal(grey_field.predict_proba(inverted), grey_field.predict_proba(IMAGES[0]))
    shutil.copy(inverted, tmp_path / "misnamed.png")
    assert_array_equal(pixels_of(tmp_path / "misnamed.png"), pixels_of(inverted))

    black = 255 - COLOUR[0].max(-1, keepdims=True)
    inks = 255 - COLOUR[0] * (255 / (255 - black))
    cmyk = np.dstack([inks.round(), black]).astype(np.uint8)
    assert_allclose(pixels_of(write(cmyk, photometric="separated"))[0], COLOUR[0], atol=1)
    assert_allclose(pixels_of(Image.fromarray(COLOUR[0]).convert("CMYK"))[0], COLOUR[0])

    paletted = Image.fromarray(COLOUR[0]).quantize()
    expected = colour_field.predict_proba(np.array(paletted.convert("RGB")))
    for name in ("palette.tif", "palette.png", "palette.gif"):
        paletted.save(tmp_path / name)
        assert_array_equal(colour_field.predict_proba(tmp_path / name), expected)
    with pytest.raises(ValueError, match="CIELAB"):
        pixels_of(write(COLOUR[0], photometric="cielab"))


def test_alpha_is_no_channel_and_what_is_transparent_has_no_data(tmp_path, write, colour_field):
    rgba = np.concatenate([COLOUR, np.full_like(COLOUR[..., :1], 255)], -1)
    rgba[0, 3, 3, 3] = 254
    Image.fromarray(rgba[0]).save(tmp_path / "a.png")
    for image in (rgba[0], tmp_path / "a.png", write(rgba[0])):
        assert_array_equal(colour_field.predict_proba(image), colour_field.predict_proba(COLOUR[0]))
    assert quick_field().fit(rgba, LABELS).features_.num_channels == 3
    rgba[0, :10, :, 3] = 0
    Image.fromarray(rgba[0]).save(tmp_path / "a.png")
    keyed = np.where(rgba[0, ..., 3:], COLOUR[0], 0).astype(np.uint8)
    Image.fromarray(keyed).save(tmp_path / "b.png", transparency=(0, 0, 0))
    for image in (tmp_path / "a.png", tmp_path / "b.png", rgba[0]):
        assert_array_equal(colour_field.predict(image) < 0, rgba[0, ..., 3] == 0)


@pytest.mark.parametrize("count", [2, 3])
def test_a_png_keeps_its_16_bits(count, tmp_path):
    pixels = np.ascontiguousarray(np.moveaxis(STACK[0, 0, :count], 0, -1))
    (tmp_path / "a.png").write_bytes(png_encode(pixels))
    assert_array_equal(pixels_of(tmp_path / "a.png")[0], pixels)


def test_a_large_png_is_limited_by_memory_alone(tmp_path, monkeypatch):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert_array_equal(pixels_of(tmp_path / "a.png")[0, ..., 0], IMAGES[0])


@pytest.mark.parametrize("greatest", [1, 3, 255, 1000])
def test_a_pgm_file_keeps_its_values(greatest, tmp_path):
    values = np.arange(12).reshape(3, 4) * greatest // 11
    raw = values.astype(">u2" if greatest > 255 else "u1").tobytes()
    text = " ".join(map(str, values.flat)).encode()
    for kind, body in (("P5", raw), ("P2", text)):
        (tmp_path / "a.pgm").write_bytes(f"{kind} 4 3 {greatest}\n".encode() + body)
        assert_array_equal(pixels_of(tmp_path / "a.pgm")[0, ..., 0], values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_route_turns_an_image_as_pillow_shows_it(orientation, write, tmp_path):
    stored = IMAGES[0, :, :12]
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as opened:
        shown = np.array(ImageOps.exif_transpose(opened))
    assert_array_equal(as_stored(shown, orientation, 0), stored)
    for path in (tmp_path / "a.png", write(stored, extratags=[(274, "H", 1, orientation)])):
        assert_array_equal(pixels_of(path)[0, ..., 0], shown)
        with Image.open(path) as opened:
            assert_array_equal(pixels_of(opened)[0, ..., 0], shown)
    with Image.open(tmp_path / "a.png") as opened:
        assert_array_equal(pixels_of(opened.copy())[0, ..., 0], shown)


def test_a_turned_tiff_needs_a_mask_that_says_how_it_lies(write, grey_field):
    tag = {"extratags": [(274, "H", 1, 3)]}
    image = write(IMAGES[0], **tag)
    assert grey_field.evaluate(image, write(LABELS[0] > 0, **tag)).accuracy > 0.98
    assert grey_field.evaluate(image, LABELS[0, ::-1, ::-1]).accuracy > 0.98
    for use in (grey_field.evaluate, quick_field().fit):
        with pytest.raises(ValueError, match="no orientation tag"):
            use(image, write(LABELS[0] > 0))


@pytest.mark.parametrize(
    ("dtype", "code"), [("u1", "0"), ("i2", "-9999"), ("f4", "-3.4e+38"), ("f4", "nan")]
)
def test_declared_no_data_gets_no_label(dtype, code, write, grey_field):
    images = IMAGES.astype(dtype)
    images[:, :, :5] = float(code)
    paths = [write(image, extratags=[(42113, "s", 0, code)]) for image in images]
    holed = np.where(np.arange(16) < 5, np.nan, IMAGES)
    assert_array_equal(grey_field.predict(paths), grey_field.predict(holed))
    field = quick_field().fit(paths, LABELS)
    assert_allclose(
        field.predict_proba(IMAGES),
        quick_field().fit(holed, LABELS).predict_proba(IMAGES),
        atol=1e-3,
    )


def test_a_validity_mask_is_no_page(tmp_path, grey_field):
    is_valid = np.tri(16, dtype=bool)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(IMAGES[0], metadata=None)
        file.write(is_valid, subfiletype=4, photometric="mask", metadata=None)
        file.write(IMAGES[0, ::2, ::2], subfiletype=1, metadata=None)
    assert_array_equal(grey_field.predict(tmp_path / "a.tif") >= 0, is_valid)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": None},
        {"compression": "zlib"},
        {"tile": (16, 16)},
        {"ome": True, "metadata": {"axes": "TYX"}},
        {"imagej": True, "metadata": {"axes": "TYX"}},
        {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}},
        {"truncate": True},
    ],
    ids=str,
)
def test_a_cut_file_is_refused_or_read_whole(options, write):
    path = write(IMAGES[:5], **options)
    data = path.read_bytes()
    for length in range(len(data), 0, -23):
        path.write_bytes(data[:length])
        try:
            pixels = pixels_of(path)
        except ValueError as error:
            assert length < len(data) and path.name in str(error)  # noqa: PT017, PT018
        else:
            assert_array_equal(pixels[..., 0], IMAGES[:5])


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "pgm"])
def test_a_cut_picture_is_refused(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.tile(IMAGES[0], (4, 4))).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match="cannot be read"):
        pixels_of(path)


def ome(file, images):
    """Each image is (sizes ZCT, [(file, page, place ZCT)])."""
    text = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:{file}">'
    for (depth, channels, frames), planes in images:
        text += (
            '<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="16" SizeY="16" '
            f'SizeZ="{depth}" SizeC="{channels}" SizeT="{frames}">'
        )
        for name, page, (z, c, t) in planes:
            text += f'<TiffData IFD="{page}" FirstZ="{z}" FirstC="{c}" FirstT="{t}">'
            text += f'<UUID FileName="{name}">urn:{name}</UUID></TiffData>'
        text += "</Pixels></Image>"
    return {"description": text + "</OME>", "metadata": None, "photometric": "minisblack"}


def test_each_file_of_an_ome_set_gives_its_own_planes(write):
    wells = [((1, 1, 1), [(name, 0, (0, 0, 0))]) for name in ("a.tif", "b.tif")]
    slices = [((2, 1, 1), [("a.tif", 0, (0, 0, 0)), ("b.tif", 0, (1, 0, 0))])]
    for images in (wells, slices):
        paths = [
            write(IMAGES[n], name, **ome(name, images)) for n, name in enumerate(["a.tif", "b.tif"])
        ]
        assert_array_equal(np.concatenate(list(map(pixels_of, paths)))[..., 0], IMAGES[:2])
    with pytest.raises(ValueError, match="only some slices"):
        pixels_of(paths[0], 3)


@pytest.mark.parametrize("num_described", [4, 8])
def test_frames_that_were_never_written_are_no_images(num_described, write):
    planes = [("a.tif", page, (0, page % 2, page // 2)) for page in range(num_described)]
    options = ome("a.tif", [((1, 2, 4), planes)])
    frames = np.moveaxis(IMAGES[:4].reshape(2, 2, 16, 16), 1, -1)
    assert_array_equal(pixels_of(write(IMAGES[:4], "a.tif", **options)), frames)
    with pytest.raises(ValueError, match="lack channels or slices"):
        pixels_of(write(IMAGES[:3], "a.tif", **options))


def naming(style, names):
    if style == "gdal":
        items = (f'<Item sample="{n}" role="description">{x}</Item>' for n, x in enumerate(names))
        tag = (42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")
        return {"planarconfig": "separate", "photometric": "minisblack", "extratags": [tag]}
    if style == "imagej":
        return {"imagej": True, "metadata": {"axes": "CYX", "Labels": names}}
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    return {"ome": True, "photometric": "minisblack", "metadata": metadata}


@pytest.mark.parametrize("style", ["ome", "imagej", "gdal"])
def test_channels_are_matched_by_name(style, write, tmp_path):
    planes = {"DAPI": IMAGES, "Cy5.5": IMAGES[::-1], "RFP": 255 - IMAGES}

    def file(number, *names):
        return write(np.stack([planes[name][number] for name in names]), **naming(style, names))

    paths = [file(n, *("Cy5.5", "DAPI")[:: 1 if n % 2 else -1]) for n in range(8)]
    save(quick_field().fit(paths, LABELS), tmp_path / "model")
    field = load(tmp_path / "model")
    assert field.channels_ == ("DAPI", "Cy5.5")
    arrays = np.stack([IMAGES, IMAGES[::-1]], -1)
    expected = quick_field().fit(arrays, LABELS).predict_proba(arrays[0])
    for image in (arrays[0], file(0, "Cy5.5", "DAPI"), file(0, "RFP", "Cy5.5", "DAPI")):
        assert_array_equal(field.predict_proba(image), expected)
    with pytest.raises(ValueError, match=r"has the channels \['DAPI', 'RFP'\].*--channels"):
        field.predict(file(0, "DAPI", "RFP"))


@pytest.mark.parametrize(
    ("found", "wanted", "places"),
    [
        (["GFP", ""], ["DAPI", "GFP"], [1, 0]),
        (["gfp ", "dapi"], ["DAPI", "GFP"], [1, 0]),
        (["Channel:0:0", "Channel:0:1"], ["DAPI", "GFP"], [0, 1]),
        (["Ch2", "Ch1"], ["Ch1", "Ch2"], [1, 0]),
        (["488", "561"], ["405", "488"], None),
        (["B8", "B11"], ["B4", "B8"], None),
    ],
)
def test_a_channel_without_a_real_name_takes_the_place_that_is_left(found, wanted, places):
    if places:
        assert places_by_name("image", found, wanted) == places
    else:
        with pytest.raises(ValueError, match="has the channels"):
            places_by_name("image", found, wanted)


def test_spacing_is_read_but_a_printers_resolution_is_none(write):
    def spacing(**options):
        return open_all(write(IMAGES, **options), Layout(3))[0].header.spacing

    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0}
    expected = (2.0, 0.25, 0.5)
    assert spacing(ome=True, metadata={"axes": "ZYX", **sizes}) == (expected, "µm")
    settings = {"axes": "ZYX", "unit": "mm", "spacing": 2}
    assert spacing(imagej=True, resolution=(2, 4), metadata=settings) == (expected, "mm")
    assert spacing(resolution=(72, 72)) is None
    for unit, count in [("inch", 72), ("inch", 300), ("cm", 72 / 2.54), ("pixel", 1)]:
        settings = {"axes": "ZYX", "unit": unit, "spacing": 1}
        assert spacing(imagej=True, resolution=(count, count), metadata=settings) is None
    sizes |= {"PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    assert spacing(ome=True, metadata={"axes": "ZYX", **sizes}) == (expected, "µm")
    settings = {"axes": "ZYX", "unit": "micron", "spacing": 2}
    assert spacing(imagej=True, resolution=(2, 4), metadata=settings) == (expected, "µm")


def test_files_from_other_programs(data_folder):
    folder = data_folder / "formats"
    members = sorted((folder / "ome-set").iterdir())
    planes = [tifffile.imread(path, key=0, is_ome=False) for path in members]
    assert_array_equal(np.concatenate(list(map(pixels_of, members)))[..., 0], planes)
    assert_array_equal(
        pixels_of(folder / "4D-series.ome.tif", 3)[..., 0],
        tifffile.imread(folder / "4D-series.ome.tif"),
    )
    assert pixels_of(folder / "multi-channel-z-series.ome.tif").shape == (5, 167, 439, 3)

    (image,) = open_all(folder / "rgb-byte-tenth.tif", Layout(2))
    assert (~image.valid).sum() == 1821
    assert image.header.spacing.unit == "m"
    (image,) = open_all(folder / "float_raster_with_nodata.tif", Layout(2))
    assert_array_equal(image.valid, image.pixels[..., 0] > -1e38)
    (image,) = open_all(folder / "cogeo.tif", Layout(2))
    assert image.pixels.shape == (1024, 1024, 3)
