"""Gibbs sweeps and cluster moves over the labels of one field, given the model's other latents."""

from typing import Self

import numpy as np
import torch

from pyro_disco.fields.chains.state import BaseChains, Chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Sites, latent_fields, latent_values, read_labels

# On a small field, further sweeps cost far less than finding the likelihood again.
_CHEAP_VISITS = 4096
_MOST_SWEEPS = 4


class SweepBlock:
    """It keeps its packed graph from step to step, for as long as only energies change."""

    def __init__(self, setup: Setup, name: str) -> None:
        """Unless the user has given the field's labels, it starts at random."""
        self.name = name
        self.latents = [name]
        self.cluster_moves = setup.cluster_moves
        self._heat = setup.model.heat
        self._rng = setup.rng
        self._has_labels = name in setup.initial_params
        self._chains: BaseChains | None = None

        sites = setup.sites
        self.likelihood = FieldLikelihood(setup.model, name)
        posterior = self.likelihood.posterior(latent_values(sites))
        self.likelihood.check_at_random(setup.rng)
        if self._has_labels:
            read_labels(name, latent_fields(sites)[name], posterior, sites[name].value[None])

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        fields = [name for name in latent_fields(setup.sites) if name in latents]
        return cls(setup, fields[0]) if fields else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        return self._sweep(sites, temperature)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        sites = self._sweep(sites, temperature)
        if step >= self._warmup_steps and self._heat.beta == 1:
            self.likelihood.check_rounding()
        return sites, {}

    def report(self) -> Statistics:
        return {}

    def _sweep(self, sites: Sites, temperature: float) -> Sites:
        old = sites[self.name].value
        posterior = self.likelihood.posterior(latent_values(sites))
        labels = old.cpu().numpy().astype(np.uint8).reshape(1, *posterior.fixed.shape)

        chains = self._chains_on(posterior, labels)
        temperature /= self._heat.beta_of(sites[self.name])
        num_sweeps = min(1 + _CHEAP_VISITS // labels.size, _MOST_SWEEPS)
        chains.mix(np.full(num_sweeps, temperature))
        if temperature == 1:
            chains.check_precision()

        new = torch.from_numpy(chains.labels.reshape(old.shape)).to(old, copy=True)
        return self.likelihood.check(new)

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
