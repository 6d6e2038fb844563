"""The quantities that can be measured on a label image."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.measurement import draws_outside
from pyro_disco.images.measures.tallies import tallies_of
from pyro_disco.runtime.checks import as_array, check_count, check_positive

Quantity: TypeAlias = Literal["area", "size", "count"] | Callable[..., ArrayLike]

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
) -> tuple[Callable[[Iterable[np.ndarray], np.ndarray], np.ndarray], int | slice]:
    """From an image's draws of indices, and its pixels, to the quantity (draw, …); and its classes.

    A size is still in pixels.
    """
    chosen = slice(None) if label is None or callable(quantity) else code.index_of(label)
    if callable(quantity):
        if label is not None:
            raise ValueError('label picks a class for "area" or "count". Leave it out here.')
        return partial(_of_function, quantity, code), chosen
    if quantity not in ("area", "size", "count"):
        raise ValueError(
            'quantity must be "area", "size", "count" or a function of a label image, not '
            f"{quantity!r}."
        )

    def of_draws(draws: Iterable[np.ndarray], pixels: np.ndarray) -> np.ndarray:
        tallies = tallies_of(draws, None, len(code.reported), are_objects=code.are_objects)
        return (tallies.pieces if quantity == "count" else tallies.areas_in(1)[:, 0])[:, chosen]

    return of_draws, chosen


def _of_function(
    function: Callable[..., ArrayLike],
    code: LabelCode,
    draws: Iterable[np.ndarray],
    pixels: np.ndarray,
) -> np.ndarray:
    image = pixels[..., 0] if pixels.shape[-1] == 1 else pixels.view()
    image.flags.writeable = False  # all the draws share it
    more = [image] * _takes_image(function)
    return np.stack([_checked(function(code.decode(draw), *more)) for draw in draws])


def _takes_image(function: Callable[..., ArrayLike]) -> bool:
    """Whether it cannot do without a second argument. An axis or a threshold has a default."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may have none
        return False
    try:
        signature.bind(None)
    except TypeError:
        return True
    return False


def _checked(result: ArrayLike) -> np.ndarray:
    value = as_array("quantity's result", result)
    if np.isnan(value).any():
        raise ValueError(
            "quantity gave NaN on a draw, so it has no interval. Return a number for every label "
            "image, also one that lacks a class."
        )
    return value
