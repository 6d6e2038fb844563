"""The sites of one run of a Pyro model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical, biject_to

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.packing import MAX_LABELS
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.fields.tables import stored_tensors
from pyro_disco.implicit.distribution import Implicit

Values = dict[str, Tensor]


class Output(NamedTuple):
    """What an implicit distribution has made of its noise."""

    name: str
    value: Tensor
    source: Implicit


@dataclass
class Site:
    name: str
    distribution: Any  # without Pyro's wrappers, and with their event axes as batch axes
    value: Tensor
    is_latent: bool
    mask: Tensor | None
    scale: Any
    log_jacobian: Tensor | None = None  # if the value came from an unconstrained one
    given: Tensor | None = None  # of an observed field with gaps, which counts as a latent
    is_hidden: bool = False  # the user's model has no such site
    is_white: bool = False  # it is standard normal noise
    output: Output | None = None

    @property
    def graph(self) -> FactorGraph | None:
        inner = self.distribution
        if isinstance(inner, Pseudolikelihood):
            inner = inner.graph
        return inner if isinstance(inner, FactorGraph) else None

    @property
    def is_discrete(self) -> bool:
        return self.graph is not None or self.distribution.support.is_discrete

    @property
    def has_labels(self) -> bool:
        """Whether it is a field, or chooses among few enough values to be swept as one."""
        inner = self.distribution
        if isinstance(inner, Categorical | OneHotCategorical):
            return inner.param_shape[-1] <= MAX_LABELS
        return isinstance(inner, Bernoulli) or self.graph is not None

    @cached_property
    def label_graph(self) -> FactorGraph:
        """The distribution of the labels that a sweep may change."""
        if self.graph is not None:
            return self.graph if self.given is None else self.graph.clamp(self.given)
        logits = self.distribution.log_prob(self.distribution.enumerate_support(expand=False))
        if self.mask is not None:  # a flat prior
            logits = torch.zeros_like(logits)
        return FactorGraph(logits=logits.reshape(len(logits), -1).T)

    @property
    def labels(self) -> Tensor:
        """The value, in the shape of ``label_graph``."""
        if self.graph is not None:
            return self.value
        return (
            (self.value.argmax(-1) if self.distribution.event_shape else self.value)
            .flatten()
            .long()
        )

    def value_of(self, labels: Tensor) -> Tensor:
        labels = labels.to(self.value.device)
        if self.graph is None and self.distribution.event_shape:
            labels = labels[..., None] == torch.arange(self.value.shape[-1], device=labels.device)
        return labels.reshape(self.value.shape).to(self.value.dtype, copy=True)

    @property
    def is_scaled(self) -> bool:
        return bool((self.scale != 1).any()) if torch.is_tensor(self.scale) else self.scale != 1

    def log_terms(self) -> Tensor:
        """The log density, left as many separate terms as the distribution allows."""
        return self._log_terms

    @cached_property
    def _log_terms(self) -> Tensor:
        mask = None if self.mask is None else self.mask.to(self.value.device)
        value = self.value if mask is None else self._with_stand_ins(mask)
        terms = self.distribution.log_prob(value)

        support = self.distribution.support
        bounds = [getattr(support, end, None) for end in ("lower_bound", "upper_bound")]
        if any(isinstance(bound, Tensor) for bound in bounds):  # another latent may move them
            terms = terms.where(support.check(value) | value.isnan(), -torch.inf)
        if mask is not None:
            terms = torch.where(mask.to(terms.device), terms, 0)
        return self._scaled(terms)

    def _with_stand_ins(self, mask: Tensor) -> Tensor:
        """What is hidden may be NaN or −1, which would spoil a gradient or an index."""
        value = self.value
        hidden = ~mask.reshape(mask.shape + (1,) * len(self.distribution.event_shape))
        if not value.is_floating_point():
            return value.masked_fill(hidden, 0)
        seen = value.detach().masked_fill(hidden & (value == -1), torch.nan)
        return torch.where(hidden & seen.isnan(), seen.nanmedian().nan_to_num(), value)

    def _scaled(self, terms: Tensor) -> Tensor:
        if isinstance(self.scale, Tensor):
            return terms * self.scale.to(terms.dtype).to(terms.device)
        return terms if self.scale == 1 else terms * self.scale

    def log_terms_of_variables(self) -> Tensor:
        """Of a field without factors."""
        assert self.graph is not None
        labels = self.graph._flat_labels(self.name, self.value, lowest=-1)[..., None]
        log_probs = (-self.graph._unary).log_softmax(-1).expand(*labels.shape[:-1], -1)
        terms = log_probs.gather(-1, labels.clamp(min=0))
        weights = self._scaled(terms.new_ones(()) if self.mask is None else self.mask.to(terms))
        return terms.masked_fill(labels < 0, 0)[..., 0] * weights[..., None]


Sites = dict[str, Site]


@dataclass
class Heat:
    """The power to which tempering raises the observed sites and the fields, but for the exempt."""

    beta: float = 1.0
    exempt: Collection[str] = ()

    def applies_to(self, site: Site) -> bool:
        return (site.graph is not None or not site.is_latent) and site.name not in self.exempt

    def beta_of(self, site: Site) -> float:
        return self.beta if self.applies_to(site) else 1.0


def latent_fields(sites: Sites) -> dict[str, FactorGraph]:
    return {
        name: site.graph
        for name, site in sites.items()
        if site.is_latent and site.graph is not None
    }


def latent_values(sites: Sites) -> Values:
    return {name: site.value.detach() for name, site in sites.items() if site.is_latent}


def draws_of(sites: Sites) -> Values:
    """The latents as the user's model has them."""
    draws = {}
    for name, site in sites.items():
        if site.output:
            draws[site.output.name] = site.output.value.detach()
        elif site.is_latent and not site.is_hidden:
            draws[name] = site.value.detach()
    return draws


def drawn_as_labels(sites: Sites) -> list[str]:
    """Those of the draws that fit in a byte."""
    names = []
    for name, site in sites.items():
        if site.output and (site.output.source._num_labels or np.inf) <= MAX_LABELS:
            names += [] if site.output.value.is_floating_point() else [site.output.name]
        elif site.is_latent and site.has_labels and not site.is_hidden:
            names.append(name)
    return names


def continuous_latents(sites: Sites) -> list[str]:
    """Without white noise, which has moves of its own."""
    latents = [site for site in sites.values() if site.is_latent]
    return [site.name for site in latents if not site.is_discrete and not site.is_white]


def has_one_field_alone(sites: Sites) -> bool:
    return len(latent_fields(sites)) == len(latent_values(sites)) == 1


@torch.no_grad()
def unconstrained(sites: Sites, names: Sequence[str]) -> Values:
    free = {}
    for name in names:
        transform = biject_to(sites[name].distribution.support)
        free[name] = transform.inv(sites[name].value.detach()).detach().clone()
    return free


def field_energy(site: Site) -> float:
    """Of a latent field's labels, summed over its batch."""
    assert site.graph is not None
    potentials = site.graph._potentials(with_copies=True)
    labels = site.value.byte().reshape(1, *potentials.unary.shape[:2])
    return float(potentials.energies(labels.numpy(force=True)).sum())


def same_field(first: Site, second: Site) -> bool:
    if first.graph is None or second.graph is None:
        return False
    return same_energies(first.graph, second.graph)


def same_energies(first: FactorGraph, second: FactorGraph) -> bool:
    ours, theirs = tensors_of(first), tensors_of(second)
    if len(ours) != len(theirs):
        return False
    return all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def tensors_of(graph: FactorGraph) -> list[Tensor]:
    tensors = [graph._unary]
    for group in graph._factors:
        tensors += [*stored_tensors(group.tables), group.index, group.variables]
    return tensors


def within_counts(graph: FactorGraph, labels: Tensor) -> Tensor:
    """Flat labels in the graph's shape, lowered where a variable has fewer."""
    highest = torch.from_numpy(graph._label_counts).to(graph._unary.device, torch.long) - 1
    by_graph = labels.to(highest).reshape(-1, len(highest))
    return torch.minimum(by_graph, highest).reshape(graph.shape())


def read_labels(name: str, graph: FactorGraph, potentials: Potentials, value: Tensor) -> np.ndarray:
    """Starting labels (chain, *batch, *event), as the chains take them."""
    labels = graph._flat_labels(f"initial_params[{name!r}]", value).cpu().numpy()
    labels = labels.astype(np.uint8).reshape(len(value), *potentials.fixed.shape)
    is_allowed = np.take_along_axis(potentials.allowed[None], labels[..., None], -1).all()
    if not is_allowed or np.isinf(potentials.energies(labels)).any():
        raise ValueError(
            f"initial_params[{name!r}] has infinite energy. Start from labels that keep to the "
            "clamps and hard constraints, or leave initial_params out."
        )
    return labels
