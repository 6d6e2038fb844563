"""What a chain asks of its blocks, and what it tells them."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.conditional import Conditional
from pyro_disco.mcmc.model.routes import Routes
from pyro_disco.mcmc.model.sites import Sites, Values

Statistics = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """One chain before its first step, with the kernel's options."""

    model: BoundModel
    sites: Sites
    initial_params: Values  # the other latents have only a stand-in or a default start
    routes: Routes
    rng: np.random.Generator
    nuts_options: dict[str, Any]
    cluster_moves: bool
    bridged: set[str] = field(default_factory=set)  # the sites that follow a switch with a bridge

    def density_of(self, names: list[str]) -> Conditional:
        left_out = [name for name, movers in self.routes.movers.items() if movers.isdisjoint(names)]
        left_out += self.routes.exchanged
        left_out += [name for name, site in self.sites.items() if site.is_white]
        return Conditional(self.model, self.sites, names, left_out)


class Block(Protocol):
    """A move of some of one chain's latents, given all the others."""

    latents: list[str]

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        """A block for some of these latents, which have none yet; or None if it suits none."""

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        """The sites from which the chain takes its first step."""

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        """The model's sites after the move, and numbers to trace, under ArviZ's names.

        At temperature 1 the move must leave the posterior unchanged. Other blocks, or the user,
        may have changed any value since the last call. Steps count from 0, warm-up included.
        """

    def report(self) -> Statistics:
        """What to add to the chain's diagnostics."""
