import pyro.distributions as dist
import torch
from numpy.testing import assert_allclose

from pyro_disco import energy_score
from pyro_disco.scoring.mixtures import mixture_score


def test_it_is_the_energy_score_of_draws_from_the_mixture():
    shares = torch.tensor([0.6, 0.3, 0.1])
    locs = torch.randn(3, 2)
    target = torch.randn(2)
    errors = (locs - target)[:, None, None] + torch.randn(3, 2, 50_000, 2)
    found = mixture_score(errors, shares[:, None].expand(3, 50_000)).mean()
    draws = locs[dist.Categorical(shares).sample((8, 20_000))] + torch.randn(8, 20_000, 2)
    assert abs(found - energy_score(draws, target.expand(20_000, 2), event_dim=1).mean()) < 0.015


def test_a_component_with_the_whole_share_gets_its_own_score():
    errors = torch.randn(3, 2, 4)
    expected = energy_score(errors[1], torch.zeros(4), event_dim=1)
    assert_allclose(mixture_score(errors, torch.tensor([0.0, 1.0, 0.0])), expected, rtol=1e-5)
