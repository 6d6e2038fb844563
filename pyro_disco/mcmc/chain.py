"""One chain over several latents: a list of blocks, which take turns."""

from typing import Any, Protocol

import torch

from pyro_disco.mcmc.blocks.base import Block, Statistics
from pyro_disco.mcmc.blocks.continuous import ContinuousBlock
from pyro_disco.mcmc.blocks.exchange import ExchangeBlock
from pyro_disco.mcmc.blocks.shortcut import Shortcut
from pyro_disco.mcmc.blocks.site_sweep import SiteSweep
from pyro_disco.mcmc.conditional import Conditional
from pyro_disco.mcmc.routes import choose_routes
from pyro_disco.mcmc.sites import (
    BoundModel,
    Sites,
    Values,
    continuous_latents,
    field_energy,
    latent_fields,
    latent_values,
)
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64

_MOST_SLOPES = 2**25


class Chain(Protocol):
    """What a run asks of its chains."""

    @property
    def sites(self) -> Sites: ...

    def start(self, temperature: float, warmup_steps: int) -> None: ...

    def step(self, temperature: float) -> Statistics: ...

    def move_to(self, values: Values) -> None: ...

    def report(self) -> Statistics: ...


class JointChain:
    """The fields' parameters, then any other continuous latents, then a sweep of each field."""

    def __init__(
        self,
        model: BoundModel,
        start: Values,
        nuts_options: dict[str, Any],
        cluster_moves: bool = True,
    ) -> None:
        self._rng = rng = new_rng()
        self._model = model
        with torch.no_grad():
            sites = model.run(start)
        self.sites = sites
        self.routes = routes = choose_routes(model, sites)
        without_log_prob = routes.constant + routes.exchanged

        self._parameter_blocks: list[ExchangeBlock | ContinuousBlock] = []
        if routes.parameters:
            density = Conditional(model, sites, routes.parameters, without_log_prob)
            exchange = ExchangeBlock(density, routes.exchanged, routes.constant, rng)
            self._parameter_blocks.append(exchange)
        self._continuous: ContinuousBlock | None = None
        if others := [name for name in continuous_latents(sites) if name not in routes.parameters]:
            density = Conditional(model, sites, others, without_log_prob)
            self._continuous = ContinuousBlock(density, without_log_prob, nuts_options, rng)
            self._parameter_blocks.append(self._continuous)
        self._sweeps = [
            SiteSweep(model, sites, name, name in start, rng, cluster_moves)
            for name in latent_fields(sites)
        ]
        self.blocks: list[Block] = [*self._parameter_blocks, *self._sweeps]
        self._shortcut: Shortcut | None = None
        self._num_steps = 0

    def start(self, temperature: float, warmup_steps: int) -> None:
        """The fields go first, because the others need labels that are possible."""
        for sweep in self._sweeps:
            self.sites, _ = sweep.step(self.sites, temperature)
        for block in self._parameter_blocks:
            block.start(self.sites, warmup_steps)
        self._warmup_steps = warmup_steps

    @torch.no_grad()
    def step(self, temperature: float) -> Statistics:
        self._review_shortcut()
        self._num_steps += 1
        statistics: Statistics = {}
        if self._shortcut and self._continuous and self._continuous.would_only_jump:
            self.sites = self._shortcut.step(self.sites)
            statistics = self._continuous.skip()
        else:
            for block in self.blocks:
                self.sites, traced = block.step(self.sites, temperature)
                statistics |= traced
        if self._num_steps > self._warmup_steps and self._model.heat.beta == 1:
            for sweep in self._sweeps:
                sweep.evidence.check_rounding()
        return statistics | {"energy": self.energy(), "temperature": temperature}

    def _review_shortcut(self) -> None:
        """During the warm-up, drop it when it is refused too often, and now and then try again."""
        step = self._num_steps
        if step > self._warmup_steps:
            return
        if self._shortcut and not self._shortcut.is_accepted:
            self._shortcut = None
        attempts = [1 + self._warmup_steps * eighths // 8 for eighths in range(2, 7)]
        if step == attempts[-1] or (step in attempts and self._shortcut is None):
            self._shortcut = self._new_shortcut()

    def _new_shortcut(self) -> Shortcut | None:
        continuous = self._continuous
        if continuous is None or continuous.jump is None or len(self.blocks) != 2:
            return None
        fields = latent_fields(self.sites)
        if len(fields) != 1 or not fields.keys() <= set(self.routes.constant):
            return None
        (graph,) = fields.values()
        num_slopes = graph.shape().numel() * graph.num_labels * continuous.density.size
        if self._model.heat.beta != 1 or num_slopes > _MOST_SLOPES:
            return None
        root = continuous.jump.root
        try:
            return Shortcut(continuous.density, self._sweeps[0], self.sites, root, self._rng)
        except ValueError:  # the model fails one sd away
            return None

    @torch.no_grad()
    def move_to(self, values: Values) -> None:
        self.sites = self._model.run(latent_values(self.sites) | values)

    def report(self) -> Statistics:
        return {name: value for block in self.blocks for name, value in block.report().items()}

    @torch.no_grad()
    def energy(self) -> float:
        """Minus the log density, without the observed fields or the latent ones' normalisers."""
        terms = [-site.log_terms() for site in self.sites.values() if site.graph is None]
        total = sum(float(in_float64(term).sum()) for term in terms)
        return total + sum(field_energy(self.sites[name]) for name in latent_fields(self.sites))
