"""An image with what its file declares, and what a reader knows of it beforehand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.io.spacing import Spacing

MOST_COLOURS = 4  # more channels are taken for feature maps


@dataclass(frozen=True, eq=False)
class Header:
    """What a file declares beside its pixels."""

    is_tiff: bool = False
    flavour: str = ""  # "ome", "imagej", ".nii" or ".nii.gz"
    pages: tuple[tuple[str, int], ...] = ()  # the axes along which its images lie, and their sizes
    stored_spacing: Spacing | None = None  # before any turn, and with any depth
    channels: tuple[str, ...] = ()  # their names, if all have one
    spacing: Spacing | None = None
    has_two_spacings: bool = False  # which contradict each other
    directions: str = ""  # in which the axes run through a body, as in "RAS"
    nifti: Any = None  # nibabel's header
    georeference: tuple[tuple[int, int, int, Any], ...] = ()  # tags, as tifffile writes them
    no_data: float | None = None
    orientation: int = 1  # the tag of TIFF and Exif
    palette: np.ndarray | None = None  # (entry, RGB or RGBA), if the pixels are places in it
    has_alpha: bool = False  # as its last channel
    transparent: tuple[int, ...] | int | None = None  # a colour or a grey
    is_lossy: bool = False
    # tifffile stores any array, and makes up pages, colours and alpha from its shape.
    is_bare_array: bool = False


@dataclass(frozen=True, eq=False)
class Image:
    """One image or volume of a file, turned upright."""

    pixels: np.ndarray  # (*shape, channel)
    valid: np.ndarray | None  # (*shape); None if every pixel is
    header: Header


class Series(NamedTuple):
    """Some of a file's planes, as they are stored."""

    pixels: np.ndarray
    axes: str  # in tifffile's letters
    header: Header
    valid: np.ndarray | None = None  # (Y, X)
    is_whole_in_depth: bool = True


class Layout(NamedTuple):
    """What is known of the axes of an array."""

    num_axes: int  # 2 for images, 3 for volumes
    channel_axis: int | None = None
    usual_shape: tuple[int, ...] | None = None  # of every training image, without its channels
    num_channels: int | None = None  # that the model takes
    label_shape: tuple[int, ...] | None = None  # (image, *shape) of the masks that go with it

    @property
    def forms(self) -> str:
        if self.num_axes == 2:
            return "an image (H, W) or (H, W, channels)"
        return "a volume (D, H, W) or (D, H, W, channels)"

    def ends_in_channels(self, shape: tuple[int, ...]) -> bool:
        """(H, W, 3) is a colour image rather than a stack of very narrow ones."""
        is_colour = self.num_axes == 2 and shape[-1] <= MOST_COLOURS < shape[-2] / 2
        is_narrow = self.num_channels is not None and 4 * shape[-1] < min(shape[-3:-1])
        is_usual_stack = shape[-self.num_axes :] == self.usual_shape
        is_usual_stack &= shape[-self.num_axes - 1 : -1] != self.usual_shape
        return (shape[-1] == 1 or is_colour or is_narrow) and not is_usual_stack


# For each orientation: whether to swap rows with columns, and then which of them to reverse.
_TURNS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def swaps_axes(orientation: int) -> bool:
    return orientation in _TURNS and _TURNS[orientation][0]


def upright(array: np.ndarray, orientation: int, row_axis: int) -> np.ndarray:
    """As a viewer shows it. The columns' axis follows the rows'."""
    swaps, flips = _TURNS.get(orientation, (False, ()))
    turned = array.swapaxes(row_axis, row_axis + 1) if swaps else array
    return np.flip(turned, tuple(row_axis + axis for axis in flips))


def as_stored(array: np.ndarray, orientation: int, row_axis: int) -> np.ndarray:
    """The reverse of :func:`upright`."""
    return upright(array, {6: 8, 8: 6}.get(orientation, orientation), row_axis)
