"""Runs of separate chains: of blocks over several latents, or of Pyro's NUTS."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.blocks.chain import Chain
from pyro_disco.mcmc.model.sites import (
    BoundModel,
    Sites,
    Values,
    continuous_latents,
    latent_fields,
    latent_values,
)
from pyro_disco.mcmc.running.runs import sweeps_of_step
from pyro_disco.mcmc.running.workers import SeparateChainsRun, Step
from pyro_disco.pyro_internals import RecordingNUTS

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior

NewChain = Callable[[BoundModel, Values, dict[str, Any]], Chain]  # from a start and NUTS's options


class JointRun(SeparateChainsRun):
    """Chains over a field and other latents."""

    def __init__(
        self,
        new_chain: NewChain,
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
        chains = [new_chain(model, _row(starts, chain), options) for chain in range(num_chains)]
        for chain in chains:
            chain.start(self._schedule[0], warmup_steps)
        super().__init__(chains, [model.model, model.args, model.kwargs, init_strategy])

    def _sweep(self, chain: Chain, step: int) -> Statistics:
        return chain.step(sweeps_of_step(self._schedule, step, 1)[-1])

    def _draw_of(self, chain: Chain) -> dict[str, np.ndarray]:
        draw = {}
        for name in self._template:
            value = chain.sites[name].value
            draw[name] = (value.byte() if name in self.fields else value).numpy(force=True)
        return draw

    def restart_from(self, values: Values) -> None:
        checked = self._read_values(values, 1)
        self._chains[0].move_to(_row(checked, 0))
        self._latest[0] = Step(self._draw_of(self._chains[0]), {})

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


class NutsRun(SeparateChainsRun):
    """Pyro's NUTS on a whole model, with the statistics that Pyro's own runner drops."""

    def __init__(
        self, kernel: NUTS, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values
    ) -> None:
        if kernel.model is None:
            raise ValueError("This NUTS has no model. Run a potential_fn under Pyro's MCMC.")
        if any(len(value) != num_chains for value in starts.values()):
            raise ValueError(f"initial_params needs a leading axis of the {num_chains} chains.")
        chains = [
            _NutsChain(kernel, model, warmup_steps, _row(starts, chain))
            for chain in range(num_chains)
        ]
        self.fields = []
        self.devices = {name: value.device for name, value in chains[0].values().items()}
        potentials = [chain.nuts.potential_fn for chain in chains]
        super().__init__(chains, [kernel.model, *potentials])

    def _sweep(self, chain: "_NutsChain", step: int) -> Statistics:
        return chain.step()

    def _draw_of(self, chain: "_NutsChain") -> dict[str, np.ndarray]:
        return {name: value.numpy(force=True) for name, value in chain.values().items()}

    def restart_from(self, values: Values) -> None:
        raise NotImplementedError("Only the field kernels restart their chains.")


class _NutsChain:
    def __init__(self, kernel: NUTS, model: BoundModel, warmup_steps: int, starts: Values) -> None:
        self.nuts = RecordingNUTS.like(kernel, starts)
        with torch.enable_grad():
            self.nuts.setup(warmup_steps, *model.args, **model.kwargs)
        self._free: dict[str, Tensor] = self.nuts.initial_params
        self._steps_to_adapt = warmup_steps
        if not self._free:
            raise ValueError("model has no continuous latent for NUTS to move.")
        if unknown := sorted(starts.keys() - self._free.keys()):
            raise ValueError(f"initial_params names {unknown}. The latents are {list(self._free)}.")

    def step(self) -> Statistics:
        with torch.enable_grad():
            self._free, statistics = self.nuts.sample_with_statistics(self._free)
        self._steps_to_adapt -= 1
        return statistics

    def values(self) -> Values:
        transforms: Any = self.nuts.transforms
        return {name: transforms[name].inv(free.detach()) for name, free in self._free.items()}

    def report(self) -> Statistics:
        return self.nuts.diagnostics() if self._steps_to_adapt < 0 else {}


def _row(values: Values, chain: int) -> Values:
    return {name: value[chain] for name, value in values.items()}
