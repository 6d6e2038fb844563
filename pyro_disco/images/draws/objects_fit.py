"""Fit how objects are parted: each contact's chance of a cut, and then the draws' counts."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse
from scipy.optimize import brentq

from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.held_out import HeldOut
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.draws.objects import ObjectSampler, Parting
from pyro_disco.images.measures.objects import Sightings, count_objects, fit_logistic
from pyro_disco.images.measures.report import LEVEL
from pyro_disco.images.measures.scores import covered
from pyro_disco.runtime.threads import thread_map

# Shares of the median object. A tie goes to the first, since draws have more specks than labels.
_LEAST_AREAS = (0.2, 0.1, 0.05, 0.02, 0.0)
_SHARES_OF_IMAGE = (0.0, 0.1, 0.25, 0.45, 0.7)
_FARTHEST_OFFSET = 2.0  # more would make up for missed objects by cutting others
_NUM_DRAWS = 19
_FARTHEST_ERROR = 2  # times the root of a count, so that one failed image does not shift all
_MARGIN = 0.5  # of coverage, for one image


def fit_parting(
    cases: Sequence[HeldOut], fragments: Sequence[Fragments], noise: SmoothNoise, seed: int
) -> Parting:
    """:param noise: of the foreground."""
    terms, are_cut = map(np.concatenate, zip(*map(_true_cuts, cases, fragments), strict=True))
    parting = Parting(fit_logistic(terms, are_cut, Parting().weights))
    parting = _without_specks(cases, fragments, parting)
    counts = _Counts(cases, fragments, noise, parting, seed)
    parting = _unbiased(counts, parting)
    for share in _SHARES_OF_IMAGE:
        parting = parting._replace(of_image=share)
        if counts.coverage(parting) >= LEVEL + _MARGIN / max(len(cases), 10):
            break
    return parting


class _Counts:
    """Of the draws, from the same white noise for every parting."""

    def __init__(
        self,
        cases: Sequence[HeldOut],
        fragments: Sequence[Fragments],
        noise: SmoothNoise,
        parting: Parting,
        seed: int,
    ) -> None:
        self._fragments = fragments
        self._are_counted = [case.truth >= 0 for case in cases]
        self._true = np.array([count_objects(case.counted) for case in cases])
        self._draws = []
        for number, (case, own) in enumerate(zip(cases, fragments, strict=True)):
            rng = np.random.default_rng([seed, number])
            sample = ObjectSampler(case.probabilities, own, parting).of_foreground
            white = noise.white(case.truth.shape, rng)
            by_draw = rng.standard_normal((_NUM_DRAWS, 1 + len(own.terms)))
            self._draws.append([(sample(noise, np.zeros(2), white) > 0, row) for row in by_draw])

    def excess(self, parting: Parting) -> float:
        reach = _FARTHEST_ERROR * np.sqrt(self._true + 1)
        return float((self._drawn(parting).mean(0) - self._true).clip(-reach, reach).sum())

    def coverage(self, parting: Parting) -> float:
        return float(covered(self._drawn(parting), self._true).mean())

    def _drawn(self, parting: Parting) -> np.ndarray:
        """(draw, case)"""

        def of_case(number: int) -> list[int]:
            own, is_counted = self._fragments[number], self._are_counted[number]
            return [
                count_objects(is_counted * parting.drawn_objects(foreground, own, 0, normals))
                for foreground, normals in self._draws[number]
            ]

        return np.transpose(thread_map(of_case, range(len(self._true))))


def _true_cuts(case: HeldOut, fragments: Fragments) -> tuple[np.ndarray, np.ndarray]:
    """The terms of the contacts between parts of true objects, and whether those differ."""
    truth = case.counted
    pairs = fragments.numbers[truth > 0], truth[truth > 0]
    shape = fragments.total + 1, max(truth.max(), 0) + 1
    overlaps = sparse.csr_array((np.ones(len(pairs[0])), pairs), shape)
    first, second = np.ravel(overlaps.argmax(1))[fragments.contacts]
    is_known = (first > 0) & (second > 0)
    return fragments.terms[is_known], (first != second)[is_known]


def _without_specks(
    cases: Sequence[HeldOut], fragments: Sequence[Fragments], parting: Parting
) -> Parting:
    """With the least area at which the best labels have the highest F1."""
    truths = [case.counted for case in cases]
    true_areas = np.hstack([np.unique(one[one > 0], return_counts=True)[1] for one in truths])
    if not len(true_areas):
        return parting
    found = Sightings.joined(
        [
            Sightings.of(parting.best_objects(case.probabilities, own) * (truth >= 0), [truth])
            for case, own, truth in zip(cases, fragments, truths, strict=True)
        ]
    )

    def f1(least_area: int) -> float:
        matches = found.seen[0, found.areas >= least_area]
        return 2 * np.count_nonzero(matches) / (len(matches) + len(true_areas))

    areas = [round(share * np.median(true_areas)) for share in _LEAST_AREAS]
    return parting._replace(least_area=max(areas, key=f1))


def _unbiased(counts: _Counts, parting: Parting) -> Parting:
    @cache
    def excess(offset: float) -> float:
        return counts.excess(parting._replace(offset=offset))

    end = -np.sign(excess(0.0)) * _FARTHEST_OFFSET
    if excess(0.0) * excess(end) < 0:
        return parting._replace(offset=brentq(excess, 0.0, end, xtol=0.05))
    return parting._replace(offset=min(0.0, float(end), key=lambda offset: abs(excess(offset))))
