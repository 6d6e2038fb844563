"""Estimate the errors that images share, and how little the held-out images say of them.

The bias is the offset of the logits at which the expected areas sum to the true ones. Its variance
is the jackknife's over the units, with Student's tails.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.data.keys import key_of
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.shared import SHIFTS, SharedErrors, Shift
from pyro_disco.images.measures.scores import ImageScores

_MOST_ROUNDS = 12  # of Newton's method
_CLOSE_ENOUGH = 2e-3
_LONGEST_STEP = 2.0
_OUTLYING = 2.0  # times the next greatest influence
_RIDGE = 0.5  # pixels


class LogitBias(NamedTuple):
    shift: Shift
    degrees_of_freedom: float
    of_cases: np.ndarray  # (case, L): the centre, and what is known of each case's group


def fit_logit_bias(cases: Sequence[HeldOut], units: Units) -> LogitBias:
    num_labels = cases[0].probabilities.shape[-1]
    known = [(chances, truth, (truth >= 0) & chances.any(-1)) for chances, truth, _ in cases]
    pixels = [HeldOut(chances[is_kept], truth[is_kept]) for chances, truth, is_kept in known]
    true = np.array([np.bincount(case.truth, minlength=num_labels) for case in pixels])
    centre = np.zeros(num_labels)
    expected, slopes = _moments(pixels, centre)
    # A class that no image shows may only be rare, so it keeps its area.
    wanted = np.where(true.any(0), true.sum(0), expected.sum(0))
    wanted *= true.sum() / wanted.sum()
    for _ in range(_MOST_ROUNDS):
        step = _offsets(slopes.sum(0), wanted - expected.sum(0))
        if abs(step).max() < _CLOSE_ENOUGH:
            break
        centre += step
        expected, slopes = _moments(pixels, centre)

    residuals, slopes = units.sums(true - expected), units.sums(slopes)
    influences = _offsets(slopes.sum(0) - slopes, residuals)
    share = _share_of_groups(true - expected, units)
    weights = np.trace(slopes, axis1=1, axis2=2) + _RIDGE
    # Units that hold little doubt say little. This is Satterthwaite's number.
    freedom = max(weights.sum() ** 2 / (weights**2).sum() - 1, 1)
    of_cases = centre + share * _offsets(slopes, residuals)[units.places]
    return LogitBias(_shift(centre, influences, share), float(freedom), of_cases)


def shared_errors(
    scores: Sequence[ImageScores], units: Units, logits: LogitBias | None
) -> SharedErrors:
    """:param scores: of the draws, whose totals get a ratio for any bias that is left."""
    areas = np.array([(score.mean_areas, score.true_areas) for score in scores])
    counts = np.array([score.counts for score in scores])
    return SharedErrors(
        seed=key_of(areas),  # two fits must not err alike because they had one seed
        degrees_of_freedom=logits.degrees_of_freedom if logits else len(set(units.of_cases)) - 1,
        has_groups=units.are_groups,
        logits=logits and logits.shift,
        areas=None if logits else _log_ratio(areas, units),
        counts=_log_ratio(counts, units),
    )


def no_surer_than(earlier: SharedErrors, errors: SharedErrors, ratio: float) -> SharedErrors:
    """A few images often miss the rare kind that errs most, which the many of a fit have shown.

    :param ratio: of the numbers of images behind the earlier errors and behind these.
    """

    def raised(shift: Shift | None, usual: Shift | None) -> Shift | None:
        if shift is None or usual is None:
            return shift
        of_groups = usual.of_group @ usual.of_group / (earlier.degrees_of_freedom + 1)
        least = ratio * (usual.of_fit @ usual.of_fit - of_groups)
        own = shift.of_fit @ shift.of_fit
        lacking = _root(least - own)
        return shift._replace(of_fit=_root(own + lacking @ lacking))

    shifts: dict[str, Any] = {
        name: raised(getattr(errors, name), getattr(earlier, name)) for name in SHIFTS
    }
    return replace(errors, **shifts)


def _moments(pixels: Sequence[HeldOut], offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The expected areas (case, L), and their slopes in the offsets (case, L, L)."""
    areas, slopes = [], []
    for case in pixels:
        chances = case.shifted(offsets).probabilities.astype(float)
        products = chances.T @ chances
        areas.append(products.sum(0))
        slopes.append(np.diag(areas[-1]) - products)
    return np.array(areas), np.array(slopes)


def _offsets(slopes: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """(…, L) that would remove the residuals, as far as a straight line can be trusted."""
    ridge = _RIDGE * np.eye(residuals.shape[-1])
    offsets = np.linalg.solve(slopes + ridge, residuals[..., None])[..., 0]
    return (offsets - np.median(offsets, -1, keepdims=True)).clip(-_LONGEST_STEP, _LONGEST_STEP)


def _log_ratio(pairs: np.ndarray, units: Units) -> Shift:
    """From (case, drawn and true, L)."""
    by_unit = units.sums(pairs)
    totals = by_unit.sum(0) + 1
    centre = np.log(totals[1] / totals[0])
    without_one = np.log((totals - by_unit)[:, 1] / (totals - by_unit)[:, 0])
    share = _share_of_groups(pairs[:, 1] - np.exp(centre) * pairs[:, 0], units)
    influences = centre - without_one
    # One image on which the model failed widens the total, and does not shift it.
    reach = _OUTLYING * np.sort(abs(influences), 0)[-2]
    return _shift(centre - (influences - influences.clip(-reach, reach)).sum(0), influences, share)


def _shift(centre: np.ndarray, influences: np.ndarray, share_of_groups: float) -> Shift:
    """:param influences: (unit, L): how far the estimate moves without each."""
    count = len(influences)
    root = _root(influences.T @ influences * (count - 1) / count)
    return Shift(centre, root, np.sqrt(share_of_groups * count) * root)


def _root(covariance: np.ndarray) -> np.ndarray:
    """Symmetric, and without any direction of negative variance."""
    variances, axes = np.linalg.eigh(covariance)
    return (axes * np.sqrt(variances.clip(0))) @ axes.T


def _share_of_groups(residuals: np.ndarray, units: Units) -> float:
    """Of the variance between the groups' sums, what their own images do not explain.

    Few groups can agree by chance, so they get the benefit of the doubt.
    """
    if not units.are_groups:
        return 0.0
    sizes = np.bincount(units.places)
    sums = units.sums(residuals)
    within = units.sums(residuals**2) - sums**2 / sizes[:, None]
    explained = np.where(sizes > 1, within.sum(1) * sizes / (sizes - 1).clip(1), (sums**2).sum(1))
    upper = (sums**2).sum() * (1 + 2 * np.sqrt(2 / (len(sizes) - 1)))
    return float(np.clip(1 - explained.sum() / (upper + 1e-9), 0, 1))
