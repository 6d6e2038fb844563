"""Read an image's pixels as an array with its channels last."""

from typing import Any, Protocol

import numpy as np

from pyro_disco.images.channels import channels_last, with_channels
from pyro_disco.images.experience import Experience
from pyro_disco.images.files import open_one
from pyro_disco.images.layout import Layout
from pyro_disco.images.stacks import Entries, is_empty_list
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

    def check(self, name: str, image: np.ndarray) -> bool | None:
        """Complain if a new image's values are unlike those of training. True if it warned."""


def read_training_image(
    name: str, item: Any, size: tuple[int, ...], layout: Layout, expected: Expectations
) -> np.ndarray:
    """(*size, channel), where ``size`` is that of its labels."""
    image = _read_pixels(name, item, layout, expected)
    shape = image.shape
    may_be_first = image.shape[1:] == size
    may_be_last = image.shape[:-1] == size
    image = channels_last(name, image, layout, may_be_first=may_be_first, may_be_last=may_be_last)
    if image.shape[:-1] != size:
        raise ValueError(
            f"{name} has shape {shape}, but its labels have {size}. Pass one label for each pixel."
        )
    return image


def read_new_images(
    entries: Entries, layout: Layout, expected: Expectations, experience: Experience
) -> list[np.ndarray]:
    """Each as (*shape, channel), with the channels of the training images."""
    images = []
    for number, name in enumerate(entries.names):
        image = _read_pixels(name, entries.items[number], layout, expected)
        images.append(_with_known_channels_last(name, image, layout, expected.num_channels))
    images = with_channels(entries.names, images, expected.num_channels)
    images = [experience.prepared(image) for image in images]
    named = zip(entries.names, images, strict=True)
    have_warned = [expected.check(name, image) for name, image in named]
    if not any(have_warned):
        experience.check(entries.names, images)
    return images


def shape_of_no_images(value: Any, layout: Layout, num_channels: int) -> tuple[int, ...] | None:
    """(0, *the shape of a label image) for an empty stack, (0,) for an empty list, else None."""
    if not hasattr(value, "shape"):
        return (0,) if is_empty_list(value) else None
    count, *shape = tuple(value.shape) or (1,)
    if count or len(shape) - layout.num_axes not in (0, 1) or 0 in shape:
        return None
    blank = _with_known_channels_last("images", np.broadcast_to(0, shape), layout, num_channels)
    return 0, *blank.shape[:-1]


def _with_known_channels_last(
    name: str, image: np.ndarray, layout: Layout, count: int
) -> np.ndarray:
    first = image.shape[0]
    last = image.shape[-1]
    may_be_first = first == count or first <= max(count, 4) < last
    return channels_last(name, image, layout, may_be_first=may_be_first, may_be_last=last == count)


def _read_pixels(name: str, item: Any, layout: Layout, expected: Expectations) -> np.ndarray:
    item = open_one(name, item, layout)
    if np.ma.is_masked(item) and expected.takes_nan:
        item = item.astype(np.result_type(item.dtype, np.float32)).filled(np.nan)
    has_palette = getattr(item, "mode", None) == "P"
    image = as_array(name, item.convert("RGB") if has_palette else item)
    if image.ndim - layout.num_axes not in (0, 1) or image.size == 0:
        raise ValueError(f"{name} has shape {image.shape}. Pass {layout.forms}.")
    if image.dtype.kind != "f" or np.isfinite([image.min(), image.max()]).all():
        return image
    if not expected.takes_nan:
        raise ValueError(
            f"{name} holds {(~np.isfinite(image)).sum()} NaN or infinite values. Fill those "
            "pixels, or give them a value of their own."
        )
    if np.isinf(image).any() and not expected.takes_infinity:
        raise ValueError(
            f"{name} holds {np.isinf(image).sum()} infinite values. Fill those pixels, or set "
            "them to NaN for no data."
        )
    return image
