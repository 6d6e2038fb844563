"""Decide how a chain gets past the partition function of each field."""

from dataclasses import dataclass, field

import torch

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.mcmc.model.sites import (
    BoundModel,
    Site,
    Sites,
    continuous_latents,
    latent_values,
    same_field,
    unconstrained,
)

_NUM_PROBES = 3
# Exact gradients cost about this many table entries of time for one exchange step. A random walk
# needs more steps, and longer ones, for more parameters.
_ENTRIES_PER_SQUARED_PARAMETER = 100_000


@dataclass
class Routes:
    """Fields that none of these name enter the density with their ``log_prob``."""

    constant: list[str] = field(default_factory=list)  # no continuous latent moves them
    exchanged: list[str] = field(default_factory=list)  # their partition functions cancel
    parameters: list[str] = field(default_factory=list)  # the latents that move the latter


@torch.no_grad()
def choose_routes(model: BoundModel, sites: Sites) -> Routes:
    routes = Routes()
    movers = _find_movers(model, sites)
    for name, latents in movers.items():
        num_parameters = sum(sites[latent].value.numel() for latent in latents)
        if not latents:
            routes.constant.append(name)
        elif _needs_exchange(sites[name], num_parameters):
            routes.exchanged.append(name)
    moving = {latent for name in routes.exchanged for latent in movers[name]}
    routes.parameters = [name for name in continuous_latents(sites) if name in moving]
    return routes


def _find_movers(model: BoundModel, sites: Sites) -> dict[str, set[str]]:
    """For each field with factors, the continuous latents that change it."""
    movers: dict[str, set[str]] = {
        name: set()
        for name, site in sites.items()
        if site.graph is not None and site.graph._factors
    }
    names = continuous_latents(sites)
    free = unconstrained(sites, names)
    for _ in range(_NUM_PROBES if movers else 0):
        # From a random point, since one latent's start may switch another's effect off.
        shaken = {name: value + torch.randn_like(value) for name, value in free.items()}
        base = model.run(latent_values(sites), shaken)
        for latent in names:
            moved = {latent: free[latent] + torch.randn_like(free[latent])}
            probe = model.run(latent_values(base), moved)
            for name, found in movers.items():
                if not same_field(base[name], probe[name]):
                    found.add(latent)
    return movers


def _needs_exchange(site: Site, num_parameters: int) -> bool:
    graph = site.distribution
    if not isinstance(graph, FactorGraph):  # the user has chosen the pseudolikelihood
        return False
    exact = Exact.within_budget(graph._potentials(), graph._plans)
    if exact is not None:
        is_slower = exact.cost > _ENTRIES_PER_SQUARED_PARAMETER * num_parameters**2
        return is_slower and not site.is_scaled
    if site.is_scaled:
        raise ValueError(
            f"The field {site.name!r} is scaled, depends on continuous latents and is too large "
            "for exact inference, so nothing can cancel its partition function. Remove the scale."
        )
    return True
