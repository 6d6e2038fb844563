"""The quantities that can be measured on a label image."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.measurement import draws_outside
from pyro_disco.images.measures.tallies import tallies_of
from pyro_disco.runtime.checks import as_array, check_count, check_positive

Quantity: TypeAlias = Literal["area", "count"] | Callable[[np.ndarray], ArrayLike]

_USUAL_DRAWS = 199
_DRAWS_IN_A_TAIL = 5


def enough_draws(num_samples: int | None, level: float) -> int:
    if check_positive("level", level) >= 1:
        raise ValueError(f"level is a share below 1, such as 0.9, not {level}.")
    tail = (1 - level) / 2
    if num_samples is None:
        return max(_USUAL_DRAWS, round(_DRAWS_IN_A_TAIL / tail) - 1)
    if not draws_outside(check_count("num_samples", num_samples), level):
        raise ValueError(
            f"{num_samples} draws are too few for a level of {level}. Pass num_samples of at least "
            f"{math.ceil(1 / tail - 1 - 1e-9)}."
        )
    return num_samples


def measurer(
    quantity: Quantity, label: ArrayLike | None, code: LabelCode
) -> tuple[Callable[[Iterable[np.ndarray]], np.ndarray], int | slice]:
    """From one image's draws of label indices to the quantity (draw, …); and its classes."""
    chosen = slice(None) if label is None or callable(quantity) else code.index_of(label)
    if callable(quantity):
        if label is not None:
            raise ValueError('label picks a class for "area" or "count". Leave it out here.')
        return lambda draws: np.stack([_apply(quantity, code.decode(d)) for d in draws]), chosen
    if quantity not in ("area", "count"):
        raise ValueError(
            f'quantity must be "area", "count" or a function of a label image, not {quantity!r}.'
        )
    count = len(code.classes)

    def of_draws(draws: Iterable[np.ndarray]) -> np.ndarray:
        if quantity == "count":
            return tallies_of(draws, None, count).pieces[:, chosen]
        areas = [[np.count_nonzero(draw == index) for index in range(count)] for draw in draws]
        return np.array(areas)[:, chosen]

    return of_draws, chosen


def _apply(function: Callable[[np.ndarray], ArrayLike], labels: np.ndarray) -> np.ndarray:
    value = as_array("quantity's result", function(labels))
    if np.isnan(value).any():
        raise ValueError(
            "quantity gave NaN on a draw, so it has no interval. Return a number for every label "
            "image, also one that lacks a class."
        )
    return value
