"""The map between the user's label values and indices from 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_disco.images.io.blends import can_round_to, rounded
from pyro_disco.images.io.masks import (
    GREY_TO_COLOUR,
    Mask,
    greys_as_colours,
    pack_colours,
    translated,
    unpack_colours,
)
from pyro_disco.images.io.objects import BACKGROUND, INSIDE, SEAM, read_objects, with_seams

MAX_CLASSES = 256  # a drawn label is one byte
SAVING_REMEDY = "Save masks as PNG or TIFF, without smoothing, and resize by nearest neighbour"
_LABELS_AT_ONCE = 2**18  # the search for their places takes 16 bytes a label


@dataclass(frozen=True)
class LabelCode:
    classes: np.ndarray  # sorted, in the dtype of the training labels
    ignore_label: int

    # How the training masks were saved. Later masks are read in the same way.
    is_colour: bool = False  # then a class is the number 0xRRGGBB
    palette: tuple[tuple[int, int], ...] = ()  # values, with their colours
    rounds_to: tuple[int, ...] = ()  # the values that blends are rounded to
    reads_1_as_white: bool = False
    blank_is_unknown: bool = False
    # Then the classes are the model's three labels, and an index is an object's number.
    are_objects: bool = False

    @classmethod
    def of_objects(cls, ignore_label: int) -> "LabelCode":
        return cls(np.array([BACKGROUND, INSIDE, SEAM], np.int32), ignore_label, are_objects=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"rounds_to": state.pop("smudged_from", ())} | state)

    @property
    def reported(self) -> np.ndarray:
        """The classes that the user sees."""
        return self.classes[:SEAM] if self.are_objects else self.classes

    @property
    def values(self) -> np.ndarray:
        """Those as the user wrote them: (L,), or (L, 3) for colours."""
        return self.decode(np.arange(len(self.reported)))

    def for_model(self, indices: np.ndarray) -> np.ndarray:
        return with_seams(indices) if self.are_objects else indices

    def index_of(self, label: Any) -> int:
        classes = self.values.tolist()
        wanted = np.asarray(label).tolist()
        if wanted not in classes:
            raise ValueError(f"label is {label!r}, which is not among the classes {classes}.")
        return classes.index(wanted)

    def read(self, name: str, mask: Mask) -> np.ndarray:
        """As :meth:`encode`, after undoing what saving did to the mask."""
        if self.are_objects:
            return read_objects(name, mask, self.ignore_label)
        values = self._of_palette(name, mask) if mask.palette else mask.values
        if self.reads_1_as_white and mask.has_black_paint and not self.blank_is_unknown:
            values = np.where(mask.is_blank, 0, 1)  # type: ignore[arg-type]
        if self.reads_1_as_white and values.max() == 1:
            values = np.where(values == 1, self.classes[-1], values)
        is_colour = mask.is_colour
        if self.is_colour and not (is_colour or mask.palette):
            values = greys_as_colours(values)
        elif is_colour and self.palette:
            values = self._numbers_of(name, values)
            is_colour = False
        values = self._rounded(name, values, is_colour, mask.is_lossy)
        if mask.is_blank is not None and (self.blank_is_unknown or 0 not in self.classes):
            values = np.where(mask.is_blank, np.int64(self.ignore_label), values)
        return self._encode_numbers(name, values)

    def encode(self, name: str, labels: np.ndarray) -> np.ndarray:
        """Places in ``classes`` as int16, and −1 for ``ignore_label``."""
        if self.are_objects:
            numbers = labels.astype(np.int64)
            return np.where(
                labels == self.ignore_label,
                -1,
                numbers - (self.ignore_label > 0) * (numbers > self.ignore_label),
            )
        if not self.is_colour:
            return self._encode_numbers(name, labels)
        if labels.shape[-1:] != (3,):
            raise ValueError(f"{name} has shape {labels.shape}. Pass colours, as (…, 3).")
        return self._encode_numbers(name, pack_colours(name, labels))

    def decode(self, indices: np.ndarray) -> np.ndarray:
        if self.are_objects:  # no object may get the number that means unknown
            numbers = indices + (indices >= self.ignore_label) if self.ignore_label > 0 else indices
            return np.where(indices < 0, self.ignore_label, numbers).astype(np.int32)
        values = self.classes
        if (indices < 0).any():
            unknown = np.array(self.ignore_label, np.min_scalar_type(self.ignore_label))
            values = np.append(values, unknown)
        return (unpack_colours(values) if self.is_colour else values)[indices]

    def _of_palette(self, name: str, mask: Mask) -> np.ndarray:
        if self.is_colour:
            return mask.colours
        if self.palette:
            return self._numbers_of(name, mask.colours)
        greys, tints = np.divmod(list(mask.palette.values()), GREY_TO_COLOUR)
        shows_classes = not tints.any() and np.isin(greys, [*self.classes, self.ignore_label]).all()
        if shows_classes:
            return mask.colours // GREY_TO_COLOUR
        black = [number for number, colour in mask.palette.items() if colour == 0]
        if mask.has_adaptive_palette and any(black):
            raise ValueError(
                f"{name} has a palette that gives black the number {black[0]}, so its numbers may "
                "have been made up in saving. Save it as grey, or all the masks as RGB."
            )
        return mask.values

    def _numbers_of(self, name: str, colours: np.ndarray) -> np.ndarray:
        numbers = {colour: number for number, colour in self.palette}
        if len(others := colours[~np.isin(colours, list(numbers)) & (colours >= 0)]):
            raise ValueError(
                f"{name} shows the colour {unpack_colours(others[0]).tolist()}, which no training "
                "mask did. Use their palette, or pass the numbers as an array."
            )
        return translated(colours, numbers | {value: value for value in colours[colours < 0][:1]})

    def _rounded(
        self, name: str, values: np.ndarray, is_colour: bool, is_lossy: bool
    ) -> np.ndarray:
        """A mask of greys is in colour if compression has tinted it."""
        is_tinted = is_colour and not self.is_colour
        targets = np.array(self.rounds_to, np.int64)
        can_round = len(targets) > 1 and can_round_to(targets, self.is_colour)
        if is_lossy and not can_round:
            raise ValueError(
                f"{name} was compressed with loss, as JPEG is, which changes its labels. "
                f"{SAVING_REMEDY}. Only classes that are far apart, such as 0 and 255, can be "
                "restored, by a model that was fitted with classes= or --classes."
            )
        if is_tinted:
            rgb = unpack_colours(values)
            if not can_round or np.ptp(rgb, axis=-1).max() > np.diff(targets).min() / 4:
                raise ValueError(
                    f"{name} is in colours, but the classes are the numbers "
                    f"{self.classes.tolist()}. Pass those."
                )
            values = rgb.mean(-1).round().astype(np.int64)
        return rounded(values, targets, self.is_colour, self.ignore_label) if can_round else values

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
