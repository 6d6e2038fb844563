"""Find what the rest of a model says about each pixel of a field, and check that it factorises.

The model's log density is a vector of terms. If each term follows one pixel, its owner, then L runs with the
whole field at one label give every pixel's evidence. Labellings that spell out the bits of the pixels' numbers
show who the owners are.
"""

from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.implicit.handler import Scored
from pyro_disco.mcmc.sites import BoundModel, Site, Sites, Values, latent_values, same_energies, within_counts

_ROUNDING = 2e-6  # of float32 terms
_FEWEST_PROBES, _MOST_PROBES = 4, 64


class Evidence:
    def __init__(self, model: BoundModel, name: str) -> None:
        self._model, self._name = model, name
        self._owners: np.ndarray | None = None

    @torch.no_grad()
    def posterior(self, values: Values) -> Potentials:
        """The field given all the other values."""
        self._values, self._sites = values, self._model.run(values | {self._name: torch.zeros_like(values[self._name])})
        at_zero = self._terms_by_site(self._sites)
        self._sizes = {name: terms.numel() for name, terms in at_zero.items()}
        graph = self._graph
        rest = (self._probe(torch.tensor(label).expand(graph.shape().numel())) for label in range(1, graph.num_labels))
        self._table = np.stack([self._joined(self._sites, at_zero), *rest])  # (label, term)
        owners = self._find_owners()
        owned = np.flatnonzero(owners >= 0)
        energies = np.stack(
            [np.bincount(owners[owned], -row[owned], graph.shape().numel()) for row in self._table], 1, dtype=float
        )
        energies[energies >= FORBIDDEN / 2] = np.inf
        prior = graph._potentials(with_copies=True)
        posterior = replace(prior, unary=torch.from_numpy(prior.unary_array + energies.reshape(prior.unary.shape)))
        is_hopeless = (self._table <= -FORBIDDEN).all(0).any()
        if is_hopeless or not (posterior.allowed.all() or posterior.allowed.any(-1).all()):
            raise ValueError(
                f"Some pixel of {self._name!r} has no label under which the data are possible. Widen the likelihood, "
                "or pass initial_params that fit the data."
            )
        return posterior

    @torch.no_grad()
    def check(self, labels: Tensor) -> Sites:
        """Refuse the model unless the evidence gives its true terms at these labels. Return its sites there."""
        assert self._owners is not None
        sites = self._model.run(self._values | {self._name: labels})
        own_labels = labels.flatten().cpu().numpy()[self._owners.clip(min=0)]
        differs = _differ(self._terms(sites), self._table[own_labels, np.arange(len(own_labels))], 4)
        if differs.any():
            self._refuse_term(int(differs.argmax()))
        return sites

    def check_at_random(self, rng: np.random.Generator) -> None:
        """Small fields get more tries, since a coupling may show at only a few of their labellings."""
        graph = self._graph
        for _ in range(int(np.clip(4096 // graph.shape().numel(), _FEWEST_PROBES, _MOST_PROBES))):
            self.check(within_counts(graph, torch.from_numpy(rng.integers(graph.num_labels, size=graph.shape()))))

    @property
    def _graph(self) -> FactorGraph:
        graph = self._sites[self._name].graph
        assert graph is not None
        return graph

    def _find_owners(self) -> np.ndarray:
        """Terms that no label has moved so far have none."""
        owners = np.full(self._table.shape[1], -1) if self._owners is None else self._owners
        if len(owners) != self._table.shape[1]:
            raise ValueError("model's sites or their shapes depend on its latents. MCMC needs them fixed.")
        pixels = torch.arange(self._graph.shape().numel())
        for label in range(1, len(self._table)):
            unowned = np.flatnonzero(owners < 0)
            terms = unowned[_differ(self._table[0, unowned], self._table[label, unowned], 1)]
            owners[terms] = 0
            for bit in range((len(pixels) - 1).bit_length() if len(terms) else 0):
                found = self._probe(label * (pixels >> bit & 1))[terms]
                owners[terms] |= (abs(found - self._table[label, terms]) < abs(found - self._table[0, terms])) << bit
        if (owners >= len(pixels)).any():
            self._refuse_term(int(owners.argmax()))
        self._owners = owners
        return owners

    def _probe(self, flat_labels: Tensor) -> np.ndarray:
        return self._terms(self._model.run(self._values | {self._name: within_counts(self._graph, flat_labels)}))

    def _terms(self, sites: Sites) -> np.ndarray:
        return self._joined(sites, self._terms_by_site(sites))

    def _joined(self, sites: Sites, by_site: dict[str, Tensor]) -> np.ndarray:
        sizes = {name: terms.numel() for name, terms in by_site.items()}
        if changed := {name for name, _ in sizes.items() ^ self._sizes.items()} | (
            latent_values(sites).keys() ^ self._values.keys()
        ):
            raise ValueError(
                f"Whether site {min(changed)!r} exists, or its shape, depends on the labels of {self._name!r}. Give "
                "every pixel a term under every label, by indexing the parameters with the labels or by a mask."
            )
        terms = torch.cat([torch.empty(0), *(terms.flatten().cpu() for terms in by_site.values())]).double().numpy()
        if np.isnan(terms).any():
            name = next(name for name, own in by_site.items() if own.isnan().any())
            raise ValueError(f"The log density at site {name!r} is NaN. Mask missing data, and check the parameters.")
        return terms.clip(-FORBIDDEN, FORBIDDEN)

    def _terms_by_site(self, sites: Sites) -> dict[str, Tensor]:
        return {name: self._terms_of(site) for name, site in sites.items()}

    def _terms_of(self, site: Site) -> Tensor:
        graph, before = site.graph, self._sites.get(site.name, site).graph
        if graph is None or before is None:
            return site.log_terms()
        if not graph._factors and site.name != self._name:
            return site.log_terms_of_variables()
        if not same_energies(graph, before):
            raise ValueError(
                f"The field {site.name!r} changes with the labels of {self._name!r}, or at random. Its normaliser "
                "would then couple all pixels. Put both in one FactorGraph, and turn off any dropout."
            )
        return torch.empty(0)

    def _refuse_term(self, term: int) -> NoReturn:
        name = list(self._sizes)[np.searchsorted(np.cumsum(list(self._sizes.values())), term, "right")]
        fix = (
            "Score each pixel as a datum in plates, and give scored() a number as weight, since the automatic one "
            "depends on all pixels."
            if isinstance(self._sites[name].distribution, Scored)
            else "Each term of its log density must follow one pixel, and not be summed or random. Write couplings "
            "such as a blur into the field's own factors."
        )
        raise ValueError(f"Site {name!r} couples the pixels of {self._name!r}: it does not factorise. {fix}")


def _differ(first: np.ndarray, second: np.ndarray, slack: float) -> np.ndarray:
    return abs(first - second) > slack * _ROUNDING * (1 + np.minimum(abs(first), abs(second)))
