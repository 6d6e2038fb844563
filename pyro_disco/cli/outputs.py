"""Write predicted masks, probabilities, overlays, and the tables."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from pyro_disco.images.io.image import Header, as_stored
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.masks import unpack_colours
from pyro_disco.images.io.tiff import NO_DATA_TAG, ORIENTATION_TAG
from pyro_disco.images.measures.measurement import Measurement

FIGURES = ("area", "area_low", "area_high", "count", "count_low", "count_high")
COLUMNS = ("file", "page", "class", *FIGURES, "warning", "unlikeness")
_STARTS_OF_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


def mask_file(start: Path, masks: np.ndarray, code: LabelCode, source: Header) -> dict[Path, bytes]:
    """The file for ``masks`` (page, *shape) or (page, *shape, 3): a PNG if that can hold them."""
    has_holes = bool((masks == code.ignore_label).any()) and code.ignore_label < 0
    if masks.dtype != bool:
        narrowest = np.result_type(*map(np.min_scalar_type, (int(masks.min()), int(masks.max()))))
        masks = masks.astype(narrowest)
    is_volume = masks.ndim - code.is_colour == 4
    is_plain = len(masks) == 1 and not is_volume and not _orientation_tags(source)
    if not is_plain or masks.dtype not in (bool, np.uint8, np.uint16):
        axes = "I" + "Z" * is_volume + "YX" + "S" * code.is_colour
        if len(masks) == 1:
            masks, axes = masks[0], axes[1:]
        photometric = "rgb" if code.is_colour else "minisblack"
        tags = [(NO_DATA_TAG, "s", 0, str(code.ignore_label))] * has_holes
        return {
            Path(f"{start}_mask.tif"): _tiff(masks, axes, source, tags, photometric=photometric)
        }
    image = Image.fromarray(masks[0])
    if code.palette and masks.dtype == np.uint8:
        colours = dict(code.palette)
        image.putpalette(
            unpack_colours(np.array([colours.get(number, 0) for number in range(256)])).tobytes()
        )
    return {Path(f"{start}_mask.png"): _png(image)}


def probabilities_file(start: Path, probabilities: np.ndarray, source: Header) -> dict[Path, bytes]:
    """The file for (page, *shape, L): an ImageJ stack with a channel for each class."""
    axes = "TCYX" if probabilities.ndim == 4 else "TZCYX"
    stack = np.moveaxis(probabilities, -1, -3).astype(np.float32)
    return {Path(f"{start}_probabilities.tif"): _tiff(stack, axes, source, [], imagej=True)}


def overlay_file(start: Path, pictures: np.ndarray, source: Header) -> dict[Path, bytes]:
    """The file for (page, *shape, 3)."""
    if pictures.shape[:-3] != (1,):
        axes = "IZ"[: pictures.ndim - 3] + "YXS"
        return {Path(f"{start}_overlay.tif"): _tiff(pictures, axes, source, [], photometric="rgb")}
    return {Path(f"{start}_overlay.png"): _png(Image.fromarray(pictures[0]))}


def class_names(code: LabelCode) -> list[Any]:
    if code.is_colour:
        return [f"#{colour:06x}" for colour in code.classes.tolist()]
    return code.classes.astype(int).tolist()


def figures(measurements: Sequence[Measurement]) -> list[list[Any]]:
    """For each class, the mean and the ends of each. What is withheld stays blank."""
    columns = []
    for one in measurements:
        columns.append([rounded(mean, 1) for mean in one.mean])
        columns += [list(map(rounded, ends)) for ends in (np.floor(one.low), np.ceil(one.high))]
    return list(map(list, zip(*columns, strict=True)))


def rounded(value: float, digits: int | None = None) -> float | str:
    return "" if np.isnan(value) else round(float(value), digits)


def table_file(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes:
    """The byte order mark tells spreadsheets the encoding."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_as_cell(cell) for cell in row] for row in rows)])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as =1+1.png."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_STARTS_OF_FORMULAS)
    return f"'{value}" if is_formula else value


def _orientation_tags(source: Header) -> list[Any]:
    """Viewers differ on a TIFF's tag, so only a result that is stored alike overlays in all."""
    is_turned = source.is_tiff and source.orientation != 1
    return [(ORIENTATION_TAG, "H", 1, source.orientation)] * is_turned


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _tiff(array: np.ndarray, axes: str, source: Header, tags: list[Any], **options: Any) -> bytes:
    if turn := _orientation_tags(source):
        array = as_stored(array, source.orientation, axes.index("Y"))
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, metadata={"axes": axes}, extratags=tags + turn, **options)
    return buffer.getvalue()
