"""The terms of a model's log density, and which entries of one latent each can follow.

That is read from the model's form, since no trial at some labellings could show it for all.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.routes import Routes
from pyro_disco.mcmc.model.sites import Site, Sites, latent_values, same_field
from pyro_disco.mcmc.tracing.tracer import Tracer

_ROUNDING = 8e-6  # of float32 terms
_LEAST_DIFFERENCE = 4e-3  # a difference of this size is never put down to a large term's rounding


class Form(NamedTuple):
    """A term follows nothing, one entry, or a footprint: several entries, which it couples."""

    sizes: dict[str, int]  # how many terms each site has
    owners: np.ndarray  # (term,): the one entry, or −1
    groups: np.ndarray  # (term,): the footprint, or −1
    footprints: sparse.csr_array  # (footprint, entry)


class Terms:
    """An entry is a label, a count, or one in the batch of an implicit distribution."""

    def __init__(
        self, model: BoundModel, sites: Sites, name: str, routes: Routes | None = None
    ) -> None:
        self.model = model
        self.name = name
        routes = routes or Routes()
        self.moved = [field for field, movers in routes.movers.items() if name in movers]
        self.exchanged = [field for field in self.moved if field in routes.exchanged]
        self.num_entries = _entry_shape(sites[name]).numel()
        if (Form, name) not in model.memo:
            model.memo[Form, name] = self._trace(sites)
            self._check_not_random(sites)
        self.form: Form = model.memo[Form, name]

    @property
    def is_coupled(self) -> bool:
        return self.form.footprints.shape[0] > 0

    def widen(self) -> None:
        """Let every term follow all entries. For a model whose form changes with its latents."""
        everything = sparse.csr_array(np.ones((1, self.num_entries), bool))
        zeros = np.zeros_like(self.form.owners)
        self.form = Form(self.form.sizes, zeros - 1, zeros, everything)

    def of_site(self, site: Site) -> Tensor:
        """No sweep needs its own site's terms, and no move those of white noise."""
        if site.name in self.moved:
            return torch.zeros(1) if site.name in self.exchanged else site.log_terms()
        if site.is_white or (site.name == self.name and site.has_labels):
            return torch.empty(0)
        if site.graph is None:
            return site.log_terms()
        return torch.empty(0) if site.graph._factors else site.log_terms_of_variables()

    def by_site(self, sites: Sites) -> dict[str, Tensor]:
        self.check_names(sites)
        return {name: self.of_site(sites[name]) for name in self.form.sizes}

    def flat(self, name: str, terms: Tensor) -> np.ndarray:
        """In float64, with −inf as a finite number."""
        if terms.numel() != self.form.sizes[name]:
            raise self._changes_shape(name)
        return terms.detach().flatten().cpu().double().numpy().clip(-FORBIDDEN, FORBIDDEN)

    def joined(self, by_site: dict[str, Tensor]) -> np.ndarray:
        return np.concatenate([self.flat(name, terms) for name, terms in by_site.items()])

    def split(self, by_term: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum(list(self.form.sizes.values()))
        return dict(zip(self.form.sizes, np.split(by_term, ends[:-1]), strict=True))

    def site_of(self, term: int) -> str:
        ends = np.cumsum(list(self.form.sizes.values()))
        return list(self.form.sizes)[np.searchsorted(ends, term, "right")]

    def components(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry and each term, a number. No term follows entries of two. −1 is none."""
        footprints = self.form.footprints
        links = sparse.block_array([[None, footprints.T], [footprints, None]])
        _, numbers = connected_components(links, directed=False)
        numbers = np.append(numbers, -1)
        by_footprint = np.where(self.form.groups < 0, -1, self.num_entries + self.form.groups)
        return numbers[: self.num_entries], numbers[np.maximum(self.form.owners, by_footprint)]

    def check_names(self, sites: Sites) -> None:
        if changed := sites.keys() ^ self.form.sizes.keys():
            raise self._changes_shape(min(changed))

    def check_fields(self, before: Sites, after: Sites) -> None:
        """A field that this latent was not seen to move must not have moved."""
        for name, site in before.items():
            is_whole = site.graph is not None and (site.graph._factors or name == self.name)
            if is_whole and name not in self.moved and not same_field(site, after[name]):
                raise ValueError(
                    f"The field {name!r} changes with some values of {self.name!r}, and its "
                    "normaliser would couple them all. Under marginalized, use Gibbs instead. "
                    "Under Gibbs, let torch's operations compute the field, with no if or NumPy."
                )

    def _changes_shape(self, site: str) -> ValueError:
        return ValueError(
            f"Whether site {site!r} exists, or its shape, depends on {self.name!r} or another "
            "latent. Give the model the same terms at all values, by indexing the parameters with "
            "the labels or by a mask on the data."
        )

    def _check_not_random(self, sites: Sites) -> None:
        with torch.no_grad():
            first, second = (self.model.run(latent_values(sites)) for _ in range(2))
            for name, site in first.items():
                ours, theirs = (self.of_site(run[name]).cpu().numpy() for run in (first, second))
                is_random = site.graph is not None and not same_field(site, second[name])
                if is_random or ours.shape != theirs.shape or differ(ours, theirs).any():
                    raise ValueError(
                        f"The density at site {name!r} is random. Draw that noise with "
                        "pyro.sample, and turn off any dropout with .eval()."
                    )

    def _trace(self, sites: Sites) -> Form:
        reader = _Reader(self, sites[self.name])
        with reader.tracer.tracing():
            self.model.run(latent_values(sites), watcher=reader)
        sizes = {name: len(sets) for name, sets in reader.sets.items()}
        sets = np.concatenate(list(reader.sets.values()))
        is_coupled = sets > self.num_entries
        distinct, numbers = np.unique(sets[is_coupled], return_inverse=True)
        footprints = reader.tracer.unions.members(distinct)
        if footprints is None:
            footprints, numbers = (
                sparse.csr_array(np.ones((1, self.num_entries), bool)),
                0 * numbers,
            )
        footprints, merged = _without_copies(footprints)
        groups = np.full(len(sets), -1)
        groups[is_coupled] = merged[numbers]
        return Form(sizes, np.where(is_coupled, -1, sets - 1), groups, footprints)


class Sums:
    """Adds up a run's terms into bins. It evaluates only the sites that have any in a bin."""

    def __init__(self, terms: Terms, bins: np.ndarray, num_bins: int) -> None:
        self._terms = terms
        self._size = num_bins + 1
        parts = terms.split(bins).items()
        self.bins = {name: part + 1 for name, part in parts if (part >= 0).any()}

    def __call__(self, sites: Sites) -> np.ndarray:
        self._terms.check_names(sites)
        totals = np.zeros(self._size)
        for name, bins in self.bins.items():
            terms = self._terms.flat(name, self._terms.of_site(sites[name]))
            totals += np.bincount(bins, terms, self._size)
            if np.isnan(totals).any():
                raise is_nan(name)
        return totals[1:]


def is_nan(site: str) -> ValueError:
    return ValueError(
        f"The log density at site {site!r} is NaN. Mask missing data, and check the parameters."
    )


def differ(first: np.ndarray, second: np.ndarray, rounding: np.ndarray | float = 0.0) -> np.ndarray:
    relative = _ROUNDING * (1 + np.minimum(abs(first), abs(second)))
    with np.errstate(invalid="ignore"):
        return abs(first - second) > np.maximum(np.minimum(relative, _LEAST_DIFFERENCE), rounding)


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Of sums, whose rounding may depend on their neighbours, as in a convolution on a GPU."""
    return not differ(first, second, _LEAST_DIFFERENCE + _ROUNDING * abs(first)).any()


def _entry_shape(site: Site) -> torch.Size:
    if site.graph is not None:
        return site.graph.shape()
    if site.is_white:
        return site.output.source.batch_shape if site.output else torch.Size()
    return site.distribution.batch_shape


def _without_copies(footprints: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """The distinct rows, and the place of each row among them."""
    footprints.sort_indices()
    keys = np.random.default_rng(0).integers(2**63, size=footprints.shape[1])
    sums = np.add.reduceat(keys[footprints.indices], footprints.indptr[:-1])
    _, first, places = np.unique(sums, return_index=True, return_inverse=True)
    return footprints[first], places


class _Reader:
    """Marks the latent's entries as the model gets them, and notes what reaches each term."""

    def __init__(self, terms: Terms, site: Site) -> None:
        self.tracer = Tracer(terms.num_entries)
        self.sets: dict[str, np.ndarray] = {}
        self._terms = terms
        # A generator may leave torch, so white noise is followed from its output on.
        self._marks_output = site.is_white and site.output is not None

    def see(self, site: Site) -> None:
        terms, tracer = self._terms, self.tracer
        if site.name == terms.name and site.output and self._marks_output:
            site.output = site.output._replace(value=self._marked(site, site.output.value))
        elif site.name == terms.name and not site.output and not self._marks_output:
            site.value = self._marked(site, site.value)
        if site.name in self.sets:
            return
        if site.name in terms.moved:
            with tracer.paused():
                size = terms.of_site(site).numel()
            everything = tracer.unions.of_all(np.arange(1 + terms.num_entries))
            self.sets[site.name] = np.full(size, everything)
        else:
            sets = tracer.sets_of(terms.of_site(site))
            self.sets[site.name] = tracer.unions.of(sets, tracer.escaped).ravel()

    def _marked(self, site: Site, value: Tensor) -> Tensor:
        shape = _entry_shape(site)
        numbers = 1 + np.arange(shape.numel()).reshape((*shape, *[1] * (value.dim() - len(shape))))
        value = value.clone()
        if value.shape[: len(shape)] != shape:  # a transform has reshaped it
            numbers = self.tracer.unions.of_all(numbers)
        self.tracer.assign(value, numbers)
        return value
