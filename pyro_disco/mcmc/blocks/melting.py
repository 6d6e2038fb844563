"""Take a field's labels down to where some of their data count for nothing, or up from there."""

from typing import NamedTuple

import numpy as np
import torch

from pyro_disco.fields.chains.state import Chains
from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.blocks.cells import CellMoves
from pyro_disco.mcmc.blocks.linear import LinearStandIn
from pyro_disco.mcmc.compiled.linear import Linear, sweep_linear
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Values

_HIGHEST_ENERGY = 50.0  # on the way, so that a label may pass from forbidden to allowed


class End(NamedTuple):
    """The likelihood's energies at one value of the switches, as far as sweeps can take them."""

    kept: np.ndarray  # (pixel, label)
    melted: np.ndarray
    linear: Linear | None


class Melting:
    def __init__(self, likelihood: FieldLikelihood, rng: np.random.Generator) -> None:
        self._likelihood = likelihood
        self._rng = rng
        self._stand_in = LinearStandIn(likelihood)
        self._chains: Chains | None = None
        self._cells: CellMoves | None = None

    def end_at(self, values: Values, is_melted: np.ndarray, adapts: bool) -> End:
        """``is_melted`` is for each term."""
        likelihood, terms = self._likelihood, self._likelihood.terms
        likelihood.posterior(values)
        if terms.is_coupled and (self._cells is None or self._cells.form is not terms.form):
            self._cells = CellMoves(terms, likelihood.prior, self._rng)
            adapts = True
        if self._cells and adapts:
            self._stand_in.find(self._cells)
        self._is_melted = is_melted
        bins = terms.form.owners + 1
        kept, melted = (likelihood.energies_of(bins * part) for part in (~is_melted, is_melted))
        linear = self._stand_in.read() if self._stand_in.names else None
        return End(kept.clip(max=_HIGHEST_ENERGY), melted.clip(max=_HIGHEST_ENERGY), linear)

    @property
    def linear_sites(self) -> list[str]:
        return self._stand_in.names

    def sweep(self, state: np.ndarray, end: End, share: float, temperature: float) -> np.ndarray:
        """In place, there and back, which is its own reverse. Returns each pixel's part in the
        change of the likelihood's energy, of which the melted terms count by ``share``."""
        prior, beta = self._likelihood.prior, self._likelihood.beta
        energies = end.kept + share * end.melted
        unary = prior.unary_array + energies.reshape(prior.unary.shape) / beta
        potentials = prior.with_unary(torch.from_numpy(unary))
        pixels = np.arange(len(state))
        changes = -energies[pixels, state]
        if end.linear is None or self._cells is None:
            chains = self._chains_on(potentials, state)
            for backwards in (False, True):
                chains.sweep_in_order(np.full(1, temperature / beta), backwards=backwards)
            state[:] = chains.labels.ravel()
        else:
            cells = self._cells
            cells.set_energies(potentials)
            shares = np.where(self._stand_in.by_datum(self._is_melted), share, 1)
            linear = end.linear._replace(factors=end.linear.factors * shares)
            pairs = np.append(cells.free, cells.free[::-1])[:, None].repeat(2, 1)
            uniforms = self._rng.random(len(pairs))
            changes += sweep_linear(
                *cells.packed, linear, state, pairs, beta, temperature, uniforms
            )
        return changes + energies[pixels, state]

    def _chains_on(self, potentials: Potentials, state: np.ndarray) -> Chains:
        if self._chains and self._chains.can_set_energies(potentials):
            self._chains.set_energies(potentials)
        else:
            self._chains = Chains(potentials, 1, self._rng)
        self._chains.labels = state.reshape(1, *potentials.fixed.shape)
        return self._chains
