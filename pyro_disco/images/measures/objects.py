"""Single objects: the chance that each exists, and its area, from the draws that show it too."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from pyro_disco.images.compiled.objects import matching_areas
from pyro_disco.images.measures.report import LEVEL

_RAREST = 1 / 80  # a share of the draws that the few of a calibration can tell from none
_USUAL_WEIGHTS = (0.0, 1.0, 0.0)
_PULL = 2.0  # the precision of a weight's prior
_STRETCHES = np.geomspace(0.5, 8, 97)


class Sightings(NamedTuple):
    """Of the objects of a label image in some others."""

    numbers: np.ndarray  # (object,)
    areas: np.ndarray  # (object,)
    seen: np.ndarray  # (other image, object): the area of its match there, or 0

    @classmethod
    def of(cls, objects: np.ndarray, others: Iterable[np.ndarray]) -> Self:
        pixels = np.flatnonzero(objects > 0)
        pixels = pixels[np.argsort(objects.flat[pixels], kind="stable")]
        numbers, areas = np.unique(objects.flat[pixels], return_counts=True)
        firsts = np.append(0, areas.cumsum())
        seen = []
        for other in others:
            seen.append(np.empty(len(numbers), np.int64))
            matching_areas(pixels, firsts, other.astype(np.int32, copy=False).ravel(), seen[-1])
        return cls(numbers, areas, np.array(seen))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.hstack(column) for column in zip(*parts, strict=True)))


class ObjectDoubt(NamedTuple):
    """What held-out objects showed that the draws lack."""

    weights: tuple[float, ...] = _USUAL_WEIGHTS  # of the terms of the log odds of existing
    stretch: float = 1.0  # of an area's interval

    @classmethod
    def fit(cls, drawn: Sightings, true_areas: np.ndarray) -> Self:
        """:param true_areas: of each object's match in the truth, or 0."""
        exists = true_areas > 0
        if not exists.any():
            return cls()
        spread = _spread(drawn, LEVEL)
        for stretch in _STRETCHES:
            low, high = _ends(drawn.areas, spread, stretch)
            if ((low <= true_areas) & (true_areas <= high)).sum() >= LEVEL * (exists.sum() + 1):
                break
        return cls(fit_logistic(_terms(drawn), exists, _USUAL_WEIGHTS), float(stretch))

    def chances(self, drawn: Sightings) -> np.ndarray:
        return expit(_terms(drawn) @ self.weights)

    def intervals(self, drawn: Sightings, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Of each object's area, if it exists."""
        return _ends(drawn.areas, _spread(drawn, level), self.stretch)


def fit_logistic(
    terms: np.ndarray, outcomes: np.ndarray, usual: Sequence[float]
) -> tuple[float, ...]:
    """The weights of a logistic regression, which few outcomes leave near the usual ones."""
    signed = terms * np.where(outcomes, 1, -1)[:, None]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins, pull = signed @ weights, _PULL * (weights - usual)
        loss = pull @ (weights - usual) / 2 - log_expit(margins).sum()
        return loss, pull - expit(-margins) @ signed

    return tuple(minimize(loss_and_gradient, usual, jac=True).x.tolist())


def count_objects(numbers: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(numbers[numbers > 0])))


def _terms(drawn: Sightings) -> np.ndarray:
    """(object, term)"""
    shares = (drawn.seen > 0).mean(0).clip(_RAREST, 1 - _RAREST)
    return np.column_stack([np.ones(len(shares)), logit(shares), drawn.areas**-0.5])


def _spread(drawn: Sightings, level: float) -> np.ndarray:
    """(3, object): the low end, the median and the high end of the areas of its matches."""
    counts = (drawn.seen > 0).sum(0)
    # Beyond the matches lie the areas that any match must have, from half its own to twice that.
    ordered = np.sort(np.vstack([drawn.seen, drawn.areas / 2, 2 * drawn.areas]), 0)
    shares = np.array([1 - level, 1, 1 + level])[:, None] / 2
    parts, places = np.modf(len(drawn.seen) - counts + shares * (counts + 1))
    below, above = (np.take_along_axis(ordered, places.astype(int) + n, 0) for n in (0, 1))
    return below + parts * (above - below)


def _ends(areas: np.ndarray, spread: np.ndarray, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    low, middle, high = spread
    low = (middle - stretch * (middle - low + 0.5)).clip(areas / 2, areas)
    high = (middle + stretch * (high - middle + 0.5)).clip(areas, 2 * areas)
    return low.round().clip(1), high.round()
