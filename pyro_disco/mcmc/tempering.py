"""Parallel tempering."""

from functools import partial
from typing import Any

import numpy as np

from pyro_disco.fields.chains.schedules import coupling_strengths
from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.joint import JointRun
from pyro_disco.mcmc.kernel import FieldKernel
from pyro_disco.mcmc.ladder import Ladder, adaptation_steps
from pyro_disco.mcmc.replicas import TemperedChain
from pyro_disco.mcmc.runs import FieldRun, Run
from pyro_disco.mcmc.sites import BoundModel, Model, Values, has_one_field_alone
from pyro_disco.runtime.checks import check_count, check_positive


class ParallelTempering(FieldKernel):
    """Gibbs sampling with hotter replicas, which carry the chain between a field's modes.

    Even and odd pairs of rungs take turns to swap. The ladder adapts in the first half of the
    warm-up; its ``temperatures`` and ``swap_rates`` are in the run's diagnostics.

    :param model: a Pyro model that :class:`Gibbs` takes. With other latents beside its field, the
        likelihood is tempered too, and each rung costs a step of that kernel.
    :param num_temperatures: the rungs of the ladder, each with a replica of every chain.
    :param max_temperature: of the hottest rung; by default, one at which the couplings hardly
        matter, and with other latents the data neither.
    """

    def __init__(
        self,
        model: Model,
        num_temperatures: int = 16,
        max_temperature: float | None = None,
    ) -> None:
        super().__init__(model)
        self.num_temperatures = check_count("num_temperatures", num_temperatures, minimum=2)
        if max_temperature is not None and check_positive("max_temperature", max_temperature) <= 1:
            raise ValueError(
                f"max_temperature must be above 1, not {max_temperature}. Leave it out for a "
                "default."
            )
        self.max_temperature = max_temperature

    def start(self, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values) -> Run:
        """Start some chains. The runners call this.

        :param model: the model with its arguments.
        :param num_chains: how many chains to start.
        :param warmup_steps: the steps before the first kept draw.
        :param starts: the initial values of any latents, each (num_chains, *site's shape).
        """
        sites = model.survey()
        if has_one_field_alone(sites):
            return _TemperingRun(self, model, sites, num_chains, warmup_steps, starts)
        new_chain = partial(TemperedChain, self.num_temperatures, self.max_temperature)
        return JointRun(new_chain, model, sites, num_chains, warmup_steps, starts, 1.0, {})


class _TemperingRun(FieldRun):
    def __init__(self, kernel: ParallelTempering, *arguments: Any) -> None:
        self._num_rungs = kernel.num_temperatures
        super().__init__(*arguments)
        _, coupling_per_variable = coupling_strengths(self._potentials)
        self._prepare(kernel.max_temperature or max(coupling_per_variable, 2.0))

    def _start_chains(self, labels: np.ndarray | None) -> BaseChains:
        replicas = None if labels is None else labels.repeat(self._num_rungs, 0)
        return start_chains(
            self._potentials, self._num_chains * self._num_rungs, self._rng, replicas
        )

    def _adopt(self, labels: np.ndarray) -> None:
        replicas = self._chains.labels.copy()
        replicas[self._replicas[..., 0], self._graphs[:, 0]] = labels
        super()._adopt(replicas)

    def _prepare(self, hottest: float) -> None:
        num_graphs = self._potentials.num_graphs
        self._ladder = Ladder(num_graphs, self._num_rungs, hottest)
        # Replicas stay in their lanes, and swap rungs. This is (chain, B, rung).
        lanes = np.arange(self._chains.num_chains).reshape(self._num_chains, 1, -1)
        self._replicas = lanes.repeat(num_graphs, 1)
        self._graphs = np.arange(num_graphs)[:, None]
        self._parity = 0
        self._adaptation_steps = adaptation_steps(self._warmup_steps)

    def _move(self, step: int, num_sweeps: int) -> float:
        if step in self._adaptation_steps:
            self._ladder.adapt()
        for _ in range(num_sweeps):
            temperatures = np.empty((1, len(self._graphs), self._chains.num_chains))
            temperatures[0, self._graphs, self._replicas] = 1 / self._ladder.betas
            self._chains.sweep(temperatures)
            self._swap()
        if step + 1 == self._warmup_steps and self._adaptation_steps:
            self._ladder.check_rates()
        return 1.0

    def _swap(self) -> None:
        energies = self._chains.energies()[self._replicas, self._graphs]
        chances = self._ladder.swap_chances(energies)
        colder = self._replicas[..., self._parity : -1 : 2]
        hotter = self._replicas[..., self._parity + 1 :: 2]
        accepted = self._rng.random(colder.shape) < chances[..., self._parity :: 2]
        colder[accepted], hotter[accepted] = hotter[accepted], colder[accepted]
        self._parity ^= 1

    def _current_labels(self) -> np.ndarray:
        return self._chains.labels_of(self._replicas[..., 0])

    def _current_energies(self) -> np.ndarray:
        return self._chains.energies()[self._replicas[..., 0], self._graphs[:, 0]]

    def report(self, chain: int) -> dict[str, Any]:
        shape = (*self._graph.batch_shape, -1)
        return super().report(chain) | {
            "temperatures": (1 / self._ladder.betas).reshape(shape),
            "swap_rates": self._ladder.swap_rates.reshape(shape),
        }

    def logging(self) -> dict[str, str]:
        return super().logging() | {"least swap rate": f"{self._ladder.swap_rates.min():.2f}"}
