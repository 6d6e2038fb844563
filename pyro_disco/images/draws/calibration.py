"""From held-out predictions and their truths to all that a model needs for honest draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.hold_out import TO_FIT_ON
from pyro_disco.images.draws.bias import fit_logit_bias, shared_errors
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise
from pyro_disco.images.draws.noise_fit import fit_noise
from pyro_disco.images.draws.shared import SharedErrors
from pyro_disco.images.measures.report import Report
from pyro_disco.images.measures.scores import NUM_DRAWS, ImageScores, report_on, score_image
from pyro_disco.runtime.threads import thread_map

_LEAST_COVERAGE = 0.8
_BENEFIT_OF_DOUBT = 0.03  # since noise would break hard rules
_MOST_EXCESS = 1.25  # of the draws' boundaries and pieces over the truth's


class Calibration(NamedTuple):
    noise: SmoothNoise | None  # None for a model that has honest draws of its own
    report: Report
    errors: SharedErrors | None = None  # None if too little was held out


def calibrate(
    cases: Sequence[HeldOut],
    units: Units,
    classes: np.ndarray,
    rng: np.random.Generator,
    note: str = "",
) -> Calibration:
    """The noise is for what the shared errors leave."""
    bias = fit_logit_bias(cases, units) if units.are_enough else None
    offsets = bias.of_cases if bias else np.zeros((len(cases), len(classes)))
    some = TO_FIT_ON.choose([case.probabilities.size for case in cases])
    noise = fit_noise([cases[n].shifted(offsets[n]) for n in some], int(rng.integers(2**62)))
    rngs = rng.spawn(len(cases))

    def score(number: int) -> ImageScores:
        probabilities, truth = cases[number]
        rows = np.tile(offsets[number], (NUM_DRAWS, 1))
        draws = GumbelMax(probabilities).draws(noise, rows, rngs[number])
        return score_image(probabilities, truth, draws)

    scores = thread_map(score, range(len(cases)))
    report = report_on(scores, classes, units.num_images, note, units.of_cases)
    return Calibration(noise, report, bias and shared_errors(scores, units, bias))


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
