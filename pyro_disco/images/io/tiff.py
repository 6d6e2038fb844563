"""Read a TIFF file of any kind. tifffile logs damage and goes on, so it is looked for here."""

import math
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from pyro_disco.images.io.image import Header, Series
from pyro_disco.images.io.ome import planes_in
from pyro_disco.images.io.spacing import Spacing
from pyro_disco.runtime.memory import check_fits

ORIENTATION_TAG = 274
NO_DATA_TAG = 42113
_DESCRIPTION_TAG = 270
_PALETTE_TAG = 320
_GDAL_TAG = 42112
_IMAGEJ_TAG = 50839
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
# Mercator's and equirectangular maps, by EPSG's codes and by GeoTIFF's.
_STRETCHED_SYSTEMS = (3395, 3785, 3857, 4087, 32662, 102100, 102113, 900913)
_STRETCHED_PROJECTIONS = (7, 17)
_UTM = range(32601, 32761)
_VITAL_TAGS = {_DESCRIPTION_TAG, _PALETTE_TAG, _GDAL_TAG, NO_DATA_TAG, _IMAGEJ_TAG}
_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_PLAIN_COLOURS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_FAXES = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
_NO_NAME = re.compile(r"\b[czt]:\d|\.[a-z]\w{1,3}\b|\n", re.IGNORECASE)
_CUT_SHORT = "it is cut short, or was never finished. Copy it again."


def read_tiff(source: Path | IO[bytes], only_page: int | None = None) -> list[Series]:
    # With these flags, tifffile would follow a description into the other files of a set.
    with tifffile.TiffFile(source, is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
        pages = [page.aspage() for page in file.pages]
        _check_whole(file, pages)
        if only_page is not None:
            return [_of_page(file, pages[only_page])]
        check_fits(2 * sum(page.nbytes for page in pages), "Reading it", "Split it into parts.")
        if pages[0].is_ome and (found := _of_ome(file, pages)):
            return found
        if file.series[0].kind in ("generic", "uniform") or any(page.is_mask for page in pages):
            found = _page_by_page(file, pages)
        else:
            found = [_of_series(file, part) for part in file.series if not part.keyframe.is_reduced]
    return _joined_if_bare(found)


def _check_whole(file: Any, pages: list[Any]) -> None:
    handle, form = file.filehandle, file.tiff

    def number_at(offset: int, layout: str) -> int:
        handle.seek(offset)
        data = handle.read(struct.calcsize(layout))
        if len(data) < struct.calcsize(layout):
            raise ValueError(_CUT_SHORT)
        return struct.unpack(layout, data)[0]

    def tag_offsets(page: Any) -> range:
        """Its stop is where the next page's offset stands."""
        start = page.offset + form.tagnosize
        count = number_at(page.offset, form.tagnoformat)
        return range(start, start + count * form.tagsize, form.tagsize)

    if not pages or number_at(tag_offsets(pages[-1]).stop, form.offsetformat):
        raise ValueError(_CUT_SHORT)
    tags = {number_at(offset, f"{form.byteorder}H") for offset in tag_offsets(pages[0])}
    if any(code not in pages[0].tags for code in tags & _VITAL_TAGS):
        raise ValueError(_CUT_SHORT)
    for page in pages:
        ends = np.add(page.dataoffsets, page.databytecounts)
        # GDAL leaves out the tiles that hold nothing.
        lacks_tiles = not all(page.databytecounts) and not pages[0].is_geotiff
        if len(ends) < math.prod(page.chunked) or ends.max() > handle.size or lacks_tiles:
            raise ValueError(_CUT_SHORT)
    _check_all_planes_are_there(file)


def _check_all_planes_are_there(file: Any) -> None:
    """Past 4 GB, a stack may have one page, with the other planes behind its own."""
    first = file.pages.first
    if first.is_imagej and not first.is_ome:
        size = file.imagej_metadata.get("images", 1) * first.size
    elif first.is_shaped:
        size = math.prod(file.shaped_metadata[0].get("shape", ()))
    else:
        return
    series = file.series[0]
    end = (series.dataoffset or 0) + series.nbytes
    if series.size < size or (series.dataoffset and end > file.filehandle.size):
        raise ValueError(_CUT_SHORT)


def _of_ome(file: Any, pages: list[Any]) -> list[Series]:
    found = []
    for planes in planes_in(Path(file.filehandle.path), pages[0].description, len(pages)):
        first = pages[planes.pages.flat[0]]
        pixels = np.stack([pages[number].asarray() for number in planes.pages.flat])
        pixels = pixels.reshape(planes.pages.shape + first.shape)
        series = _decoded(file, first, pixels, planes.axes + first.axes)
        header = replace(series.header, channels=planes.channels, spacing=planes.spacing)
        found.append(series._replace(header=header, is_whole_in_depth=planes.is_whole_in_depth))
    return found


def _page_by_page(file: Any, pages: list[Any]) -> list[Series]:
    """A validity mask follows its image. Overviews are left out."""
    found: list[Series] = []
    for page in pages:
        if page.is_reduced:
            continue
        if page.is_mask and found:
            found[-1] = found[-1]._replace(valid=page.asarray() > 0)
        else:
            found.append(_of_page(file, page))
    return found


def _of_page(file: Any, page: Any) -> Series:
    return _decoded(file, page, page.asarray(), page.axes)


def _of_series(file: Any, series: Any) -> Series:
    if any(page is None for page in series.pages):
        raise ValueError(_CUT_SHORT)
    return _decoded(file, series.keyframe, series.asarray(), series.axes)


def _joined_if_bare(found: list[Series]) -> list[Series]:
    """An array's pages tell its axes only together."""
    kinds = {(part.pixels.shape, part.pixels.dtype, part.header.orientation) for part in found}
    are_bare = all(part.header.is_bare_array and part.valid is None for part in found)
    if len(found) == 1 or len(kinds) > 1 or not are_bare:
        return found
    pixels = np.stack([part.pixels for part in found])
    return [found[0]._replace(pixels=pixels, axes="Q" + found[0].axes)]


def _decoded(file: Any, page: Any, pixels: np.ndarray, axes: str) -> Series:
    """In grey, in RGB, or as places in a palette."""
    first = file.pages.first
    kind = page.photometric
    is_by_tifffile = first.is_shaped or first.software.startswith("tifffile")
    # A microscope's palette, plain or inverted, only says how to show the values.
    holds_values = first.is_imagej or first.is_ome
    # tifffile calls every array of booleans white-is-zero.
    holds_values |= is_by_tifffile and pixels.dtype == bool and kind == PHOTOMETRIC.MINISWHITE
    palette = None
    if kind == PHOTOMETRIC.MINISWHITE and not holds_values:
        if pixels.dtype == bool and page.compression not in _FAXES:
            raise ValueError(
                "it has one bit a pixel and calls 0 white, which some programs mean and some do "
                "not. Save it with 8 bits."
            )
        pixels = _inverted(pixels, page.bitspersample)
    elif kind == PHOTOMETRIC.PALETTE and not holds_values:
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    elif kind == PHOTOMETRIC.SEPARATED:
        pixels = _rgb_of_cmyk(pixels, axes.index("S"), page.bitspersample)
    elif kind > PHOTOMETRIC.SEPARATED and not _is_decoded_as_rgb_or_raw(page):
        raise ValueError(f"its colours are in {kind.name}. Save it as RGB.")

    names_axes = first.is_imagej or first.is_ome or '"axes"' in first.description
    has_samples = "S" in axes and kind != PHOTOMETRIC.RGB
    alphas = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    no_data = page.tags.valueof(NO_DATA_TAG, first.tags.valueof(NO_DATA_TAG))
    header = Header(
        is_tiff=True,
        flavour="ome" if first.is_ome else "imagej" * first.is_imagej,
        channels=_channel_names(file, pixels.shape, axes),
        spacing=_spacing_of(file),
        georeference=tuple(
            (tag.code, int(tag.dtype), tag.count, tag.value)
            for tag in first.tags
            if tag.code in _GEO_TAGS
        ),
        no_data=float(no_data.replace(",", ".")) if no_data else None,
        orientation=int(page.tags.valueof(ORIENTATION_TAG, 1)),
        palette=palette,
        has_alpha="S" in axes and any(extra in alphas for extra in page.extrasamples[-1:]),
        is_lossy=page.compression in _JPEGS,
        is_bare_array=is_by_tifffile and kind in _PLAIN_COLOURS and not (names_axes or has_samples),
    )
    return Series(pixels, axes, header)


def _is_decoded_as_rgb_or_raw(page: Any) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression in _JPEGS
    return page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


def _inverted(pixels: np.ndarray, num_bits: int) -> np.ndarray:
    if pixels.dtype.kind not in "bu":
        raise ValueError(f"white is zero in it, and {pixels.dtype} has no black. Save it as grey.")
    return ~pixels if pixels.dtype == bool else 2**num_bits - 1 - pixels


def _rgb_of_cmyk(pixels: np.ndarray, axis: int, num_bits: int) -> np.ndarray:
    inks, black, alpha = np.split(pixels, [3, 4], axis)
    light = _inverted(inks, num_bits) * (_inverted(black, num_bits) / np.float32(2**num_bits - 1))
    return np.concatenate([light.round().astype(pixels.dtype), alpha], axis)


def _channel_names(file: Any, shape: tuple[int, ...], axes: str) -> tuple[str, ...]:
    if text := file.pages.first.tags.valueof(_GDAL_TAG):
        items = ElementTree.fromstring(text).iterfind("Item[@role='description']")
        names = {int(item.get("sample", 0)): item.text or "" for item in items}
        return tuple(name for _, name in sorted(names.items()))
    if "C" not in axes or not file.is_imagej:
        return ()
    # ImageJ labels each plane. Bio-Formats puts its place there, and a merge its file's name.
    labels = np.atleast_1d(file.imagej_metadata.get("Labels", [])).tolist()
    first = labels[: shape[axes.index("C")]]
    are_names = set(labels) == set(first) and not any(map(_NO_NAME.search, first))
    return tuple(first) if are_names else ()


def _spacing_of(file: Any) -> Spacing | None:
    """A resolution alone, such as 72 dpi, says how to print the image."""
    first = file.pages.first
    if first.is_geotiff:
        return _spacing_on_the_ground(first.geotiff_tags)
    settings = file.imagej_metadata or {}
    if "unit" not in settings or not all(first.resolution):
        return None
    steps = [float(settings.get("spacing", 0)), *(1 / count for count in first.resolution[::-1])]
    units = [str(settings.get(name, settings["unit"])) for name in ("zunit", "yunit", "unit")]
    return Spacing.declared(steps, units) or Spacing.declared(steps[1:], units[1:])


def _spacing_on_the_ground(keys: dict[str, Any]) -> Spacing | None:
    """Degrees, and the metres of web maps, stand for other lengths at each latitude."""
    system = keys.get("ProjectedCSTypeGeoKey")
    is_stretched = system in _STRETCHED_SYSTEMS
    is_stretched |= keys.get("ProjCoordTransGeoKey") in _STRETCHED_PROJECTIONS
    if is_stretched or keys.get("GTModelTypeGeoKey") == 2:
        return None
    unit = getattr(keys.get("ProjLinearUnitsGeoKey"), "name", "m" if system in _UTM else "")
    steps = np.abs(keys.get("ModelPixelScale", (0, 0)))
    if "ModelTransformation" in keys:
        steps = np.hypot(*np.array(keys["ModelTransformation"])[:2, :2])
    return Spacing.declared([steps[1], steps[0]], [unit.removeprefix("Linear_")] * 2)
