"""Tell one image from a stack or a list of them."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.images.io.files import is_file, is_path, is_volume, open_all
from pyro_disco.images.io.image import Image, Layout


class LazySequence(Protocol):
    """Anything with ``len`` and ``[]``, such as a class that opens a file for each item."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Any: ...


Images: TypeAlias = ArrayLike | Tensor | PathLike[str] | LazySequence  # one, a stack, or a list
Results: TypeAlias = Any  # an array for an array, and a list of arrays for a list


class Entries(NamedTuple):
    """The items of an argument, which are read only when they are indexed."""

    items: Any
    names: list[str]  # for messages
    form: Literal["single", "stack", "list"]

    @property
    def is_single(self) -> bool:
        return self.form == "single"

    def like_input(self, results: list[np.ndarray]) -> Results:
        """One result for each item, in the form that the items came in."""
        if self.form == "list":
            return results
        if self.form == "single":
            return results[0]
        return np.stack(results) if len(results) > 1 else results[0][None]


def split(
    name: str,
    value: Any,
    layout: Layout,
    is_single: bool | None = None,
    has_channels: bool = False,
) -> Entries:
    """The images in an argument. Without ``is_single``, its shape says if it is just one."""
    if isinstance(value, Entries):
        return value
    if is_file(value):
        return _split_file(name, value, layout)
    is_array = hasattr(value, "shape") or hasattr(value, "__array_interface__")
    shape = shape_of(value) if is_array else _shape_of_sequence(name, value, layout)
    if len(shape) < layout.num_axes or not shape[0]:
        raise ValueError(f"{name} has shape {shape}. Pass {layout.forms}, or several.")
    if is_single is None:
        may_have_channels = is_array and len(shape) == layout.num_axes + 1
        has_channels = may_have_channels and (has_channels or layout.ends_in_channels(shape))
        is_single = len(shape) == layout.num_axes or has_channels
    if is_single:
        return Entries([value], [name], "single")
    if is_array and not hasattr(value, "shape"):
        value = np.asarray(value)
    names = [f"{name}[{number}]" for number in range(shape[0])]
    return Entries(value, names, "stack" if is_array and not _is_ragged(value) else "list")


def check_one_each(entries: Entries, images: Entries) -> None:
    if len(entries.names) != len(images.names):
        name = entries.names[0].partition("[")[0]
        raise ValueError(
            f"{name} has {len(entries.names)} entries for {len(images.names)} images. "
            "Pass one for each."
        )


def starts_with_volume(value: Any) -> bool:
    """Whether it is a file that needs no flag to be read as a volume, or a sequence of such."""
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if is_file(value) or not is_sequence or isinstance(value, Entries):
        return is_volume(value)
    is_flat = len(getattr(value, "shape", (0,))) == 1
    return is_flat and len(value) > 0 and is_volume(value[0])


def is_empty_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and not value


def shape_of(value: Any) -> tuple[int, ...]:
    if hasattr(value, "get_fdata"):
        raise TypeError("An image of nibabel's was passed. Pass the path of its file.")
    if _is_ragged(value):
        return len(value), *shape_of(value[0])
    return tuple(value.shape) if isinstance(value, Tensor) else np.shape(value)


def _split_file(name: str, file: Any, layout: Layout) -> Entries:
    items = open_all(file, layout)
    if len(items) == 1:
        return Entries(items, [name], "single")
    return Entries(items, [f"{name}[{number}]" for number in range(len(items))], "stack")


def _is_ragged(value: Any) -> bool:
    """``np.load`` gives images of different sizes as an array of objects."""
    return getattr(value, "dtype", None) == np.dtype(object)


def _shape_of_sequence(name: str, value: Any, layout: Layout) -> tuple[int, ...]:
    """Its length, then the shape of its first item."""
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass an image, or a list or stack of images."
        )
    if not len(value):
        return (0,)
    first = value[0]
    # Pictures may be the slices of one volume.
    is_slice = layout.num_axes == 3 and not getattr(first, "is_animated", False)
    if is_path(first) or isinstance(first, Image) or (is_file(first) and not is_slice):
        return len(value), *[1] * layout.num_axes  # only the number of axes matters
    try:
        return len(value), *shape_of(first)
    except ValueError:
        raise ValueError(
            f"{name}[0] is no rectangular array. If it is an (image, labels) pair, pass a sequence "
            "of each."
        ) from None
