"""Label images, and the map between the user's label values and indices from 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_disco.checks import as_array, warn
from pyro_disco.fields.packing import MAX_LABELS
from pyro_disco.trees.inputs import Entries

_LABELS_AT_ONCE = 2**18


def check_one_each(entries: Entries, images: Entries) -> None:
    if len(entries.names) != len(images.names):
        name = entries.names[0].partition("[")[0]
        raise ValueError(f"{name} has {len(entries.names)} entries for {len(images.names)} images. Pass one for each.")


def read_given(given: Entries | None, number: int, shape: tuple[int, ...], code: "LabelCode") -> np.ndarray:
    """One image's known labels, as indices."""
    if given is None:
        return np.broadcast_to(np.int16(-1), shape)
    name = given.names[number]
    labels = read_label_image(name, given.items[number], len(shape))
    if labels.shape != shape:
        raise ValueError(f"{name} has shape {labels.shape}, but its image is {shape}. Pass one label for each pixel.")
    return code.encode(name, labels)


def read_label_image(name: str, item: Any, num_axes: int) -> np.ndarray:
    labels = read_whole_numbers(name, item)
    if labels.ndim == num_axes + 1 and labels.size:
        is_first = labels.shape[0] <= 4 < labels.shape[-1] or labels.shape[0] == 1 < labels.shape[-1]
        channels = np.moveaxis(labels, 0, -1) if is_first else labels
        if channels.shape[-1] > 4 or (channels[..., :3] != channels[..., :1]).any():
            raise ValueError(
                f"{name} has shape {labels.shape}, so it is colour-coded, one-hot or a volume. Give each pixel "
                "one integer, such as red·65536 + green·256 + blue, or the argmax. For volumes, set spatial_dims=3."
            )
        labels = channels[..., 0]
    if labels.ndim != num_axes or not labels.size:
        raise ValueError(
            f"{name} has shape {labels.shape}. A label image is {'(H, W)' if num_axes == 2 else '(D, H, W)'}."
        )
    return labels


def read_whole_numbers(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(
            f"{name} holds NaN, infinite or fractional values. Pass whole numbers, with ignore_label where unknown, "
            "and resize labels by nearest neighbour."
        )
    return array


@dataclass(frozen=True)
class LabelCode:
    classes: np.ndarray  # sorted, in the dtype of the training labels
    ignore_label: int

    @classmethod
    def of(cls, labels: list[np.ndarray], ignore_label: int) -> "LabelCode":
        values = np.unique(np.concatenate([np.unique(image) for image in labels]))
        classes = values[values != ignore_label]
        if not 2 <= len(classes) <= MAX_LABELS:
            raise ValueError(
                f"labels has {len(classes)} classes beside ignore_label={ignore_label}, and a field takes 2 to "
                f"{MAX_LABELS}. Check ignore_label, and that the labels are not smoothed or compressed images."
            )
        if len(classes) > 2 and classes[-1] == 255 and classes[-2] < 100:
            warn(
                "labels holds 255 among small classes, and it counts as a class. If it means unknown, pass "
                "ignore_label=255."
            )
        return cls(classes, ignore_label)

    def encode(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Places in ``classes`` as int16, and −1 for ``ignore_label``."""
        slabs = np.array_split(labels.ravel(), 1 + labels.size // _LABELS_AT_ONCE)  # the search takes 16 bytes a label
        return np.concatenate([self._encode_slab(name, slab) for slab in slabs]).reshape(labels.shape)

    def _encode_slab(self, name: str, labels: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(self.classes, labels).clip(max=len(self.classes) - 1).astype(np.int16)
        is_ignored = labels == self.ignore_label
        strangers = labels[(self.classes[indices] != labels) & ~is_ignored]
        if len(strangers):
            raise ValueError(
                f"{name} holds {strangers[0]}, which is not among the classes {self.classes.tolist()}. Use those, "
                f"or {self.ignore_label} for an unknown label."
            )
        return np.where(is_ignored, np.int16(-1), indices)

    def decode(self, indices: np.ndarray) -> np.ndarray:
        if (indices >= 0).all():
            return self.classes[indices]
        return np.append(self.classes, np.array(self.ignore_label, np.min_scalar_type(self.ignore_label)))[indices]
