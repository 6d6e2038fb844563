"""The state of a run, kept apart from the kernel that describes it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch

from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.routes import choose_routes
from pyro_disco.mcmc.model.sites import (
    Sites,
    Values,
    has_one_field_alone,
    latent_fields,
    latent_values,
    read_labels,
)
from pyro_disco.runtime.checks import new_rng


class Run(ABC):
    """Some chains. Values that go in or out have a leading axis of chains."""

    fields: list[str]  # the names of the sites that hold labels
    devices: dict[str, torch.device]  # of every latent
    dtypes: dict[str, torch.dtype]  # as the model has them

    @abstractmethod
    def advance(self, num_sweeps: int = 1) -> None: ...

    def steps(self, sweeps_by_step: Sequence[int]) -> Generator[None, None, None]:
        """Take all the steps that are left, and pause after each. Some runs then work ahead."""
        for num_sweeps in sweeps_by_step:
            self.advance(num_sweeps)
            yield

    def forget_after(self, num_steps: int) -> None:  # noqa: B027
        """Drop the traces of a step that was interrupted."""

    @abstractmethod
    def draws(self) -> dict[str, np.ndarray]:
        """The current draws, with labels as uint8. They may change at the next step."""

    @abstractmethod
    def restart_from(self, values: Values) -> None: ...

    @abstractmethod
    def report(self, chain: int) -> dict[str, Any]:
        """One chain's traces, warm-up included."""

    @abstractmethod
    def logging(self) -> dict[str, str]: ...


@torch.no_grad()
def suits_a_field_run(model: BoundModel, sites: Sites) -> bool:
    """Whether a field is the only latent, and each term below it follows one pixel."""
    if not has_one_field_alone(sites):
        return False
    (name,) = latent_fields(sites)
    if list(sites)[-1] == name:
        return True
    routes = choose_routes(model, sites)
    likelihood = FieldLikelihood(model, sites, name, routes)
    likelihood.probe(latent_values(sites))
    return not likelihood.terms.is_coupled and likelihood.holds_at_random(new_rng())


class FieldRun(Run):
    """Chains over a model's only latent, a field, with any likelihood folded into its unaries."""

    _metropolis = False
    _only_minimises = False

    def __init__(
        self, model: BoundModel, sites: Sites, num_chains: int, warmup_steps: int, starts: Values
    ) -> None:
        if not suits_a_field_run(model, sites):
            raise ValueError(
                "This kernel takes one field alone, above terms that each follow one pixel. Use "
                "Gibbs."
            )
        (self._name,) = latent_fields(sites)
        self._graph = sites[self._name].label_graph
        self.fields = [self._name]
        self.devices = {self._name: self._graph._unary.device}
        self.dtypes = {self._name: torch.long}
        self._shape = tuple(self._graph.shape())
        self._num_chains = num_chains
        self._warmup_steps = warmup_steps
        self._rng = new_rng()
        self._temperatures: list[float] = []

        if list(sites)[-1] == self._name:
            potentials, constants = self._graph._potentials(with_copies=True), 0
        else:
            likelihood = FieldLikelihood(model, sites, self._name)
            potentials = likelihood.posterior(latent_values(sites))
            likelihood.check_rounding()
            constants = likelihood.constants
        self._potentials, self._constants = potentials.without_constants()
        self._constants = self._constants + constants
        self._energies = np.empty((0, num_chains, self._potentials.num_graphs))

        labels = self._read_labels(starts) if starts else None
        self._chains = self._start_chains(labels)

    @abstractmethod
    def _move(self, step: int, num_sweeps: int) -> float:
        """Take a step, and return its temperature."""

    def advance(self, num_sweeps: int = 1) -> None:
        step = len(self._temperatures)
        self._temperatures.append(self._move(step, num_sweeps))
        energies = self._current_energies()
        if step >= self._warmup_steps:
            self._potentials.check_precision(energies, only_order_matters=self._only_minimises)
        self._record_energies(step, energies + self._constants)

    def forget_after(self, num_steps: int) -> None:
        del self._temperatures[num_steps:]

    def _record_energies(self, step: int, energies: np.ndarray) -> None:
        """In one array that doubles.

        A small array for each step would land where the last draw was freed, and keep malloc from
        using that room for the next. A run that keeps no draws would then grow by one a step.
        """
        if step >= len(self._energies):
            room = np.full((step + 1, *energies.shape), np.nan)
            self._energies = np.concatenate([self._energies, room])
        self._energies[step] = energies

    def draws(self) -> dict[str, np.ndarray]:
        return {self._name: self._current_labels().reshape(-1, *self._shape)}

    def restart_from(self, values: Values) -> None:
        self._adopt(self._read_labels(values))

    def report(self, chain: int) -> dict[str, Any]:
        num_steps = len(self._temperatures)
        energies = self._energies[:num_steps, chain].copy()
        return {
            "energy": energies.reshape(-1, *self._graph.batch_shape),
            "temperature": np.array(self._temperatures),
        }

    def logging(self) -> dict[str, str]:
        last_step = len(self._temperatures) - 1
        return {"energy": f"{sum(self._energies[last_step, 0].tolist()):.6g}"}

    def _start_chains(self, labels: np.ndarray | None) -> BaseChains:
        return start_chains(
            self._potentials, self._num_chains, self._rng, labels, metropolis=self._metropolis
        )

    def _adopt(self, labels: np.ndarray) -> None:
        self._chains.labels = labels

    def _current_labels(self) -> np.ndarray:
        return self._chains.labels

    def _current_energies(self) -> np.ndarray:
        return self._chains.energies()

    def _read_labels(self, values: Values) -> np.ndarray:
        shape = (self._num_chains, *self._shape)
        if set(values) != {self._name} or tuple(values[self._name].shape) != shape:
            raise ValueError(
                f"initial_params must hold only {self._name!r}, with labels of shape {self._shape} "
                "for each chain."
            )
        return read_labels(self._name, self._graph, self._potentials, values[self._name])


def sweeps_of_step(schedule: np.ndarray, step: int, num_sweeps: int) -> np.ndarray:
    """B warm-up steps cover B + 1 temperatures, two in the first. Later ones stay at the last."""
    if step + 1 < len(schedule):
        first = step + 1 if step else 0
        return schedule[first : step + 2]
    return schedule[-1:].repeat(num_sweeps)
