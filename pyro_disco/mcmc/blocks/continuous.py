"""Move a model's continuous latents: by NUTS, and by cheaper jumps where those do as well."""

from typing import Self

import numpy as np

from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.newton import NewtonJump
from pyro_disco.mcmc.blocks.nuts import Nuts, WhitenedNuts
from pyro_disco.mcmc.model.conditional import Point, check_unmoved
from pyro_disco.mcmc.model.sites import Sites, continuous_latents

_MOST_JUMPING_LATENTS = 24
SHORTEST_WARM_UP = 40  # that has room to try the jumps
_STEPS_BETWEEN_CURVATURES = 6  # while climbing
_NUM_AVERAGED_CURVATURES = 3
_NUM_TRIALS = 12
_LEAST_RATE_IN_TRIALS = 0.5
_LEAST_RATE = 0.35
_NUTS_INTERVALS = {0.9: 50, 0.7: 25, 0.0: 8}  # by the least rate at which jumps are accepted


class ContinuousBlock:
    """It ignores the temperature, so that it adapts to the true posterior.

    Over the first half of the warm-up it climbs by jumps, unless they fail a trial halfway. In the
    third quarter it measures their curvature and their rate of acceptance. After that, a step of
    NUTS now and then reaches the tails that jumps would miss, and shows divergences.
    """

    def __init__(self, setup: Setup, latents: list[str]) -> None:
        self.latents = latents
        self.density = setup.density_of(latents)
        self.jump: NewtonJump | None = None
        movers = setup.routes.movers
        self._unmoved_fields = [field for field in movers if movers[field].isdisjoint(latents)]
        self._nuts_options = setup.nuts_options
        self._rng = setup.rng
        self._nuts: Nuts | None = None
        self._nuts_interval = 1
        self._has_warmed_up = False
        self._next_curvature = 0
        self._chances: list[float] = []
        self._divergences: list[int] = []

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        continuous = [name for name in continuous_latents(setup.sites) if name in latents]
        return cls(setup, continuous) if continuous else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self.density.check_start(sites)
        self._first_position = self.density.flatten(self.density.hold(sites)).numpy()
        self._warmup_steps = warmup_steps
        self._trial_step = warmup_steps // 4
        self._half = warmup_steps // 2
        self._last_quarter = warmup_steps * 3 // 4
        spacing = max((self._last_quarter - self._half) // _NUM_AVERAGED_CURVATURES, 1)
        self._curvature_steps = range(self._half, self._last_quarter, spacing)[
            :_NUM_AVERAGED_CURVATURES
        ]
        is_small = self.density.size <= _MOST_JUMPING_LATENTS
        if is_small and warmup_steps >= SHORTEST_WARM_UP and not self._nuts_options:
            self.jump = NewtonJump(self.density, self._rng)
        else:
            self._nuts = Nuts(self.density, sites, warmup_steps, self._nuts_options)
        return sites

    def would_only_jump(self, step: int) -> bool:
        """Whether this step is a plain jump, which another move may then replace."""
        tunes = step <= self._trial_step or step in (*self._curvature_steps, self._last_quarter)
        return self.jump is not None and not tunes and not self._is_nuts_due(step)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        before = sites
        self._has_warmed_up = step >= self._warmup_steps
        if self.jump and step == self._trial_step:
            sites = self._try_jumps(self.jump, sites)
        elif self.jump and step == self._last_quarter:
            self._plan_nuts(self.jump, sites)
        if self.jump:
            sites = self._move_by_jump(self.jump, self.density.start_from(sites), step).sites

        statistics = self.statistics_of_a_jump()
        if self._nuts and self._is_nuts_due(step):
            sites, statistics = self._nuts.step(sites)
        if statistics["diverging"] and self._has_warmed_up:
            self._divergences.append(step - self._warmup_steps)
            self._nuts_interval = 1  # so that the verdict sees how often it happens

        check_unmoved(self._unmoved_fields, before, sites)
        return sites, statistics

    def report(self) -> Statistics:
        if not self._has_warmed_up or self._nuts is None:
            return {}
        report = {"divergences": self._divergences}
        if self.jump:
            return report | {"mean_acceptance_rate": float(np.mean(self._chances))}
        return self._nuts.report() | report

    def _is_nuts_due(self, step: int) -> bool:
        if self.jump is None:
            return True
        steps_since = step - self._warmup_steps
        return steps_since >= 0 and steps_since % self._nuts_interval == 0

    def statistics_of_a_jump(self) -> Statistics:
        step_size = self._nuts.step_size if self._nuts else 1.0
        return {
            "diverging": False,
            "step_size": step_size,
            "n_steps": 1,
            "tree_depth": 0,
            "reached_max_treedepth": False,
            "acceptance_rate": np.nan,
        }

    def _try_jumps(self, jump: NewtonJump, sites: Sites) -> Sites:
        """Keep them if they are accepted while the labels stand still."""
        point = self.density.start_from(sites)
        for _ in range(2):
            jump.measure_curvature(point, forget=True)
            point, _ = jump.climb(point)
        chances = []
        for _ in range(_NUM_TRIALS):
            point, chance = jump.jump(point)
            chances.append(chance)
        if np.mean(chances) >= _LEAST_RATE_IN_TRIALS:
            return point.sites

        # Climbing may have led into a funnel's neck, where NUTS would be stuck.
        self.jump = None
        restarted = self.density.at(self._first_position)
        sites = restarted.sites if restarted.log_density > -np.inf else sites
        self._nuts = Nuts(self.density, sites, self._warmup_steps - self._trial_step, {})
        return sites

    def _plan_nuts(self, jump: NewtonJump, sites: Sites) -> None:
        rate = np.mean(self._chances)
        num_adapting = 0
        if rate < _LEAST_RATE:
            self.jump = None
            num_adapting = self._warmup_steps - self._last_quarter
        self._nuts = WhitenedNuts(self.density, sites, num_adapting, jump.root)
        self._nuts_interval = next(
            steps for least, steps in _NUTS_INTERVALS.items() if rate >= least
        )

    def _move_by_jump(self, jump: NewtonJump, point: Point, step: int) -> Point:
        if step < self._half:
            is_stale = not self._chances or self._chances[-1] < _LEAST_RATE
            if is_stale and step >= self._next_curvature:
                jump.measure_curvature(point, forget=True)
                self._next_curvature = step + min(step + 1, _STEPS_BETWEEN_CURVATURES)
            point, chance = jump.climb(point)
        else:
            if step in (self._half, self._warmup_steps):
                self._chances = []
            if step in self._curvature_steps:
                jump.measure_curvature(point, forget=step == self._half)
            point, chance = jump.jump(point)
        self._chances.append(chance)
        return point
