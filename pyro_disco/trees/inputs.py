"""Read images and volumes in the forms that people have them."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from pyro_disco.checks import as_array
from pyro_disco.trees.features.base import FeatureTests

_OPAQUE = (1, 255, 65535)


class Layout(NamedTuple):
    num_axes: int  # 2 for images, 3 for volumes
    channel_axis: int | None = None

    @property
    def forms(self) -> str:
        return (
            "an image (H, W) or (H, W, channels)" if self.num_axes == 2 else "a volume (D, H, W) or (D, H, W, channels)"
        )


class Entries(NamedTuple):
    """The items of an argument, which are read only when indexed; their names; and the form that they came in."""

    items: Any
    names: list[str]
    form: Literal["single", "stack", "list"]

    def like_input(self, results: list[np.ndarray]) -> Any:
        if self.form == "stack":
            return np.stack(results) if len(results) > 1 else results[0][None]
        return results if self.form == "list" else results[0]


def split(name: str, value: Any, layout: Layout, is_single: bool | None = None, has_channels: bool = False) -> Entries:
    """Tell one image from a stack or a list of them, unless ``is_single`` settles it."""
    is_array = hasattr(value, "shape") or hasattr(value, "__array_interface__")
    if not is_array and (isinstance(value, str) or not (hasattr(value, "__len__") and hasattr(value, "__getitem__"))):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an image, or a list or stack of images.")
    shape = _shape_of(value) if is_array else (len(value), *(_shape_of_item(name, value[0]) if len(value) else ()))
    if len(shape) < layout.num_axes or not shape[0]:
        raise ValueError(f"{name} has shape {shape}. Pass {layout.forms}, or several.")
    if is_single is None:
        # (H, W, 3) is a colour image rather than a stack of very narrow ones.
        ends_in_channels = has_channels or shape[-1] == 1 or (layout.num_axes == 2 and shape[-1] <= 4 < shape[-2] / 2)
        is_single = len(shape) == layout.num_axes or (
            is_array and len(shape) == layout.num_axes + 1 and ends_in_channels
        )
    if is_single:
        return Entries([value], [name], "single")
    value = np.asarray(value) if is_array and not hasattr(value, "shape") else value
    is_stack = is_array and getattr(value, "dtype", None) != np.dtype(object)
    return Entries(value, [f"{name}[{number}]" for number in range(shape[0])], "stack" if is_stack else "list")


def _shape_of_item(name: str, item: Any) -> tuple[int, ...]:
    if isinstance(item, str | PathLike):
        raise TypeError(f"{name} holds paths. Pass arrays, or a sequence that opens each file when it is indexed.")
    try:
        return _shape_of(item)
    except ValueError:
        raise ValueError(
            f"{name}[0] is no rectangular array. If it is an (image, labels) pair, pass a sequence of each."
        ) from None


def _shape_of(value: Any) -> tuple[int, ...]:
    if getattr(value, "dtype", None) == np.dtype(object):  # a ragged array, as np.load gives it
        return len(value), *_shape_of(value[0])
    return tuple(value.shape) if isinstance(value, Tensor) else np.shape(value)


def is_grey_as_rgb(value: Any) -> bool:
    """Three equal planes are one image with its channels first, rather than a stack."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 3 and shape[0] == 3 and bool((value[:] == value[:1]).all())


def read_training_image(
    name: str, item: Any, size: tuple[int, ...], features: FeatureTests, layout: Layout
) -> np.ndarray:
    """(*size, channel), where ``size`` is that of its labels."""
    image = _read_pixels(name, item, features, layout)
    image = _channels_last(name, image, image.shape[1:] == size, image.shape[:-1] == size, layout)
    if image.shape[:-1] != size:
        raise ValueError(
            f"{name} has shape {_shape_of(item)}, but its labels have {size}. Pass one label for each pixel."
        )
    return image


def shape_of_empty_stack(value: Any, features: FeatureTests, layout: Layout) -> tuple[int, ...] | None:
    """(0, *the shape of a label image) for a stack of no images, (0,) for an empty list, and else None."""
    if not hasattr(value, "shape"):
        return (0,) if isinstance(value, Sequence) and not isinstance(value, str) and not value else None
    count, *shape = tuple(value.shape) or (1,)
    if count or len(shape) - layout.num_axes not in (0, 1) or 0 in shape:
        return None
    blank = np.broadcast_to(0, shape)
    return 0, *_new_with_channels_last("images", blank, features.num_channels, layout).shape[:-1]


def _new_with_channels_last(name: str, image: np.ndarray, count: int, layout: Layout) -> np.ndarray:
    fits_first = image.shape[0] == count or image.shape[0] <= max(count, 4) < image.shape[-1]
    return _channels_last(name, image, fits_first, image.shape[-1] == count, layout)


def read_new_images(entries: Entries, features: FeatureTests, layout: Layout) -> list[np.ndarray]:
    """With their channels last, like the images that ``features`` was calibrated on."""
    images, count = [], features.num_channels
    for number, name in enumerate(entries.names):
        image = _read_pixels(name, entries.items[number], features, layout)
        images.append(_new_with_channels_last(name, image, count, layout))
    images = with_channels(entries.names, images, count)
    for name, image in zip(entries.names, images, strict=True):
        features.check(name, image)
    return images


def _channels_last(name: str, image: np.ndarray, fits_first: bool, fits_last: bool, layout: Layout) -> np.ndarray:
    if image.ndim == layout.num_axes:
        return image[..., None]
    axis = layout.channel_axis
    if axis is None and fits_first and fits_last and image.shape[0] > 1:
        raise ValueError(
            f"{name} has shape {image.shape}, so its channels could be first or last. Set the field's channel_axis "
            "to 0 or -1."
        )
    return np.moveaxis(image, 0, -1) if axis == 0 or (axis is None and fits_first and not fits_last) else image


def _read_pixels(name: str, item: Any, features: FeatureTests, layout: Layout) -> np.ndarray:
    image = as_array(name, item.convert("RGB") if getattr(item, "mode", None) == "P" else item)
    if image.ndim - layout.num_axes not in (0, 1) or image.size == 0:
        raise ValueError(f"{name} has shape {image.shape}. Pass {layout.forms}.")
    if image.dtype.kind == "f" and not features.takes_nan and not np.isfinite([image.min(), image.max()]).all():
        raise ValueError(
            f"{name} holds {(~np.isfinite(image)).sum()} NaN or infinite values. Fill those pixels, or give them "
            "a value of their own."
        )
    return image


def count_channels(image: np.ndarray) -> int:
    return _without_redundant_channels(image).shape[-1]


def _without_redundant_channels(image: np.ndarray, keep: int = 1) -> np.ndarray:
    """Drop an opaque alpha channel, and then the copies in grey that is stored as RGB."""
    last = image[..., -1]
    if keep < image.shape[-1] in (2, 4) and last.flat[0] in _OPAQUE and (last == last.flat[0]).all():
        image = image[..., :-1]
    return image[..., :1] if keep < image.shape[-1] == 3 and (image == image[..., :1]).all() else image


def with_channels(
    names: Sequence[str], images: list[np.ndarray], count: int, has_colour: bool = False
) -> list[np.ndarray]:
    """Photographs often include a few grey ones, which pass if some image here or elsewhere ``has_colour``."""
    reduced = [_without_redundant_channels(image, count) for image in images]
    if count == 3 and (has_colour or any(image.shape[-1] == 3 for image in reduced)):
        reduced = [image.repeat(3, -1) if image.shape[-1] == 1 else image for image in reduced]
    for name, image, own in zip(names, images, reduced, strict=True):
        if own.shape[-1] != count:
            raise ValueError(
                f"{name} has {image.shape[-1]} channels (read as shape {image.shape}), but the training images have "
                f"{count}. Convert it to their channels."
            )
    return reduced
