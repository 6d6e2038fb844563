"""Fit the smooth noise to held-out predictions, as a DISCO Net is fitted: by an energy score.

The score compares each held-out image's draws with its truth: in the area of every class at three
scales, in the length of the boundaries, and in the number of pieces. A penalty keeps the
coverage of areas near its level.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from pyro_disco.images.draws.held_out import HeldOut
from pyro_disco.images.draws.noise import BLURS, GumbelMax, SmoothNoise
from pyro_disco.images.measures.report import LEVEL
from pyro_disco.images.measures.scores import ImageScores, covered_areas
from pyro_disco.images.measures.tallies import Tallies, tallies_of
from pyro_disco.runtime.threads import thread_map
from pyro_disco.scoring.score import energy_score

_FEWEST_DRAWS = 12
_MOST_DRAWS = 24
_DRAWN_ENTRIES = 1e7  # draws times pixels times classes
_CUTS = (1, 4, 8)
_WEIGHTS = np.array([1.0, 1.0, 1.0, 0.5, 0.25])  # areas at each of _CUTS, edges, pieces
_WEIGHT_OF_COVERAGE = 60.0
_MARGIN = 0.3
_CLOSE_ENOUGH = 0.02
_USUAL_POINT = np.array([4.0, 0.3, -1.7, -2.0])  # see _noise_at
# The usual mixture; more for the whole image; more for objects; and nearly one blur alone.
_KINDS = ((0, 0, 0), (0, 2, 0), (0, 4, 0), (0, 0, 4), (-1, -2.3, -2))
_STARTS = np.array([(centre, *rest) for centre in (-1.5, 0, 1.5) for rest in _KINDS])
_FIRST_STEPS = (-0.8, -0.7, -1.0, 1.5)
_PULL = 0.01  # towards the usual noise, for one image
_MOST_SCORINGS = 30
_FEWEST_INTERVALS = 40
_NEARLY_RIGHT = 0.15  # the logarithm of a ratio of widths
_GREATEST_WHOLE = 0.8


def _noise_at(point: np.ndarray, aspect: tuple[float, float] = (1, 1)) -> SmoothNoise:
    """A bell over the blurs, and shares for the image and objects. Free ones would overfit."""
    centre, log_width, log_odds_of_whole, log_odds_of_objects = point
    bell = softmax(-0.5 * ((np.arange(len(BLURS) - 1) - centre) / np.exp(log_width)) ** 2)
    whole = float(expit(log_odds_of_whole))
    return SmoothNoise(
        (*((1 - whole) * bell).tolist(), whole), float(expit(log_odds_of_objects)), aspect
    )


USUAL_NOISE = _noise_at(_USUAL_POINT)


class DrawScore:
    """Lower is better. Each of its terms is 1 for the usual noise, before they are weighed."""

    def __init__(self, cases: Sequence[HeldOut], seed: int, aspect: tuple[float, float]) -> None:
        self._cases = cases
        self._seed = seed
        self._num_labels = cases[0].probabilities.shape[-1]
        affordable = _DRAWN_ENTRIES / sum(case.probabilities.size for case in cases)
        self._num_draws = int(np.clip(affordable, _FEWEST_DRAWS, _MOST_DRAWS))
        self._samplers = [GumbelMax(case.probabilities) for case in cases]
        self._truths = [self._tally(case, [case.truth]) for case in cases]
        self._units = self._terms(self._tallies(_noise_at(_USUAL_POINT, aspect))) + 1e-9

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
        # A noise that is fitted to few images covers less on others.
        of_images = in_images.mean() - LEVEL - _MARGIN / max(len(in_images), 5)
        return float(np.hypot(max(abs(in_windows.mean() - LEVEL) - _CLOSE_ENOUGH, 0), of_images))

    def _tallies(self, noise: SmoothNoise) -> list[Tallies]:
        """From the same white noise for every mixture."""
        offsets = np.zeros(self._num_labels)

        def of_case(number: int) -> Tallies:
            rng = np.random.default_rng([self._seed, number])
            sample = self._samplers[number]
            white = noise.white(sample.shape, rng)
            draws = (sample(noise, offsets, white) for _ in range(self._num_draws))
            return self._tally(self._cases[number], draws)

        return thread_map(of_case, range(len(self._cases)))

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


def fit_noise(cases: Sequence[HeldOut], seed: int, aspect: tuple[float, float]) -> SmoothNoise:
    """Draws are whole labels, which have no gradient. With four numbers to fit, none is needed."""
    score = DrawScore(cases, seed, aspect)

    def objective(point: np.ndarray) -> float:
        distance = ((point - _USUAL_POINT) ** 2).sum()
        return score.of_noise(_noise_at(point, aspect)) + _PULL * distance / len(cases)

    # The score is rough, so a search from one place often stays near it.
    start = min(_USUAL_POINT + _STARTS, key=objective)
    simplex = start + np.vstack([np.zeros(4), np.diag(_FIRST_STEPS)])
    options = {"initial_simplex": simplex, "maxfev": _MOST_SCORINGS}
    return _noise_at(minimize(objective, start, method="Nelder-Mead", options=options).x, aspect)


def with_right_widths(noise: SmoothNoise, scores: Sequence[ImageScores]) -> SmoothNoise | None:
    """With the share for the whole image that suits more images than it was fitted to.

    None if their intervals are nearly right.
    """
    reaches = []
    for score in scores:
        low, middle, high = np.quantile(
            score.areas, [0.5 - LEVEL / 2, 0.5, 0.5 + LEVEL / 2], 0, method="weibull"
        )
        errors = score.true_areas - middle
        reaches += list(
            (abs(errors) / np.where(errors > 0, high - middle, middle - low).clip(1))[high > low]
        )
    if len(reaches) < _FEWEST_INTERVALS:
        return None
    factor = np.quantile(reaches, LEVEL + _MARGIN / max(len(scores), 5))
    *blurs, whole = noise.shares
    if abs(np.log(factor + 1e-9)) < _NEARLY_RIGHT or not sum(blurs):
        return None
    wanted = min(whole * factor**2, max(whole, _GREATEST_WHOLE))
    return replace(
        noise, shares=(*(np.divide(blurs, sum(blurs)) * (1 - wanted)).tolist(), float(wanted))
    )


def _statistics(tallies: Tallies) -> list[np.ndarray]:
    """Each is (image, statistic)."""
    count = len(tallies.edges)
    areas = [tallies.areas_in(cuts).reshape(count, -1) for cuts in _CUTS]
    return [
        statistic.astype(float) for statistic in (*areas, tallies.edges[:, None], tallies.pieces)
    ]
