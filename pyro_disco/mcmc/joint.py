"""Gibbs sampling of a model with several latents: each field in turn, then NUTS."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.continuous import ContinuousBlock
from pyro_disco.mcmc.evidence import Evidence
from pyro_disco.mcmc.runs import Run, read_labels, sweeps_of_step
from pyro_disco.mcmc.sites import BoundModel, Sites, Values, latent_fields, latent_values
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior


class JointChain:
    def __init__(self, model: BoundModel, start: Values, options: dict[str, Any]) -> None:
        self._model, self._rng = model, new_rng()
        with torch.no_grad():
            sites = model.run(start)
        self.values, self._graphs = latent_values(sites), latent_fields(sites)
        self._evidence = {name: Evidence(model, name) for name in self._graphs}
        self._unstarted = self._graphs.keys() - start.keys()
        self.continuous = (
            ContinuousBlock(model, sites, options) if len(self.values) > len(self._graphs) else None
        )
        for name, evidence in self._evidence.items():
            posterior = evidence.posterior(self.values)
            evidence.check_at_random(self._rng)
            if name in start:
                read_labels(name, self._graphs[name], posterior, start[name][None])

    def sweep(self, temperatures: np.ndarray) -> float:
        """Update the labels of every field, and return the energy."""
        for name, evidence in self._evidence.items():
            posterior, old = evidence.posterior(self.values), self.values[name]
            labels = old.cpu().numpy().astype(np.uint8).reshape(1, *posterior.fixed.shape)
            chains = start_chains(
                posterior, 1, self._rng, None if name in self._unstarted else labels
            )
            chains.sweep(temperatures)
            if temperatures[-1] == 1:
                chains.check_precision()
            self.values = self.values | {
                name: torch.from_numpy(chains.labels.reshape(old.shape)).to(old)
            }
            sites = evidence.check(self.values[name])
        self._unstarted, self.sites = set(), sites
        if self.continuous:
            self.continuous.check(sites)
        return _energy(sites)

    @torch.no_grad()
    def move_to(self, values: Values) -> None:
        self.values = self.values | values
        self.sites = self._model.run(self.values)

    def step(self, temperatures: np.ndarray) -> dict[str, Any]:
        statistics: dict[str, Any] = {}
        if self.continuous:
            self.values, statistics = self.continuous.step(self.sites)
        return statistics | {"energy": self.sweep(temperatures), "temperature": temperatures[-1]}


@torch.no_grad()
def _energy(sites: Sites) -> float:
    """Minus the log density, without the latent fields' partition functions or the observed fields."""
    terms = [-site.log_terms() for site in sites.values() if site.graph is None]
    terms += [graph._energy(sites[name].value) for name, graph in latent_fields(sites).items()]
    return sum(float(in_float64(own).sum()) for own in terms)


class JointRun(Run):
    """The chains take turns, each with a NUTS of its own."""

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
        self._template, self._graphs = latent_values(sites), latent_fields(sites)
        self.fields, self.devices = (
            list(self._graphs),
            {name: value.device for name, value in self._template.items()},
        )
        options = dict(nuts_options)
        model = replace(model, init_strategy=options.pop("init_strategy", model.init_strategy))
        starts = self._read_values(starts, num_chains)
        self._chains = [
            JointChain(model, {name: value[chain] for name, value in starts.items()}, options)
            for chain in range(num_chains)
        ]
        has_nuts = len(self._template) > len(self.fields)
        self._schedule = cooling(
            start_temperature, 1.0, int(warmup_steps * (_COOLING_SHARE if has_nuts else 1))
        )
        self._statistics: list[list[dict[str, Any]]] = [[] for _ in self._chains]
        for chain in self._chains:
            chain.sweep(self._schedule[:1])
            if chain.continuous:
                chain.continuous.start(chain.sites, warmup_steps)

    def advance(self, num_sweeps: int = 1) -> None:
        temperatures = sweeps_of_step(self._schedule, len(self._statistics[0]), 1)[-1:]
        for chain, record in zip(self._chains, self._statistics, strict=True):
            steps = [chain.step(temperatures) for _ in range(num_sweeps)]
            if any(step.get("diverging") for step in steps):  # thinning must not hide one
                steps[-1]["diverging"] = True
            record.append(steps[-1])

    def draws(self) -> dict[str, np.ndarray]:
        stacks = {
            name: torch.stack([chain.values[name] for chain in self._chains])
            for name in self._template
        }
        return {
            name: (stack.byte() if name in self.fields else stack).numpy(force=True)
            for name, stack in stacks.items()
        }

    def report(self, chain: int) -> dict[str, Any]:
        record, continuous = self._statistics[chain], self._chains[chain].continuous
        traces = (
            {key: np.array([step[key] for step in record]) for key in record[0]} if record else {}
        )
        return traces | (continuous.report() if continuous else {})

    def logging(self) -> dict[str, str]:
        last = self._statistics[0][-1]
        return {
            key.replace("_", " "): f"{last[key]:.6g}"
            for key in ("energy", "step_size")
            if key in last
        }

    def restart_from(self, values: Values) -> None:
        self._chains[0].move_to(
            {name: value[0] for name, value in self._read_values(values, 1).items()}
        )

    def _read_values(self, values: Values, num_chains: int) -> Values:
        checked: dict[str, Tensor] = {}
        for name, value in values.items():
            if name not in self._template or value.shape != (
                num_chains,
                *self._template[name].shape,
            ):
                shapes = {name: tuple(value.shape) for name, value in self._template.items()}
                raise ValueError(
                    f"initial_params[{name!r}] fits no latent. Each chain takes any of the shapes {shapes}."
                )
            if name in self.fields:
                value = (
                    self._graphs[name]
                    ._flat_labels(f"initial_params[{name!r}]", value)
                    .reshape(value.shape)
                )
            like = self._template[name]
            checked[name] = value.detach().to(like.dtype).to(like.device, copy=True)
        return checked
