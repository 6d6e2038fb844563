"""Read images and label images in the forms that people have them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from pyro_disco.checks import as_array
from pyro_disco.trees.features.base import FeatureTests

_OPAQUE = (1, 255, 65535)


class Entries(NamedTuple):
    """The items of an argument, their names for messages, and the form that they came in."""

    items: list[Any]
    names: list[str]
    form: Literal["single", "stack", "list"]

    def like_input(self, results: list[np.ndarray]) -> Any:
        return results if self.form == "list" else np.stack(results) if self.form == "stack" else results[0]


def split(name: str, value: Any, is_single: bool | None = None, has_channels: bool = False) -> Entries:
    """Tell one image from a stack or a list of them, unless ``is_single`` settles it."""
    is_array = hasattr(value, "shape") or hasattr(value, "__array_interface__")
    if not is_array and (isinstance(value, str) or not hasattr(value, "__len__")):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an image, or a list or stack of images.")
    if (
        len(shape := _shape_of(value) if is_array else (len(value), *(_shape_of(value[0]) if len(value) else ()))) < 2
        or not shape[0]
    ):
        raise ValueError(f"{name} has shape {shape}. Pass an image (H, W) or (H, W, channels), or several.")
    if is_single is None:
        # (H, W, 3) is a colour image rather than a stack of very narrow ones.
        has_last_channels = len(shape) == 3 and (has_channels or shape[2] == 1 or shape[2] <= 4 < shape[1] / 2)
        is_single = len(shape) == 2 or (is_array and has_last_channels)
    if is_single:
        return Entries([value], [name], "single")
    value = np.asarray(value) if is_array and not hasattr(value, "shape") else value
    items = [value[number] for number in range(len(value))]
    form: Literal["stack", "list"] = "stack" if is_array and len(shape) > 1 and value.dtype != object else "list"
    return Entries(items, [f"{name}[{number}]" for number in range(len(items))], form)


def _shape_of(value: Any) -> tuple[int, ...]:
    if getattr(value, "dtype", None) == np.dtype(object):  # a ragged array, as np.load gives it
        return len(value), *_shape_of(value[0])
    return tuple(value.shape) if isinstance(value, Tensor) else np.shape(value)


def is_grey_as_rgb(value: Any) -> bool:
    """Three equal planes are one image with its channels first, rather than a stack."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 3 and shape[0] == 3 and bool((value == value[:1]).all())


def read_training_images(
    entries: Entries, sizes: Sequence[tuple[int, ...]], features: FeatureTests, channel_axis: int | None
) -> list[np.ndarray]:
    """Images (H, W, C) with one channel count. ``sizes`` are those of their labels."""
    images = []
    for name, item, size in zip(entries.names, entries.items, sizes, strict=True):
        image = _read_pixels(name, item, features)
        image = _channels_last(name, image, image.shape[1:] == size, image.shape[:2] == size, channel_axis)
        if image.shape[:2] != size:
            raise ValueError(
                f"{name} has shape {_shape_of(item)}, but its labels have {size}. Pass one label for each pixel."
            )
        images.append(image)
    return _with_channels(entries, images, max(_without_redundant_channels(image).shape[2] for image in images))


def read_new_images(entries: Entries, features: FeatureTests, channel_axis: int | None) -> list[np.ndarray]:
    """Images (H, W, C) like those that ``features`` was calibrated on."""
    images, count = [], features.num_channels
    for name, item in zip(entries.names, entries.items, strict=True):
        image = _read_pixels(name, item, features)
        fits_first = image.shape[0] == count or image.shape[0] <= max(count, 4) < image.shape[-1]
        images.append(_channels_last(name, image, fits_first, image.shape[-1] == count, channel_axis))
    images = _with_channels(entries, images, count)
    for name, image in zip(entries.names, images, strict=True):
        features.check(name, image)
    return images


def _channels_last(name: str, image: np.ndarray, fits_first: bool, fits_last: bool, axis: int | None) -> np.ndarray:
    if image.ndim == 2:
        return image[..., None]
    if axis is None and fits_first and fits_last and image.shape[0] > 1:
        raise ValueError(
            f"{name} has shape {image.shape}, so its channels could be first or last. Set the field's channel_axis "
            "to 0 or -1."
        )
    return np.moveaxis(image, 0, 2) if axis == 0 or (axis is None and fits_first and not fits_last) else image


def _read_pixels(name: str, item: Any, features: FeatureTests) -> np.ndarray:
    image = as_array(name, item.convert("RGB") if getattr(item, "mode", None) == "P" else item)
    if image.ndim not in (2, 3) or image.size == 0:
        raise ValueError(f"{name} has shape {image.shape}. An image is (H, W) or (H, W, channels).")
    if image.dtype.kind == "f" and not features.takes_nan and not np.isfinite(image).all():
        raise ValueError(
            f"{name} holds {(~np.isfinite(image)).sum()} NaN or infinite values. Fill those pixels, or give them "
            "a value of their own."
        )
    return image


def _without_redundant_channels(image: np.ndarray, keep: int = 1) -> np.ndarray:
    """Drop an opaque alpha channel, and then the copies in grey that is stored as RGB."""
    if keep < image.shape[2] in (2, 4) and image[0, 0, -1] in _OPAQUE and (image[..., -1] == image[0, 0, -1]).all():
        image = image[..., :-1]
    return image[..., :1] if keep < image.shape[2] == 3 and (image == image[..., :1]).all() else image


def _with_channels(entries: Entries, images: list[np.ndarray], count: int) -> list[np.ndarray]:
    reduced = [_without_redundant_channels(image, count) for image in images]
    if count == 3 and any(image.shape[2] == 3 for image in reduced):  # photographs often include a few grey ones
        reduced = [image.repeat(3, 2) if image.shape[2] == 1 else image for image in reduced]
    for name, image, own in zip(entries.names, images, reduced, strict=True):
        if own.shape[2] != count:
            raise ValueError(
                f"{name} has {image.shape[2]} channels (read as shape {image.shape}), but the training images have "
                f"{count}. Convert it to their channels."
            )
    return reduced
