"""Find what the rest of a model says about each pixel of a field, and check that it factorises.

The model's log density is a vector of terms. If each term follows one pixel, its owner, then L runs
with the whole field at one label give its likelihood. Labellings that spell out the bits of
the pixels' numbers show who the owners are.
"""

from typing import NoReturn

import numpy as np
import torch
from pyro.ops.provenance import ProvenanceTensor, get_provenance
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.magnitudes import MOST_IN_FLOAT64
from pyro_disco.fields.potentials import Potentials
from pyro_disco.implicit.density import Scored
from pyro_disco.mcmc.model.sites import (
    BoundModel,
    Site,
    Sites,
    Values,
    latent_values,
    same_energies,
    within_counts,
)

_ROUNDING = 2e-6  # of float32 terms
_LEAST_DIFFERENCE = 1e-3  # a difference of this size is never put down to a large term's rounding
_COARSE_STEP = 0.1  # between neighbouring floats, where rounding starts to distort the odds
_ENOUGH_STEPS = 100
_FEWEST_PROBES = 4
_MOST_PROBES = 64


class FieldLikelihood:
    """The terms of a model's log density, under each label of the pixel that they follow."""

    def __init__(self, model: BoundModel, name: str) -> None:
        self.model = model
        self._name = name
        self._owners: np.ndarray | None = None

    def probe(self, values: Values) -> None:
        """Find every term under every label, given the other values. Gradients may reach them."""
        self._values = values
        self._sites = self._run_at(torch.zeros_like(values[self._name]))
        at_zero = self._terms_by_site(self._sites)
        self._sizes = {name: terms.numel() for name, terms in at_zero.items()}
        self.terms_by_label = [at_zero]
        rows = [self._joined(self._sites, at_zero)]
        for label in range(1, self.graph.num_labels):
            everywhere = torch.tensor(label).expand(self.graph.shape().numel())
            sites = self._run_at(within_counts(self.graph, everywhere))
            self.terms_by_label.append(self._terms_by_site(sites))
            rows.append(self._joined(sites, self.terms_by_label[-1]))
        self._table = np.stack(rows)  # (label, term)
        epsilons = [_epsilon(terms) for terms in at_zero.values()]
        self._epsilons = np.repeat(epsilons, list(self._sizes.values()))
        self._best = self._table.max(0)
        with torch.no_grad():
            self._find_owners()

    def owners_of(self, site: str) -> np.ndarray:
        """The flat pixel that each of a site's terms follows, or −1."""
        assert self._owners is not None
        ends = np.cumsum(list(self._sizes.values()))
        end = ends[list(self._sizes).index(site)]
        return self._owners[end - self._sizes[site] : end]

    @torch.no_grad()
    def posterior(self, values: Values) -> Potentials:
        """The field given the other values. ``constants`` (B,) holds what it leaves out."""
        self.probe(values)
        assert self._owners is not None
        graph, best = self.graph, self._best
        bins = self._owners + 1  # the first is for terms without an owner

        def by_pixel(terms: np.ndarray) -> np.ndarray:
            return np.bincount(bins, terms, 1 + graph.shape().numel())[1:].astype(float)

        # Counting each term from its best label keeps a large constant from swamping the others.
        energies = np.stack([by_pixel(best - row) for row in self._table], 1)
        energies[energies >= FORBIDDEN / 2] = np.inf
        self.energies = energies
        prior, constants = graph._potentials(with_copies=True).without_constants()
        self.constants = constants - by_pixel(best).reshape(prior.num_graphs, -1).sum(1)
        # The chains divide the field's energy by its temperature, so they must not divide these.
        beta = self.model.heat.beta_of(self._sites[self._name])
        unary = prior.unary_array + energies.reshape(prior.unary.shape) / beta
        posterior = prior.with_unary(torch.from_numpy(unary))
        if prior.widest > MOST_IN_FLOAT64:
            prior.check_precision(posterior.unary_array.min(-1))
        is_hopeless = (best <= -FORBIDDEN).any()
        if is_hopeless or not (posterior.allowed.all() or posterior.allowed.any(-1).all()):
            raise ValueError(
                f"Some pixel of {self._name!r} has no label under which the data are possible. "
                "Widen the likelihood, or pass initial_params that fit the data."
            )
        return posterior

    @torch.no_grad()
    def check(self, labels: Tensor) -> Sites:
        """The model's sites at these labels. Refuse it unless the table gives their terms."""
        assert self._owners is not None
        sites = self._run_at(labels)
        term_labels = labels.flatten().cpu().numpy()[self._owners.clip(min=0)]
        expected = self._table[term_labels, np.arange(len(term_labels))]
        rounding = 2 * abs(expected) * self._epsilons
        differs = _differ(self._terms(sites), expected, 4, rounding)
        if differs.any():
            self._refuse_term(int(differs.argmax()))
        return sites

    def check_at_random(self, rng: np.random.Generator, num_probes: int | None = None) -> None:
        """Small fields get more tries, since a coupling may show at only a few labellings."""
        graph = self.graph
        usual = int(np.clip(4096 // graph.shape().numel(), _FEWEST_PROBES, _MOST_PROBES))
        for _ in range(num_probes or usual):
            labels = torch.from_numpy(rng.integers(graph.num_labels, size=graph.shape()))
            self.check(within_counts(graph, labels))

    def _run_at(self, labels: Tensor) -> Sites:
        return self.model.run(self._values | {self._name: labels})

    @property
    def graph(self) -> FactorGraph:
        graph = self._sites[self._name].graph
        assert graph is not None
        return graph

    @torch.no_grad()
    def check_rounding(self) -> None:
        """Refuse a term so large that the model's floats have rounded away what labels do to it.

        Far from the posterior any term may be so large, so the caller says when it matters.
        """
        best = self._best
        size = abs(best)
        large = np.flatnonzero((size * self._epsilons > _COARSE_STEP) & (size < FORBIDDEN))
        steps = np.exp2(np.floor(np.log2(size[large]))) * self._epsilons[large]
        spreads = np.ptp(self._table[:, large], axis=0)
        is_coarse = (steps > _COARSE_STEP) & (spreads < _ENOUGH_STEPS * steps)
        constant_sites = set()
        for term, step in zip(large[is_coarse], steps[is_coarse], strict=True):
            name = self._site_of(term)
            if name in constant_sites:
                continue
            if np.ptp(self._table[:, term]) or self._follows_labels(name):
                raise ValueError(
                    f"The log density at site {name!r} is near {best[term]:.3g}, where its floats "
                    f"move in steps of {step:.3g}. What it says about {self._name!r} is rounded to "
                    "those. Leave out its constant, or compute it in float64."
                )
            constant_sites.add(name)

    def _follows_labels(self, name: str) -> bool:
        tracked = ProvenanceTensor(self._values[self._name], frozenset([self._name]))
        site = self._run_at(tracked)[name]
        return bool(get_provenance(site.log_terms()))

    def _site_of(self, term: int) -> str:
        ends = np.cumsum(list(self._sizes.values()))
        return list(self._sizes)[np.searchsorted(ends, term, "right")]

    def _find_owners(self) -> None:
        """Terms that no label has moved so far have none."""
        owners = np.full(self._table.shape[1], -1) if self._owners is None else self._owners
        if len(owners) != self._table.shape[1]:
            raise ValueError(
                "model's sites or their shapes depend on its latents. MCMC needs them fixed."
            )
        pixels = torch.arange(self.graph.shape().numel())
        for label in range(1, len(self._table)):
            unowned = np.flatnonzero(owners < 0)
            terms = unowned[_differ(self._table[0, unowned], self._table[label, unowned], 1)]
            owners[terms] = 0
            num_bits = (len(pixels) - 1).bit_length() if len(terms) else 0
            for bit in range(num_bits):
                found = self._probe(label * (pixels >> bit & 1))[terms]
                from_label = abs(found - self._table[label, terms])
                from_zero = abs(found - self._table[0, terms])
                owners[terms] |= (from_label < from_zero) << bit
        if (owners >= len(pixels)).any():
            self._refuse_term(int(owners.argmax()))
        self._owners = owners

    def _probe(self, flat_labels: Tensor) -> np.ndarray:
        labels = within_counts(self.graph, flat_labels)
        return self._terms(self._run_at(labels))

    def _terms(self, sites: Sites) -> np.ndarray:
        return self._joined(sites, self._terms_by_site(sites))

    def _joined(self, sites: Sites, by_site: dict[str, Tensor]) -> np.ndarray:
        sizes = {name: terms.numel() for name, terms in by_site.items()}
        changed = {name for name, _ in sizes.items() ^ self._sizes.items()}
        changed |= latent_values(sites).keys() ^ self._values.keys()
        if changed:
            raise ValueError(
                f"Whether site {min(changed)!r} exists, or its shape, depends on the labels of "
                f"{self._name!r}. Give every pixel a term under every label, by indexing the "
                "parameters with the labels or by a mask."
            )
        flat = [terms.detach().flatten().cpu().double() for terms in by_site.values()]
        terms = torch.cat(flat).numpy()
        if np.isnan(terms).any():
            name = next(name for name, values in by_site.items() if values.isnan().any())
            raise ValueError(
                f"The log density at site {name!r} is NaN. Mask missing data, and check the "
                "parameters."
            )
        return terms.clip(-FORBIDDEN, FORBIDDEN)

    def _terms_by_site(self, sites: Sites) -> dict[str, Tensor]:
        return {name: self._terms_of(site) for name, site in sites.items()}

    def _terms_of(self, site: Site) -> Tensor:
        graph = site.graph
        before = self._sites.get(site.name, site).graph
        if graph is None or before is None:
            return site.log_terms()
        if not graph._factors and site.name != self._name:
            return site.log_terms_of_variables()
        if not same_energies(graph, before):
            raise ValueError(
                f"The field {site.name!r} changes with the labels of {self._name!r}, or at random. "
                "Its normaliser would then couple all pixels. Put both in one FactorGraph, and "
                "turn off any dropout."
            )
        return torch.empty(0)

    def _refuse_term(self, term: int) -> NoReturn:
        name = self._site_of(term)
        if isinstance(self._sites[name].distribution, Scored):
            fix = (
                "Score each pixel as a datum in plates, and give scored() a number as weight, "
                "since the automatic one depends on all pixels."
            )
        else:
            fix = (
                "Each term of its log density must follow one pixel, and not be summed or random. "
                "Write couplings such as a blur into the field's own factors."
            )
        raise ValueError(
            f"Site {name!r} couples the pixels of {self._name!r}: it does not factorise. {fix}"
        )


def _epsilon(terms: Tensor) -> float:
    return torch.finfo(terms.dtype).eps if terms.is_floating_point() else 0.0


def _differ(
    first: np.ndarray, second: np.ndarray, slack: float, rounding: np.ndarray | float = 0.0
) -> np.ndarray:
    relative = _ROUNDING * (1 + np.minimum(abs(first), abs(second)))
    tolerance = np.maximum(slack * np.minimum(relative, _LEAST_DIFFERENCE), rounding)
    return abs(first - second) > tolerance
