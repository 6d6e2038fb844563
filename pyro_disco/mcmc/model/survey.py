"""Take a first look at a model, before any chain starts."""

from dataclasses import replace

import torch

from pyro_disco.implicit.scopes import Memo
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.mixtures import is_a_mixture_of_images
from pyro_disco.mcmc.model.routes import choose_routes
from pyro_disco.mcmc.model.sites import Sites, latent_fields
from pyro_disco.mcmc.model.terms import Terms


@torch.no_grad()
def survey(model: BoundModel) -> tuple[BoundModel, Sites]:
    """The model as the chains are to run it, and its sites at a start."""
    sites = model.survey()
    candidates = {name for name, site in sites.items() if is_a_mixture_of_images(site)}
    if not candidates:
        return model, sites

    routes = choose_routes(model, sites)
    coupling = set()
    for field in latent_fields(sites):
        terms = Terms(model, sites, field, routes)
        groups = terms.split(terms.form.groups)
        coupling |= {name for name in candidates if (groups[name] >= 0).any()}
    model = replace(model, mixtures=coupling, memo=Memo())
    return model, model.run({})
