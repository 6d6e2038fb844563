"""One chain over several latents: a list of blocks, which take turns."""

import math
from typing import Any, Protocol

import torch

from pyro_disco.mcmc.blocks.base import Block, Setup, Statistics
from pyro_disco.mcmc.blocks.bridge import BridgeBlock
from pyro_disco.mcmc.blocks.continuous import ContinuousBlock
from pyro_disco.mcmc.blocks.exchange import ExchangeBlock
from pyro_disco.mcmc.blocks.slices import SliceBlock
from pyro_disco.mcmc.blocks.surrogate import SurrogateBlock
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.blocks.walk import WalkBlock
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.routes import choose_routes
from pyro_disco.mcmc.model.sites import (
    Sites,
    Values,
    field_energy,
    latent_fields,
    latent_values,
)
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64

# Each latent goes to the first kind of block that claims it. The blocks also step in this order.
BLOCKS: list[type[Block]] = [
    ExchangeBlock,
    SurrogateBlock,
    ContinuousBlock,
    WalkBlock,
    SliceBlock,
    BridgeBlock,
    SweepBlock,
]


class Chain(Protocol):
    """What a run asks of its chains."""

    @property
    def sites(self) -> Sites: ...

    def start(self, temperature: float, warmup_steps: int) -> None: ...

    def step(self, temperature: float) -> Statistics: ...

    def move_to(self, values: Values) -> None: ...

    def report(self) -> Statistics: ...


class JointChain:
    """Every latent is in one block, and a step of the chain is a step of each."""

    def __init__(
        self,
        model: BoundModel,
        start: Values,
        nuts_options: dict[str, Any],
        cluster_moves: bool = True,
        kinds: list[type[Block]] | None = None,
    ) -> None:
        rng = new_rng()
        self._model = model
        with torch.no_grad():
            self.sites = model.run(start)
        self.routes = choose_routes(model, self.sites)
        self.setup = Setup(model, self.sites, start, self.routes, rng, nuts_options, cluster_moves)
        self.blocks = _choose_blocks(self.setup, kinds or BLOCKS)
        self._num_steps = 0

    @torch.no_grad()
    def start(self, temperature: float, warmup_steps: int) -> None:
        """Counts go first and then fields, because the others need values that are possible."""
        self._warmup_steps = warmup_steps
        fields = latent_fields(self.sites).keys()
        for block in sorted(
            self.blocks,
            key=lambda block: (not isinstance(block, WalkBlock), fields.isdisjoint(block.latents)),
        ):
            self.sites = block.start(self.sites, temperature, warmup_steps)

    @torch.no_grad()
    def step(self, temperature: float) -> Statistics:
        step = self._num_steps
        self._num_steps += 1
        statistics = self._move(step, temperature)
        energy = self.energy()
        if step >= self._warmup_steps and energy == math.inf:
            raise ValueError(
                "The chain has found no values under which the data are possible. Pass "
                "initial_params that fit them, with start_temperature=1; or give a hard constraint "
                "a slope, as a narrow Normal has."
            )
        return statistics | {"energy": energy, "temperature": temperature}

    def _move(self, step: int, temperature: float) -> Statistics:
        statistics: Statistics = {}
        for block in self.blocks:
            self.sites, traced = block.step(self.sites, step, temperature)
            statistics |= traced
        return statistics

    @torch.no_grad()
    def move_to(self, values: Values) -> None:
        self.sites = self._model.run(latent_values(self.sites) | values)

    def report(self) -> Statistics:
        report: Statistics = {}
        for block in self.blocks:
            for key, value in block.report().items():
                report[key] = report.get(key, {}) | value if isinstance(value, dict) else value
        return report

    @torch.no_grad()
    def energy(self) -> float:
        """Minus the log density, without white noise, observed fields or any normaliser."""
        others = [site for site in self.sites.values() if site.graph is None and not site.is_white]
        terms = [-site.log_terms() for site in others]
        total = sum(float(in_float64(term).sum()) for term in terms)
        return total + sum(field_energy(self.sites[name]) for name in latent_fields(self.sites))


def _choose_blocks(setup: Setup, kinds: list[type[Block]]) -> list[Block]:
    blocks = []
    unclaimed = list(latent_values(setup.sites))
    for kind in kinds:
        while unclaimed and (block := kind.claim(setup, unclaimed)):
            blocks.append(block)
            unclaimed = [name for name in unclaimed if name not in block.latents]
    assert not unclaimed
    return blocks
