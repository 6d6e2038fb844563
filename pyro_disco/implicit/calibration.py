"""Make the posterior of a scored model as wide as its error, or refuse the model."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from pyro_disco.implicit.directions import TooManyError
from pyro_disco.implicit.probe import Probe
from pyro_disco.implicit.sandwich import LogDensity, Sandwich, find_sandwich
from pyro_disco.runtime.checks import RefusalError

_FIRST_REFRESH = 20  # steps
_GAIN = 0.1
_GROWTH = 1.4  # of the steps between refreshes
_MOST_RATIO = 1.6  # of the weights that two directions need. Their sds are then off by an eighth
_WAYS_OUT = (
    "Use AmortizedPosterior; or pass a number as weight, and measure its intervals with "
    "check_calibration."
)


class ScoredSites(NamedTuple):
    """Of one run."""

    log_densities: Mapping[str, LogDensity]  # of other draws and data, as they were scored
    num_draws: int  # that those take
    unscaled: Collection[str]
    with_networks: Collection[str]
    is_settled: bool  # the scaled scores have their final order


class Calibration:
    """Under SVI the sandwich corrects the latents' gradients. MCMC gets one weight, if it does."""

    def __init__(self) -> None:
        self.weight = 1.0
        self._sandwich: Sandwich | None = None
        self._shapes: dict[str, Any] = {}
        self._centres: dict[str, Tensor] = {}
        self._has_weight = False
        self._num_steps = 0
        self._next_step = 0.0

    def surrogate(self, log_density: Tensor, latents: Mapping[str, tuple[Tensor, Any]]) -> Tensor:
        is_as_it_was = all(
            self._shapes.get(name) == value.shape for name, (value, _) in latents.items()
        )
        if self._sandwich is None or not is_as_it_was:
            return log_density.new_zeros(())
        return self._sandwich.surrogate(log_density, latents)

    def after_a_step(self, probe: Probe, sites: ScoredSites, subsampled: Collection[str]) -> None:
        """The scaled score is nearly right by itself, so it is corrected only if that is cheap."""
        self._num_steps += 1
        self._follow(probe.latents)
        if subsampled and sites.unscaled:
            _refuse(sites, f"the latents {sorted(subsampled)} are subsampled")
        is_ready = sites.unscaled or (sites.is_settled and not subsampled)
        if not is_ready or self._num_steps < self._next_step:
            return
        probe.seed, probe.latents = self._num_steps, probe.latents | self._centres
        self._next_step = max(self._num_steps * _GROWTH, _FIRST_REFRESH)
        try:
            self._sandwich = find_sandwich(
                probe, *sites[:2], sites.with_networks, is_optional=not sites.unscaled
            )
        except TooManyError:
            if sites.unscaled:
                self._next_step = 0
                _refuse(sites, "the latents have too many entries to find one for each")
            self._next_step = np.inf
        self._shapes = {name: value.shape for name, value in probe.latents.items()}

    def _follow(self, latents: Mapping[str, Tensor]) -> None:
        """The recent mean of the guide's draws, where the score is nearer its best than at any."""
        for name, value in latents.items():
            if value.requires_grad:
                centre = self._centres.get(name, value)
                centre = centre if centre.shape == value.shape else value
                self._centres[name] = centre.detach().lerp(value.detach(), _GAIN)

    def before_sampling(self, probe: Probe, sites: ScoredSites, has_discrete: bool) -> None:
        """A chain's density must not change, so the weight must hold anywhere."""
        if self._has_weight or not sites.unscaled:
            return
        factors = []
        for place in (probe, probe.elsewhere()):
            try:
                sandwich = find_sandwich(
                    place, *sites[:2], is_at_the_data=False, adds_any_shift=has_discrete
                )
            except TooManyError:
                _refuse(sites, "the latents have too many entries to find one for each")
            factors += [] if sandwich is None else list(sandwich.factors)
        if factors:
            low, high = np.quantile(factors, [0.1, 0.9], method="nearest")
            if high > _MOST_RATIO * low:
                cause = f"the latents need weights from {low:.2g} to {high:.2g}, and MCMC has one"
                _refuse(sites, cause, "Use SVI with EnergyScoreELBO, which gives each its own. ")
            self.weight = float(np.sqrt(low * high))
        self._has_weight = True


def _refuse(sites: ScoredSites, cause: str, first_way: str = "") -> NoReturn:
    raise RefusalError(
        f"No automatic weight gives right intervals at the sites {sorted(sites.unscaled)}: "
        f"{cause}. {first_way}{_WAYS_OUT}"
    )
