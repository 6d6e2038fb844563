"""Split a latent into parts that share no term, so that one run of the model judges them all."""

import numpy as np
from torch import Tensor

from pyro_disco.mcmc.blocks.base import Setup
from pyro_disco.mcmc.model.sites import Sites, latent_values
from pyro_disco.mcmc.model.terms import Sums, Terms, agree


class Parts:
    def __init__(self, setup: Setup, name: str) -> None:
        self.terms = Terms(setup.model, setup.sites, name, setup.routes)
        self._number()

    def _number(self) -> None:
        self.of_entry, of_term = self.terms.components()
        self.sums = Sums(self.terms, of_term, self.of_entry.max() + 1)

    def run(self, sites: Sites, value: Tensor) -> Sites:
        return self.terms.model.run(latent_values(sites) | {self.terms.name: value})

    def are_apart(self, found: np.ndarray, expected: np.ndarray) -> bool:
        """Whether parts that did not move kept their density. If not, they are one from now on.

        A generator may mix its batch, and other latents may change the model's form.
        """
        if not self.of_entry.any() or agree(found, expected):
            return True
        self.terms.widen()
        self._number()
        return False
