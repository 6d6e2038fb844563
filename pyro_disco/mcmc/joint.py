"""A run of chains over a field and other latents."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.chain import Chain
from pyro_disco.mcmc.runs import sweeps_of_step
from pyro_disco.mcmc.sites import (
    BoundModel,
    Sites,
    Values,
    continuous_latents,
    latent_fields,
    latent_values,
)
from pyro_disco.mcmc.turns import Step, TurnsRun

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior

NewChain = Callable[[BoundModel, Values, dict[str, Any]], Chain]  # from a start and NUTS's options


class JointRun(TurnsRun):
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


def _row(values: Values, chain: int) -> Values:
    return {name: value[chain] for name, value in values.items()}
