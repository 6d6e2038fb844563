"""Runs of separate chains: of blocks over several latents, or of Pyro's NUTS."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import NUTS
from torch import Tensor

from pyro_disco.implicit.latent import NoiseAsLatent, under
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.blocks.chain import Chain
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.sites import Sites, Values, drawn_as_labels, draws_of
from pyro_disco.mcmc.running.runs import sweeps_of_step
from pyro_disco.mcmc.running.workers import SeparateChainsRun, Step
from pyro_disco.pyro_internals import RecordingNUTS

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
        schedule: np.ndarray,
        nuts_options: dict[str, Any],
    ) -> None:
        """``schedule`` holds the temperatures at the start and in the first steps."""
        self._sites = sites
        self._template = draws_of(sites)
        self.fields = drawn_as_labels(sites)
        self.devices = {name: value.device for name, value in self._template.items()}
        self.dtypes = {name: value.dtype for name, value in self._template.items()}
        self._schedule = schedule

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
        for name, value in draws_of(chain.sites).items():
            draw[name] = (value.byte() if name in self.fields else value).numpy(force=True)
        return draw

    def restart_from(self, values: Values) -> None:
        present = draws_of(self._chains[0].sites)
        changed = {
            name: value
            for name, value in values.items()
            if name not in present or not torch.equal(value, present[name][None].to(value))
        }
        checked = self._read_values(changed, 1)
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
        site = self._sites.get(name)
        if site is None:
            raise ValueError(
                f"The Implicit site {name!r} starts from its noise, which a value does not tell. "
                "Leave it out of initial_params."
            )
        if site.graph is not None:
            value = site.graph._flat_labels(f"initial_params[{name!r}]", value).reshape(value.shape)
        elif site.is_discrete and not site.distribution.support.check(value.to(like.device)).all():
            raise ValueError(f"initial_params[{name!r}] is no value of that site. Change it.")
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
        self.dtypes = {name: value.dtype for name, value in chains[0].values().items()}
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
        self._model = model
        self._noise = NoiseAsLatent()
        self.nuts.model = under(self._noise, model.model)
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
        values = {name: transforms[name].inv(free.detach()) for name, free in self._free.items()}
        if not self._noise.sources:
            return values
        with torch.no_grad():
            traced = poutine.trace(poutine.condition(self.nuts.model, values))
            nodes = traced.get_trace(*self._model.args, **self._model.kwargs).nodes
        values |= {name: nodes[name]["value"] for name in self._noise.sources}
        return {name: value for name, value in values.items() if name not in self._noise.is_white}

    def report(self) -> Statistics:
        return self.nuts.report() if self._steps_to_adapt < 0 else {}


def _row(values: Values, chain: int) -> Values:
    return {name: value[chain] for name, value in values.items()}
