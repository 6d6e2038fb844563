"""Gibbs sampling of a model with several latents. A chain is a list of blocks, which take turns."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.mcmc.blocks.base import Block, Statistics
from pyro_disco.mcmc.blocks.nuts import NutsBlock, continuous_latents
from pyro_disco.mcmc.blocks.site_sweep import SiteSweep
from pyro_disco.mcmc.runs import Run, sweeps_of_step
from pyro_disco.mcmc.sites import BoundModel, Sites, Values, latent_fields, latent_values
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior


class JointChain:
    """NUTS on any continuous latents, then a sweep of each field."""

    def __init__(self, model: BoundModel, start: Values, nuts_options: dict[str, Any]) -> None:
        rng = new_rng()
        self._model = model
        with torch.no_grad():
            sites = model.run(start)
        self.sites = sites
        self._nuts = NutsBlock(model, sites, nuts_options) if continuous_latents(sites) else None
        self._sweeps = [
            SiteSweep(model, sites, name, name in start, rng) for name in latent_fields(sites)
        ]
        self.blocks: list[Block] = [self._nuts] if self._nuts else []
        self.blocks += self._sweeps

    def start(self, temperature: float, warmup_steps: int) -> None:
        """The fields go first, because NUTS needs labels that are possible."""
        for sweep in self._sweeps:
            self.sites, _ = sweep.step(self.sites, temperature)
        if self._nuts:
            self._nuts.start(self.sites, warmup_steps)

    def step(self, temperature: float) -> Statistics:
        statistics: Statistics = {}
        for block in self.blocks:
            self.sites, own = block.step(self.sites, temperature)
            statistics |= own
        return statistics | {"energy": _energy(self.sites), "temperature": temperature}

    @torch.no_grad()
    def move_to(self, values: Values) -> None:
        self.sites = self._model.run(latent_values(self.sites) | values)


@torch.no_grad()
def _energy(sites: Sites) -> float:
    """Minus the log density, without the observed fields or the latent ones' normalisers."""
    terms = [-site.log_terms() for site in sites.values() if site.graph is None]
    terms += [graph._energy(sites[name].value) for name, graph in latent_fields(sites).items()]
    return sum(float(in_float64(own).sum()) for own in terms)


class JointRun(Run):
    """The chains take turns, each with blocks of its own."""

    def __init__(
        self,
        model: BoundModel,
        sites: Sites,
        num_chains: int,
        warmup_steps: int,
        starts: Values,
        start_temperature: float,
        nuts_options: dict[str, Any],
    ) -> None:
        self._template = latent_values(sites)
        self._graphs = latent_fields(sites)
        self.fields = list(self._graphs)
        self.devices = {name: value.device for name, value in self._template.items()}

        cooling_share = _COOLING_SHARE if continuous_latents(sites) else 1
        self._schedule = cooling(start_temperature, 1.0, int(warmup_steps * cooling_share))

        options = dict(nuts_options)
        init_strategy = options.pop("init_strategy", model.init_strategy)
        model = replace(model, init_strategy=init_strategy)
        starts = self._read_values(starts, num_chains)
        self._chains = [
            JointChain(model, _row(starts, chain), options) for chain in range(num_chains)
        ]
        self._statistics: list[list[Statistics]] = [[] for _ in self._chains]
        for chain in self._chains:
            chain.start(self._schedule[0], warmup_steps)

    def advance(self, num_sweeps: int = 1) -> None:
        step = len(self._statistics[0])
        temperature = sweeps_of_step(self._schedule, step, 1)[-1]
        for chain, record in zip(self._chains, self._statistics, strict=True):
            statistics = [chain.step(temperature) for _ in range(num_sweeps)]
            if any(own.get("diverging") for own in statistics):  # thinning must not hide one
                statistics[-1]["diverging"] = True
            record.append(statistics[-1])

    def draws(self) -> dict[str, np.ndarray]:
        draws = {}
        for name in self._template:
            values = torch.stack([chain.sites[name].value for chain in self._chains])
            if name in self.fields:
                values = values.byte()
            draws[name] = values.numpy(force=True)
        return draws

    def report(self, chain: int) -> Statistics:
        record = self._statistics[chain]
        names = record[0] if record else ()
        report = {name: np.array([step[name] for step in record]) for name in names}
        for block in self._chains[chain].blocks:
            report |= block.report()
        return report

    def logging(self) -> dict[str, str]:
        last = self._statistics[0][-1]
        names = [name for name in ("energy", "step_size") if name in last]
        return {name.replace("_", " "): f"{last[name]:.6g}" for name in names}

    def restart_from(self, values: Values) -> None:
        checked = self._read_values(values, 1)
        self._chains[0].move_to(_row(checked, 0))

    def _read_values(self, values: Values, num_chains: int) -> Values:
        return {name: self._read_value(name, value, num_chains) for name, value in values.items()}

    def _read_value(self, name: str, value: Tensor, num_chains: int) -> Tensor:
        like = self._template.get(name)
        if like is None or value.shape != (num_chains, *like.shape):
            shapes = {name: tuple(value.shape) for name, value in self._template.items()}
            raise ValueError(
                f"initial_params[{name!r}] fits no latent. Each chain takes any of the shapes "
                f"{shapes}."
            )
        if name in self.fields:
            labels = self._graphs[name]._flat_labels(f"initial_params[{name!r}]", value)
            value = labels.reshape(value.shape)
        return value.detach().to(like.dtype).to(like.device, copy=True)


def _row(values: Values, chain: int) -> Values:
    return {name: value[chain] for name, value in values.items()}
