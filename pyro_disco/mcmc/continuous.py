"""Pyro's NUTS on a model's continuous latents, given its labels."""

from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor
from torch.distributions import biject_to

from pyro_disco.mcmc.sites import BoundModel, Site, Sites, Values, latent_values, same_energies

_NUM_PROBES = 3


def check_nuts_options(options: dict[str, Any]) -> None:
    if options.get("jit_compile"):
        raise ValueError("jit_compile would bake the first labels into NUTS, and give wrong draws. Leave it out.")
    if refused := options.keys() & {"model", "potential_fn", "transforms"}:
        raise ValueError(f"Gibbs sets {min(refused)!r} for NUTS itself. Leave it out of nuts_options.")


class ContinuousBlock:
    def __init__(self, model: BoundModel, sites: Sites, options: dict[str, Any]) -> None:
        self._model, self._nuts = model, NUTS(potential_fn=self._potential, **options)
        self._transforms = {
            name: biject_to(site.distribution.support)
            for name, site in sites.items()
            if site.is_latent and site.graph is None
        }
        labels = {name: value for name, value in latent_values(sites).items() if name not in self._transforms}
        with torch.no_grad():
            probes = [model.run(labels | self._shaken(sites)) for _ in range(_NUM_PROBES)]
        # A field that no continuous latent moves is a constant to NUTS, so its partition function is not needed.
        self._constant_fields = {
            name: site
            for name, site in sites.items()
            if site.graph is not None and site.graph._factors and all(_same(site, probe[name]) for probe in probes)
        }
        self._values: Values = {}
        self._num_evaluations = self._num_divergences = 0

    def start(self, values: Values, warmup_steps: int) -> None:
        self._values, self._steps_to_adapt = values, warmup_steps
        self._nuts.initial_params = self._unconstrain(values)
        with torch.no_grad():
            if not self._potential(self._nuts.initial_params).isfinite():
                raise ValueError(
                    f"The model's density is zero or NaN where {list(self._transforms)} start. Pass initial_params "
                    "inside their supports, and mask missing data."
                )
        with torch.enable_grad():
            self._nuts.setup(warmup_steps)

    def step(self, values: Values) -> tuple[Values, dict[str, Any]]:
        """New continuous values, and NUTS's statistics under ArviZ's names."""
        self._values, self._num_evaluations = values, 0
        self._nuts.clear_cache()  # the labels have changed the potential
        with torch.enable_grad():
            moved = self._nuts.sample(self._unconstrain(values))
        self._steps_to_adapt -= 1
        before = self._num_divergences
        if self._steps_to_adapt < 0:
            self._num_divergences = len(self._nuts.diagnostics()["divergences"])
        statistics = {
            "diverging": self._num_divergences > before,
            "step_size": float(self._nuts.step_size),
            "n_steps": self._num_evaluations - 1,
        }
        return {name: self._transforms[name](value.detach()) for name, value in moved.items()}, statistics

    def report(self) -> dict[str, Any]:
        return self._nuts.diagnostics() if self._steps_to_adapt < 0 else {}

    def check(self, sites: Sites) -> None:
        for name, site in self._constant_fields.items():
            if not _same(site, sites[name]):
                raise ValueError(
                    f"The field {name!r} depends on continuous latents at only some of their values, unseen "
                    "at the start. Make the dependence smooth, or pass initial_params at which it shows."
                )

    def _shaken(self, sites: Sites) -> Values:
        free = self._unconstrain(latent_values(sites))
        return {name: self._transforms[name](value + torch.randn_like(value)) for name, value in free.items()}

    def _unconstrain(self, values: Values) -> Values:
        return {name: transform.inv(values[name]).detach().clone() for name, transform in self._transforms.items()}

    def _potential(self, free: Values) -> Tensor:
        self._num_evaluations += 1
        values = {name: self._transforms[name](value) for name, value in free.items()}
        terms = [self._transforms[name].log_abs_det_jacobian(free[name], values[name]) for name in free]
        try:
            sites = self._model.run(self._values | values)
        except ValueError:
            if self._num_evaluations <= 1:
                raise
            return torch.inf + torch.stack([value.sum() for value in free.values()]).sum()  # an overflow: a divergence
        terms += [_log_terms(site) for name, site in sites.items() if name not in self._constant_fields]
        potential = -torch.stack([term.sum(dtype=torch.float64) for term in terms]).sum()
        if self._num_evaluations == 1:  # NUTS needs only differences within a step, which float32 can then resolve
            self._offset = float(potential.detach().nan_to_num(0, 0, 0))
        return (potential - self._offset).to(terms[0].dtype)


def _same(first: Site, second: Site) -> bool:
    return first.graph is not None and second.graph is not None and same_energies(first.graph, second.graph)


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
