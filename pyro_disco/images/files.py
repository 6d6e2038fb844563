"""Open image files. A TIFF file says which of its axes are channels, and which are pages."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from pyro_disco.images.layout import Layout
from pyro_disco.runtime.checks import warn

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
_CHANNEL_AXES = "CS"  # in tifffile's letters


class Pages(NamedTuple):
    """A file's images: arrays, or PIL images where a palette may matter."""

    items: Any  # (page, H, W), or with channels last
    sizes: dict[str, int]  # of the axes that the pages run along, by tifffile's letters


class ImageFiles:
    """A lazy sequence of all the images in some files. It keeps the last file that it read."""

    def __init__(self, paths: Sequence[Path], layout: Layout) -> None:
        self.layout = layout
        self.counts = {path: _count_images(path, layout) for path in paths}
        self._places = [(path, page) for path in paths for page in range(self.counts[path])]
        self.names = [
            f"{path}, page {page + 1}," if self.counts[path] > 1 else str(path)
            for path, page in self._places
        ]
        self._open = lru_cache(maxsize=1)(partial(open_all, layout=layout))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> Any:
        path, page = self._places[number]
        return self._open(path)[page]


def is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def has_pages(value: Any) -> bool:
    """An opened TIFF file, of which NumPy would see only the first page."""
    is_tiff = isinstance(value, Image.Image) and value.format == "TIFF"
    return is_tiff and value.tell() == 0 and getattr(value, "is_animated", False)


def open_all(value: Any, layout: Layout) -> list[Any]:
    """The images, or volumes, in a file: a path, or one that PIL has opened."""
    items, sizes = _pages_of(value)
    if layout.num_axes == 3:
        pages = np.reshape(items, (*sizes.values(), *np.shape(items[0])))
        if "Z" in sizes:
            pages = np.moveaxis(pages, list(sizes).index("Z"), len(sizes) - 1)
        items = pages.reshape(-1, _depth(sizes), *np.shape(items[0]))
    if layout.channel_axis == 0 and np.ndim(items[0]) > layout.num_axes:
        return [np.moveaxis(np.asarray(item), -1, 0) for item in items]
    return list(items)


def open_one(name: str, item: Any, layout: Layout) -> Any:
    """An item of a list. Anything but a file is given back as it is."""
    if not (is_path(item) or has_pages(item)):
        return item
    first, *others = open_all(item, layout)
    if not others:
        return first
    problem = f"{name} is a file of {1 + len(others)} images"
    remedy = "Pass it on its own as a stack, or set spatial_dims=3 if it is a volume."
    if is_path(item):
        raise ValueError(f"{problem}. {remedy}")
    warn(f"{problem}, and only the first is read. {remedy}")
    return item


def _count_images(path: Path, layout: Layout) -> int:
    """``len(open_all(path, layout))``, without reading the pixels."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return 1
    import tifffile

    with _naming(path), tifffile.TiffFile(path) as file:
        parts = [_page_sizes(series) for series in _full_series(file)]
    sizes = parts[0] if len(parts) == 1 else {"I": len(parts)} | parts[0]
    return math.prod(sizes.values()) // (_depth(sizes) if layout.num_axes == 3 else 1)


def _depth(sizes: dict[str, int]) -> int:
    """A volume's slices run along Z, or else along the last axis of pages."""
    return sizes.get("Z", [1, *sizes.values()][-1])


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A damaged file can make a decoder raise anything, and most such errors name no file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _pages_of(value: Any) -> Pages:
    if not is_path(value):
        return _read_tiff(Path(value.filename)) if value.filename else _frames_of(value)
    path = Path(value)
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Pass a sorted list of the files in it.")
    if path.suffix.lower() in TIFF_SUFFIXES:
        return _read_tiff(path)
    with _naming(path):
        return Pages([_read_picture(path)], {})


def _frames_of(image: Image.Image) -> Pages:
    frames = [frame.copy() for frame in ImageSequence.Iterator(image)]
    image.seek(0)
    return Pages(frames, {"I": len(frames)})


def _read_picture(path: Path) -> Any:
    with Image.open(path) as image:
        # A camera's second picture is only a preview.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise ValueError("it is an animation. Save its frames as a TIFF stack.")
        upright = ImageOps.exif_transpose(image)
    if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
        from imagecodecs import png_decode  # PIL would keep 8 of 16 bits

        if (pixels := png_decode(path.read_bytes())).dtype == np.uint16:
            return pixels
    picture = upright.convert("RGB") if upright.mode == "CMYK" else upright
    picture.format = image.format
    return picture


def _read_tiff(path: Path) -> Pages:
    import tifffile  # it takes a while, and most programs pass arrays

    with _naming(path), tifffile.TiffFile(path) as file:
        all_series = _full_series(file)
        first = all_series[0].keyframe
        # In a microscope's file, a palette only says how to show the values.
        has_palette = first.photometric == tifffile.PHOTOMETRIC.PALETTE
        if first.bitspersample == 1 or (has_palette and not (file.is_imagej or file.is_ome)):
            with Image.open(path) as image:
                return _frames_of(image)
        sizes = _page_sizes(all_series[0])
        pages = [_in_order(series.asarray(), series.axes) for series in all_series]
    if len(pages) == 1:
        return Pages(pages[0], sizes)
    return Pages(np.concatenate(pages), {"I": len(pages)} | sizes)


def _full_series(file: Any) -> list[Any]:
    """Pages that were written one by one, and the positions of a scan, are each a series."""
    all_series = [series for series in file.series if not series.keyframe.is_reduced]
    if len({series.shape for series in all_series}) != 1:
        raise ValueError(
            f"it holds images of the shapes {[own.shape for own in all_series]}. Save each in a "
            "file of its own."
        )
    return all_series


def _page_sizes(series: Any) -> dict[str, int]:
    """Unnamed axes share one letter, so they get a number too."""
    return {
        axis if series.axes.count(axis) == 1 else f"{axis}{place}": size
        for place, (axis, size) in enumerate(zip(series.axes, series.shape, strict=True))
        if axis not in "YX" + _CHANNEL_AXES
    }


def _in_order(array: np.ndarray, axes: str) -> np.ndarray:
    """(page, H, W), or with channels last."""
    channels = [place for place, axis in enumerate(axes) if axis in _CHANNEL_AXES]
    within = [axes.index("Y"), axes.index("X"), *channels]
    ordered = np.moveaxis(array, within, range(-len(within), 0))
    height, width = (array.shape[place] for place in within[:2])
    num_channels = math.prod(array.shape[place] for place in channels)
    return ordered.reshape(-1, height, width, *[num_channels][: num_channels > 1])
