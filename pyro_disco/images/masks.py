"""Read one mask as it was saved: in numbers, in colours, or through a palette."""

from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.files import open_one
from pyro_disco.images.layout import Layout
from pyro_disco.runtime.checks import as_array, warn

GREY_TO_COLOUR = 0x010101
_SHIFTS = np.array([16, 8, 0], np.int32)


class Mask(NamedTuple):
    values: np.ndarray  # (*shape); a colour is the number 0xRRGGBB
    is_colour: bool
    palette: dict[int, int]  # the colour of each value that occurs; or empty
    is_jpeg: bool = False

    @property
    def colours(self) -> np.ndarray:
        """Also of a mask that happens to hold only greys. Negative values stay as they are."""
        if self.palette:
            return translated(self.values, self.palette)
        if self.is_colour:
            return self.values
        values = self.values.astype(np.int64)
        return np.where((values >= 0) & (values < 256), values * GREY_TO_COLOUR, values)


def read_mask(name: str, item: Any, num_axes: int) -> Mask:
    item = open_one(name, item, Layout(num_axes))
    values = read_whole_numbers(name, item)
    is_colour = False
    if values.ndim == num_axes + 1 and values.size:
        values, is_colour = _one_number_each(name, values)
    if values.ndim != num_axes or not values.size:
        form = "(H, W)" if num_axes == 2 else "(D, H, W)"
        raise ValueError(f"{name} has shape {values.shape}. A label image is {form}.")
    return Mask(values, is_colour, _palette_of(item, values), getattr(item, "format", "") == "JPEG")


def read_whole_numbers(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(
            f"{name} holds NaN, infinite or fractional values. Pass whole numbers, with "
            "ignore_label where unknown, and resize labels by nearest neighbour."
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


def translated(values: np.ndarray, table: dict[int, int]) -> np.ndarray:
    """Every value must be among the table's keys."""
    keys, results = np.array(sorted(table.items())).T
    return results[np.searchsorted(keys, values)]


def _one_number_each(name: str, labels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Of a mask with channels; and whether they held colours."""
    first = labels.shape[0]
    last = labels.shape[-1]
    are_channels_first = first <= 4 < last or first == 1 < last
    channels = np.moveaxis(labels, 0, -1) if are_channels_first else labels
    count = channels.shape[-1]
    if count == 4 and channels.max() > 1:
        _warn_if_only_alpha_differs(name, channels)
    if count <= 4 and (channels[..., :3] == channels[..., :1]).all():
        return channels[..., 0], False
    if count == 2 and np.ptp(channels[..., 1]) == 0:  # grey with alpha
        return channels[..., 0], False
    if count not in (3, 4) or channels.max() <= 1:
        raise ValueError(
            f"{name} has shape {labels.shape}, so it is one-hot or a volume. Give each pixel one "
            "integer, such as the argmax, or an RGB colour from 0 to 255. For volumes, set "
            "spatial_dims=3."
        )
    return pack_colours(name, channels[..., :3]), True


def _warn_if_only_alpha_differs(name: str, channels: np.ndarray) -> None:
    is_clear = channels[..., 3] == 0
    if is_clear.any() and (channels[~is_clear, :3] == channels[is_clear][0, :3]).all(-1).any():
        warn(
            f"{name} has transparent and painted pixels of one colour, and transparency is not "
            "read, so they count alike. Put a background of another colour under the paint."
        )


def _palette_of(item: Any, values: np.ndarray) -> dict[int, int]:
    """Empty unless the colours tell the values apart."""
    if getattr(item, "mode", None) != "P":
        return {}
    numbers, places = np.unique(values, return_index=True)
    colours = pack_colours("palette", np.asarray(item.convert("RGB")).reshape(-1, 3)[places])
    if len(np.unique(colours)) < len(numbers):
        return {}
    return dict(zip(numbers.tolist(), colours.tolist(), strict=True))
