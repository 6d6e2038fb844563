"""Refuse, early in an inference, latents that the score cannot learn."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from pyro_disco.implicit import dependence
from pyro_disco.implicit.gradients import misses_gradient, moves_draws
from pyro_disco.implicit.probe import Probe, some_latents, unit_shift
from pyro_disco.implicit.scaled import are_counts
from pyro_disco.runtime.checks import RefusalError

_WAY_OUT = "Use AmortizedPosterior, which needs only the simulator's draws."
_USE_SVI = "Use SVI with EnergyScoreELBO, which corrects for that, or AmortizedPosterior."
_GRADIENTS_IN_A_ROW = 6  # Pyro takes a few even for a kernel that needs none


class Inspector:
    """Looks at the draws, and at the gradients if the inference uses them, until they pass."""

    def __init__(self) -> None:
        self._has_seen_draws = False
        self._has_seen_gradients = False
        self._runs_with_gradients = 0

    def check(self, probe: Probe, unscaled: Collection[str] | None, is_in_mcmc: bool) -> None:
        """``unscaled`` is None if the user has chosen the weight, and so answers for the width."""
        learned = [name for name, value in probe.latents.items() if value.requires_grad]
        self._runs_with_gradients = self._runs_with_gradients + 1 if learned else 0
        uses_gradients = self._runs_with_gradients >= (_GRADIENTS_IN_A_ROW if is_in_mcmc else 1)
        if uses_gradients and not self._has_seen_gradients:
            with torch.enable_grad():
                _refuse(_faults_of_gradients(probe, learned))
            self._has_seen_gradients = True
        if (learned or is_in_mcmc) and unscaled is not None and not self._has_seen_draws:
            _refuse(_faults_of_draws(probe, unscaled, is_in_mcmc))
            self._has_seen_draws = True


def _refuse(faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        raise RefusalError(fault)


def _faults_of_gradients(probe: Probe, learned: list[str]) -> Iterator[str]:
    base = probe.run({})
    if base is None or not base.draws:
        return
    names = [name for name in some_latents(base) if name in learned]
    if missed := [name for name in names if misses_gradient(probe, base, name)]:
        yield (
            f"No gradient reaches {missed} from the scored sites, or only a part of it, as through "
            "torch.poisson, round, a threshold or NumPy. The posterior would stay near the prior. "
            f"{_WAY_OUT} Pyro's RandomWalkKernel(scored(model)) needs no gradient either."
        )


def _faults_of_draws(probe: Probe, unscaled: Collection[str], is_in_mcmc: bool) -> Iterator[str]:
    base = probe.run({})
    if base is None:
        return
    moved: dict[str, dict[str, Tensor]] = {site: {} for site in base.draws}
    for name in some_latents(base):
        run = probe.run({name: unit_shift(base.shifts[name])})
        for site in base.draws:
            if run is not None and moves_draws(base, run, site):
                moved[site][name] = run.draws[site].detach()
    for site, draws in base.draws.items():
        if not moved[site]:
            continue
        versions = [draws.detach(), *moved[site].values()]
        names = list(moved[site])
        if fault := _dependent_data(site, names, versions):
            yield fault
        elif site in unscaled:
            yield from _faults_of_length(site, names, versions)
        elif is_in_mcmc:
            yield from _faults_of_scaling(site, names, versions, are_counts(base.seen[site]))


def _dependent_data(site: str, names: list[str], versions: list[Tensor]) -> str | None:
    axes = range(1, versions[0].dim() - 1)
    if not any(dependence.depends_along(draws, axis) for draws in versions for axis in axes):
        return None
    return (
        f"The data at site {site!r} depend on each other, as in a series or under shared noise. "
        f"The score sees single points only, so the posterior of {names} would be wrong. Make "
        "shared noise a latent with a density. For a series, use AmortizedPosterior."
    )


def _faults_of_length(site: str, names: list[str], versions: list[Tensor]) -> Iterator[str]:
    is_few_and_long = versions[0][0, ..., 0].numel() < versions[0].shape[-1]
    if is_few_and_long and any(dependence.depends_along(draws, -1) for draws in versions):
        yield (
            f"Site {site!r} has a long series as a single event. Its score says little of {names}, "
            f"and the draws' own noise would decide the posterior. {_WAY_OUT}"
        )


def _faults_of_scaling(
    site: str, names: list[str], versions: list[Tensor], is_counts: bool
) -> Iterator[str]:
    if not is_counts and all(map(dependence.has_ties, versions)):
        yield (
            f"The draws at site {site!r} often tie, as censored data do. Under MCMC the intervals "
            f"of {names} would be too narrow. {_USE_SVI}"
        )
    elif all(map(dependence.has_nonlinear_dependence, versions)):
        yield (
            f"The outputs at site {site!r} depend on each other in more ways than by correlation. "
            f"Under MCMC the intervals of {names} would not hold. {_USE_SVI}"
        )
