"""Read an image's pixels as an array with its channels last, and NaN where it has no data."""

from typing import Any, Protocol

import numpy as np

from pyro_disco.images.io.channels import (
    channels_last,
    places_by_name,
    with_channels,
    without_alpha,
)
from pyro_disco.images.io.files import is_file, open_one
from pyro_disco.images.io.image import Header, Image, Layout
from pyro_disco.images.io.no_data import with_holes
from pyro_disco.images.io.stacks import is_empty_list
from pyro_disco.runtime.checks import as_array


class Expectations(Protocol):
    """What a model takes, and what it knows of the images that it was fitted on."""

    @property
    def takes_nan(self) -> bool: ...

    @property
    def takes_infinity(self) -> bool: ...

    @property
    def num_axes(self) -> int: ...

    @property
    def num_channels(self) -> int: ...

    def check(self, name: str, image: np.ndarray) -> None:
        """Complain if a new image's values are unlike those of training."""


def read_training_image(
    name: str,
    item: Any,
    size: tuple[int, ...],
    layout: Layout,
    expected: Expectations,
    keeps_channels: bool,
) -> tuple[np.ndarray, Header]:
    """(*size, channel), where ``size`` is that of its labels."""
    header = Header()
    if is_file(item):
        opened = open_one(name, item, layout._replace(label_shape=(1, *size)))
        header = opened.header
        image = _values_of(opened, drops_alpha=not (keeps_channels or header.is_bare_array))
        shape = image.shape
    else:
        image = _read_array(name, item, layout, expected)
        shape = image.shape
        places = {"may_be_first": shape[1:] == size, "may_be_last": shape[:-1] == size}
        image = channels_last(name, image, layout, **places)
    if image.shape[:-1] != size:
        raise ValueError(
            f"{name} has shape {shape}, but its labels have {size}. Pass one label for each pixel."
        )
    check_finite_enough(name, image, expected)
    return image, header


def read_new_image(
    name: str,
    item: Any,
    layout: Layout,
    expected: Expectations,
    channels: tuple[str, ...],
    takes_grey: bool,
) -> tuple[np.ndarray, Header]:
    """(*shape, channel), with the channels of the training images."""
    count = expected.num_channels
    header = Header()
    if not is_file(item):
        array = _read_array(name, item, layout, expected)
        image = _with_known_channels_last(name, array, layout, count)
    else:
        opened = open_one(name, item, layout)
        header = opened.header
        if places := places_by_name(name, header.channels, channels):
            image = _values_of(opened, drops_alpha=False)[..., places]
        else:
            image = _values_of(opened, drops_alpha=opened.pixels.shape[-1] != count)
    image = with_channels(name, image, count, takes_grey)
    check_finite_enough(name, image, expected)
    return image, header


def shape_of_no_images(value: Any, layout: Layout, num_channels: int) -> tuple[int, ...] | None:
    """(0, *the shape of a label image) for an empty stack, (0,) for an empty list, else None."""
    if not hasattr(value, "shape"):
        return (0,) if is_empty_list(value) else None
    count, *shape = tuple(value.shape) or (1,)
    if count or len(shape) - layout.num_axes not in (0, 1) or 0 in shape:
        return None
    blank = _with_known_channels_last("images", np.broadcast_to(0, shape), layout, num_channels)
    return 0, *blank.shape[:-1]


def check_finite_enough(name: str, image: np.ndarray, expected: Expectations) -> None:
    if image.dtype.kind != "f" or np.isfinite([image.min(), image.max()]).all():
        return
    if not expected.takes_nan:
        raise ValueError(
            f"{name} holds {(~np.isfinite(image)).sum()} NaN or infinite values, or pixels "
            "without data. Fill those pixels, or give them a value of their own."
        )
    if np.isinf(image).any() and not expected.takes_infinity:
        raise ValueError(
            f"{name} holds {np.isinf(image).sum()} infinite values. Fill those pixels, or set "
            "them to NaN for no data."
        )


def _values_of(image: Image, drops_alpha: bool) -> np.ndarray:
    pixels = as_array("The file", image.pixels)
    if (palette := image.header.palette) is not None:
        pixels = palette.take(pixels[..., 0], 0, mode="clip")
        if palette.shape[1] == 4:
            pixels = with_holes(pixels[..., :3], pixels[..., 3] == 0)
    elif image.header.has_alpha and drops_alpha:
        pixels = without_alpha(pixels, is_declared=True)
    elif image.header.transparent is not None:
        pixels = with_holes(pixels, (pixels == image.header.transparent).all(-1))
    return pixels if image.valid is None else with_holes(pixels, ~image.valid)


def _with_known_channels_last(
    name: str, image: np.ndarray, layout: Layout, count: int
) -> np.ndarray:
    first = image.shape[0]
    last = image.shape[-1]
    may_be_first = first == count or first <= max(count, 4) < last
    return channels_last(name, image, layout, may_be_first=may_be_first, may_be_last=last == count)


def _read_array(name: str, item: Any, layout: Layout, expected: Expectations) -> np.ndarray:
    if np.ma.is_masked(item) and expected.takes_nan:
        item = with_holes(item.data, item.mask)
    image = as_array(name, item)
    if image.ndim - layout.num_axes not in (0, 1) or image.size == 0:
        raise ValueError(f"{name} has shape {image.shape}. Pass {layout.forms}.")
    return image
