"""A mixture over whole images, with its component as a latent.

Summed over the components it couples all pixels, and the data may ignore the labels until nearly
all are right. Given its component, it usually has a term for each pixel.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Independent, MixtureSameFamily, Normal, Poisson, constraints

from pyro_disco.mcmc.model.sites import Site, Values


def is_a_mixture_of_images(site: Site) -> bool:
    is_mixture = isinstance(site.distribution, MixtureSameFamily)
    is_datum = not site.is_latent and not site.is_scaled
    return is_mixture and is_datum and site.distribution.event_shape.numel() > 1


def component_of(site: Site, values: Values) -> Site:
    name = f"{site.name}_component"
    weights = site.distribution.mixture_distribution.expand(site.distribution.batch_shape)
    chosen = values[name] if name in values else weights.sample()
    return Site(name, weights, chosen, True, None, 1.0, is_hidden=True)


def given_its_component(site: Site, chosen: Tensor) -> Site:
    base = components = site.distribution.component_distribution
    while isinstance(base, Independent):
        base = base.base_dist
    given = _Chosen(base, len(components.event_shape), chosen)
    mask = None if site.mask is None else site.mask[(..., *[None] * given.num_pixel_axes)]
    distribution: Any = given
    if isinstance(base, Normal):  # for these two, the chains have faster moves
        distribution = Normal(given.pick(base.loc), given.pick(base.scale), validate_args=False)
    elif isinstance(base, Poisson):
        distribution = Poisson(given.pick(base.rate), validate_args=False)
    return replace(site, distribution=distribution, mask=mask)


@dataclass(frozen=True)
class _Chosen:
    components: Any  # with the pixels as batch axes, after the components'
    event_dim: int  # of the mixture
    chosen: Tensor
    support = constraints.real

    @property
    def event_shape(self) -> torch.Size:
        return self.components.event_shape

    @property
    def num_pixel_axes(self) -> int:
        return self.event_dim - len(self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.pick(self.components.log_prob(value.unsqueeze(-1 - self.event_dim)))

    def pick(self, terms: Tensor) -> Tensor:
        """By a sum over all components, so that the model's form is the same for each."""
        axis = -1 - self.num_pixel_axes
        is_chosen = self.chosen[..., None] == torch.arange(terms.shape[axis], device=terms.device)
        return terms.where(is_chosen[(..., *[None] * self.num_pixel_axes)], 0).sum(axis)
