"""Run a Pyro model at given values of its latents, and record its sites."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.infer.autoguide import init_to_median, init_to_uniform
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, biject_to

from pyro_disco.fields.contrastive import NO_DENSITY, Contrastive
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.implicit.latent import NoiseAsLatent, noise_of
from pyro_disco.implicit.observations import is_implicit, layers_of
from pyro_disco.implicit.scopes import AsDensity, Memo
from pyro_disco.mcmc.model.missing import JoinsObsMask
from pyro_disco.mcmc.model.mixtures import component_of, given_its_component
from pyro_disco.mcmc.model.sites import (
    Heat,
    Output,
    Site,
    Sites,
    Values,
    continuous_latents,
    latent_values,
    within_counts,
)
from pyro_disco.pyro_internals import is_deterministic, mask_of, split_by_obs_mask
from pyro_disco.runtime.checks import RefusalError

Model = Callable[..., object]
NEAR_THE_PRIOR = partial(init_to_median, num_samples=5, fallback=init_to_uniform)


class Watcher(Protocol):
    def see(self, site: Site) -> None:
        """Called before the model gets the site's value, and again for any output."""


@dataclass(frozen=True)
class BoundModel:
    model: Model
    args: Any
    kwargs: Any
    init_strategy: Callable[[Any], Tensor] = NEAR_THE_PRIOR
    heat: Heat = field(default_factory=Heat)
    sees_outer_parameters: bool = False  # whether handlers around this run may set ``pyro.param``
    mixtures: Collection[str] = ()  # the sites whose component is a latent
    memo: Memo = field(default_factory=Memo)

    def run(
        self, values: Values, free: Values | None = None, watcher: Watcher | None = None
    ) -> Sites:
        """``free`` holds unconstrained values, which come first. Other latents get a start.

        An implicit site takes its noise's value, or else its own, and then leaves no record.
        """
        recorder = _Recorder(self, values, free or {}, watcher)
        hidden = _is_no_parameter if self.sees_outer_parameters else None
        with poutine.block(hide_fn=hidden), recorder, recorder.noise, JoinsObsMask():
            self.model(*self.args, **self.kwargs)
        return recorder.sites

    @torch.no_grad()
    def survey(self) -> Sites:
        """The sites at a start."""
        sites = self.run({})
        num_latents = len(latent_values(sites))
        has_source = any(site.graph is not None or site.output for site in sites.values())
        if not num_latents or (not has_source and num_latents == len(continuous_latents(sites))):
            raise ValueError(
                'model has no latent field. Give it an unobserved site such as pyro.sample("y", '
                "FactorGraph(...)), or use NUTS for continuous models."
            )
        return sites


def _is_no_parameter(msg: Any) -> bool:
    return msg["type"] != "param"


class _NoiseOrValue(NoiseAsLatent):
    def __init__(self, values: Values) -> None:
        super().__init__(needs_gradient=False)
        self._values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self._values and is_implicit(msg["fn"]):
            msg.update(value=self._values[msg["name"]], done=True, stop=True)
        super()._pyro_sample(msg)


class _Recorder(AsDensity):
    """Gives each latent its value, and keeps the sites."""

    def __init__(
        self, model: BoundModel, values: Values, free: Values, watcher: Watcher | None
    ) -> None:
        super().__init__(model.memo)
        self._model = model
        self._values = values
        self._free = free
        self._watcher = watcher
        self.noise = _NoiseOrValue(values)
        self.sites: Sites = {}

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            _check_plate(msg)
        elif not is_deterministic(msg):
            site = self._read(msg)
            if name in self._model.mixtures:
                component = component_of(site, self._values)
                self._keep(component)
                site = given_its_component(site, component.value)
            self._keep(site)
            msg["value"], msg["is_observed"] = site.value, True
        elif name in self.noise.sources:
            site = self.sites[noise_of(name)]
            site.output = Output(name, msg["value"], self.noise.sources[name])
            if self._watcher:
                self._watcher.see(site)
                msg["value"] = site.output.value

    def _keep(self, site: Site) -> None:
        if site.name in self.sites:
            raise ValueError(
                f"model has two sites named {site.name!r}. Give each a name of its own."
            )
        if self._model.heat.beta != 1:
            site.scale = site.scale * self._model.heat.beta_of(site)
        self.sites[site.name] = site
        if self._watcher:
            self._watcher.see(site)

    def _read(self, msg: Any) -> Site:
        name = msg["name"]
        distribution, mask, scale = _unwrap(msg)
        site = Site(name, distribution, msg["value"], not msg["is_observed"], mask, scale)
        if name in self.noise.is_white:
            site.is_hidden, site.is_white = True, self.noise.is_white[name]
            site.mask = None  # its own density is all that keeps masked noise proper
        if not site.is_latent:
            site.value = torch.as_tensor(site.value)
            _find_gaps(site)
        masks = [
            mask_of(one) for one in layers_of(msg["fn"]) if isinstance(one, MaskedDistribution)
        ]
        _check_site(site, is_flat=any(one is False for one in [msg["mask"], *masks]))

        if name in self._free:
            # The support is read anew, because other latents may have moved it.
            transform = biject_to(distribution.support)
            site.value = transform(self._free[name])
            site.log_jacobian = transform.log_abs_det_jacobian(self._free[name], site.value)
        elif site.is_latent:
            site.value = self._values[name] if name in self._values else self._start(site, msg)
        return site

    def _start(self, site: Site, msg: Any) -> Tensor:
        graph = site.graph
        if graph is None:
            is_drawn = site.is_discrete or site.is_white
            return (
                site.distribution.sample() if is_drawn else self._model.init_strategy(msg).detach()
            )
        # Every label occurs, so that sites which only some labels bring about are seen too.
        labels = torch.arange(graph.shape().numel(), device=graph._unary.device) % graph.num_labels
        labels = within_counts(graph, graph.num_labels - 1 - labels)
        return labels if site.given is None else site.given.where(site.given >= 0, labels)


def _find_gaps(site: Site) -> None:
    """An observed field with labels of −1 becomes a latent one that keeps to the others."""
    graph, mask = site.distribution, site.mask
    if isinstance(graph, FactorGraph) and mask is None and site.value.isnan().any():
        raise ValueError(f"obs at site {site.name!r} holds NaN. Write -1 for a missing label.")
    if not isinstance(graph, FactorGraph) or not (site.value < 0).any():
        return
    if _masks_pixels(site):
        return
    labels = graph._flat_labels(f"obs at site {site.name!r}", site.value, lowest=-1).long()
    if mask is not None:
        is_seen = mask.to(labels.device)[..., None]
        if not (is_seen & (labels < 0)).any():
            return
        labels = labels.masked_fill(~is_seen, -1)
    site.distribution = graph.expand(labels.shape[:-1])
    site.given = labels.reshape(site.distribution.shape())
    site.is_latent, site.mask = True, None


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


def _check_site(site: Site, is_flat: bool) -> None:
    """``is_flat`` is for ``.mask(False)``, which is Pyro's way to write a flat prior."""
    if isinstance(site.distribution, Contrastive):
        raise ValueError(f"At site {site.name!r}: {NO_DENSITY}")
    if site.is_latent and site.mask is not None and split_by_obs_mask(site.name):
        raise ValueError(
            f"obs_mask made the latent {site.name!r}, on which a chain would stall. Use "
            ".mask(seen) instead."
        )
    if site.is_latent and site.graph is None and site.mask is not None and not is_flat:
        raise RefusalError(
            f"The latent {site.name!r} is masked, which takes its prior away. Mask only data: a "
            "latent that nothing uses does no harm."
        )
    if is_implicit(site.distribution):
        raise ValueError(
            f"The observed Implicit site {site.name!r} has no density. Wrap the model in scored()."
        )
    if site.is_latent and site.is_discrete:
        _check_discrete(site)
    if site.graph is None or site.mask is None:
        return
    if site.is_latent or _masks_pixels(site):
        raise ValueError(
            f"The field {site.name!r} is masked, which cannot hide single pixels. Leave out the "
            "mask, and pass obs=labels.where(seen, -1)."
        )


def _masks_pixels(site: Site) -> bool:
    """``graph.mask(seen)`` makes a batch of copies, one for each pixel, and would count each."""
    if site.mask is None:
        return False
    field, shape = site.distribution, site.mask.shape
    is_copied = site.value.dim() < len(shape) + field.event_dim
    is_like_an_image = shape[-field.event_dim :] == field.event_shape
    return len(shape) > len(field.batch_shape) or (is_like_an_image and is_copied)


def _check_discrete(site: Site) -> None:
    if not site.distribution.batch_shape.numel():
        raise ValueError(
            f"The latent {site.name!r} is an empty batch, so there is nothing to sample. Pass some "
            "data."
        )
    if site.has_labels and site.is_scaled:
        raise ValueError(
            f"The latent {site.name!r} is scaled or subsampled. Remove that, or scale its energies."
        )
    if not site.has_labels and site.distribution.event_shape:
        raise ValueError(
            f"The latent {site.name!r} is a vector of counts that depend on each other. Write it "
            "as a plate of Categorical sites, and count those."
        )
