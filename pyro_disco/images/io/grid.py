"""The grid on which a model sees images, and the way there from an image's own grid, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import NamedTuple, Self

import numpy as np

from pyro_disco.images.io.image import Header
from pyro_disco.images.io.no_data import filled, lacks_data, with_holes
from pyro_disco.images.io.spacing import Spacing

_OPPOSITES = dict(zip("LRPAIS", "RLAPSI", strict=True))
_THICK = 2  # times the spacing within a slice
_NEGLIGIBLE = 0.02  # a change of scale
_FARTHEST_SCALE = 8


class Geometry(NamedTuple):
    """What is known of an image's own grid."""

    name: str
    spacing: Spacing | None
    directions: str
    within_slices: Spacing | None = None  # of a volume that declares no more

    @classmethod
    def of(cls, name: str, header: Header, told: Spacing | None) -> Self:
        if header.has_two_spacings and told is None:
            raise ValueError(
                f"{name} has one spacing in its affine and another in its pixdim. Mend its header, "
                "or say which holds with spacing= or --spacing."
            )
        declared = header.spacing or header.stored_spacing
        if declared and told and not told.is_close_to(declared):
            raise ValueError(
                f"{name} declares a spacing of {declared}, and not {told}. Leave out spacing= or "
                "--spacing for this file; or, if it is wrong, mend it or pass an array."
            )
        return cls(name, header.spacing or told, header.directions, declared)


class Turn(NamedTuple):
    order: tuple[int, ...]  # the old axis for each new one
    flips: tuple[int, ...] = ()  # of the old axes

    @classmethod
    def between(cls, directions: str, wanted: str, num_axes: int) -> Self:
        """Nothing turns unless both are known, and span the same plane or space."""
        order = [max(directions.find(one), directions.find(_OPPOSITES[one])) for one in wanted]
        if sorted(order) != list(range(num_axes)):
            return cls(tuple(range(num_axes)))
        return cls(tuple(order), tuple(axis for axis in order if directions[axis] not in wanted))

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.flip(array, self.flips), self.order, range(len(self.order)))

    def back(self, array: np.ndarray) -> np.ndarray:
        return np.flip(np.moveaxis(array, range(len(self.order)), self.order), self.flips)

    def of(self, by_axis: Sequence[float]) -> tuple:
        return tuple(by_axis[axis] for axis in self.order)


@dataclass(frozen=True)
class Regridding:
    """From an image's own grid to the model's, which covers the same extent."""

    turn: Turn
    old: tuple[int, ...]  # the shape, once turned
    new: tuple[int, ...]

    @property
    def changes_nothing(self) -> bool:
        return self.old == self.new and self.turn == (tuple(range(len(self.old))), ())

    def image(self, pixels: np.ndarray, interpolates: bool) -> np.ndarray:
        """(*shape, channel), in the same type."""
        turned = self.turn(pixels)
        if self.old == self.new:
            return turned
        whole = filled(turned)
        resized = _resized(whole, self.new, 3) if interpolates else whole[self._sources]
        if pixels.dtype.kind != "f" and interpolates:
            resized = resized.round()
        if not (is_hole := lacks_data(turned)).any():
            return resized.astype(pixels.dtype)
        # A pixel with data must find a label on its way back.
        is_new_hole = is_hole[self._sources]
        pairs = zip(self._targets, np.nonzero(~is_hole), strict=True)
        is_new_hole[tuple(places.ravel()[along] for places, along in pairs)] = False
        are_whole_numbers = not (whole % 1).any()
        return with_holes(resized.round() if are_whole_numbers else resized, is_new_hole)

    def labels(self, labels: np.ndarray) -> np.ndarray:
        return self.turn(labels) if self.old == self.new else self.turn(labels)[self._sources]

    def labels_back(self, labels: np.ndarray) -> np.ndarray:
        if self.old != self.new:
            for axis, places in enumerate(self._targets):
                labels = labels.take(places.ravel(), axis)
        return self.turn.back(labels)

    def probabilities_back(self, probabilities: np.ndarray) -> np.ndarray:
        if self.old != self.new:
            has_class = probabilities[self._targets].any(-1, keepdims=True)
            probabilities = _resized(probabilities, self.old, 1) * has_class
            probabilities /= np.maximum(probabilities.sum(-1, keepdims=True), 1e-30)
        return np.ascontiguousarray(self.turn.back(probabilities))

    @cached_property
    def _sources(self) -> tuple[np.ndarray, ...]:
        return _nearest(self.old, self.new)

    @cached_property
    def _targets(self) -> tuple[np.ndarray, ...]:
        return _nearest(self.new, self.old)


@dataclass(frozen=True)
class Grid:
    """The defaults are those of a model that knows nothing of it."""

    spacing: Spacing | None = None  # along the axes of the first training image
    directions: str = ""  # of those axes
    first_axis: int = 0  # which of them the model sees as its slices

    @classmethod
    def of(cls, images: Sequence[Geometry], num_axes: int, turns_slices_first: bool) -> Self:
        """The first image's directions, and the median spacing."""
        directions = next((image.directions for image in images if image.directions), "")
        unit = next((one.unit for _, one, *_ in images if one and one.unit), "")
        spacings = [
            Spacing(Turn.between(own, directions, num_axes).of(one.in_unit(unit).steps), unit)
            for _, one, own, _ in images
            if one
        ]
        if not spacings:
            return cls(None, directions)
        steps = tuple(map(median_low, zip(*(one.steps for one in spacings), strict=True)))
        usual = Spacing(steps, unit)
        lacking = [image.name for image in images if not image.spacing]
        if lacking and not all(one.is_close_to(usual) for one in spacings):
            raise ValueError(
                f"{lacking[0]} declares no spacing, and the other images declare several. Give it "
                "one in its file, or with spacing=."
            )
        return cls(usual, directions, (_thick_axis(usual) or 0) if turns_slices_first else 0)

    @property
    def aspect(self) -> tuple[float, float]:
        """A slice's and a row's spacing over a column's, as the model sees them. At least 1."""
        if self.spacing is None:
            return 1.0, 1.0
        steps = self._slices_first(self.spacing.steps)
        depth, height = (max(step / steps[-1], 1.0) for step in (0, *steps)[-3:-1])
        return depth, height

    @property
    def has_thick_slices(self) -> bool:
        depth, height = self.aspect
        return depth >= _THICK * height

    def regridding(self, image: Geometry, shape: tuple[int, ...]) -> Regridding:
        """An image without a spacing is taken to have the model's."""
        turn = Turn.between(image.directions, self.directions, len(shape))
        turn = turn._replace(order=self._slices_first(turn.order))
        old = turn.of(shape)
        if self.spacing is None:
            return Regridding(turn, old, old)
        self._check_comparable(image, self.spacing)
        if image.spacing is None:
            return Regridding(turn, old, old)
        steps = turn.of(image.spacing.in_unit(self.spacing.unit).steps)
        scales = np.divide(steps, self._slices_first(self.spacing.steps))
        if abs(np.log(scales).mean()) > math.log(_FARTHEST_SCALE):
            raise ValueError(
                f"{image.name} has a spacing of {image.spacing}, and the model one of "
                f"{self.spacing}. Check its numbers and its unit. If they are right, fit a model "
                "to such images alone."
            )
        scales[abs(scales - 1) < _NEGLIGIBLE] = 1
        return Regridding(turn, old, tuple((scales * old).round().clip(1).astype(int).tolist()))

    def _check_comparable(self, image: Geometry, usual: Spacing) -> None:
        if not image.spacing and image.within_slices and not usual.is_close_to(image.within_slices):
            raise ValueError(
                f"{image.name} declares pixels of {image.within_slices}, where the model has "
                f"{usual}, but no step between its slices. Give all three with spacing= or "
                "--spacing."
            )
        axes = {_thick_axis(one) for one in (usual, image.spacing or usual)} - {None}
        if len(axes) > 1 and not (image.directions and self.directions):
            raise ValueError(
                f"{image.name} has a spacing of {image.spacing}, and the model one of {usual}, so "
                "their slices lie along different axes. Pass an array with the model's axes."
            )

    def _slices_first(self, by_axis: tuple) -> tuple:
        axis = self.first_axis
        return by_axis[axis], *by_axis[:axis], *by_axis[axis + 1 :]


UNKNOWN_GRID = Grid()


def _thick_axis(spacing: Spacing) -> int | None:
    steps = spacing.steps
    is_thick = len(steps) == 3 and max(steps) >= _THICK * sorted(steps)[1]
    return int(np.argmax(steps)) if is_thick else None


def _nearest(old: Sequence[int], new: Sequence[int]) -> tuple[np.ndarray, ...]:
    pairs = zip(old, new, strict=True)
    return np.ix_(*((2 * np.arange(count) + 1) * size // (2 * count) for size, count in pairs))


def _resized(values: np.ndarray, shape: tuple[int, ...], order: int) -> np.ndarray:
    from skimage.transform import resize  # it takes a while, and most images need none of it

    wide = np.result_type(values.dtype, np.float32)
    planes = np.moveaxis(values, -1, 0)
    return np.stack([resize(plane.astype(wide), shape, order, "edge") for plane in planes], -1)
