"""The Gibbs sampler."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyro_disco.checks import check_positive
from pyro_disco.fields.schedules import START_TEMPERATURE, cooling
from pyro_disco.mcmc.kernel import FieldKernel


class Gibbs(FieldKernel):
    """Gibbs sampling of a model's latent :class:`FactorGraph`: Algorithm 1 of the DTF supplement.

    ``warmup_steps=B`` runs B + 1 sweeps that cool geometrically to temperature 1. Each draw is one more sweep.

    :param start_temperature: 1 turns the cooling off, and so keeps the influence of ``initial_params``.

    >>> import pyro, torch
    >>> from pyro_disco import FactorGraph
    >>> def model():
    ...     pyro.sample("y", FactorGraph.grid(energies=torch.zeros(4, 4, 2), pair_energies={(0, 1): -torch.eye(2)}))
    >>> mcmc = pyro.infer.MCMC(Gibbs(model), num_samples=20, warmup_steps=10, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples()["y"].shape
    torch.Size([20, 4, 4])
    """

    def __init__(self, model: Callable[..., Any], start_temperature: float = START_TEMPERATURE) -> None:
        super().__init__(model)
        self.start_temperature = check_positive("start_temperature", start_temperature)

    def _prepare(self, warmup_steps: int) -> None:
        self._schedule = cooling(self.start_temperature, 1.0, warmup_steps)

    def _move(self, step: int, num_sweeps: int) -> float:
        temperatures = sweeps_of_step(self._schedule, step, num_sweeps)
        self._chains.sweep(temperatures)
        return temperatures[-1]


def sweeps_of_step(schedule: np.ndarray, step: int, num_sweeps: int) -> np.ndarray:
    """B warm-up steps cover the B + 1 temperatures, two in the first. Later steps stay at the last."""
    if step + 1 < len(schedule):
        return schedule[step + 1 if step else 0 : step + 2]
    return schedule[-1:].repeat(num_sweeps)
