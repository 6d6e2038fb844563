"""Decide how a chain gets past the partition function of each field."""

from dataclasses import dataclass, field

import numpy as np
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
    tensors_of,
    unconstrained,
    within_counts,
)
from pyro_disco.mcmc.tracing.tracer import Tracer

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
    for latent in earlier:
        if latent not in free:
            follower = _Follower(sites[latent])
            with follower.tracer.tracing():
                model.run(latent_values(sites), watcher=follower)
            for name in follower.fields & movers.keys():
                movers[name].add(latent)
    # Trials find what continuous latents do, and what leaves torch on its way.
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


class _Follower:
    """Notes the fields whose tensors are computed from one latent."""

    def __init__(self, latent: Site) -> None:
        self.tracer = Tracer(1)
        self.fields: set[str] = set()
        self._name = latent.name

    def see(self, site: Site) -> None:
        if site.graph is not None and any(
            self.tracer.sets_of(tensor).any() for tensor in tensors_of(site.graph)
        ):
            self.fields.add(site.name)
        if site.name == self._name and site.output:
            site.output = site.output._replace(value=self._marked(site.output.value))
        elif site.name == self._name:
            site.value = self._marked(site.value)

    def _marked(self, value: Tensor) -> Tensor:
        value = value.clone()
        self.tracer.assign(value, np.ones((), np.int64))
        return value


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
        if site.is_latent:
            raise ValueError(
                f"The latent {site.name!r} is a pseudolikelihood, which is no density, so its "
                "parameters' posterior would be wrong. Use the graph itself."
            )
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
