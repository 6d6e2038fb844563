"""A Gibbs sweep over the labels of one field, given the model's other latents."""

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.chains.state import BaseChains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks.base import Statistics
from pyro_disco.mcmc.evidence import Evidence
from pyro_disco.mcmc.runs import read_labels
from pyro_disco.mcmc.sites import BoundModel, Sites, latent_fields, latent_values, same_tensors


class SiteSweep:
    """It keeps its packed graph from step to step, for as long as only the unaries change."""

    def __init__(
        self, model: BoundModel, sites: Sites, name: str, is_given: bool, rng: np.random.Generator
    ) -> None:
        """Unless the field's labels in ``sites`` are given by the user, it starts at random."""
        self._name = name
        self._rng = rng
        self._has_labels = is_given
        self._chains: BaseChains | None = None
        self._packed_factors: list[Tensor] = []

        self._evidence = Evidence(model, name)
        posterior = self._evidence.posterior(latent_values(sites))
        self._evidence.check_at_random(rng)
        if is_given:
            read_labels(name, latent_fields(sites)[name], posterior, sites[name].value[None])

    def step(self, sites: Sites, temperature: float) -> tuple[Sites, Statistics]:
        old = sites[self._name].value
        posterior = self._evidence.posterior(latent_values(sites))
        labels = old.cpu().numpy().astype(np.uint8).reshape(1, *posterior.fixed.shape)

        chains = self._chains_on(posterior, labels)
        chains.sweep(np.array([temperature]))
        if temperature == 1:
            chains.check_precision()

        new = torch.from_numpy(chains.labels.reshape(old.shape)).to(old, copy=True)
        return self._evidence.check(new), {}

    def report(self) -> Statistics:
        return {}

    def _chains_on(self, posterior: Potentials, labels: np.ndarray) -> BaseChains:
        """Kept chains draw exactly what new ones would."""
        factors = [
            part
            for group in posterior.factors
            for part in (group.energies, group.index, group.variables)
        ]
        chains = self._chains
        if (
            chains is not None
            and chains.can_set_unary(posterior)
            and same_tensors(factors, self._packed_factors)
        ):
            chains.set_unary(posterior)
            chains.reseed(self._rng)
            if not np.array_equal(chains.labels, labels):
                chains.labels = labels
            return chains

        self._chains = start_chains(posterior, 1, self._rng, labels if self._has_labels else None)
        self._has_labels = True
        # Copies, because a model may change its tables in place.
        self._packed_factors = [part.detach().clone() for part in factors]
        return self._chains
