"""A random walk over the parameters of fields, whose partition functions are exchanged away."""

from typing import Self

import numpy as np

from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.normalisers import Normalisers, steps_of_tests
from pyro_disco.mcmc.model.conditional import (
    Point,
    check_unmoved,
    made_positive,
    root_of_covariance,
)
from pyro_disco.mcmc.model.sites import Sites

_TARGET_ACCEPTANCE = 0.3
_EARLY_GAIN = 0.6  # of the step's log size
_FEWEST_PROPOSALS = 3  # a step, and one more for each further parameter
_MOST_PROPOSALS = 10
_SPREAD_OF_STEP_SIZES = 0.4
_SPACING = 0.01  # of finite differences
_WIDEST = 10.0  # sd of a proposal, as a multiple of a latent's size


class ExchangeBlock:
    """Its walk is shaped by Fisher's information, and its size adapts over the warm-up."""

    def __init__(self, setup: Setup, latents: list[str]) -> None:
        self.latents = latents
        self._density = density = setup.density_of(latents)
        self.normalisers = Normalisers(setup.routes.exchanged, setup.rng)
        self._unmoved_fields = setup.routes.constant
        self._rng = setup.rng
        self._num_proposals = min(_FEWEST_PROPOSALS + density.size - 1, _MOST_PROPOSALS)
        self._log_size = np.log(1.7 / np.sqrt(density.size))
        self._precisions: list[np.ndarray] = []
        self._chances: list[float] = []

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        parameters = [name for name in latents if name in setup.routes.parameters]
        return cls(setup, parameters) if parameters else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._density.check_start(sites)
        self._warmup_steps = warmup_steps
        self._tests = steps_of_tests(warmup_steps)
        return sites

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        if step in self._tests:
            self._calibrate(sites, step)
        point = self._density.start_from(sites, with_gradient=False)
        for _ in range(self._num_proposals):
            point, chance = self._exchange(point)
            self._adapt(step, chance)
        check_unmoved(self._unmoved_fields, sites, point.sites)
        return point.sites, {}

    def report(self) -> Statistics:
        return {
            "exchange_acceptance_rate": float(np.mean(self._chances or np.nan)),
            "inner_sweeps": {field.name: field.num_steps for field in self.normalisers.fields},
        }

    def _exchange(self, point: Point) -> tuple[Point, float]:
        size = np.exp(self._log_size + _SPREAD_OF_STEP_SIZES * self._rng.standard_normal())
        step = size * self._root @ self._rng.standard_normal(self._density.size)
        proposal = self._density.at(point.position + step, with_gradient=False)
        if proposal.log_density == -np.inf:
            return point, 0.0
        log_ratio = proposal.log_density - point.log_density
        log_ratio += self.normalisers.log_ratio(point.sites, proposal.sites)
        chance = float(np.exp(min(log_ratio, 0)))
        if self._rng.random() >= chance:
            return point, chance
        self.normalisers.accept()
        return proposal, chance

    def _adapt(self, step: int, chance: float) -> None:
        if step >= self._warmup_steps:
            self._chances.append(chance)
            return
        steps_since_half = max(step - self._warmup_steps // 2, 0)
        gain = _EARLY_GAIN / (1 + steps_since_half * self._num_proposals) ** 0.6
        self._log_size += gain * (chance - _TARGET_ACCEPTANCE)

    def _calibrate(self, sites: Sites, step: int) -> None:
        """Find how long the inner chains must be, and during the warm-up the walk's shape."""
        here = self._density.start_from(sites)
        sizes = np.maximum(abs(here.position), 1)
        spacings = _SPACING * sizes
        nearby = [self._density.at(here.position + move) for move in np.diag(spacings)]
        nearby = [point if point.log_density > -np.inf else here for point in nearby]
        slopes = [here.gradient - point.gradient for point in nearby]
        precision = made_positive(np.stack(slopes) / spacings[:, None])

        others = [point.sites for point in nearby]
        information = self.normalisers.test(here.sites, others, step, self._warmup_steps)
        precision += information / np.outer(spacings, spacings)

        is_on_its_way = step <= self._warmup_steps // 2
        if step < self._warmup_steps or step == 0:
            self._precisions = [precision] if is_on_its_way else [*self._precisions, precision]
            self._root = root_of_covariance(np.mean(self._precisions, 0), _WIDEST * sizes)
