"""Find an image's channels, match them by name, and drop those that say nothing."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyro_disco.images.io.image import Layout
from pyro_disco.images.io.no_data import with_holes

_OPAQUE = {"uint8": 255, "uint16": 65535}
_MOSTLY = 0.9
_NUMBERED = re.compile(r"(?:c|ch|channel|band)?[\s:_-]*(?:\d+:)?(\d+)")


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


def places_by_name(name: str, found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where the wanted channels are among those found. None if they go by their places."""
    have, want = ([text.strip().casefold() for text in names] for names in (found, wanted))
    if have == want or not have or not want or len(have) == len(want) == 1:
        return None
    if all(text and have.count(text) == want.count(text) == 1 for text in want):
        return [have.index(text) for text in want]
    # A channel without a real name takes the place that is left.
    places = {place: have.index(text) for place, text in enumerate(want) if text and text in have}
    open_places = [place for place in range(len(want)) if place not in places]
    left = [place for place in range(len(have)) if place not in places.values()]
    if len(left) == len(open_places) and (len(left) == 1 or left == open_places):
        pairs = dict(zip(open_places, left, strict=True))
        if all(_is_unnamed(want, a) or _is_unnamed(have, b) for a, b in pairs.items()):
            return [(places | pairs)[place] for place in range(len(want))]
    elif not places and all(_is_unnamed(want, place) for place in open_places):
        return None
    raise ValueError(
        f"{name} has the channels {list(found)}, but the training images have {list(wanted)}. If "
        "they are the same under other names, pass arrays with the channels in that order, or "
        "give predict the new names in that order with --channels."
    )


def _is_unnamed(names: Sequence[str], place: int) -> bool:
    """Programs fill in names such as "Channel 1" or "Channel:0:0"."""
    match = _NUMBERED.fullmatch(names[place])
    return not names[place] or (match is not None and int(match[1]) - place in (0, 1))


def count_channels(image: np.ndarray) -> int:
    """Those that say something."""
    return _without_redundant_channels(image, keep=1, expects_alpha=False).shape[-1]


def with_channels(name: str, image: np.ndarray, count: int, takes_grey: bool) -> np.ndarray:
    """With ``count`` channels. ``takes_grey`` is for sets of photographs with a few grey ones."""
    reduced = _without_redundant_channels(image, keep=count)
    if count == 3 and takes_grey and reduced.shape[-1] < 3:
        reduced = _without_redundant_channels(image, keep=1)
        reduced = reduced.repeat(3, -1) if reduced.shape[-1] == 1 else reduced
    if reduced.shape[-1] != count:
        raise ValueError(
            f"{name} has {image.shape[-1]} channels (read as shape {image.shape}), but the "
            f"training images have {count}. Convert it to their channels."
        )
    return reduced


def without_alpha(image: np.ndarray, is_declared: bool) -> np.ndarray:
    """Transparent pixels have no data. A last channel that is seldom opaque is a real one."""
    alpha = image[..., -1]
    opaque = _OPAQUE.get(image.dtype.name)
    if alpha.flat[0] in (1, 255, 65535) and (alpha == alpha.flat[0]).all():
        return image[..., :-1]
    num_visible = np.count_nonzero(alpha) if is_declared else alpha.size
    if opaque is None or np.count_nonzero(alpha > 0.98 * opaque) < _MOSTLY * num_visible:
        return image
    return with_holes(image[..., :-1], alpha == 0)


def _without_redundant_channels(
    image: np.ndarray, keep: int, expects_alpha: bool = True
) -> np.ndarray:
    """Drop an alpha channel, and then the copies in grey that is stored as RGB."""
    if keep < image.shape[-1] in (2, 4):
        image = without_alpha(image, is_declared=expects_alpha and bool(image[..., -1].any()))
    if keep < image.shape[-1] == 3 and _is_grey(image):
        image = image[..., :1]
    return image


def _is_grey(image: np.ndarray) -> bool:
    return bool(((image == image[..., :1]) | (image != image)).all())  # NaN differs from itself
