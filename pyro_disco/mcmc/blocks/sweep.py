"""Move the labels of one site, given the model's other latents."""

from typing import Self

import numpy as np
import torch

from pyro_disco.fields.chains.state import BaseChains, Chains
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.cells import CellMoves
from pyro_disco.mcmc.blocks.linear import LinearMoves
from pyro_disco.mcmc.blocks.normalisers import steps_of_tests
from pyro_disco.mcmc.blocks.plateaus import Responses, check_responses
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.routes import other_value
from pyro_disco.mcmc.model.sites import Sites, latent_values, read_labels
from pyro_disco.mcmc.model.terms import agree

# On a small field, further sweeps cost far less than finding the likelihood again.
_CHEAP_VISITS = 4096
_MOST_SWEEPS = 4
_MOST_SEARCHES = 100  # steps, for labels under which the data are possible
_SECOND_CHECK = 100  # steps after the warm-up, for a plateau that the chain met late
_LATE_GAIN = 0.3  # of the stand-ins, in the second half of the warm-up


class SweepBlock:
    """By Gibbs sweeps and cluster moves; or cell by cell, where terms couple the labels.

    It keeps its packed graph from step to step, for as long as only energies change.
    """

    def __init__(self, setup: Setup, name: str) -> None:
        """Unless the user has given the labels, they start at random."""
        self.name = name
        self.latents = [name]
        self.cluster_moves = setup.cluster_moves
        self._rng = setup.rng
        self._heat = setup.model.heat
        self._bridged = setup.bridged
        self._has_labels = name in setup.initial_params
        self._chains: BaseChains | None = None
        self._cells: CellMoves | None = None
        self._linear: LinearMoves | None = None

        sites = setup.sites
        self.likelihood = FieldLikelihood(setup.model, sites, name, setup.routes)
        posterior = self.likelihood.posterior(latent_values(sites))
        if not self.likelihood.holds_at_random(setup.rng):
            self.likelihood.terms.widen()
            posterior = self.likelihood.posterior(latent_values(sites))
        if self._has_labels:
            read_labels(name, sites[name].label_graph, posterior, sites[name].labels[None])

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        names = [name for name in latents if setup.sites[name].has_labels]
        return cls(setup, names[0]) if names else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        self._tests = steps_of_tests(warmup_steps)
        for _ in range(_MOST_SEARCHES):
            sites = self._move(sites, -1, temperature)
            if self._cells is None or self._cells.sums(sites).min() > -FORBIDDEN / 2:
                break
        return sites

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        sites = self._move(sites, step, temperature)
        if step >= self._warmup_steps and self._heat.beta == 1:
            self.likelihood.check_rounding()
        return sites, {}

    def report(self) -> Statistics:
        return {"coupled_sites": {self.name: list(self._cells.sums.bins)}} if self._cells else {}

    def _move(self, sites: Sites, step: int, temperature: float) -> Sites:
        terms = self.likelihood.terms
        posterior = self._posterior_at(sites)
        labels = sites[self.name].labels.numpy(force=True).astype(np.uint8)
        labels = labels.reshape(1, *posterior.fixed.shape)
        if terms.is_coupled:
            moved = self._move_cells(sites, posterior, labels, step, temperature)
        else:
            moved = self._sweep(posterior, labels, temperature)
        if moved is not None:
            return moved
        # Other latents have changed the model's form, so that move was none of this posterior.
        terms.widen()
        return self._move(sites, step, temperature)

    def _posterior_at(self, sites: Sites) -> Potentials:
        """Below the only latent, it changes only with the heat."""
        values, cells = latent_values(sites), self._cells
        is_as_it_was = len(values) == 1 and self.likelihood.beta == self._heat.beta == 1
        if cells and is_as_it_was and cells.form is self.likelihood.terms.form:
            return cells.potentials
        return self.likelihood.posterior(values)

    def _sweep(self, posterior: Potentials, labels: np.ndarray, temperature: float) -> Sites | None:
        chains = self._chains_on(posterior, labels)
        temperature /= self.likelihood.beta
        num_sweeps = min(1 + _CHEAP_VISITS // labels.size, _MOST_SWEEPS)
        chains.mix(np.full(num_sweeps, temperature))
        if temperature == 1:
            chains.check_precision()
        return self.likelihood.check(torch.from_numpy(chains.labels))

    def _chains_on(self, posterior: Potentials, labels: np.ndarray) -> BaseChains:
        chains = self._chains
        if isinstance(chains, Chains) and chains.can_set_energies(posterior):
            chains.set_energies(posterior)
            chains.labels = labels
            return chains
        self._chains = start_chains(posterior, 1, self._rng, labels if self._has_labels else None)
        self._chains.may_move_clusters = self.cluster_moves
        self._has_labels = True
        return self._chains

    def _cells_on(self, posterior: Potentials, sites: Sites, step: int) -> CellMoves:
        terms, cells, warmup_steps = self.likelihood.terms, self._cells, self._warmup_steps
        if cells is None or cells.form is not terms.form:
            cells = CellMoves(terms, posterior, self._rng)
            is_plain = len(cells.coupled) and not terms.exchanged
            self._linear = LinearMoves(self.likelihood, cells) if is_plain else None
            self._responses = Responses(cells.form.footprints.shape[0])
        is_new, self._cells = cells is not self._cells, cells
        cells.set_energies(posterior)
        if self._linear and (is_new or step <= warmup_steps):
            self._linear.stand_in.find(cells)
        if step < warmup_steps:
            cells.plan(_LATE_GAIN if 2 * step > warmup_steps else 1.0)
        elif is_new or step == warmup_steps:
            cells.plan(0.0)
        if terms.exchanged and (is_new or step in self._tests):
            other = {self.name: other_value(sites[self.name])}
            nearby = terms.model.run(latent_values(sites) | other)
            cells.normalisers.test(sites, [nearby], step, warmup_steps)
        return cells

    def _move_cells(
        self, sites: Sites, posterior: Potentials, labels: np.ndarray, step: int, temperature: float
    ) -> Sites | None:
        likelihood = self.likelihood

        def run(state: np.ndarray) -> Sites:
            return likelihood.run_at(torch.from_numpy(state))

        if not self._has_labels:
            labels = self._chains_on(posterior, labels).labels
            sites = run(labels)
        cells = self._cells_on(posterior, sites, step)
        state = labels.flatten()
        is_first_draw = step == self._warmup_steps and self._heat.beta == 1
        if self._linear and self._linear.is_accepted and not is_first_draw:
            return self._linear.move(
                state, sites, temperature, self._rng, step < self._warmup_steps
            )
        changes = self._responses.next_step() if 2 * step >= self._warmup_steps else None
        totals = cells.move(state, sites, run, temperature, likelihood.beta, changes)
        if step - self._warmup_steps in (0, _SECOND_CHECK) and self._heat.beta == 1:
            known = self._linear.stand_in.names if self._linear else []
            is_flat = self._responses.pop_flat()
            check_responses(likelihood, cells, state, is_flat, {*known, *self._bridged})
        moved = likelihood.check(torch.from_numpy(state))
        is_one_term = len(totals) == 1 and cells.form.footprints.nnz == len(state)
        return moved if moved and (is_one_term or agree(cells.sums(moved), totals)) else None
