"""Write predicted masks, probabilities, and the table of measurements."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from pyro_disco.images.labels import LabelCode
from pyro_disco.images.masks import unpack_colours
from pyro_disco.runtime.files import check_writable, write_atomically

COLUMNS = (
    "file",
    "page",
    "class",
    "area",
    "area_low",
    "area_high",
    "count",
    "count_low",
    "count_high",
    "warning",
)
_STARTS_OF_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


def mask_file(start: Path, masks: np.ndarray, code: LabelCode) -> dict[Path, bytes]:
    """The file for ``masks`` (page, *shape) or (page, *shape, 3): a PNG if that can hold them."""
    if masks.dtype != bool:
        narrowest = np.result_type(*map(np.min_scalar_type, (int(masks.min()), int(masks.max()))))
        masks = masks.astype(narrowest)
    is_one_image = masks.shape[0] == 1 and masks.ndim - code.is_colour == 3
    if not is_one_image or masks.dtype not in (bool, np.uint8, np.uint16):
        photometric = "rgb" if code.is_colour else "minisblack"
        return {
            Path(f"{start}_mask.tif"): _tiff(
                masks[0] if len(masks) == 1 else masks, photometric=photometric
            )
        }
    image = Image.fromarray(masks[0])
    if code.palette and masks.dtype == np.uint8:
        colours = dict(code.palette)
        image.putpalette(
            unpack_colours(np.array([colours.get(own, 0) for own in range(256)])).tobytes()
        )
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {Path(f"{start}_mask.png"): buffer.getvalue()}


def probabilities_file(start: Path, probabilities: np.ndarray) -> dict[Path, bytes]:
    """The file for (page, *shape, L): an ImageJ stack with a channel for each class."""
    axes = "TCYX" if probabilities.ndim == 4 else "TZCYX"
    stack = np.moveaxis(probabilities, -1, -3).astype(np.float32)
    return {Path(f"{start}_probabilities.tif"): _tiff(stack, imagej=True, metadata={"axes": axes})}


def class_names(code: LabelCode) -> list[Any]:
    if code.is_colour:
        return [f"#{colour:06x}" for colour in code.classes.tolist()]
    return code.classes.astype(int).tolist()


def check_table(path: Path) -> None:
    check_writable(path)
    if path.exists():
        with open(path, "rb") as file:
            first_line = file.readline(1000)
        if first_line and ",".join(COLUMNS).encode() not in first_line:
            raise ValueError(f"{path} exists, and is not from this command. Name another file.")


def write_table(path: Path, rows: Sequence[Sequence[Any]]) -> None:
    """The byte order mark tells spreadsheets the encoding."""
    text = io.StringIO()
    csv.writer(text).writerows([COLUMNS, *([_as_cell(own) for own in row] for row in rows)])
    write_atomically(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as =1+1.png."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_STARTS_OF_FORMULAS)
    return f"'{value}" if is_formula else value


def _tiff(array: np.ndarray, **options: Any) -> bytes:
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()
