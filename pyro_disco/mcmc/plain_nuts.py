"""Pyro's NUTS on a whole model, with the statistics that Pyro's own runner drops."""

from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.sites import BoundModel, Values
from pyro_disco.mcmc.turns import TurnsRun
from pyro_disco.pyro_internals import RecordingNUTS


class NutsRun(TurnsRun):
    def __init__(
        self, kernel: NUTS, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values
    ) -> None:
        if kernel.model is None:
            raise ValueError("This NUTS has no model. Run a potential_fn under Pyro's MCMC.")
        if any(len(value) != num_chains for value in starts.values()):
            raise ValueError(f"initial_params needs a leading axis of the {num_chains} chains.")
        chains = [
            _Chain(
                kernel, model, warmup_steps, {name: rows[chain] for name, rows in starts.items()}
            )
            for chain in range(num_chains)
        ]
        self.fields = []
        self.devices = {name: value.device for name, value in chains[0].values().items()}
        potentials = [chain.nuts.potential_fn for chain in chains]
        super().__init__(chains, [kernel.model, *potentials])

    def _sweep(self, chain: "_Chain", step: int) -> Statistics:
        return chain.step()

    def _draw_of(self, chain: "_Chain") -> dict[str, np.ndarray]:
        return {name: value.numpy(force=True) for name, value in chain.values().items()}

    def restart_from(self, values: Values) -> None:
        raise NotImplementedError("Only the field kernels restart their chains.")


class _Chain:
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
