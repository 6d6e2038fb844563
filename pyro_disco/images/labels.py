"""The map between the user's label values and indices from 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_disco.images.masks import Mask, pack_colours, read_mask, translated, unpack_colours
from pyro_disco.images.smudges import restored
from pyro_disco.images.stacks import Entries
from pyro_disco.runtime.checks import warn

MAX_CLASSES = 256  # a drawn label is one byte
_LABELS_AT_ONCE = 2**18  # the search for their places takes 16 bytes a label


@dataclass(frozen=True)
class LabelCode:
    classes: np.ndarray  # sorted, in the dtype of the training labels
    ignore_label: int

    # How the training masks were saved. Later masks are read in the same way.
    is_colour: bool = False  # then a class is the number 0xRRGGBB
    palette: tuple[tuple[int, int], ...] = ()  # values, with their colours
    smudged_from: tuple[int, ...] = ()  # the values that all others are rounded to
    reads_1_as_white: bool = False

    @classmethod
    def of(cls, values: np.ndarray, ignore_label: int, **saving: Any) -> "LabelCode":
        """From sorted, distinct values."""
        classes = values[values != ignore_label]
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"labels has {len(classes)} classes beside ignore_label={ignore_label}, and a "
                f"field takes 2 to {MAX_CLASSES}. Check ignore_label, and that the labels are not "
                "smoothed or compressed, or the images themselves."
            )
        code = cls(classes, ignore_label, **saving)
        if len(classes) > 2 and classes[-1] == 255 and classes[-2] < 100 and not code.is_colour:
            warn(
                "labels holds 255 among small classes, and it counts as a class. If it means "
                "unknown, pass ignore_label=255."
            )
        return code

    @property
    def values(self) -> np.ndarray:
        """The classes as the user wrote them: (L,), or (L, 3) for colours."""
        return self.decode(np.arange(len(self.classes)))

    def index_of(self, label: Any) -> int:
        classes = self.values.tolist()
        wanted = np.asarray(label).tolist()
        if wanted not in classes:
            raise ValueError(f"label is {label!r}, which is not among the classes {classes}.")
        return classes.index(wanted)

    def read(self, name: str, mask: Mask) -> np.ndarray:
        """As :meth:`encode`, after mending what saving did to the mask."""
        values = mask.colours if self.is_colour else mask.values
        numbers = {colour: number for number, colour in self.palette}
        if self.palette and (mask.is_colour or mask.palette):
            colours = mask.colours
            if np.isin(colours, list(numbers)).all():
                values = translated(colours, numbers)
        if self.reads_1_as_white and values.max() == 1:
            values = np.where(values == 1, self.classes[-1], values)
        if self.smudged_from:
            choices = np.array([*self.smudged_from, self.ignore_label])
            nearest = choices[restored(values, choices[:-1], self.is_colour)]
            values = np.where(values == self.ignore_label, values, nearest)
        return self._encode_numbers(name, values)

    def encode(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Places in ``classes`` as int16, and −1 for ``ignore_label``."""
        if not self.is_colour:
            return self._encode_numbers(name, labels)
        if labels.shape[-1:] != (3,):
            raise ValueError(f"{name} has shape {labels.shape}. Pass colours, as (…, 3).")
        return self._encode_numbers(name, pack_colours(name, labels))

    def decode(self, indices: np.ndarray) -> np.ndarray:
        values = self.classes
        if (indices < 0).any():
            unknown = np.array(self.ignore_label, np.min_scalar_type(self.ignore_label))
            values = np.append(values, unknown)
        return (unpack_colours(values) if self.is_colour else values)[indices]

    def _encode_numbers(self, name: str, labels: np.ndarray) -> np.ndarray:
        slabs = np.array_split(labels.ravel(), 1 + labels.size // _LABELS_AT_ONCE)
        indices = np.concatenate([self._encode_slab(name, slab) for slab in slabs])
        return indices.reshape(labels.shape)

    def _encode_slab(self, name: str, labels: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.classes, labels)
        indices = places.clip(max=len(self.classes) - 1).astype(np.int16)
        is_ignored = labels == self.ignore_label
        strangers = labels[(self.classes[indices] != labels) & ~is_ignored]
        if len(strangers):
            stranger = unpack_colours(strangers[0]).tolist() if self.is_colour else strangers[0]
            raise ValueError(
                f"{name} holds {stranger}, which is not among the classes {self.values.tolist()}. "
                f"Use those, or {self.ignore_label} for an unknown label."
            )
        return np.where(is_ignored, np.int16(-1), indices)


def read_indices(
    entries: Entries | None, number: int, shape: tuple[int, ...], code: LabelCode
) -> np.ndarray:
    """The label indices of one image of this shape. Without ``entries``, all are unknown."""
    if entries is None:
        return np.broadcast_to(np.int16(-1), shape)
    name = entries.names[number]
    mask = read_mask(name, entries.items[number], len(shape))
    if mask.values.shape != shape:
        raise ValueError(
            f"{name} has shape {mask.values.shape}, but its image is {shape}. Pass one label for "
            "each pixel."
        )
    if mask.is_colour and not (code.is_colour or code.palette):
        raise ValueError(
            f"{name} is in colours, but the field was fitted on the numbers "
            f"{code.classes.tolist()}. Pass those."
        )
    return code.read(name, mask)
