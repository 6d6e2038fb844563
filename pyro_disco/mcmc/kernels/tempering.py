"""Parallel tempering: of a field alone in SIMD lanes, and of larger models by whole chains."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pyro_disco.fields.chains.schedules import coupling_strengths
from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.kernels.base import FieldKernel
from pyro_disco.mcmc.model.bound import BoundModel, Model
from pyro_disco.mcmc.model.sites import (
    Heat,
    Sites,
    Values,
    field_energy,
    latent_values,
)
from pyro_disco.mcmc.model.survey import survey
from pyro_disco.mcmc.running.chain_runs import JointRun
from pyro_disco.mcmc.running.runs import FieldRun, Run, suits_a_field_run
from pyro_disco.runtime.checks import check_count, check_positive, new_rng, warn
from pyro_disco.runtime.precision import in_float64

_FIRST_ROUND = 16
_LEAST_SWAP_RATE = 0.05


class ParallelTempering(FieldKernel):
    """Gibbs sampling with hotter replicas, which carry the chain between a field's modes.

    Even and odd pairs of rungs take turns to swap. The ladder adapts in the first half of the
    warm-up; its ``temperatures`` and ``swap_rates`` are in the run's diagnostics.

    :param model: a Pyro model that :class:`Gibbs` takes. With other latents beside its field, or
        terms that couple pixels, the likelihood is tempered too, and each rung costs a step of that
        kernel.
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
        model, sites = survey(model)
        if suits_a_field_run(model, sites):
            return _TemperingRun(self, model, sites, num_chains, warmup_steps, starts)
        new_chain = partial(TemperedChain, self.num_temperatures, self.max_temperature)
        return JointRun(new_chain, model, sites, num_chains, warmup_steps, starts, np.ones(1), {})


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
        self._adaptation_steps = _adaptation_steps(self._warmup_steps)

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


class TemperedChain:
    """Rung β samples prior × (fields × likelihood)^β. The rungs keep their tuning, and swap states.

    A field whose partition function is unknown and varies stays at β = 1, so that it cancels.
    """

    def __init__(
        self,
        num_rungs: int,
        max_temperature: float | None,
        model: BoundModel,
        start: Values,
        nuts_options: dict[str, Any],
    ) -> None:
        self._rng = new_rng()
        self._heats = [Heat() for _ in range(num_rungs)]
        self._replicas = [
            JointChain(replace(model, heat=heat), start, nuts_options) for heat in self._heats
        ]
        self._routes = self._replicas[0].routes
        for heat in self._heats:
            heat.exempt = set(self._routes.exchanged)
        self._ladder = Ladder(1, num_rungs, max_temperature or _hot_enough(self.sites))
        self._set_heats()
        self._num_steps = 0

    @property
    def sites(self) -> Sites:
        return self._replicas[0].sites

    def start(self, temperature: float, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._adaptation_steps = _adaptation_steps(warmup_steps)
        for replica in self._replicas:
            replica.start(temperature, warmup_steps)

    def step(self, temperature: float) -> Statistics:
        if self._num_steps in self._adaptation_steps:
            self._ladder.adapt()
            self._set_heats()
        statistics = [replica.step(temperature) for replica in self._replicas]
        self._swap(parity=self._num_steps % 2)
        self._num_steps += 1
        if self._num_steps == self._warmup_steps and self._adaptation_steps:
            self._ladder.check_rates()
        return statistics[0] | {"energy": self._replicas[0].energy()}

    def move_to(self, values: Values) -> None:
        self._replicas[0].move_to(values)

    def report(self) -> Statistics:
        return self._replicas[0].report() | {
            "temperatures": 1 / self._ladder.betas[0],
            "swap_rates": self._ladder.swap_rates[0],
        }

    def _set_heats(self) -> None:
        for replica, heat, beta in zip(
            self._replicas, self._heats, self._ladder.betas[0], strict=True
        ):
            heat.beta = float(beta)
            replica.move_to({})

    def _swap(self, parity: int) -> None:
        energies = list(map(self._tempered_energy, self._replicas, self._heats))
        chances = self._ladder.swap_chances(np.array([[energies]]))[0, 0]
        for rung in range(parity, len(chances), 2):
            if self._rng.random() < chances[rung]:
                colder, hotter = self._replicas[rung : rung + 2]
                colder_values = latent_values(colder.sites)
                colder.move_to(latent_values(hotter.sites))
                hotter.move_to(colder_values)

    def _tempered_energy(self, replica: JointChain, heat: Heat) -> float:
        """What β multiplies."""
        total = 0.0
        for name, site in replica.sites.items():
            if name in self._routes.constant:
                total += field_energy(site) if site.is_latent else 0.0
            elif heat.applies_to(site):
                total -= float(in_float64(site.log_terms().detach()).sum()) / heat.beta
        return total


def _hot_enough(sites: Sites) -> float:
    """A temperature at which the couplings hardly matter, and all the data count as one datum."""
    temperatures = [2.0, sum(site.value.numel() for site in sites.values() if not site.is_latent)]
    for site in sites.values():
        if site.graph is not None:
            temperatures.append(coupling_strengths(site.graph._potentials())[1])
    return float(max(temperatures))


class Ladder:
    """The inverse temperatures (B, rung), from 1 downwards, and how often neighbours swap."""

    def __init__(self, num_graphs: int, num_rungs: int, max_temperature: float) -> None:
        self.betas = np.tile(np.geomspace(1, 1 / max_temperature, num_rungs), (num_graphs, 1))
        self._forget()

    @property
    def swap_rates(self) -> np.ndarray:
        return self._chances / max(self._num_records, 1)

    def swap_chances(self, energies: np.ndarray) -> np.ndarray:
        """(chain, B, rung − 1), from the energies (chain, B, rung). They count in the rates."""
        chances = np.exp(np.minimum(np.diff(self.betas) * np.diff(energies), 0))
        self._chances += chances.mean(0)
        self._num_records += 1
        return chances

    def adapt(self) -> None:
        """Move the inner rungs so that all pairs refuse equally often (Syed et al. 2022)."""
        for betas, rates in zip(self.betas, self.swap_rates, strict=True):
            barrier = np.append(0, np.cumsum(1 - rates + 1e-3))
            betas[:] = np.interp(np.linspace(0, barrier[-1], len(betas)), barrier, betas)
        self._forget()

    def check_rates(self) -> None:
        rate = self.swap_rates.min()
        if rate < _LEAST_SWAP_RATE:
            warn(
                f"Some neighbouring temperatures swap only {rate:.1%} of the time, so tempering "
                "does little. Raise num_temperatures, or lower max_temperature."
            )

    def _forget(self) -> None:
        self._chances = np.zeros_like(self.betas[:, 1:])
        self._num_records = 0


def _adaptation_steps(warmup_steps: int) -> set[int]:
    """Rounds that double in length, up to half of the warm-up."""
    rounds = (warmup_steps >> halvings for halvings in range(1, warmup_steps.bit_length()))
    return {step for step in rounds if step >= _FIRST_ROUND}
