"""A quantity's draws and its interval, for single images and for sums of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.data.keys import read_names
from pyro_disco.runtime.checks import warn

NO_TOTALS = (
    "This model does not know its own bias, which a total would add up: it was fitted by an "
    "earlier release, to strokes, or with too few whole images held out. Label about five other "
    "images, and measure with the model that adapt() or pyro-disco adapt gives."
)
_MOST_ROWS_SHOWN = 20


class Measured(NamedTuple):
    """One image's part of a measurement."""

    draws: np.ndarray  # (draw, *the quantity's shape)
    mean: np.ndarray
    unlikeness: float
    is_withheld: bool
    factors: np.ndarray | None  # by which the draws enter a total; None if they cannot


@dataclass(frozen=True, repr=False)
class Measurement:
    """What ``measure`` gives: the ``draws``, their ``mean``, and ``low`` to ``high`` at ``level``.

    For several images, each array has a first axis of images. An area or a count has a last axis of
    classes, unless one class was asked for. ``unlikeness`` is under about 1 for an image like those
    of training, and NaN if the model cannot tell. An image that is too unlike has only a ``mean``,
    and NaN in the rest. The ``mean`` leaves out any draws in which an error that the images share
    is huge. A size has a ``unit``, such as ``"mm³"``, if its spacing had one. One measurement minus
    another gives their difference.
    """

    draws: np.ndarray  # (draw, *the quantity's shape)
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    level: float
    unlikeness: np.ndarray | float = math.nan
    names: list[Any] | None = None  # of the rows of a total
    _factors: np.ndarray | None = None  # None if there can be no total
    unit: str = ""

    @classmethod
    def of(
        cls, draws: np.ndarray, axis: int, level: float, mean: Any = None, **rest: Any
    ) -> "Measurement":
        """The ends are draws, chosen so that one more draw lies between them with that chance."""
        ordered = np.sort(draws, axis)
        outside = draws_outside(draws.shape[axis], level)
        low = ordered.take(outside - 1, axis)
        high = ordered.take(-outside, axis)
        return cls(draws, draws.mean(axis) if mean is None else mean, low, high, level, **rest)

    def total(self, by: Any = None) -> "Measurement":
        """The sum over the images, with the errors that they share.

        :param by: a name for each image, such as its well. The result then has a row for each of
            its ``names``, which are sorted.
        """
        return self._over_rows(np.sum, by)

    def average(self, by: Any = None) -> "Measurement":
        """The mean over the images, with the errors that they share.

        :param by: a name for each image, as for :meth:`total`.
        """
        return self._over_rows(np.mean, by)

    def __sub__(self, other: object) -> "Measurement":
        if not isinstance(other, Measurement):
            return NotImplemented
        if (self.draws.shape, self.level) != (other.draws.shape, other.level):
            raise ValueError(
                f"These measurements have draws of shapes {self.draws.shape} and "
                f"{other.draws.shape}, at the levels {self.level} and {other.level}. Measure both "
                "alike, and subtract their totals or averages."
            )
        if self.names != other.names:
            raise ValueError(
                "These measurements have rows of different names. Subtract their averages."
            )
        if self.unit != other.unit:
            raise ValueError(
                f"These measurements have the units {self.unit!r} and {other.unit!r}. Give their "
                "images' spacings in one."
            )
        draws, mean = map(np.subtract, summands(self), summands(other))
        unlikeness = np.fmax(self.unlikeness, other.unlikeness)
        rest = {"unlikeness": unlikeness, "names": self.names, "_factors": np.ones(())}
        return Measurement.of(draws, np.ndim(unlikeness), self.level, mean, unit=self.unit, **rest)

    def __repr__(self) -> str:
        mean, low, high = np.atleast_1d(self.mean, self.low, self.high)
        lines = [f"mean ({100 * self.level:g}% interval)" + (self.unit and f" in {self.unit}")]
        for row in range(min(len(mean), _MOST_ROWS_SHOWN)):
            cells = zip(*(np.ravel(values[row]) for values in (mean, low, high)), strict=True)
            name = [] if self.names is None else [f"{self.names[row]}:"]
            lines.append("  ".join(name + [_cell(*cell) for cell in cells]))
        if len(mean) > _MOST_ROWS_SHOWN:
            lines.append(f"… and {len(mean) - _MOST_ROWS_SHOWN:,} more")
        return "\n".join(lines)

    def _over_rows(self, reduce: Any, by: Any) -> "Measurement":
        draws, mean = summands(self)
        unlikeness = np.atleast_1d(self.unlikeness)
        if not np.ndim(self.unlikeness):
            draws, mean = draws[None], mean[None]
        if not len(draws):
            raise ValueError("This measurement has no images. Measure some.")
        if withheld := np.isnan(draws).reshape(len(draws), -1).any(1).sum():
            warn(
                f"{withheld} of the {len(draws)} rows have no interval, so what includes them has "
                "none. If they are too unlike the training images, label five, and call adapt()."
            )
        if by is None:
            rest = {"unlikeness": float(np.fmax.reduce(unlikeness)), "_factors": np.ones(())}
            return Measurement.of(
                reduce(draws, 0), 0, self.level, reduce(mean, 0), unit=self.unit, **rest
            )
        rows = rows_by_name(read_names("by", by, len(draws)))
        return Measurement.of(
            np.stack([reduce(draws[places], 0) for places in rows.values()]),
            1,
            self.level,
            np.stack([reduce(mean[places], 0) for places in rows.values()]),
            unlikeness=np.array([np.fmax.reduce(unlikeness[places]) for places in rows.values()]),
            names=list(rows),
            unit=self.unit,
            _factors=np.ones(()),
        )


def summands(measurement: Measurement) -> tuple[np.ndarray, np.ndarray]:
    """Its draws and its mean, as they enter a sum."""
    if (factors := measurement._factors) is None:
        raise ValueError(NO_TOTALS)
    # Their tails can be too heavy to have a mean.
    usual = np.median(factors, np.ndim(measurement.unlikeness)) if factors.ndim else factors
    return measurement.draws * factors, np.asarray(measurement.mean * usual)


def measurement_of(
    images: Sequence[Measured], level: float, is_single: bool, unit: str = ""
) -> Measurement:
    draws = np.stack([image.draws for image in images])
    mean = np.stack([image.mean for image in images])
    if any(is_withheld := [image.is_withheld for image in images]):
        draws = draws.astype(float)
        draws[is_withheld] = np.nan
    known = [image.factors for image in images if image.factors is not None]
    factors = np.stack([np.broadcast_to(one, draws.shape[1:]) for one in known]) if known else None
    unlikeness = np.array([image.unlikeness for image in images])
    part = 0 if is_single else slice(None)
    rest = {"unlikeness": unlikeness[part], "_factors": None if factors is None else factors[part]}
    return Measurement.of(draws[part], int(not is_single), level, mean[part], unit=unit, **rest)


def rows_by_name(names: Sequence[Any]) -> dict[Any, list[int]]:
    rows: dict[Any, list[int]] = {}
    for place, name in enumerate(names):
        rows.setdefault(name, []).append(place)
    try:
        return dict(sorted(rows.items()))
    except TypeError:
        raise TypeError("by mixes kinds of name. Make them all text, or all numbers.") from None


def draws_outside(count: int, level: float) -> int:
    """On each side, counting the end itself."""
    return math.floor((count + 1) * (1 - level) / 2 + 1e-9)


def _cell(mean: float, low: float, high: float) -> str:
    return f"{mean:.6g} " + ("(no interval)" if np.isnan(low) else f"({low:.6g} to {high:.6g})")
