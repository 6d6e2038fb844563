"""Label images, and the map between the user's label values and indices from 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_disco.images.stacks import Entries
from pyro_disco.runtime.checks import as_array, require, warn

MAX_CLASSES = 256  # a drawn label is one byte
_LABELS_AT_ONCE = 2**18  # the search for their places takes 16 bytes a label


@dataclass(frozen=True)
class LabelCode:
    classes: np.ndarray  # sorted, in the dtype of the training labels
    ignore_label: int

    @classmethod
    def of(cls, labels: list[np.ndarray], ignore_label: int) -> "LabelCode":
        values = np.unique(np.concatenate([np.unique(image) for image in labels]))
        classes = values[values != ignore_label]
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"labels has {len(classes)} classes beside ignore_label={ignore_label}, and a "
                f"field takes 2 to {MAX_CLASSES}. Check ignore_label, and that the labels are not "
                "smoothed or compressed images."
            )
        if len(classes) > 2 and classes[-1] == 255 and classes[-2] < 100:
            warn(
                "labels holds 255 among small classes, and it counts as a class. If it means "
                "unknown, pass ignore_label=255."
            )
        return cls(classes, ignore_label)

    @classmethod
    def restored(cls, classes: np.ndarray, ignore_label: int) -> "LabelCode":
        """From a saved model."""
        require(np.array_equal(cls.of([classes], ignore_label).classes, classes), "classes")
        return cls(classes, ignore_label)

    def encode(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Places in ``classes`` as int16, and −1 for ``ignore_label``."""
        slabs = np.array_split(labels.ravel(), 1 + labels.size // _LABELS_AT_ONCE)
        indices = np.concatenate([self._encode_slab(name, slab) for slab in slabs])
        return indices.reshape(labels.shape)

    def decode(self, indices: np.ndarray) -> np.ndarray:
        if (indices >= 0).all():
            return self.classes[indices]
        unknown = np.array(self.ignore_label, np.min_scalar_type(self.ignore_label))
        return np.append(self.classes, unknown)[indices]

    def _encode_slab(self, name: str, labels: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.classes, labels)
        indices = places.clip(max=len(self.classes) - 1).astype(np.int16)
        is_ignored = labels == self.ignore_label
        strangers = labels[(self.classes[indices] != labels) & ~is_ignored]
        if len(strangers):
            raise ValueError(
                f"{name} holds {strangers[0]}, which is not among the classes "
                f"{self.classes.tolist()}. Use those, or {self.ignore_label} for an unknown label."
            )
        return np.where(is_ignored, np.int16(-1), indices)


def read_indices(
    entries: Entries | None, number: int, shape: tuple[int, ...], code: LabelCode
) -> np.ndarray:
    """The label indices of one image of this shape. Without ``entries``, all are unknown."""
    if entries is None:
        return np.broadcast_to(np.int16(-1), shape)
    name = entries.names[number]
    labels = read_label_image(name, entries.items[number], len(shape))
    if labels.shape != shape:
        raise ValueError(
            f"{name} has shape {labels.shape}, but its image is {shape}. Pass one label for each "
            "pixel."
        )
    return code.encode(name, labels)


def read_label_image(name: str, item: Any, num_axes: int) -> np.ndarray:
    labels = read_whole_numbers(name, item)
    if labels.ndim == num_axes + 1 and labels.size:
        labels = _only_channel(name, labels)
    if labels.ndim != num_axes or not labels.size:
        form = "(H, W)" if num_axes == 2 else "(D, H, W)"
        raise ValueError(f"{name} has shape {labels.shape}. A label image is {form}.")
    return labels


def read_whole_numbers(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(
            f"{name} holds NaN, infinite or fractional values. Pass whole numbers, with "
            "ignore_label where unknown, and resize labels by nearest neighbour."
        )
    return array


def _only_channel(name: str, labels: np.ndarray) -> np.ndarray:
    """Of a mask that was saved with one channel, or as grey in RGB or RGBA."""
    first = labels.shape[0]
    last = labels.shape[-1]
    are_channels_first = first <= 4 < last or first == 1 < last
    channels = np.moveaxis(labels, 0, -1) if are_channels_first else labels
    if channels.shape[-1] > 4 or (channels[..., :3] != channels[..., :1]).any():
        raise ValueError(
            f"{name} has shape {labels.shape}, so it is colour-coded, one-hot or a volume. Give "
            "each pixel one integer, such as red·65536 + green·256 + blue, or the argmax. For "
            "volumes, set spatial_dims=3."
        )
    return channels[..., 0]
