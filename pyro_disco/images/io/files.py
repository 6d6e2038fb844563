"""Open a file, or an image of Pillow's, as the images or volumes that it holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow

from pyro_disco.images.io.image import Header, Image, Layout, Series, swaps_axes, upright
from pyro_disco.images.io.pictures import from_pillow, read_picture
from pyro_disco.images.io.spacing import Spacing

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_CHANNEL_AXES = "CS"  # in tifffile's letters
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def is_file(value: Any) -> bool:
    """Whether it declares its own axes, as an array does not."""
    return is_path(value) or isinstance(value, Pillow.Image | Image)


def is_nifti(value: Any) -> bool:
    return is_path(value) and Path(value).name.lower().endswith(NIFTI_SUFFIXES)


def is_volume(value: Any) -> bool:
    """Whether it is a file that cannot be read as a stack of images."""
    if not is_nifti(value):
        return False
    from pyro_disco.images.io.nifti import axes_in

    with _naming(value):
        return axes_in(Path(value)) == 3


def open_all(value: Any, layout: Layout) -> list[Image]:
    if isinstance(value, Image):
        return [value]
    if is_path(value) and Path(value).is_dir():
        raise ValueError(f"{value} is a folder. Pass a sorted list of the files in it.")
    with _naming(value):
        parts = _read_path(Path(value), layout) if is_path(value) else _read_opened(value)
        if layout.num_axes == 3 and len(parts) > 1 and all(map(_is_one_plane, parts)):
            images = [_stacked([_images_of(part, Layout(2))[0] for part in parts])]
        else:
            images = [image for part in parts for image in _images_of(part, layout)]
        shapes = dict.fromkeys(image.pixels.shape[:-1] for image in images)
        if len(shapes) != 1:
            raise ValueError(
                f"it holds images of the shapes {list(shapes)}. Save each in a file of its own."
            )
    return images


def open_one(name: str, item: Any, layout: Layout) -> Image:
    first, *others = open_all(item, layout)
    if others:
        raise ValueError(
            f"{name} is a file of {1 + len(others)} images. Pass it on its own as a stack, or set "
            "spatial_dims=3 if it is a volume."
        )
    return first


@contextmanager
def _naming(value: Any) -> Iterator[None]:
    """A damaged file can make a decoder raise anything, and most such errors name no file."""
    name = value if is_path(value) else getattr(value, "filename", "") or "The picture"
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except MemoryError as error:
        raise MemoryError(f"{name}: {error}") from None
    except Exception as error:
        raise ValueError(f"{name} cannot be read as an image: {error}") from error


def _read_path(path: Path, layout: Layout) -> list[Series]:
    if is_nifti(path):
        from pyro_disco.images.io.nifti import read_nifti

        return [read_nifti(path, layout)]
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_STARTS
    return _read_tiff(path) if is_tiff else [read_picture(path)]


def _read_tiff(source: Any, only_page: int | None = None) -> list[Series]:
    from pyro_disco.images.io.tiff import read_tiff  # it takes a while, and arrays need none of it

    return read_tiff(source, only_page)


def _read_opened(picture: Any) -> list[Series]:
    """Unless it was changed, it is read as its file is, so that one file has one answer."""
    path = Path(getattr(picture, "filename", None) or "")
    is_unread = bool(getattr(picture, "tile", None))
    is_as_stored = path.is_file() and (is_unread or _equals_its_file(picture))
    if picture.format == "TIFF" and is_as_stored:
        return _read_tiff(path, picture.tell() or None)
    if picture.format == "TIFF" and is_unread:
        picture.fp.seek(0)
        return _read_tiff(picture.fp, picture.tell() or None)
    if is_as_stored and not getattr(picture, "is_animated", False):
        return [read_picture(path)]
    return [from_pillow(picture)]


def _equals_its_file(picture: Any) -> bool:
    with Pillow.open(picture.filename) as stored:
        stored.seek(picture.tell())
        return stored.tobytes() == picture.tobytes() and stored.size == picture.size


def _is_one_plane(series: Series) -> bool:
    return "Z" not in series.axes and set(series.axes) <= set("YX" + _CHANNEL_AXES)


def _stacked(slices: list[Image]) -> Image:
    header = replace(slices[0].header, spacing=None)
    if not all(np.array_equal(image.header.palette, header.palette) for image in slices):  # type: ignore[arg-type]
        raise ValueError("its slices have different palettes. Save it as grey or as RGB.")
    valid = None
    if any(image.valid is not None for image in slices):
        everywhere = np.ones(slices[0].pixels.shape[:-1], bool)
        valid = np.stack([everywhere if image.valid is None else image.valid for image in slices])
    return Image(np.stack([image.pixels for image in slices]), valid, header)


def _images_of(series: Series, layout: Layout) -> list[Image]:
    if layout.num_axes == 3 and not series.is_whole_in_depth:
        raise ValueError("it holds only some slices of its volume. Save all of them in one file.")
    header = series.header
    axes = _axes_of_array(series, layout) if header.is_bare_array else series.axes
    stack = _in_order(series.pixels, axes, layout.num_axes)
    if len(header.channels) != stack.shape[-1] or not any(header.channels):
        header = replace(header, channels=())
    if not set(axes) & set(_CHANNEL_AXES):
        header = replace(header, has_alpha=False)
    # The pages of a time series are no slices, whatever depth the file declares.
    has_depth = layout.num_axes == 2 or "Z" in axes or "T" not in axes
    spacing = _spacing_of(header, layout.num_axes) if has_depth else None
    sizes = zip(axes, series.pixels.shape, strict=True)
    pages = tuple((axis, size) for axis, size in sizes if axis not in "YX" + _CHANNEL_AXES)
    header = replace(header, spacing=spacing, stored_spacing=header.spacing, pages=pages)

    def turned(array: np.ndarray) -> np.ndarray:
        return upright(array, header.orientation, layout.num_axes - 2)

    images = []
    for pixels in stack:
        valid = _has_data(pixels, header)
        if series.valid is not None:
            valid = valid & series.valid
        images.append(Image(turned(pixels), None if valid.all() else turned(valid), header))
    return images


def _spacing_of(header: Header, num_axes: int) -> Spacing | None:
    """Along the axes of the upright image."""
    if header.spacing is None or len(header.spacing.steps) < num_axes:
        return None
    *depth, height, width = header.spacing.steps[-num_axes:]
    within = (width, height) if swaps_axes(header.orientation) else (height, width)
    return header.spacing._replace(steps=(*depth, *within))


def _has_data(pixels: np.ndarray, header: Header) -> np.ndarray:
    """(*shape)"""
    if header.no_data is None:
        return np.broadcast_to(True, pixels.shape[:-1])
    with np.errstate(over="ignore"):
        is_code = np.isnan(pixels) if math.isnan(header.no_data) else pixels == header.no_data
    # One band of a real pixel may well be 0 or 255, but not −9999.
    return ~(is_code.all(-1) if header.no_data in (0, 255) else is_code.any(-1))


def _axes_of_array(series: Series, layout: Layout) -> str:
    """Its masks, or the model's channels, say which axis holds the channels."""
    shape, num_axes = series.pixels.shape, layout.num_axes
    plain = "Q" * (len(shape) - 2) + "YX"
    if len(shape) <= num_axes:
        return plain
    first = len(shape) - num_axes - 1
    readings = {-1: plain[1:] + "C", 0: plain[:first] + "C" + plain[first + 1 :], None: plain}

    def fits(axes: str) -> bool:
        stack = _in_order(np.broadcast_to(False, shape), axes, num_axes)
        if layout.label_shape:
            turned = upright(stack, series.header.orientation, num_axes - 1)
            return turned.shape[:-1] == layout.label_shape
        counts = (3, 4) if layout.num_channels == 3 else (layout.num_channels,)
        return stack.shape[-1] in counts and stack.shape[-1] > 1

    fitting = [axis for axis, axes in readings.items() if fits(axes)]
    if fitting[:2] == [-1, 0] and shape[-1] > 1:
        if layout.channel_axis is None:
            raise ValueError(
                f"it holds an array of shape {shape}, whose channels could be first or last. Set "
                "channel_axis to 0 or -1, or save it with its axes."
            )
        return readings[layout.channel_axis]
    if fitting:
        return readings[fitting[0]]
    return readings[-1 if series.axes.endswith("S") or layout.ends_in_channels(shape) else None]


def _in_order(array: np.ndarray, axes: str, num_axes: int) -> np.ndarray:
    """(image, *shape, channel). A volume's slices run along Z, or else the last axis of pages."""
    channels = [place for place, axis in enumerate(axes) if axis in _CHANNEL_AXES]
    within = [axes.index("Y"), axes.index("X")]
    if num_axes == 3:
        pages = [place for place in range(array.ndim) if place not in within + channels]
        long = [place for place in pages if array.shape[place] > 1]
        within = ([place for place in long if axes[place] == "Z"] or long[-1:]) + within
    shape = [1] * (num_axes - len(within)) + [array.shape[place] for place in within]
    ordered = np.moveaxis(array, within + channels, range(-len(within + channels), 0))
    return ordered.reshape(-1, *shape, math.prod(array.shape[place] for place in channels))
