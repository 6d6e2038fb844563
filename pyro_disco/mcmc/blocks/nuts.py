"""Pyro's NUTS on a model's continuous latents, given its labels."""

from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor
from torch.distributions import biject_to

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.sites import BoundModel, Site, Sites, Values, latent_values, same_energies
from pyro_disco.runtime.precision import in_float64

_NUM_PROBES = 3


def check_nuts_options(options: dict[str, Any]) -> None:
    if options.get("jit_compile"):
        raise ValueError(
            "jit_compile would bake the first labels into NUTS, and give wrong draws. Leave it out."
        )
    if refused := options.keys() & {"model", "potential_fn", "transforms"}:
        raise ValueError(
            f"Gibbs sets {min(refused)!r} for NUTS itself. Leave it out of nuts_options."
        )


def continuous_latents(sites: Sites) -> list[str]:
    return [name for name, site in sites.items() if site.is_latent and site.graph is None]


class NutsBlock:
    """It ignores the temperature, so that it adapts to the true posterior."""

    def __init__(self, model: BoundModel, sites: Sites, options: dict[str, Any]) -> None:
        self._model = model
        self._nuts = NUTS(potential_fn=self._potential, **options)
        self._names = continuous_latents(sites)
        self._constant_fields = self._find_constant_fields(sites)
        self._values: Values = {}
        self._steps_to_adapt = 0
        self._num_evaluations = 0
        self._num_divergences = 0

    def start(self, sites: Sites, warmup_steps: int) -> None:
        """Call it once the labels are feasible, and before the first step."""
        self._check_constant_fields(sites)
        self._values = latent_values(sites)
        self._steps_to_adapt = warmup_steps
        self._nuts.initial_params = self._unconstrain(sites)
        with torch.no_grad():
            potential = self._potential(self._nuts.initial_params)
        if not potential.isfinite():
            raise ValueError(
                f"The model's density is zero or NaN where {self._names} start. Pass "
                "initial_params inside their supports, and mask missing data."
            )
        with torch.enable_grad():
            self._nuts.setup(warmup_steps)

    def step(self, sites: Sites, temperature: float) -> tuple[Sites, Statistics]:
        self._values = latent_values(sites)
        self._num_evaluations = 0
        self._nuts.clear_cache()  # the labels have changed the potential
        with torch.enable_grad():
            moved = self._nuts.sample(self._unconstrain(sites))
        self._steps_to_adapt -= 1

        divergences_before = self._num_divergences
        self._num_divergences = len(self.report().get("divergences", ()))
        statistics = {
            "diverging": self._num_divergences > divergences_before,
            "step_size": float(self._nuts.step_size),
            "n_steps": self._num_evaluations - 1,
        }

        free = {name: value.detach() for name, value in moved.items()}
        with torch.no_grad():
            sites = self._model.run(self._values, free)
        self._check_constant_fields(sites)
        return sites, statistics

    def report(self) -> Statistics:
        return self._nuts.diagnostics() if self._steps_to_adapt < 0 else {}

    @torch.no_grad()
    def _find_constant_fields(self, sites: Sites) -> Sites:
        """NUTS does not need the partition function of a field that no continuous latent moves."""
        free = self._unconstrain(sites)
        probes = []
        for _ in range(_NUM_PROBES):
            shaken = {name: value + torch.randn_like(value) for name, value in free.items()}
            probes.append(self._model.run(latent_values(sites), shaken))

        constant = {}
        for name, site in sites.items():
            has_factors = site.graph is not None and site.graph._factors
            if has_factors and all(_same_field(site, probe[name]) for probe in probes):
                constant[name] = site
        return constant

    def _check_constant_fields(self, sites: Sites) -> None:
        for name, site in self._constant_fields.items():
            if not _same_field(site, sites[name]):
                raise ValueError(
                    f"The field {name!r} depends on continuous latents at only some of their "
                    "values, unseen at the start. Make the dependence smooth, or pass "
                    "initial_params at which it shows."
                )

    def _unconstrain(self, sites: Sites) -> Values:
        free = {}
        for name in self._names:
            transform = biject_to(sites[name].distribution.support)
            free[name] = transform.inv(sites[name].value).detach().clone()
        return free

    def _potential(self, free: Values) -> Tensor:
        self._num_evaluations += 1
        is_at_start = self._num_evaluations == 1
        try:
            sites = self._model.run(self._values, free)
        except ValueError:
            if is_at_start:
                raise
            # An overflow is a divergence. The sum gives NUTS something to differentiate.
            return torch.inf + torch.stack([value.sum() for value in free.values()]).sum()

        terms = [site.log_jacobian for site in sites.values() if site.log_jacobian is not None]
        for name, site in sites.items():
            if name not in self._constant_fields:
                terms.append(_log_terms(site))
        totals = torch.stack([in_float64(term).sum().cpu() for term in terms])
        if is_at_start:
            # NUTS needs only differences within a step, which float32 can then resolve.
            self._offsets = totals.detach().nan_to_num(0, 0, 0)
        potential = (self._offsets - totals).sum()
        return potential.to(terms[0].dtype).to(terms[0].device)


def _same_field(first: Site, second: Site) -> bool:
    if first.graph is None or second.graph is None:
        return False
    return same_energies(first.graph, second.graph)


def _log_terms(site: Site) -> Tensor:
    try:
        return site.log_terms()
    except ValueError as error:
        if site.graph is None:
            raise
        raise ValueError(
            f"The field {site.name!r} depends on continuous latents, so NUTS needs its partition "
            f"function. {error} pyro.sample({site.name!r}, graph.pseudolikelihood()) opts in to "
            "that approximation."
        ) from error
