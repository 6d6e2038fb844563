"""Find what the rest of a model says about each pixel of a field.

For the terms that follow one pixel, their owner, L runs with the whole field at one label give the
likelihood. Terms that couple pixels are left to the moves that the model itself judges.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT64
from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.routes import Routes
from pyro_disco.mcmc.model.sites import Sites, Values, within_counts
from pyro_disco.mcmc.model.terms import Terms, differ, is_nan

_COARSE_STEP = 0.1  # between neighbouring floats, where rounding starts to distort the odds
_ENOUGH_STEPS = 100


class FieldLikelihood:
    """The terms of a model's log density, under each label of the pixel that they follow."""

    def __init__(
        self, model: BoundModel, sites: Sites, name: str, routes: Routes | None = None
    ) -> None:
        self.terms = Terms(model, sites, name, routes)
        self._name = name
        self._site = sites[name]
        self._shape = self._site.label_graph.shape()

    def probe(self, values: Values, free: Values | None = None) -> None:
        """Find every term under every label, given the other values. Gradients may reach them."""
        self._values, self._free = values, free
        self._sites = self.run_at(torch.zeros(self._shape, dtype=torch.long))
        self.sites_by_label = [self._sites]
        self.terms_by_label = [self.terms.by_site(self._sites)]
        for label in range(1, self.graph.num_labels):
            everywhere = torch.tensor(label).expand(self._shape.numel())
            sites = self.run_at(within_counts(self.graph, everywhere))
            self.sites_by_label.append(sites)
            self.terms_by_label.append(self.terms.by_site(sites))
            self.terms.check_fields(self._sites, sites)
        self._table = np.stack([self._uncoupled(terms) for terms in self.terms_by_label])
        epsilons = [_epsilon(terms) for terms in self.terms_by_label[0].values()]
        self._epsilons = np.repeat(epsilons, list(self.terms.form.sizes.values()))
        self.best = self._table.max(0)  # (term,)

    def owners_of(self, site: str) -> np.ndarray:
        """The flat pixel that each of a site's terms follows alone, or −1."""
        return self.terms.split(self.terms.form.owners)[site]

    @torch.no_grad()
    def posterior(self, values: Values, free: Values | None = None) -> Potentials:
        """The field given the other values. ``constants`` (B,) holds what it leaves out."""
        self.probe(values, free)
        graph, best = self.graph, self.best
        bins = self.terms.form.owners + 1  # the first is for terms without an owner
        energies = self.energies = self.energies_of(bins)
        prior, constants = graph._potentials(with_copies=True).without_constants()
        self.constants = constants - self._by_pixel(bins, best).reshape(prior.num_graphs, -1).sum(1)
        self.prior = prior
        # The chains divide the field's energy by its temperature, so they must not divide these.
        self.beta = self.terms.model.heat.beta_of(self._sites[self._name])
        unary = prior.unary_array + energies.reshape(prior.unary.shape) / self.beta
        posterior = prior.with_unary(torch.from_numpy(unary))
        if prior.widest > MOST_IN_FLOAT64:
            prior.check_precision(posterior.unary_array.min(-1))
        is_hopeless = (best[(bins > 0) | (len(values) == 1)] <= -FORBIDDEN).any()
        if is_hopeless or not (posterior.allowed.all() or posterior.allowed.any(-1).all()):
            raise ImpossibleError(
                f"Some pixel of {self._name!r} has no label under which the data are possible. "
                "Widen the likelihood, or pass initial_params that fit the data."
            )
        return posterior

    def energies_of(self, bins: np.ndarray) -> np.ndarray:
        """(pixel, label), of the terms whose bin is 1 + their pixel. Bin 0 is left out."""
        # Counting each term from its best label keeps a large constant from swamping the others.
        energies = np.stack([self._by_pixel(bins, self.best - row) for row in self._table], 1)
        energies[energies >= FORBIDDEN / 2] = np.inf
        return energies

    def _by_pixel(self, bins: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return np.bincount(bins, terms, 1 + self._shape.numel())[1:].astype(float)

    @torch.no_grad()
    def check(self, labels: Tensor) -> Sites | None:
        """The model's sites at these labels, or None if the table does not give their terms.

        That happens where other latents have changed the model's form.
        """
        sites = self.run_at(labels)
        self.terms.check_fields(self._sites, sites)
        term_labels = labels.flatten().cpu().numpy()[self.terms.form.owners.clip(min=0)]
        expected = self._table[term_labels, np.arange(len(term_labels))]
        found = self._uncoupled(self.terms.by_site(sites))
        return None if differ(found, expected, 2 * abs(expected) * self._epsilons).any() else sites

    def holds_at_random(self, rng: np.random.Generator, num_tries: int = 4) -> bool:
        for _ in range(num_tries):
            labels = torch.from_numpy(rng.integers(self.graph.num_labels, size=self._shape))
            if self.check(within_counts(self.graph, labels)) is None:
                return False
        return True

    def run_at(self, labels: Tensor) -> Sites:
        values = self._values | {self._name: self._site.value_of(labels)}
        return self.terms.model.run(values, self._free)

    def labels_of(self, value: Tensor) -> Tensor:
        return replace(self._site, value=value).labels

    @property
    def graph(self) -> FactorGraph:
        return self._sites[self._name].label_graph

    @torch.no_grad()
    def check_rounding(self) -> None:
        """Refuse a term so large that the model's floats have rounded away what labels do to it.

        Far from the posterior any term may be so large, so the caller says when it matters.
        """
        size = abs(self.best)
        is_large = (size * self._epsilons > _COARSE_STEP) & (size < FORBIDDEN)
        large = np.flatnonzero(is_large & (self.terms.form.owners >= 0))
        steps = np.exp2(np.floor(np.log2(size[large]))) * self._epsilons[large]
        spreads = np.ptp(self._table[:, large], axis=0)
        is_coarse = (steps > _COARSE_STEP) & (spreads < _ENOUGH_STEPS * steps)
        if is_coarse.any():
            term, step = large[is_coarse][0], steps[is_coarse][0]
            raise ValueError(
                f"The log density at site {self.terms.site_of(term)!r} is near "
                f"{self.best[term]:.3g}, where its floats move in steps of {step:.3g}. What it "
                f"says about {self._name!r} is rounded to those. Leave out its constant, or "
                "compute it in float64."
            )

    def _uncoupled(self, by_site: dict[str, Tensor]) -> np.ndarray:
        """All terms, with 0 for those that couple pixels."""
        terms = self.terms.joined(by_site)
        if self.terms.is_coupled:
            terms[self.terms.form.groups >= 0] = 0
        if np.isnan(terms).any():
            raise is_nan(self.terms.site_of(int(np.isnan(terms).argmax())))
        return terms


class ImpossibleError(ValueError):
    pass


def _epsilon(terms: Tensor) -> float:
    return torch.finfo(terms.dtype).eps if terms.is_floating_point() else 0.0
