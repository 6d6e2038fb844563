"""Read PNG, JPEG and the other formats of Pillow, and images that it holds in memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, JpegImagePlugin, PngImagePlugin
from PIL import Image as Pillow

from pyro_disco.images.io.image import Header, Series
from pyro_disco.runtime.memory import check_fits

_OTHER_COLOURS = ("CMYK", "YCbCr", "LAB", "HSV", "RGBX")
_BYTES_TO_DECODE = 12  # a pixel
# Pillow's `open` refuses large images, whatever the memory. Its classes do not.
_LARGE_FORMATS = {
    b"\x89PN": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
}


def read_picture(path: Path) -> Series:
    with path.open("rb") as file:
        start = file.read(32)
    with _LARGE_FORMATS.get(start[:3], Pillow.open)(path) as picture:
        if getattr(picture, "is_animated", False):
            raise ValueError("it is an animation. Save its frames as a TIFF stack.")
        check_fits(_BYTES_TO_DECODE * picture.width * picture.height, "Reading it", "Tile it.")
        greatest = _greatest_value(picture)
        series = from_pillow(picture)
    if picture.format == "PNG" and start[24] == 16 and series.pixels.dtype == np.uint8:
        from imagecodecs import png_decode  # Pillow keeps 8 of 16 bits of colour

        series = series._replace(pixels=np.atleast_3d(png_decode(path.read_bytes())))
    if greatest:
        series = series._replace(pixels=_unstretched(series.pixels, greatest))
    if picture.format == "WEBP" and b"VP8L" not in path.read_bytes():
        series = series._replace(header=replace(series.header, is_lossy=True))
    return series


def from_pillow(picture: Pillow.Image) -> Series:
    is_lossy = picture.format in ("JPEG", "MPO")
    picture.load()  # which turns a TIFF upright, and drops its tag
    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    palette = None
    if picture.mode == "P":
        entries = picture.crop((0, 0, len(picture.getpalette() or ()) // 3 or 1, 1))
        entries.putdata(range(entries.width))
        palette = np.asarray(entries.convert("RGBA"))[0]
    elif picture.mode in ("PA", "RGBa"):
        picture = picture.convert("RGBA")
    elif picture.mode in _OTHER_COLOURS:
        picture = picture.convert("RGB")
    header = Header(
        orientation=orientation,
        palette=palette,
        has_alpha=picture.mode in ("LA", "RGBA"),
        transparent=picture.info.get("transparency") if picture.mode in ("L", "RGB") else None,
        is_lossy=is_lossy,
    )
    return Series(np.atleast_3d(np.asarray(picture)), "YXS", header)


def _greatest_value(picture: Pillow.Image) -> int | None:
    """That a PGM or PPM file declares, if Pillow will stretch its values."""
    if picture.format != "PPM" or picture.mode in ("1", "F"):
        return None
    decoder, *_, arguments = picture.tile[0]  # type: ignore[attr-defined]
    return None if decoder == "raw" else arguments[-1]


def _unstretched(pixels: np.ndarray, greatest: int) -> np.ndarray:
    top = 255 if pixels.dtype == np.uint8 else 65535
    if greatest > top:
        raise ValueError("it is a PPM file with over 8 bits of colour. Save it as PNG or TIFF.")
    return (pixels * (greatest / top)).round().astype(pixels.dtype)
