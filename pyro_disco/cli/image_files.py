"""Write masks, probabilities and overlays, so that they lie on their image in any viewer."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from pyro_disco.images.io.image import Header, as_stored
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.masks import unpack_colours
from pyro_disco.images.io.nifti import nifti_bytes
from pyro_disco.images.io.tiff import NO_DATA_TAG, ORIENTATION_TAG

_IN_ASCII = {"µm": "um", "Å": "angstrom"}


def mask_file(start: Path, masks: np.ndarray, code: LabelCode, source: Header) -> dict[Path, bytes]:
    """For ``masks`` (page, *shape) or (page, *shape, 3): a PNG if that loses nothing."""
    has_holes = bool((masks == code.ignore_label).any()) and code.ignore_label < 0
    has_geometry = bool(source.stored_spacing or source.georeference or source.nifti)
    if masks.dtype != bool or has_geometry:
        narrowest = np.result_type(*map(np.min_scalar_type, (int(masks.min()), int(masks.max()))))
        masks = masks.astype(narrowest)
    if source.nifti:
        data = nifti_bytes(masks if code.is_colour else masks[..., None], source)
        return {Path(f"{start}_mask{source.flavour}"): data}
    is_volume = masks.ndim - code.is_colour == 4
    is_plain = len(masks) == 1 and not (is_volume or has_geometry or _orientation_tags(source))
    if not is_plain or masks.dtype not in (bool, np.uint8, np.uint16):
        axes = "I" + "Z" * is_volume + "YX" + "S" * code.is_colour
        tags = [(NO_DATA_TAG, "s", 0, str(code.ignore_label))] * has_holes
        return _tiff(f"{start}_mask", masks, axes, source, tags)
    image = Image.fromarray(masks[0])
    if code.palette and masks.dtype == np.uint8:
        colours = dict(code.palette)
        image.putpalette(
            unpack_colours(np.array([colours.get(number, 0) for number in range(256)])).tobytes()
        )
    return {Path(f"{start}_mask.png"): _png(image)}


def probabilities_file(start: Path, probabilities: np.ndarray, source: Header) -> dict[Path, bytes]:
    """For (page, *shape, L), with a channel for each class."""
    probabilities = probabilities.astype(np.float32)
    if source.nifti:
        return {Path(f"{start}_probabilities{source.flavour}"): nifti_bytes(probabilities, source)}
    axes = "ICYX" if probabilities.ndim == 4 else "IZCYX"
    return _tiff(f"{start}_probabilities", np.moveaxis(probabilities, -1, -3), axes, source, [])


def overlay_file(start: Path, pictures: np.ndarray, source: Header) -> dict[Path, bytes]:
    """For (page, *shape, 3)."""
    if pictures.shape[:-3] == (1,):
        return {Path(f"{start}_overlay.png"): _png(Image.fromarray(pictures[0]))}
    axes = "IZ"[: pictures.ndim - 3] + "YXS"
    return _tiff(f"{start}_overlay", pictures, axes, Header() if source.nifti else source, [])


def _orientation_tags(source: Header) -> list[Any]:
    """Viewers differ on a TIFF's tag, so only a result that is stored alike overlays in all."""
    is_turned = source.is_tiff and source.orientation != 1
    return [(ORIENTATION_TAG, "H", 1, source.orientation)] * is_turned


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _tiff(
    name: str, array: np.ndarray, axes: str, source: Header, tags: list[Any]
) -> dict[Path, bytes]:
    """The first axis is of pages."""
    if turn := _orientation_tags(source):
        array = as_stored(array, source.orientation, axes.index("Y"))
    options: dict[str, Any] = {"photometric": "rgb" if "S" in axes else "minisblack"}
    metadata: dict[str, Any] = {}
    suffix, spacing = ".tif", source.stored_spacing
    if source.georeference and "C" in axes:
        options["planarconfig"] = "separate"  # as bands
    elif spacing and source.flavour == "ome":
        array, axes = _as_hyperstack(array, axes, source)
        for axis, step in zip("XYZ", spacing.steps[::-1], strict=False):
            metadata |= {f"PhysicalSize{axis}": step, f"PhysicalSize{axis}Unit": spacing.unit}
        options["ome"], suffix = True, ".ome.tif"
    elif "C" in axes or (spacing and source.flavour == "imagej"):
        array, axes = _in_a_type_of_imagej(*_as_hyperstack(array, axes, source))
        options = {"imagej": True}
        if spacing:
            *depth, height, width = spacing.steps
            options["resolution"] = 1 / width, 1 / height
            metadata = {"unit": _IN_ASCII.get(spacing.unit, spacing.unit)}
            metadata |= {"spacing": depth[0]} if depth else {}
    if len(array) == 1:
        array, axes = array[0], axes[1:]
    buffer = io.BytesIO()
    tags = [*tags, *turn, *source.georeference]
    tifffile.imwrite(buffer, array, metadata={"axes": axes, **metadata}, extratags=tags, **options)
    return {Path(name + suffix): buffer.getvalue()}


def _as_hyperstack(array: np.ndarray, axes: str, source: Header) -> tuple[np.ndarray, str]:
    """Pages that were the slices of volumes become those again, and others become frames."""
    sizes = dict(source.pages)
    if "Z" in axes or not sizes.keys() <= {"T", "Z"} or math.prod(sizes.values()) != len(array):
        return array, "T" + axes[1:]
    sizes |= {axis: sizes.get(axis, 1) for axis in "TZ"}
    stack = array.reshape(*sizes.values(), *array.shape[1:])
    return stack.swapaxes(0, list(sizes).index("T")), "TZ" + axes[1:]


def _in_a_type_of_imagej(array: np.ndarray, axes: str) -> tuple[np.ndarray, str]:
    if array.dtype == np.uint8:
        return array, axes
    if "S" in axes:
        array, axes = np.moveaxis(array, -1, -3), axes[:-3] + "CYX"
    return array.astype(np.uint16 if array.dtype == np.uint16 else np.float32), axes
