"""Run a Pyro model at given values of its latents, and read its sites."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.infer.autoguide import init_to_median, init_to_uniform
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, biject_to

from pyro_disco.fields.contrastive import NO_DENSITY, Contrastive
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.fields.tables import stored_tensors
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.implicit.observations import layers_of
from pyro_disco.implicit.scopes import AsDensity
from pyro_disco.pyro_internals import is_deterministic, mask_of, split_by_obs_mask

Model = Callable[..., object]
Values = dict[str, Tensor]
NEAR_THE_PRIOR = partial(init_to_median, num_samples=5, fallback=init_to_uniform)


@dataclass(frozen=True)
class Site:
    name: str
    distribution: Any  # without Pyro's wrappers, and with their event axes as batch axes
    value: Tensor
    is_latent: bool
    mask: Tensor | None
    scale: Any
    log_jacobian: Tensor | None = None  # if the value came from an unconstrained one

    @property
    def graph(self) -> FactorGraph | None:
        inner = self.distribution
        if isinstance(inner, Pseudolikelihood):
            inner = inner.graph
        return inner if isinstance(inner, FactorGraph) else None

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


@dataclass(frozen=True)
class BoundModel:
    model: Model
    args: Any
    kwargs: Any
    init_strategy: Callable[[Any], Tensor] = NEAR_THE_PRIOR
    heat: Heat = field(default_factory=Heat)
    sees_outer_parameters: bool = False  # whether handlers around this run may set ``pyro.param``

    def run(self, values: Values, free: Values | None = None) -> Sites:
        """``free`` holds unconstrained values, which come first. Other latents get a start."""
        recorder = _Recorder(values, free or {}, self.init_strategy, self.heat)
        hidden = _is_no_parameter if self.sees_outer_parameters else None
        with poutine.block(hide_fn=hidden), recorder:
            self.model(*self.args, **self.kwargs)
        return recorder.sites

    @torch.no_grad()
    def survey(self) -> Sites:
        sites = self.run({})
        has_field = any(site.graph is not None for site in sites.values())
        if not has_field or not latent_values(sites):
            raise ValueError(
                'model has no latent field. Give it an unobserved site such as pyro.sample("y", '
                "FactorGraph(...)), or use NUTS for continuous models."
            )
        return sites


def _is_no_parameter(msg: Any) -> bool:
    return msg["type"] != "param"


def latent_fields(sites: Sites) -> dict[str, FactorGraph]:
    return {
        name: site.graph
        for name, site in sites.items()
        if site.is_latent and site.graph is not None
    }


def latent_values(sites: Sites) -> Values:
    return {name: site.value.detach() for name, site in sites.items() if site.is_latent}


def continuous_latents(sites: Sites) -> list[str]:
    return [name for name, site in sites.items() if site.is_latent and site.graph is None]


def has_one_field_alone(sites: Sites) -> bool:
    return len(latent_fields(sites)) == 1 and not continuous_latents(sites)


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
    ours, theirs = _tensors_of(first), _tensors_of(second)
    if len(ours) != len(theirs):
        return False
    return all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def _tensors_of(graph: FactorGraph) -> list[Tensor]:
    tensors = [graph._unary]
    for group in graph._factors:
        tensors += [*stored_tensors(group.tables), group.index, group.variables]
    return tensors


class _Recorder(AsDensity):
    """Gives each latent its value, and keeps the sites."""

    def __init__(
        self, values: Values, free: Values, init_strategy: Callable[[Any], Tensor], heat: Heat
    ) -> None:
        super().__init__()
        self._heat = heat
        self._values = values
        self._free = free
        self._init_strategy = init_strategy
        self.sites: Sites = {}

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            _check_plate(msg)
            return
        if is_deterministic(msg):
            return
        name = msg["name"]
        distribution, mask, scale = _unwrap(msg)
        site = Site(name, distribution, msg["value"], not msg["is_observed"], mask, scale)
        _check_site(site)

        log_jacobian = None
        if name in self._free:
            # The support is read anew, because other latents may have moved it.
            transform = biject_to(distribution.support)
            msg["value"] = transform(self._free[name])
            log_jacobian = transform.log_abs_det_jacobian(self._free[name], msg["value"])
        elif site.is_latent and name in self._values:
            msg["value"] = self._values[name]
        elif site.is_latent:
            msg["value"] = self._starting_value(site, msg)
        msg["is_observed"] = True

        if name in self.sites:
            raise ValueError(f"model has two sites named {name!r}. Give each a name of its own.")
        value = torch.as_tensor(msg["value"])
        if self._heat.beta != 1:
            scale = scale * self._heat.beta_of(site)
        self.sites[name] = Site(
            name, distribution, value, site.is_latent, mask, scale, log_jacobian
        )

    def _starting_value(self, site: Site, msg: Any) -> Tensor:
        graph = site.graph
        if graph is None:
            return self._init_strategy(msg).detach()
        # Every label occurs, so that sites which only some labels bring about are seen too.
        labels = torch.arange(graph.shape().numel(), device=graph._unary.device) % graph.num_labels
        return within_counts(graph, graph.num_labels - 1 - labels)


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


def _unwrap(msg: Any) -> tuple[Any, Tensor | None, Any]:
    """The bare distribution, with the mask and the scale that its wrappers and handlers give."""
    *wrappers, distribution = layers_of(msg["fn"])
    mask = _both(None, msg["mask"])
    scale = msg["scale"]
    for wrapper in wrappers:
        if isinstance(wrapper, MaskedDistribution):
            mask = _both(mask, mask_of(wrapper))
        if isinstance(wrapper, Independent):
            new_axes = (..., *[None] * wrapper.reinterpreted_batch_ndims)
            mask = mask if mask is None else mask[new_axes]
            scale = scale[new_axes] if torch.is_tensor(scale) else scale

    shape = msg["fn"].batch_shape + msg["fn"].event_shape
    batch_shape = shape[: len(shape) - len(distribution.event_shape)]
    if batch_shape != distribution.batch_shape:
        distribution = distribution.expand(batch_shape)
    return distribution, mask, scale


def _check_plate(msg: Any) -> None:
    plate = msg["fn"]
    is_drawn = not msg["is_observed"] and msg["value"] is None
    if is_drawn and plate.subsample_size and plate.subsample_size < plate.size:
        raise ValueError(
            f"The plate {msg['name']!r} is subsampled, which MCMC cannot be. Use all the data."
        )


def _both(mask: Tensor | None, other: Tensor | bool | None) -> Tensor | None:
    if other is None or other is True:
        return mask
    other = torch.as_tensor(other)
    return other if mask is None else mask & other.to(mask.device)


def _check_site(site: Site) -> None:
    if isinstance(site.distribution, Contrastive):
        raise ValueError(f"At site {site.name!r}: {NO_DENSITY}")
    if isinstance(site.distribution, Implicit):
        raise ValueError(
            f"The Implicit site {site.name!r} has no density. If it is observed or leads to an "
            "observed one, wrap the model in scored(). If it feeds the field, make its noise the "
            'latent: net(x).generator(pyro.sample("noise", net(x).noise)).'
        )
    if site.is_latent and site.mask is not None and split_by_obs_mask(site.name):
        raise ValueError(
            f"obs_mask made the latent {site.name!r}, on which NUTS would stall. Use .mask(seen) "
            "instead."
        )
    if site.graph is None:
        if site.is_latent and site.distribution.support.is_discrete:
            raise ValueError(
                f"The latent {site.name!r} is discrete, but no FactorGraph. Write it as "
                "FactorGraph(logits=...), which needs no factors, or fix it with "
                "poutine.condition."
            )
    elif site.is_latent and not site.graph.shape().numel():
        raise ValueError(
            f"The field {site.name!r} is an empty batch, so there is nothing to sample. Pass some "
            "data."
        )
    elif site.mask is not None and (
        site.is_latent or site.mask.dim() > len(site.distribution.batch_shape)
    ):
        raise ValueError(
            f"The field {site.name!r} is masked, which cannot hide single pixels. Hold known "
            "labels with graph.clamp(given) instead."
        )
    elif site.is_latent and site.is_scaled:
        raise ValueError(
            f"The field {site.name!r} is scaled or subsampled. Remove that, or scale its energies."
        )
