"""From held-out predictions and their truths to all that a model needs for honest draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.hold_out import TO_FIT_MORE_ON, TO_FIT_ON
from pyro_disco.images.draws.bias import fit_logit_bias, shared_errors
from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.draws.noise_fit import fit_noise, with_right_widths
from pyro_disco.images.draws.objects import Parting, foreground_of
from pyro_disco.images.draws.objects_fit import fit_parting
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import SharedErrors
from pyro_disco.images.measures.objects import ObjectDoubt, Sightings
from pyro_disco.images.measures.report import LEVEL, Report
from pyro_disco.images.measures.scores import NUM_DRAWS, ImageScores, report_on, score_image
from pyro_disco.runtime.threads import thread_map

_LEAST_COVERAGE = 0.8
_BENEFIT_OF_DOUBT = 0.03  # since noise would break hard rules
_MOST_EXCESS = 1.25  # of the draws' boundaries and pieces over the truth's


class Calibration(NamedTuple):
    noise: SmoothNoise | None  # None for a model that has honest draws of its own
    report: Report
    errors: SharedErrors | None = None  # None if too little was held out
    parting: Parting | None = None


def calibrate(
    cases: Sequence[HeldOut],
    units: Units,
    classes: np.ndarray,
    rng: np.random.Generator,
    aspect: tuple[float, float] = (1, 1),
    note: str = "",
) -> Calibration:
    """The noise is for what the shared errors leave."""
    plain = [case.of_foreground() for case in cases]
    bias = fit_logit_bias(plain, units) if units.are_enough else None
    offsets = bias.of_cases if bias else np.zeros((len(cases), len(classes)))
    budget = TO_FIT_ON if cases[0].truth.ndim == 2 else TO_FIT_MORE_ON
    some = budget.choose([case.probabilities.size for case in plain])
    seed = int(rng.integers(2**62))
    noise = fit_noise([plain[n].shifted(offsets[n]) for n in some], seed, aspect)
    tried = _with_classes if cases[0].objects is None else _with_objects

    def checked(noise: SmoothNoise) -> tuple[Drawing, list[ImageScores], Report]:
        drawing, scores = tried(cases, offsets, noise, rng)
        return drawing, scores, report_on(scores, classes, units.num_images, note, units.of_cases)

    trials = [checked(noise)]
    if 2 * len(some) <= len(cases) and (mended := with_right_widths(noise, trials[0][1])):
        trials.append(checked(mended))
    drawing, scores, report = min(trials, key=lambda one: abs(one[2].image_coverage.value - LEVEL))
    errors = bias and shared_errors(scores, units, bias)
    return Calibration(drawing.noise, report, errors, drawing.parting)


def _with_classes(
    cases: Sequence[HeldOut], offsets: np.ndarray, noise: SmoothNoise, rng: np.random.Generator
) -> tuple[Drawing, list[ImageScores]]:
    drawing, rngs = Drawing(noise), rng.spawn(len(cases))

    def score(number: int) -> ImageScores:
        probabilities, truth, _ = cases[number]
        rows = np.tile(offsets[number], (NUM_DRAWS, 1))
        return score_image(probabilities, truth, drawing.draws(probabilities, rows, rngs[number]))

    return drawing, thread_map(score, range(len(cases)))


def _with_objects(
    cases: Sequence[HeldOut], offsets: np.ndarray, noise: SmoothNoise, rng: np.random.Generator
) -> tuple[Drawing, list[ImageScores]]:
    """:param offsets: (case, 2), of the background and of any object."""
    fragments = thread_map(Fragments.of, [case.probabilities for case in cases])
    some = TO_FIT_MORE_ON.choose([2 * case.truth.size for case in cases])
    unbiased = [cases[n].shifted(offsets[n, [0, 1, 1]]) for n in some]
    parting = fit_parting(unbiased, [fragments[n] for n in some], noise, int(rng.integers(2**62)))
    rngs = rng.spawn(len(cases))

    def score(number: int) -> tuple[ImageScores, Sightings]:
        marginals, truth, own = (
            cases[number].probabilities,
            cases[number].counted,
            fragments[number],
        )
        rows = np.tile([*offsets[number], 0], (NUM_DRAWS, 1))
        draws = list(Drawing(noise, parting).draws(marginals, rows, rngs[number], own))
        best = parting.best_objects(marginals, own) * (truth >= 0)
        sightings = Sightings.of(best, (one * (truth >= 0) for one in (truth, *draws)))
        return score_image(foreground_of(marginals), truth, draws, are_objects=True), sightings

    scores, sightings = zip(*thread_map(score, range(len(cases))), strict=True)
    found = Sightings.joined(sightings)
    doubt = ObjectDoubt.fit(found._replace(seen=found.seen[1:]), true_areas=found.seen[0])
    return Drawing(noise, parting._replace(doubt=doubt)), list(scores)


def calibrate_own_draws(
    scores: Sequence[ImageScores], units: Units, classes: np.ndarray
) -> Calibration | None:
    """None unless they are honest. What could not be measured is NaN, and counts for them."""
    report = report_on(scores, classes, units.num_images, units=units.of_cases)
    most_coverage = report.coverage.value + min(report.coverage.stderr, _BENEFIT_OF_DOUBT)
    is_narrow = most_coverage < _LEAST_COVERAGE or report.image_coverage.is_off
    if is_narrow or report.edges > _MOST_EXCESS or report.pieces > _MOST_EXCESS:
        return None
    return Calibration(
        None, report, shared_errors(scores, units, None) if units.are_enough else None
    )
