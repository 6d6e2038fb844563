"""Decide how a chain gets past the partition function of each field."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.sites import (
    Site,
    Sites,
    Values,
    continuous_latents,
    latent_values,
    same_field,
    unconstrained,
    within_counts,
)

_NUM_PROBES = 3
# Exact gradients cost about this many table entries of time for one exchange step. A random walk
# needs more steps, and longer ones, for more parameters.
_ENTRIES_PER_SQUARED_PARAMETER = 100_000


@dataclass
class Routes:
    """Fields that none of these name enter the density with their ``log_prob``."""

    movers: dict[str, set[str]] = field(default_factory=dict)  # the latents that change each
    constant: list[str] = field(default_factory=list)  # no latent moves them
    exchanged: list[str] = field(default_factory=list)  # their partition functions cancel
    parameters: list[str] = field(default_factory=list)  # continuous latents that move the latter


@torch.no_grad()
def choose_routes(model: BoundModel, sites: Sites) -> Routes:
    movers = _find_movers(model, sites)
    routes = Routes(movers)
    continuous = continuous_latents(sites)
    for name, latents in movers.items():
        _check_clamps(sites, name, latents)
        num_parameters = sum(sites[one].value.numel() for one in latents if one in continuous)
        if not latents:
            routes.constant.append(name)
        elif _needs_exchange(sites[name], max(num_parameters, 1)):
            routes.exchanged.append(name)
    moving = {latent for name in routes.exchanged for latent in movers[name]}
    routes.parameters = [name for name in continuous if name in moving]
    return routes


def _find_movers(model: BoundModel, sites: Sites) -> dict[str, set[str]]:
    """For each field with factors, the latents that change it."""
    movers: dict[str, set[str]] = {
        name: set()
        for name, site in sites.items()
        if site.graph is not None and site.graph._factors
    }
    order = list(sites)
    last = max(map(order.index, movers), default=0)
    free = unconstrained(sites, continuous_latents(sites))
    earlier = [name for name in order[:last] if sites[name].is_latent]
    for _ in range(_NUM_PROBES if earlier else 0):
        # From a random point, since one latent's start may switch another's effect off.
        shaken = {name: value + torch.randn_like(value) for name, value in free.items()}
        others = {name: other_value(sites[name]) for name in earlier if name not in free}
        base = model.run(latent_values(sites) | (others if torch.rand(()) < 0.5 else {}), shaken)
        for latent in earlier:
            values: Values = latent_values(base)
            if latent in free:
                probes = [
                    model.run(values, {latent: free[latent] + torch.randn_like(free[latent])})
                ]
            else:
                probes = [model.run(values | {latent: other_value(base[latent])}) for _ in range(2)]
            for name, found in movers.items():
                if not all(
                    name in probe and same_field(base[name], probe[name]) for probe in probes
                ):
                    found.add(latent)
    return movers


def other_value(site: Site) -> Tensor:
    """Of a latent that is not continuous."""
    if not site.has_labels:
        return site.distribution.sample()
    graph = site.label_graph
    steps = torch.randint_like(site.labels, 1, max(graph.num_labels, 2))
    moves = torch.rand(steps.shape, device=steps.device) < torch.rand(()) + 1 / steps.numel()
    return site.value_of(within_counts(graph, (site.labels + steps * moves) % graph.num_labels))


def _check_clamps(sites: Sites, name: str, movers: set[str]) -> None:
    """Clamped labels are conditions and no data, which is seldom meant if there are no others."""
    graph = sites[name].graph
    assert graph is not None
    has_data = any(not site.is_latent or site.given is not None for site in sites.values())
    if movers and not has_data and (graph._potentials().fixed >= 0).any():
        raise ValueError(
            f"The field {name!r} is clamped and the model observes nothing, so {sorted(movers)} "
            "would keep their priors. Leave out clamp(), and pass the labels as obs=, with -1 "
            "where they are missing."
        )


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
            f"The field {site.name!r} is scaled, depends on other latents and is too large "
            "for exact inference, so nothing can cancel its partition function. Remove the scale."
        )
    return True
