"""A quantity of a label image, with an interval from the draws."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.tallies import tallies_of
from pyro_disco.runtime.checks import as_array, check_count, check_positive

Quantity: TypeAlias = Literal["area", "count"] | Callable[[np.ndarray], ArrayLike]

_USUAL_DRAWS = 199
_DRAWS_IN_A_TAIL = 5
_MOST_ROWS_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Measurement:
    """What ``measure`` gives: the ``draws``, their ``mean``, and ``low`` to ``high`` at ``level``.

    For several images, each array has a first axis of images. An area or a count has a last axis of
    classes, unless one class was asked for.
    """

    draws: np.ndarray  # (draw, *the quantity's shape)
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    level: float

    @classmethod
    def of(cls, draws: np.ndarray, axis: int, level: float) -> "Measurement":
        """The ends are draws, chosen so that one more draw lies between them with that chance."""
        ordered = np.sort(draws, axis)
        outside = _draws_outside(draws.shape[axis], level)
        low = ordered.take(outside - 1, axis)
        high = ordered.take(-outside, axis)
        return cls(draws, draws.mean(axis), low, high, level)

    def __repr__(self) -> str:
        mean, low, high = np.atleast_1d(self.mean, self.low, self.high)
        lines = [f"mean ({100 * self.level:g}% interval)"]
        for row in range(min(len(mean), _MOST_ROWS_SHOWN)):
            cells = zip(*(np.ravel(figures[row]) for figures in (mean, low, high)), strict=True)
            lines.append("  ".join("{:.6g} ({:.6g} to {:.6g})".format(*cell) for cell in cells))
        if len(mean) > _MOST_ROWS_SHOWN:
            lines.append(f"… and {len(mean) - _MOST_ROWS_SHOWN:,} more")
        return "\n".join(lines)


def enough_draws(num_samples: int | None, level: float) -> int:
    if check_positive("level", level) >= 1:
        raise ValueError(f"level is a share below 1, such as 0.9, not {level}.")
    tail = (1 - level) / 2
    if num_samples is None:
        return max(_USUAL_DRAWS, round(_DRAWS_IN_A_TAIL / tail) - 1)
    if not _draws_outside(check_count("num_samples", num_samples), level):
        raise ValueError(
            f"{num_samples} draws are too few for a level of {level}. Pass num_samples of at least "
            f"{math.ceil(1 / tail - 1 - 1e-9)}."
        )
    return num_samples


def areas_and_counts(
    draws: Iterable[np.ndarray], has_class: np.ndarray, num_labels: int, level: float
) -> tuple[Measurement, Measurement]:
    """Of one image, from one pass over its draws."""
    tallies = tallies_of(draws, has_class, num_labels)
    areas, counts = tallies.areas_in(1)[:, 0], tallies.pieces
    return Measurement.of(areas, 0, level), Measurement.of(counts, 0, level)


def measurer(
    quantity: Quantity, label: ArrayLike | None, code: LabelCode
) -> Callable[[Iterable[np.ndarray]], np.ndarray]:
    """A function from one image's draws of label indices to the quantity, (draw, …)."""
    if callable(quantity):
        if label is not None:
            raise ValueError('label picks a class for "area" or "count". Leave it out here.')
        return lambda draws: np.stack([_apply(quantity, code.decode(draw)) for draw in draws])
    if quantity not in ("area", "count"):
        raise ValueError(
            f'quantity must be "area", "count" or a function of a label image, not {quantity!r}.'
        )
    classes = code.classes
    chosen = slice(None) if label is None else code.index_of(label)

    def of_draw(draw: np.ndarray) -> np.ndarray:
        if quantity == "area":
            return np.bincount(draw[draw >= 0], minlength=len(classes))
        return tallies_of([draw], draw >= 0, len(classes)).pieces[0]

    return lambda draws: np.stack([of_draw(draw)[chosen] for draw in draws])


def _apply(function: Callable[[np.ndarray], ArrayLike], labels: np.ndarray) -> np.ndarray:
    value = as_array("quantity's result", function(labels))
    if np.isnan(value).any():
        raise ValueError(
            "quantity gave NaN on a draw, so it has no interval. Return a number for every label "
            "image, also one that lacks a class."
        )
    return value


def _draws_outside(count: int, level: float) -> int:
    """On each side, counting the end itself."""
    return math.floor((count + 1) * (1 - level) / 2 + 1e-9)
