"""Parallel tempering of a model with several latents: a whole chain on each rung."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyro_disco.fields.chains.schedules import coupling_strengths
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.chain import JointChain
from pyro_disco.mcmc.ladder import Ladder, adaptation_steps
from pyro_disco.mcmc.sites import BoundModel, Heat, Sites, Values, field_energy, latent_values
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.precision import in_float64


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
        exempt = set(self._routes.exchanged)
        for name, site in self.sites.items():
            is_approximate = isinstance(site.distribution, Pseudolikelihood) and site.is_latent
            if is_approximate and name not in self._routes.constant:
                exempt.add(name)
        for heat in self._heats:
            heat.exempt = exempt
        self._ladder = Ladder(1, num_rungs, max_temperature or _hot_enough(self.sites))
        self._set_heats()
        self._num_steps = 0

    @property
    def sites(self) -> Sites:
        return self._replicas[0].sites

    def start(self, temperature: float, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._adaptation_steps = adaptation_steps(warmup_steps)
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
