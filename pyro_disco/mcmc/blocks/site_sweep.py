"""Gibbs sweeps and cluster moves over the labels of one field, given the model's other latents."""

import numpy as np
import torch

from pyro_disco.fields.chains.state import BaseChains, Chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.evidence import Evidence
from pyro_disco.mcmc.runs import read_labels
from pyro_disco.mcmc.sites import BoundModel, Sites, latent_fields, latent_values

# On a small field, further sweeps cost far less than finding the evidence again.
_CHEAP_VISITS = 4096
_MOST_SWEEPS = 4


class SiteSweep:
    """It keeps its packed graph from step to step, for as long as only energies change."""

    def __init__(
        self,
        model: BoundModel,
        sites: Sites,
        name: str,
        is_given: bool,
        rng: np.random.Generator,
        cluster_moves: bool = True,
    ) -> None:
        """Unless the field's labels in ``sites`` are given by the user, it starts at random."""
        self.name = name
        self.cluster_moves = cluster_moves
        self._heat = model.heat
        self._rng = rng
        self._has_labels = is_given
        self._chains: BaseChains | None = None

        self.evidence = Evidence(model, name)
        posterior = self.evidence.posterior(latent_values(sites))
        self.evidence.check_at_random(rng)
        if is_given:
            read_labels(name, latent_fields(sites)[name], posterior, sites[name].value[None])

    def step(self, sites: Sites, temperature: float) -> tuple[Sites, Statistics]:
        old = sites[self.name].value
        posterior = self.evidence.posterior(latent_values(sites))
        labels = old.cpu().numpy().astype(np.uint8).reshape(1, *posterior.fixed.shape)

        chains = self._chains_on(posterior, labels)
        temperature /= self._heat.beta_of(sites[self.name])
        num_sweeps = min(1 + _CHEAP_VISITS // labels.size, _MOST_SWEEPS)
        chains.mix(np.full(num_sweeps, temperature))
        if temperature == 1:
            chains.check_precision()

        new = torch.from_numpy(chains.labels.reshape(old.shape)).to(old, copy=True)
        return self.evidence.check(new), {}

    def report(self) -> Statistics:
        return {}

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
