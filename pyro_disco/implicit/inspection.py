"""Tell the user, early in an inference, of latents that the score cannot learn."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from pyro_disco.implicit import dependence
from pyro_disco.implicit.gradients import misses_gradient, moves_draws
from pyro_disco.implicit.probe import Probe, some_latents, unit_shift

_WAY_OUT = "Use AmortizedPosterior, which needs only the simulator's draws."
_CHECK = "Measure it with check_calibration, or use AmortizedPosterior."
_GRADIENTS_IN_A_ROW = 6  # Pyro takes a few even for a kernel that needs none


class Inspector:
    """Looks once at the draws, and once at the gradients if the inference uses them."""

    def __init__(self) -> None:
        self._has_seen_draws = False
        self._has_seen_gradients = False
        self._runs_with_gradients = 0

    def findings(
        self, probe: Probe, scaled: Collection[str], unscaled: Mapping[str, str], is_in_mcmc: bool
    ) -> list[str]:
        """``unscaled`` says why each other site with the automatic weight is not ``scaled``."""
        learned = [name for name, value in probe.latents.items() if value.requires_grad]
        self._runs_with_gradients = self._runs_with_gradients + 1 if learned else 0
        uses_gradients = self._runs_with_gradients >= (_GRADIENTS_IN_A_ROW if is_in_mcmc else 1)
        messages: list[str] = []
        if uses_gradients and not self._has_seen_gradients:
            self._has_seen_gradients = True
            with torch.enable_grad():
                messages += _faults_of_gradients(probe, learned)
        if (learned or is_in_mcmc) and not self._has_seen_draws:
            self._has_seen_draws = True
            messages += _faults_of_draws(probe, scaled, unscaled)
        return messages


def _faults_of_gradients(probe: Probe, learned: list[str]) -> Iterator[str]:
    base = probe.run({})
    if base is None or not base.draws:
        return
    names = [name for name in some_latents(base) if name in learned]
    if missed := [name for name in names if misses_gradient(probe, base, name)]:
        yield (
            f"No gradient reaches {missed} from the scored sites, or only a part of it, as through "
            "torch.poisson, round, a threshold or NumPy. The posterior would stay near the prior. "
            f"{_WAY_OUT}"
        )


def _faults_of_draws(
    probe: Probe, scaled: Collection[str], unscaled: Mapping[str, str]
) -> Iterator[str]:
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
            yield from _faults_of_one_weight(site, names, versions, unscaled[site])
        elif site in scaled:
            yield from _faults_of_scaling(site, names, versions)


def _dependent_data(site: str, names: list[str], versions: list[Tensor]) -> str | None:
    axes = range(1, versions[0].dim() - 1)
    if not any(dependence.depends_along(draws, axis) for draws in versions for axis in axes):
        return None
    return (
        f"The data at site {site!r} depend on each other, as in a series or under shared noise. "
        f"The score sees single points only, so the posterior of {names} would be wrong. Make "
        "shared noise a latent with a density. For a series, use AmortizedPosterior."
    )


def _faults_of_one_weight(
    site: str, names: list[str], versions: list[Tensor], reason: str
) -> Iterator[str]:
    base, *moved = versions
    is_few_and_long = base[0, ..., 0].numel() < base.shape[-1]
    if is_few_and_long and any(dependence.depends_along(draws, -1) for draws in versions):
        yield (
            f"Site {site!r} has a long series as a single event. Its score says little of {names}, "
            f"and the draws' own noise would decide the posterior. {_WAY_OUT}"
        )
        return
    if dependence.is_even(base):
        pairs = zip(names, moved, strict=True)
        names = [name for name, draws in pairs if not dependence.is_shifted(base, draws)]
    if names:
        yield (
            f"Site {site!r} has one weight for all its data, since {reason}. That is right only "
            f"for a location under even noise, so the intervals of {names} may not hold. {_CHECK}"
        )


def _faults_of_scaling(site: str, names: list[str], versions: list[Tensor]) -> Iterator[str]:
    if all(map(dependence.has_ties, versions)):
        yield (
            f"The draws at site {site!r} often tie, as counts or censored data do. The score takes "
            f"them as continuous, so the intervals of {names} may be too narrow. {_CHECK}"
        )
    elif all(map(dependence.has_nonlinear_dependence, versions)):
        yield (
            f"The outputs at site {site!r} depend on each other in more ways than by correlation. "
            f"The score does not see those, so the intervals of {names} may not hold. {_CHECK}"
        )
