"""Fit the mixture of the smooth noise, as a DISCO Net is fitted: by an energy score of its draws.

The score compares each held-out image's draws with its truth: in the area of every class at three
scales, in the length of the boundaries, and in the number of pieces.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from pyro_disco.images.compiled.draws import waiting_times
from pyro_disco.images.noise import BLURS, Race, SmoothNoise, blurs_of, white_noise
from pyro_disco.images.tallies import Tallies, tallies_of
from pyro_disco.runtime.threads import thread_map
from pyro_disco.scoring.score import energy_score

USUAL_NOISE = SmoothNoise((0.0, 0.02, 0.08, 0.15, 0.25, 0.15, 0.15, 0.2))
NUM_DRAWS = 6
_CUTS = (1, 4, 8)
_WEIGHTS = np.array([1.0, 1.0, 1.0, 0.5, 0.25])  # areas at each of _CUTS, edges, pieces
_MOST_SCORINGS = 45
_PULL = 0.05  # towards the usual noise, for one image
_POOL_PIXELS = 2**22
_LEAST_POOL = 48
_LARGEST_POOL = 512


class Case(NamedTuple):
    """An image that the marginals did not learn from."""

    probabilities: np.ndarray  # (*shape, L)
    truth: np.ndarray  # (*shape) label indices, and −1 wherever they are not to be predicted


Drawer = Callable[[int], Iterable[np.ndarray]]  # from a case's number to its draws


class DrawScore:
    """Lower is better. Each of its terms is 1 for the usual noise, before they are weighed."""

    def __init__(self, cases: Sequence[Case], seed: int) -> None:
        self._cases = cases
        self._seed = seed
        self._num_labels = cases[0].probabilities.shape[-1]
        self._races = [Race(case.probabilities) for case in cases]
        self._truths = [self._tally(case, [case.truth]) for case in cases]
        self._blurs = self._draw_blurs()
        self._units = self._terms(self._drawer_of(USUAL_NOISE)) + 1e-9

    def of_noise(self, noise: SmoothNoise) -> float:
        terms = self._terms(self._drawer_of(noise))
        return float(np.average(terms / self._units, weights=_WEIGHTS))

    def _draw_blurs(self) -> np.ndarray:
        """(blur, field, *the largest shape), each of variance 1."""
        shape = tuple(np.max([case.truth.shape for case in self._cases], 0).tolist())
        count = min(_POOL_PIXELS // math.prod(shape), _LARGEST_POOL)
        count = max(count, _LEAST_POOL, self._num_labels)
        white = white_noise(shape, count, np.random.default_rng(self._seed))
        blurs = np.empty((len(BLURS), count, *shape), np.float32)
        for place, field in enumerate(blurs_of(white, shape, np.ones(len(BLURS), np.float32))):
            blurs[place] = field
        return blurs

    def _drawer_of(self, noise: SmoothNoise) -> Drawer:
        """The cases share a pool of fields, from the same white noise for every mixture."""
        fields = np.tensordot(noise.scales, self._blurs, 1)
        size = len(fields)
        pool = waiting_times(fields.reshape(size, -1)).reshape(fields.shape)

        def draws_of(number: int) -> Iterable[np.ndarray]:
            race = self._races[number]
            rng = np.random.default_rng([self._seed, number])
            for _ in range(NUM_DRAWS):
                chosen = rng.choice(size, race.num_clocks, replace=False)
                yield race(pool[place, *map(slice, race.shape)].ravel() for place in chosen)

        return draws_of

    def _terms(self, drawer: Drawer) -> np.ndarray:
        numbers = range(len(self._cases))
        drawn = thread_map(lambda n: self._tally(self._cases[n], drawer(n)), numbers)
        by_term = zip(*map(_statistics, drawn), strict=True)
        true_by_term = zip(*map(_statistics, self._truths), strict=True)
        scores = [
            energy_score(np.hstack(samples), np.hstack(truths)[0], event_dim=0).sum()
            for samples, truths in zip(by_term, true_by_term, strict=True)
        ]
        return np.array(scores)

    def _tally(self, case: Case, images: Iterable[np.ndarray]) -> Tallies:
        return tallies_of(images, case.truth >= 0, self._num_labels, max(_CUTS))


def fit_noise(score: DrawScore, num_cases: int) -> SmoothNoise:
    """Draws are whole labels, which have no gradient. With so few weights, none is needed."""
    usual = np.sqrt(USUAL_NOISE.shares)

    def noise_of(amplitudes: np.ndarray) -> SmoothNoise:
        return SmoothNoise(tuple((amplitudes**2 / (amplitudes**2).sum()).tolist()))

    def objective(amplitudes: np.ndarray) -> float:
        noise = noise_of(amplitudes)
        distance = ((np.sqrt(noise.shares) - usual) ** 2).sum()
        return score.of_noise(noise) + _PULL * distance / num_cases

    options = {"maxiter": _MOST_SCORINGS, "rhobeg": 0.2}
    return noise_of(minimize(objective, usual, method="COBYLA", options=options).x)


def _statistics(tallies: Tallies) -> list[np.ndarray]:
    """Each is (image, statistic)."""
    count = len(tallies.edges)
    areas = [tallies.areas_in(cuts).reshape(count, -1) for cuts in _CUTS]
    return [own.astype(float) for own in (*areas, tallies.edges[:, None], tallies.pieces)]
