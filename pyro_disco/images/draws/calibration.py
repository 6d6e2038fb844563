"""Fit the smooth noise to held-out predictions, as a DISCO Net is fitted: by an energy score.

The score compares each held-out image's draws with its truth: in the area of every class at three
scales, in the length of the boundaries, and in the number of pieces. A penalty keeps the
coverage of areas near its level.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from pyro_disco.images.compiled.draws import waiting_times
from pyro_disco.images.data.hold_out import TO_FIT_ON
from pyro_disco.images.draws.noise import BLURS, GumbelMax, SmoothNoise, blurs_of, white_noise
from pyro_disco.images.measures.report import (
    LEVEL,
    NUM_DRAWS,
    ImageScores,
    Report,
    covered_areas,
    report_on,
    score_image,
)
from pyro_disco.images.measures.tallies import Tallies, tallies_of
from pyro_disco.runtime.threads import thread_map
from pyro_disco.scoring.score import energy_score

_FEWEST_DRAWS = 12
_MOST_DRAWS = 24
_DRAWN_ENTRIES = 2e7  # draws times pixels times classes
_CUTS = (1, 4, 8)
_WEIGHTS = np.array([1.0, 1.0, 1.0, 0.5, 0.25])  # areas at each of _CUTS, edges, pieces
_WEIGHT_OF_COVERAGE = 30.0
_CLOSE_ENOUGH = 0.02
_USUAL_POINT = np.array([4.0, 0.3, -1.7])  # see _noise_at
_STARTS = np.array([(centre, 0, whole) for centre in (-1.5, 0, 1.5) for whole in (0, 2, 4)])
_FIRST_STEPS = (-0.8, -0.7, -1.0)
_PULL = 0.01  # towards the usual noise, for one image
_MOST_SCORINGS = 40
_POOL_PIXELS = 2**23
_LEAST_POOL = 48
_LARGEST_POOL = 512


def _noise_at(point: np.ndarray) -> SmoothNoise:
    """A bell over the finite blurs, and a share for the whole image. Free shares would overfit."""
    centre, log_width, log_odds_of_whole = point
    bell = softmax(-0.5 * ((np.arange(len(BLURS) - 1) - centre) / np.exp(log_width)) ** 2)
    whole = float(expit(log_odds_of_whole))
    return SmoothNoise((*((1 - whole) * bell).tolist(), whole))


USUAL_NOISE = _noise_at(_USUAL_POINT)


class HeldOut(NamedTuple):
    """An image that the marginals did not learn from."""

    probabilities: np.ndarray  # (*shape, L)
    truth: np.ndarray  # (*shape) label indices, and −1 wherever they are not to be predicted


class Calibration(NamedTuple):
    noise: SmoothNoise | None  # None for a model that has honest draws of its own
    report: Report


def calibrate(
    cases: Sequence[HeldOut],
    classes: np.ndarray,
    num_images: int,
    rng: np.random.Generator,
    note: str = "",
) -> Calibration:
    """:param num_images: of which the model learned from no part."""
    some = TO_FIT_ON.choose([case.probabilities.size for case in cases])
    noise = _fit_noise([cases[place] for place in some], int(rng.integers(2**62)))
    rngs = rng.spawn(len(cases))

    def score(number: int) -> ImageScores:
        probabilities, truth = cases[number]
        draws = noise.draws(probabilities, NUM_DRAWS, rngs[number])
        return score_image(probabilities, truth, draws)

    scores = thread_map(score, range(len(cases)))
    return Calibration(noise, report_on(scores, classes, num_images, note))


Drawer = Callable[[int], Iterable[np.ndarray]]  # from a case's number to its draws


class DrawScore:
    """Lower is better. Each of its terms is 1 for the usual noise, before they are weighed."""

    def __init__(self, cases: Sequence[HeldOut], seed: int) -> None:
        self._cases = cases
        self._seed = seed
        self._num_labels = cases[0].probabilities.shape[-1]
        affordable = _DRAWN_ENTRIES / sum(case.probabilities.size for case in cases)
        self._num_draws = int(np.clip(affordable, _FEWEST_DRAWS, _MOST_DRAWS))
        self._samplers = [GumbelMax(case.probabilities) for case in cases]
        self._truths = [self._tally(case, [case.truth]) for case in cases]
        self._blurs = self._draw_blurs()
        self._units = self._terms(self._tallies(USUAL_NOISE)) + 1e-9

    def of_noise(self, noise: SmoothNoise) -> float:
        drawn = self._tallies(noise)
        score = np.average(self._terms(drawn) / self._units, weights=_WEIGHTS)
        return float(score + _WEIGHT_OF_COVERAGE * self._miscoverage(drawn) ** 2)

    def _miscoverage(self, drawn: Sequence[Tallies]) -> float:
        """The score alone changes little between a coverage of 80% and one of 98%."""
        pairs = list(zip(drawn, self._truths, strict=True))
        in_windows = np.concatenate([covered_areas(*pair) for pair in pairs])
        in_images = np.concatenate([covered_areas(*pair, cuts=1) for pair in pairs])
        if not len(in_windows) or not len(in_images):
            return 0.0
        # Whole images are few, so only a shortfall counts: it is the worse fault.
        shortfall = LEVEL - in_images.mean()
        return max(abs(in_windows.mean() - LEVEL) - _CLOSE_ENOUGH, shortfall, 0.0)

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
            sampler = self._samplers[number]
            rng = np.random.default_rng([self._seed, number])
            for _ in range(self._num_draws):
                chosen = rng.choice(size, sampler.num_clocks, replace=False)
                yield sampler(pool[place, *map(slice, sampler.shape)].ravel() for place in chosen)

        return draws_of

    def _tallies(self, noise: SmoothNoise) -> list[Tallies]:
        drawer = self._drawer_of(noise)
        numbers = range(len(self._cases))
        return thread_map(lambda n: self._tally(self._cases[n], drawer(n)), numbers)

    def _terms(self, drawn: Sequence[Tallies]) -> np.ndarray:
        by_term = zip(*map(_statistics, drawn), strict=True)
        true_by_term = zip(*map(_statistics, self._truths), strict=True)
        scores = [
            energy_score(np.hstack(samples), np.hstack(truths)[0], event_dim=0).sum()
            for samples, truths in zip(by_term, true_by_term, strict=True)
        ]
        return np.array(scores)

    def _tally(self, case: HeldOut, images: Iterable[np.ndarray]) -> Tallies:
        return tallies_of(images, case.truth >= 0, self._num_labels, max(_CUTS))


def _fit_noise(cases: Sequence[HeldOut], seed: int) -> SmoothNoise:
    """Draws are whole labels, which have no gradient. With three numbers to fit, none is needed."""
    score = DrawScore(cases, seed)

    def objective(point: np.ndarray) -> float:
        distance = ((point - _USUAL_POINT) ** 2).sum()
        return score.of_noise(_noise_at(point)) + _PULL * distance / len(cases)

    # The score is rough, so a search from one place often stays near it.
    start = min(_USUAL_POINT + _STARTS, key=objective)
    simplex = start + np.vstack([np.zeros(3), np.diag(_FIRST_STEPS)])
    options = {"initial_simplex": simplex, "maxfev": _MOST_SCORINGS}
    return _noise_at(minimize(objective, start, method="Nelder-Mead", options=options).x)


def _statistics(tallies: Tallies) -> list[np.ndarray]:
    """Each is (image, statistic)."""
    count = len(tallies.edges)
    areas = [tallies.areas_in(cuts).reshape(count, -1) for cuts in _CUTS]
    return [
        statistic.astype(float) for statistic in (*areas, tallies.edges[:, None], tallies.pieces)
    ]
