"""Pyro's NUTS on a model's continuous latents, given its labels."""

from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor
from torch.distributions import biject_to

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


class ContinuousBlock:
    def __init__(self, model: BoundModel, sites: Sites, options: dict[str, Any]) -> None:
        self._model, self._nuts = model, NUTS(potential_fn=self._potential, **options)
        self._names = [
            name for name, site in sites.items() if site.is_latent and site.graph is None
        ]
        free = self._unconstrain(sites)
        with torch.no_grad():
            shaken = (
                {name: x + torch.randn_like(x) for name, x in free.items()}
                for _ in range(_NUM_PROBES)
            )
            probes = [model.run(latent_values(sites), own) for own in shaken]
        # A field that no continuous latent moves is a constant to NUTS, so its partition function is not needed.
        self._constant_fields = {
            name: site
            for name, site in sites.items()
            if site.graph is not None
            and site.graph._factors
            and all(_same(site, probe[name]) for probe in probes)
        }
        self._values: Values = {}
        self._num_evaluations = self._num_divergences = 0

    def start(self, sites: Sites, warmup_steps: int) -> None:
        self._values, self._steps_to_adapt = latent_values(sites), warmup_steps
        self._nuts.initial_params = self._unconstrain(sites)
        with torch.no_grad():
            if not self._potential(self._nuts.initial_params).isfinite():
                raise ValueError(
                    f"The model's density is zero or NaN where {self._names} start. Pass initial_params "
                    "inside their supports, and mask missing data."
                )
        with torch.enable_grad():
            self._nuts.setup(warmup_steps)

    def step(self, sites: Sites) -> tuple[Values, dict[str, Any]]:
        """The values with new continuous ones, and NUTS's statistics under ArviZ's names."""
        self._values, self._num_evaluations = latent_values(sites), 0
        self._nuts.clear_cache()  # the labels have changed the potential
        with torch.enable_grad():
            moved = self._nuts.sample(self._unconstrain(sites))
        self._steps_to_adapt -= 1
        before = self._num_divergences
        if self._steps_to_adapt < 0:
            self._num_divergences = len(self._nuts.diagnostics()["divergences"])
        statistics = {
            "diverging": self._num_divergences > before,
            "step_size": float(self._nuts.step_size),
            "n_steps": self._num_evaluations - 1,
        }
        with torch.no_grad():
            return latent_values(
                self._model.run(self._values, {name: x.detach() for name, x in moved.items()})
            ), statistics

    def report(self) -> dict[str, Any]:
        return self._nuts.diagnostics() if self._steps_to_adapt < 0 else {}

    def check(self, sites: Sites) -> None:
        for name, site in self._constant_fields.items():
            if not _same(site, sites[name]):
                raise ValueError(
                    f"The field {name!r} depends on continuous latents at only some of their values, unseen "
                    "at the start. Make the dependence smooth, or pass initial_params at which it shows."
                )

    def _unconstrain(self, sites: Sites) -> Values:
        chosen = (sites[name] for name in self._names)
        return {
            site.name: biject_to(site.distribution.support).inv(site.value).detach().clone()
            for site in chosen
        }

    def _potential(self, free: Values) -> Tensor:
        self._num_evaluations += 1
        try:
            sites = self._model.run(self._values, free)
        except ValueError:
            if self._num_evaluations <= 1:
                raise
            return (
                torch.inf + torch.stack([value.sum() for value in free.values()]).sum()
            )  # an overflow: a divergence
        terms = [site.log_jacobian for site in sites.values() if site.log_jacobian is not None]
        terms += [
            _log_terms(site) for name, site in sites.items() if name not in self._constant_fields
        ]
        totals = torch.stack([in_float64(term).sum().cpu() for term in terms])
        if (
            self._num_evaluations == 1
        ):  # NUTS needs only differences within a step, which float32 can then resolve
            self._offsets = totals.detach().nan_to_num(0, 0, 0)
        potential = (self._offsets - totals).sum()
        return potential.to(terms[0].dtype).to(terms[0].device)


def _same(first: Site, second: Site) -> bool:
    return (
        first.graph is not None
        and second.graph is not None
        and same_energies(first.graph, second.graph)
    )


def _log_terms(site: Site) -> Tensor:
    try:
        return site.log_terms()
    except ValueError as error:
        if site.graph is None:
            raise
        raise ValueError(
            f"The field {site.name!r} depends on continuous latents, so NUTS needs its partition function. {error} "
            f"pyro.sample({site.name!r}, graph.pseudolikelihood()) opts in to that approximation."
        ) from error
