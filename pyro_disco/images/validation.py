"""Fit the noise on held-out images, and report on them."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.images.noise import SmoothNoise
from pyro_disco.images.noise_fitting import Case, fit_noise
from pyro_disco.images.report import NUM_DRAWS, Findings, examine
from pyro_disco.runtime.threads import thread_map


def fit_and_examine(
    cases: Sequence[Case], rng: np.random.Generator
) -> tuple[SmoothNoise, list[Findings]]:
    noise = fit_noise(cases, int(rng.integers(2**62)))
    rngs = rng.spawn(len(cases))

    def examine_case(number: int) -> Findings:
        probabilities, truth = cases[number]
        return examine(probabilities, truth, noise.draws(probabilities, NUM_DRAWS, rngs[number]))

    return noise, thread_map(examine_case, range(len(cases)))
