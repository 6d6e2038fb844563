"""Find an image's channels, and drop those that say nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyro_disco.images.layout import Layout

_OPAQUE = (1, 255, 65535)


def channels_last(
    name: str, image: np.ndarray, layout: Layout, *, may_be_first: bool, may_be_last: bool
) -> np.ndarray:
    """(*shape, channel). The flags say where the caller's knowledge allows the channels to be."""
    if image.ndim == layout.num_axes:
        return image[..., None]
    if layout.channel_axis is not None:
        return np.moveaxis(image, layout.channel_axis, -1)
    if may_be_first and may_be_last and image.shape[0] > 1:
        raise ValueError(
            f"{name} has shape {image.shape}, so its channels could be first or last. Set the "
            "field's channel_axis to 0 or -1."
        )
    return np.moveaxis(image, 0, -1) if may_be_first and not may_be_last else image


def is_grey_as_rgb(value: Any) -> bool:
    """Three equal planes are one image with its channels first, rather than a stack."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 3 and shape[0] == 3 and bool((value[:] == value[:1]).all())


def count_channels(image: np.ndarray) -> int:
    """Those that say something."""
    return _without_redundant_channels(image, keep=1).shape[-1]


def with_channels(
    names: Sequence[str], images: Sequence[np.ndarray], count: int, has_colour: bool = False
) -> list[np.ndarray]:
    """The images with ``count`` channels each.

    Photographs often include a few grey ones. Those pass if one of these images is in colour, or
    if ``has_colour`` says that another is.
    """
    reduced = [_without_redundant_channels(image, keep=count) for image in images]
    has_colour = has_colour or any(image.shape[-1] == 3 for image in reduced)
    if count == 3 and has_colour:
        reduced = [image.repeat(3, -1) if image.shape[-1] == 1 else image for image in reduced]
    for name, image, own in zip(names, images, reduced, strict=True):
        if own.shape[-1] != count:
            raise ValueError(
                f"{name} has {image.shape[-1]} channels (read as shape {image.shape}), but the "
                f"training images have {count}. Convert it to their channels."
            )
    return reduced


def _without_redundant_channels(image: np.ndarray, keep: int) -> np.ndarray:
    """Drop an opaque alpha channel, and then the copies in grey that is stored as RGB."""
    if keep < image.shape[-1] in (2, 4):
        alpha = image[..., -1]
        if alpha.flat[0] in _OPAQUE and (alpha == alpha.flat[0]).all():
            image = image[..., :-1]
    if keep < image.shape[-1] == 3 and _is_grey(image):
        image = image[..., :1]
    return image


def _is_grey(image: np.ndarray) -> bool:
    return bool(((image == image[..., :1]) | (image != image)).all())  # NaN differs from itself
