"""The log likelihood of each datum at each draw, for cross-validation."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp

from pyro_disco.diagnostics.draws import Arrays, is_labels
from pyro_disco.diagnostics.export.masks import graph_of, seen_entries
from pyro_disco.diagnostics.export.replay import Replay, Values, in_private
from pyro_disco.fields.pseudolikelihood import conditional_log_probs
from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.observations import is_simulated
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.routes import choose_routes
from pyro_disco.runtime.checks import as_array, warn

_NEGLIGIBLE = 700  # below a datum's best label, in nats
_TIE_BREAKER = 1e-10
_NO_LIKELIHOOD = (
    "are scored, and have no likelihood. Compare such models on held-out data, by the mean of "
    "energy_score(Predictive(...)[site], data, event_dim=...)."
)


def pointwise_log_likelihood(replay: Replay | None, observed: Collection[str]) -> Arrays:
    if replay is None:
        raise ValueError("log_likelihood needs the model. Pass model= and its args=.")
    sites = replay.sites(replay.values(0, 0))
    names = _names_with_a_likelihood(sites, observed)
    likelihoods = _likelihoods_of_labels(replay)

    def read(values: Values) -> Arrays:
        sites = replay.sites(values)
        with in_private():
            found = {name: _plain(sites[name]) for name in names}
            data = {name: sites[name] for name in names if not graph_of(sites[name])}
            for likelihood in likelihoods:
                found |= _with_labels_summed(likelihood, values, data)
        return found

    by_site = replay.at_each_draw(read, "The log likelihood")
    return {name: _without_ties(terms) for name, terms in by_site.items()}


def pointwise_log_prior(replay: Replay) -> Arrays:
    """Of the latents that have a density, for ``az.psens``. A field's own is part of the model."""
    sites = replay.sites(replay.values(0, 0))
    drawn = [name for name in sites if name in replay.draws.sites.keys() - replay.draws.derived]
    names = [name for name in drawn if not (graph_of(sites[name]) or is_simulated(sites[name]))]

    def read(values: Values) -> Arrays:
        sites = replay.sites(values)
        with in_private():
            return {name: _plain(sites[name]) for name in names}

    return replay.at_each_draw(read, "The log prior") if names else {}


def _likelihoods_of_labels(replay: Replay) -> list[FieldLikelihood]:
    """Of the sites of labels whose data factorise, with the largest last."""
    if not any(map(is_labels, replay.draws.sites.values())):
        return []
    model = BoundModel(replay.model, replay.args, replay.kwargs, memo=replay.memo)
    with in_private():
        sites = model.run(replay.values(0, 0))
        routes = choose_routes(model, sites)
        names = [name for name, site in sites.items() if site.is_latent and site.has_labels]
        names.sort(key=lambda name: sites[name].labels.numel())
        likelihoods = [FieldLikelihood(model, sites, name, routes) for name in names]
    return [one for one in likelihoods if not one.terms.is_coupled and not one.terms.moved]


def _without_ties(terms: np.ndarray) -> np.ndarray:
    """Labels and masks give a datum the same value at many draws, which ArviZ 1.x refuses."""
    jitter = np.random.default_rng(0).uniform(0, _TIE_BREAKER, terms.shape)
    return terms - jitter * (1 + abs(terms))


def _names_with_a_likelihood(sites: dict[str, Any], observed: Collection[str]) -> list[str]:
    data = [name for name in sites if name in observed]
    scored = [
        name for name in data if isinstance(sites[name]["fn"], Scored) or is_simulated(sites[name])
    ]
    if scored and scored == data:
        raise ValueError(f"The sites {scored} {_NO_LIKELIHOOD}")
    if scored:
        warn(f"The sites {scored} {_NO_LIKELIHOOD}")
    if missing := [name for name, site in sites.items() if not site["is_observed"]]:
        raise ValueError(
            f"There are no draws of {missing}, on which the likelihood may depend. Save all "
            "latents; sum discrete ones out in the model, as with MixtureSameFamily."
        )
    if not data:
        raise ValueError(
            "The model has no site with obs=, and a pyro.factor has no single data. If it is "
            "marginalized(model), run the plain model under Gibbs."
        )
    return [name for name in data if name not in scored]


def _plain(site: Any) -> np.ndarray:
    """Masked data get 0. An observed field gives each label given all the others."""
    graph = graph_of(site)
    seen = seen_entries(site)
    value = torch.as_tensor(site["value"])
    if seen is not None:  # what is hidden may be NaN, or no valid index
        seen = seen.to(value.device)
        value = value.where(seen, 0) if graph is None else value.long().where(seen, -1)
    if graph is None:
        terms = site["fn"].log_prob(value)
        if site["mask"] is not None:
            terms = terms.where(torch.as_tensor(site["mask"], device=terms.device), 0)
        return as_array(site["name"], terms)
    log_probs, labels = conditional_log_probs(graph, site.get("completed", value))
    terms = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0].masked_fill(labels < 0, 0)
    return as_array(site["name"], terms.reshape(*terms.shape[:-1], *graph.event_shape))


def _with_labels_summed(likelihood: FieldLikelihood, values: Values, sites: Any) -> Arrays:
    """ln p(datum | all other labels and data), at the sites that depend on the field.

    Given its own label, a datum would be predicted by a label that was fitted to it.
    """
    field = likelihood.terms.name
    if not any((likelihood.owners_of(name) >= 0).any() for name in sites):
        return {}
    likelihood.posterior(values)
    prior, _ = conditional_log_probs(likelihood.graph, likelihood.labels_of(values[field]))
    by_pixel = as_array(field, prior).reshape(likelihood.energies.shape)
    results = {}
    for name, site in sites.items():
        owners = likelihood.owners_of(name)
        if not (owners >= 0).any():
            continue
        terms = np.stack(
            [as_array(name, terms_of_label[name]) for terms_of_label in likelihood.terms_by_label],
            -1,
        )
        terms, owners = _by_datum(terms.astype(float), owners, len(site["fn"].event_shape))
        best = terms.max(-1, keepdims=True)
        relative = (terms - best).clip(min=-_NEGLIGIBLE)
        # A label that this datum rules out still has its share of the prediction.
        energies = np.where(relative == -_NEGLIGIBLE, _NEGLIGIBLE, likelihood.energies[owners])
        joint = by_pixel[owners] - energies
        summed = logsumexp(joint, -1) - logsumexp(joint - relative, -1)
        results[name] = best[..., 0] + np.where(owners >= 0, summed, 0)
    return results


def _by_datum(
    terms: np.ndarray, flat_owners: np.ndarray, event_dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """Join the last event axes while they belong to one pixel, as its colours do."""
    owners = flat_owners.reshape(terms.shape[:-1])
    for _ in range(min(event_dim, owners.ndim)):
        pixels = owners.max(-1)
        if ((owners != pixels[..., None]) & (owners >= 0)).any():
            break
        terms = terms.sum(-2)
        owners = pixels
    return terms, owners
