"""Masked data in ArviZ, against SciPy's densities of the data that are there."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine
from pyro.infer import Predictive
from scipy.stats import norm

from pyro_disco import FactorGraph, to_arviz

LOCS = np.linspace(-1, 1, 10, dtype="f4").reshape(2, 5)
SEEN = torch.arange(12) % 3 > 0
Y = torch.linspace(-2, 2, 12).where(SEEN, torch.nan)
EXACT = norm.logpdf(Y[SEEN], LOCS[..., None])


def in_rows(observe):
    def model(y=None):
        normal = dist.Normal(pyro.sample("loc", dist.Normal(0.0, 1.0)), 1.0)
        with pyro.plate("rows", 12):
            pyro.deterministic("row", torch.arange(12.0), 0)
            observe(normal, y)

    return model


def by_handler(normal, y):
    with poutine.mask(mask=SEEN):
        pyro.sample("y", normal, obs=y)


def by_method(normal, y):
    pyro.sample("y", normal.mask(SEEN), obs=y)


def by_both(normal, y):
    with poutine.mask(mask=torch.arange(12) % 6 != 0):
        pyro.sample("y", normal.mask(torch.arange(12) % 6 != 3), obs=y)


def convert(model, *args, draws=None, **options):
    draws = {"loc": LOCS} | (draws or {})
    return to_arviz(draws, model=model, args=args, log_likelihood=True, **options)


@pytest.mark.parametrize("observe", [by_handler, by_method, by_both])
def test_hidden_rows_are_in_no_group(observe):
    model = in_rows(observe)
    replicas = Predictive(model, {"loc": torch.tensor(LOCS).flatten()}, return_sites=["y"])()
    data = convert(model, Y, posterior_predictive=replicas, coords={"rows": list("abcdefghijkl")})
    assert_allclose(data.log_likelihood["y"], EXACT, rtol=1e-5)
    assert_array_equal(data.observed_data["y"], Y[SEEN])
    assert_array_equal(data.posterior_predictive["y"], replicas["y"][:, SEEN].view(2, 5, 8))
    assert "".join(data.log_likelihood["y_seen"].to_numpy()) == "bcefhikl"
    assert data.posterior["row"].sizes["rows"] == 12


def test_obs_mask():
    model = in_rows(lambda normal, y: pyro.sample("y", normal, obs=y, obs_mask=SEEN))
    data = convert(model, Y.nan_to_num(), draws={"y_unobserved": np.ones((2, 5, 12), "f4")})
    assert_allclose(data.log_likelihood["y_observed"], EXACT, rtol=1e-5)
    assert_array_equal(data.observed_data["y_observed"], Y[SEEN])


@pytest.mark.parametrize("event_dim", [0, 1])
def test_a_table_with_a_hidden_row_and_a_hidden_cell(event_dim):
    seen = torch.tensor([[True, True], [False, False], [True, False]])
    y = torch.arange(6.0).view(3, 2)

    def model():
        normal = dist.Normal(pyro.sample("loc", dist.Normal(0.0, 1.0)), 1.0).expand([3, 2])
        pyro.sample("y", normal.mask(seen).to_event(event_dim), obs=y)
        pyro.sample("nothing", normal.mask(False), obs=y)

    data = convert(model)
    terms = norm.logpdf(y, LOCS[..., None, None]) * seen.numpy()
    exact = terms.sum(-1)[..., [0, 2]] if event_dim else terms[..., seen.numpy()]
    assert list(data.log_likelihood) == list(data.observed_data) == ["y"]
    assert_allclose(data.log_likelihood["y"], exact, rtol=1e-5)
    assert_array_equal(data.observed_data["y"], [[0, 1], [4, np.nan]] if event_dim else [0, 1, 4])


def test_a_mask_that_follows_a_latent_hides_only_what_no_draw_sees():
    model = in_rows(
        lambda normal, y: pyro.sample("y", normal.mask(SEEN & (normal.loc > y / 9)), obs=y)
    )
    assert convert(model, Y).log_likelihood["y"].shape == (2, 5, 8)


def test_unknown_labels_and_hidden_pixels_are_no_data():
    labels = torch.where(SEEN, 1, -1).view(3, 4)
    graph = FactorGraph.potts(0.0, logits=torch.zeros(3, 4, 2))

    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        pyro.sample("labels", graph.pseudolikelihood(), obs=labels)
        normal = dist.Normal(loc + pyro.sample("z", graph), 1.0)
        pyro.sample("y", normal.mask(SEEN.view(3, 4)).to_event(2), obs=Y.view(3, 4))

    terms = convert(model, draws={"z": np.zeros((2, 5, 3, 4), int)}).log_likelihood
    assert_allclose(terms["labels"], np.full((2, 5, 8), np.log(0.5)), rtol=1e-5)
    mixture = np.logaddexp(EXACT, norm.logpdf(Y[SEEN], LOCS[..., None] + 1)) - np.log(2)
    assert_allclose(terms["y"], mixture, rtol=1e-5)


def test_replicas_that_are_by_chain_already_stay_so():
    replicas = np.arange(120.0).reshape(2, 5, 12)
    data = convert(in_rows(by_handler), Y, posterior_predictive=replicas)
    assert_array_equal(data.posterior_predictive["y"], replicas[..., SEEN.numpy()])
