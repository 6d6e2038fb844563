"""Run a Pyro model at given values of its latents, and read its sites."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.infer.autoguide import init_to_median, init_to_uniform
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, biject_to

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.implicit.observations import layers_of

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
        inner = (
            self.distribution.graph
            if isinstance(self.distribution, Pseudolikelihood)
            else self.distribution
        )
        return inner if isinstance(inner, FactorGraph) else None

    def log_terms(self) -> Tensor:
        """The log density, left as many separate terms as the distribution allows."""
        value = self.value
        mask = None if self.mask is None else self.mask.to(value.device)
        if (
            mask is not None
        ):  # what is hidden may be NaN or −1, which would spoil a gradient or an index
            hidden = ~mask.reshape(mask.shape + (1,) * len(self.distribution.event_shape))
            if value.is_floating_point():
                seen = value.detach().masked_fill(hidden & (value == -1), torch.nan)
                value = torch.where(hidden & seen.isnan(), seen.nanmedian().nan_to_num(), value)
            else:
                value = value.masked_fill(hidden, 0)
        terms, support = self.distribution.log_prob(value), self.distribution.support
        if any(
            isinstance(getattr(support, end, None), Tensor)
            for end in ("lower_bound", "upper_bound")
        ):
            terms = terms.where(
                support.check(value) | value.isnan(), -torch.inf
            )  # another latent may move the bounds
        terms = terms if mask is None else torch.where(mask.to(terms.device), terms, 0)
        return self._scaled(terms)

    def _scaled(self, terms: Tensor) -> Tensor:
        if isinstance(self.scale, Tensor):
            return terms * self.scale.to(terms.dtype).to(terms.device)
        return terms if self.scale == 1 else terms * self.scale

    def log_terms_of_variables(self) -> Tensor:
        """Of a field without factors."""
        assert self.graph is not None
        labels = self.graph._flat_labels(self.name, self.value, lowest=-1)[..., None]
        terms = (
            (-self.graph._unary)
            .log_softmax(-1)
            .expand(*labels.shape[:-1], -1)
            .gather(-1, labels.clamp(min=0))
        )
        weights = self._scaled(terms.new_ones(()) if self.mask is None else self.mask.to(terms))
        return terms.masked_fill(labels < 0, 0)[..., 0] * weights[..., None]


Sites = dict[str, Site]


@dataclass(frozen=True)
class BoundModel:
    model: Callable[..., Any]
    args: Any
    kwargs: Any
    init_strategy: Callable[[Any], Tensor] = NEAR_THE_PRIOR

    def run(self, values: Values, free: Values | None = None) -> Sites:
        """``free`` holds unconstrained values, which come first. Latents that have no value get a starting one."""
        recorder = _Recorder(values, free or {}, self.init_strategy)
        with poutine.block(), recorder:
            self.model(*self.args, **self.kwargs)
        return recorder.sites

    @torch.no_grad()
    def survey(self) -> Sites:
        sites = self.run({})
        if not latent_fields(sites):
            raise ValueError(
                'model has no latent field. Give it an unobserved site such as pyro.sample("y", FactorGraph(...)), '
                "or use NUTS for continuous models."
            )
        return sites


def latent_fields(sites: Sites) -> dict[str, FactorGraph]:
    return {
        name: site.graph
        for name, site in sites.items()
        if site.is_latent and site.graph is not None
    }


def latent_values(sites: Sites) -> Values:
    return {name: site.value for name, site in sites.items() if site.is_latent}


def same_energies(first: FactorGraph, second: FactorGraph) -> bool:
    ours, theirs = (
        [
            graph._unary,
            *(
                part
                for group in graph._factors
                for part in (group.energies, group.index, group.variables)
            ),
        ]
        for graph in (first, second)
    )
    return len(ours) == len(theirs) and all(
        a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)
    )


class _Recorder(ConditionMessenger):
    """It is a ConditionMessenger so that a scored model knows to hold its noise fixed."""

    def __init__(
        self, values: Values, free: Values, init_strategy: Callable[[Any], Tensor]
    ) -> None:
        super().__init__(values)
        self._values, self._free, self._init_strategy = values, free, init_strategy
        self.sites: Sites = {}

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if (
                not msg["is_observed"]
                and msg["value"] is None
                and (msg["fn"].subsample_size or 1e300) < msg["fn"].size
            ):
                raise ValueError(
                    f"The plate {name!r} is subsampled, which MCMC cannot be. Use all the data."
                )
            return
        if msg["infer"].get("_deterministic"):
            return
        distribution, mask, scale = _unwrap(msg)
        site = Site(name, distribution, msg["value"], not msg["is_observed"], mask, scale)
        _check_site(site)
        if (
            name in self._free
        ):  # through the support as it is now, which other latents may have moved
            transform = biject_to(distribution.support)
            msg["value"] = transform(self._free[name])
            site = replace(
                site, log_jacobian=transform.log_abs_det_jacobian(self._free[name], msg["value"])
            )
        elif site.is_latent:
            msg["value"] = (
                self._values[name] if name in self._values else self._starting_value(site, msg)
            )
        msg["is_observed"] = True
        if name in self.sites:
            raise ValueError(f"model has two sites named {name!r}. Give each a name of its own.")
        self.sites[name] = replace(site, value=torch.as_tensor(msg["value"]))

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
    return torch.minimum(labels.to(highest).reshape(-1, len(highest)), highest).reshape(
        graph.shape()
    )


def _unwrap(msg: Any) -> tuple[Any, Tensor | None, Any]:
    (*wrappers, distribution), mask, scale = (
        layers_of(msg["fn"]),
        _both(None, msg["mask"]),
        msg["scale"],
    )
    for wrapper in wrappers:
        if isinstance(wrapper, MaskedDistribution):
            mask = _both(mask, wrapper._mask)
        if isinstance(wrapper, Independent):
            new_axes = (..., *[None] * wrapper.reinterpreted_batch_ndims)
            mask, scale = (
                mask if mask is None else mask[new_axes],
                scale[new_axes] if torch.is_tensor(scale) else scale,
            )
    shape = msg["fn"].batch_shape + msg["fn"].event_shape
    batch_shape = shape[: len(shape) - len(distribution.event_shape)]
    return (
        distribution
        if batch_shape == distribution.batch_shape
        else distribution.expand(batch_shape),
        mask,
        scale,
    )


def _both(mask: Tensor | None, other: Tensor | bool | None) -> Tensor | None:
    if other is None or other is True:
        return mask
    other = torch.as_tensor(other)
    return other if mask is None else mask & other.to(mask.device)


def _check_site(site: Site) -> None:
    if isinstance(site.distribution, Implicit):
        raise ValueError(
            f"The Implicit site {site.name!r} has no density. If it is observed or leads to an observed one, wrap the "
            "model in scored(). If it feeds the field, make its noise the latent: net(x).generator(pyro.sample("
            '"noise", net(x).noise)).'
        )
    if site.is_latent and site.mask is not None and site.name.endswith("_unobserved"):
        raise ValueError(
            f"obs_mask made the latent {site.name!r}, on which NUTS would stall. Use .mask(seen) instead."
        )
    if site.graph is None:
        if site.is_latent and site.distribution.support.is_discrete:
            raise ValueError(
                f"The latent {site.name!r} is discrete, but no FactorGraph. Write it as FactorGraph(logits=...), which "
                "needs no factors, or fix it with poutine.condition."
            )
    elif site.is_latent and not site.graph.shape().numel():
        raise ValueError(
            f"The field {site.name!r} is an empty batch, so there is nothing to sample. Pass some data."
        )
    elif site.mask is not None and (
        site.is_latent or site.mask.dim() > len(site.distribution.batch_shape)
    ):
        raise ValueError(
            f"The field {site.name!r} is masked, which cannot hide single pixels. Hold known labels with "
            "graph.clamp(given) instead."
        )
    elif site.is_latent and (torch.as_tensor(site.scale) != 1).any():
        raise ValueError(
            f"The field {site.name!r} is scaled or subsampled. Remove that, or scale its energies."
        )
