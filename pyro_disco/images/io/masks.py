"""Read one mask as it was saved: in numbers, in colours, or through a palette."""

from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.io.files import is_file, open_one
from pyro_disco.images.io.grid import Turn
from pyro_disco.images.io.image import Header, Layout, swaps_axes
from pyro_disco.runtime.checks import as_array

GREY_TO_COLOUR = 0x010101
_SHIFTS = np.array([16, 8, 0], np.int32)


class Mask(NamedTuple):
    values: np.ndarray  # (*shape); a colour is the number 0xRRGGBB
    is_colour: bool
    palette: dict[int, int]  # the colour of each value that occurs; or empty
    header: Header | None  # None for an array
    # Where the file shows nothing, by transparency or as "0 is no data". The value there is 0.
    is_blank: np.ndarray | None

    @property
    def colours(self) -> np.ndarray:
        """Also of a mask that happens to hold only greys. Negative values stay as they are."""
        if self.palette:
            return translated(self.values, self.palette)
        return self.values if self.is_colour else greys_as_colours(self.values)

    @property
    def is_lossy(self) -> bool:
        return self.header is not None and self.header.is_lossy

    @property
    def has_adaptive_palette(self) -> bool:
        """It lists only the colours that occur, so its numbers were made up in saving."""
        if not self.palette or self.header is None or self.header.palette is None:
            return False
        listed = pack_colours("palette", self.header.palette[:, :3])
        return bool(np.isin(listed, [0, *self.palette.values()]).all())

    @property
    def has_black_paint(self) -> bool:
        return self.is_blank is not None and bool(((self.values == 0) & ~self.is_blank).any())


def read_mask(name: str, item: Any, num_axes: int, ignore_label: int) -> Mask:
    header = valid = is_blank = None
    if is_file(item):
        image = open_one(name, item, Layout(num_axes))
        header, valid = image.header, image.valid
        item = image.pixels if valid is None else np.where(valid[..., None], image.pixels, False)
    values = read_whole_numbers(name, item)
    is_colour = False
    if values.ndim == num_axes + 1 and values.size:
        first, last = values.shape[0], values.shape[-1]
        if header is None and (first <= 4 < last or first == 1 < last):
            values = np.moveaxis(values, 0, -1)
        values, is_colour, is_blank = _one_number_each(name, values)
    if values.ndim != num_axes or not values.size:
        form = "(H, W)" if num_axes == 2 else "(D, H, W)"
        raise ValueError(f"{name} has shape {values.shape}. A label image is {form}.")
    palette = _palette_of(header, values)
    if valid is not None and header is not None and header.no_data == 0:
        is_blank = ~valid  # rasterisers declare that of the background too
    elif valid is not None:
        values = np.where(valid, values, np.array(ignore_label, np.min_scalar_type(ignore_label)))
        palette = {}
    return Mask(values, is_colour, palette, header, is_blank)


def overlaid(name: str, mask: Mask, image: Header) -> Mask:
    """With its axes as its image has them."""
    _check_orientation_tags(name, mask, image)
    own = mask.header
    if own is None or not own.directions or not image.directions:
        return mask
    mine, theirs = (one.nifti.get_best_affine()[:3] for one in (own, image))
    if (mine == np.eye(3, 4)).all():  # as from a script that knew only the voxels
        return mask
    turn = Turn.between(own.directions, image.directions, mask.values.ndim)
    if own.spacing and image.spacing:
        spacing = own.spacing._replace(steps=turn.of(own.spacing.steps), unit="")
        if not spacing.is_close_to(image.spacing):
            raise ValueError(
                f"{name} has a spacing of {own.spacing}, and its image one of {image.spacing}. "
                "Check that they belong together, and save the mask with its image's affine."
            )
    if own.directions == image.directions:
        return mask
    corner = [(size - 1) * (axis in turn.flips) for axis, size in enumerate(mask.values.shape)]
    distance = np.linalg.norm(mine @ [*(*corner, 0)[:3], 1] - theirs[:, 3])
    if distance > np.linalg.norm(theirs[:, :3], axis=0).min() / 2:
        raise ValueError(
            f"{name} has the axes {own.directions} and its image {image.directions}, and they lie "
            "in different places. Save the mask with its image's affine."
        )
    is_blank = None if mask.is_blank is None else turn(mask.is_blank)
    return mask._replace(values=turn(mask.values), is_blank=is_blank)


def _check_orientation_tags(name: str, mask: Mask, image: Header) -> None:
    """Some programs turn a TIFF as its tag asks and some do not, so its mask must say which."""
    if not image.is_tiff or image.orientation == 1 or mask.header is None:
        return
    height, width = mask.values.shape[-2:]
    if mask.header.orientation == 1 and (height == width or not swaps_axes(image.orientation)):
        raise ValueError(
            f"{name} has no orientation tag, but its image has the tag {image.orientation}, so it "
            "may have been painted on the stored pixels or on the turned ones. Give both the same "
            "tag, or pass the mask as an array that is upright."
        )


def read_whole_numbers(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(
            f"{name} holds NaN, infinite or fractional values. Pass whole numbers, with "
            "ignore_label where unknown, and resize labels by nearest neighbour. The images come "
            "first, and the masks second."
        )
    return array


def pack_colours(name: str, colours: np.ndarray) -> np.ndarray:
    """From (…, 3). A negative number in all three stands for itself, as an unknown label."""
    is_unknown = (colours < 0).all(-1)
    if ((colours < 0) | (colours > 255))[~is_unknown].any():
        raise ValueError(f"{name} holds colours outside 0 to 255. Convert it to 8 bits a channel.")
    wide = colours.astype(np.int32)
    return np.where(is_unknown, wide[..., 0], (wide << _SHIFTS).sum(-1, dtype=np.int32))


def unpack_colours(packed: np.ndarray) -> np.ndarray:
    """(…, 3) uint8; or int32, if a negative number stands for an unknown label."""
    colours = (packed[..., None] >> _SHIFTS & 255).astype(np.uint8)
    if (packed >= 0).all():
        return colours
    return np.where(packed[..., None] < 0, packed[..., None].astype(np.int32), colours)


def greys_as_colours(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.int64)
    return np.where((values >= 0) & (values < 256), values * GREY_TO_COLOUR, values)


def translated(values: np.ndarray, table: dict[int, int]) -> np.ndarray:
    """Every value must be among the table's keys."""
    keys, results = np.array(sorted(table.items())).T
    return results[np.searchsorted(keys, values)]


def _one_number_each(name: str, channels: np.ndarray) -> tuple[np.ndarray, bool, np.ndarray | None]:
    """Of a mask with its channels last; whether they held colours; and where it is transparent."""
    shape = channels.shape
    is_blank = None
    are_copies = (channels == channels[..., :1]).all()
    is_one_hot = channels.max() <= 1 and not are_copies and np.ptp(1 * channels[..., -1]) > 0
    if shape[-1] in (2, 4) and not is_one_hot:
        channels, alpha = channels[..., :-1], channels[..., -1]
        # A picture that is transparent all over was painted in its colours alone.
        if alpha.any() or (channels == channels[(0,) * alpha.ndim]).all():
            is_blank = _is_transparent(channels, alpha)
            channels = np.where(is_blank[..., None], False, channels)
            is_blank = is_blank if is_blank.any() else None
    if channels.shape[-1] in (1, 3) and (channels == channels[..., :1]).all():
        return channels[..., 0], False, is_blank
    if channels.shape[-1] != 3 or channels.max() <= 1:
        raise ValueError(
            f"{name} has shape {shape}, so it is one-hot or a volume. Give each pixel one "
            "integer, such as the argmax, or an RGB colour from 0 to 255. For volumes, set "
            "spatial_dims=3."
        )
    return pack_colours(name, channels), True, is_blank


def _is_transparent(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """A soft brush ends where it has half the opacity of its colour."""
    is_faint = (alpha > 0) & (alpha < alpha.max() / 2)
    is_blank = alpha == 0
    if is_faint.any():
        keys = colours[~is_blank] @ 2.0 ** (16 * np.arange(colours.shape[-1]))
        _, places = np.unique(keys, return_inverse=True)
        opacities = np.zeros(places.max() + 1)
        np.maximum.at(opacities, places, alpha[~is_blank])
        is_blank[~is_blank] = alpha[~is_blank] < opacities[places] / 2
    return is_blank


def _palette_of(header: Header | None, values: np.ndarray) -> dict[int, int]:
    """Empty unless the colours tell the values apart."""
    if header is None or header.palette is None:
        return {}
    numbers = np.unique(values).astype(int)
    colours = pack_colours("palette", header.palette[:, :3].take(numbers, 0, mode="clip"))
    if len(np.unique(colours)) < len(numbers):
        return {}
    return dict(zip(numbers.tolist(), colours.tolist(), strict=True))
