"""Simulated annealing."""

import numpy as np

from pyro_disco.fields.chains.schedules import END_TEMPERATURE, START_TEMPERATURE, cooling
from pyro_disco.mcmc.blocks.annealed import AnnealedChain
from pyro_disco.mcmc.kernels.base import FieldKernel
from pyro_disco.mcmc.model.bound import BoundModel, Model
from pyro_disco.mcmc.model.sites import Values
from pyro_disco.mcmc.model.survey import survey
from pyro_disco.mcmc.running.chain_runs import JointRun
from pyro_disco.mcmc.running.runs import FieldRun, Run, suits_a_field_run, sweeps_of_step
from pyro_disco.runtime.checks import check_positive, warn

_FEWEST_USEFUL_STEPS = 10


class SimulatedAnnealing(FieldKernel):
    """Minimise the energy of a latent :class:`FactorGraph`: Algorithm 2 of the DTF supplement.

    It cools over the warm-up. Each draw is the best labelling that its chain has seen, where the
    paper keeps the last; so the draws are not a posterior. Two-label pairwise graphs move by the
    Metropolis rule.

    :param model: a Pyro model that :class:`Gibbs` takes. With other latents, the result is their
        joint mode with the labels. An :class:`Implicit` latent has none, and is refused.
    :param start_temperature: of the first sweep.
    :param end_temperature: of the last sweep of the warm-up, and of all later ones.
    """

    draws_are_posterior = False

    def __init__(
        self,
        model: Model,
        start_temperature: float = START_TEMPERATURE,
        end_temperature: float = END_TEMPERATURE,
    ) -> None:
        super().__init__(model)
        self.start_temperature = check_positive("start_temperature", start_temperature)
        self.end_temperature = check_positive("end_temperature", end_temperature)
        if end_temperature > start_temperature:
            raise ValueError(
                "end_temperature is above start_temperature. Swap them: annealing cools."
            )

    def start(self, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values) -> Run:
        """Start some chains. The runners call this.

        :param model: the model with its arguments.
        :param num_chains: how many chains to start.
        :param warmup_steps: the steps before the first kept draw.
        :param starts: the initial values of any latents, each (num_chains, *site's shape).
        """
        model, sites = survey(model)
        if warmup_steps < _FEWEST_USEFUL_STEPS and not self._is_asked_for_types:
            warn(
                f"SimulatedAnnealing cools over the warm-up, and {warmup_steps} steps will leave "
                "it far from the minimum. Pass warmup_steps=200 or more; Pyro's default is "
                "num_samples."
            )
        schedule = cooling(self.start_temperature, self.end_temperature, warmup_steps)
        if not suits_a_field_run(model, sites):
            return JointRun(
                AnnealedChain, model, sites, num_chains, warmup_steps, starts, schedule, {}
            )
        run = _AnnealingRun(model, sites, num_chains, warmup_steps, starts)
        run.prepare(schedule)
        return run


class _AnnealingRun(FieldRun):
    _metropolis = True
    _only_minimises = True

    def prepare(self, schedule: np.ndarray) -> None:
        self._schedule = schedule
        self._adopt(self._chains.labels)

    def _adopt(self, labels: np.ndarray) -> None:
        self._best_labels = labels.copy()
        super()._adopt(self._best_labels)
        self._best_energies = self._chains.energies()

    def _move(self, step: int, num_sweeps: int) -> float:
        temperatures = sweeps_of_step(self._schedule, step, num_sweeps)
        self._chains.sweep(temperatures)
        energies = self._chains.energies()
        improved = energies < self._best_energies
        if improved.any():
            self._best_labels[improved] = self._chains.labels[improved]
            self._best_energies = np.minimum(energies, self._best_energies)
        return temperatures[-1]

    def _current_labels(self) -> np.ndarray:
        return self._best_labels

    def _current_energies(self) -> np.ndarray:
        """The moving chain's while it cools, and the draws' after."""
        has_cooled = len(self._temperatures) > self._warmup_steps
        return self._best_energies if has_cooled else self._chains.energies()
