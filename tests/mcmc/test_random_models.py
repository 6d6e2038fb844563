"""Small models, put together at random from all the parts, against a sum over all states."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.nn.functional import one_hot

from pyro_disco import FactorGraph, Gibbs, Implicit, ParallelTempering
from pyro_disco.mcmc.model import routes
from tests.mcmc.enumeration import (
    agreements,
    assert_labels_follow,
    assert_mean,
    labellings,
    normalised,
    sample,
)

STANDARD = dist.Normal(0.0, 1.0)
QUANTILES = (torch.arange(60) + 0.5) / 60
SHAPE = (2, 2)
LONG = [*range(4, 14), 28]  # the last ends its warm-up where the data ignore the labels

# Each gives (…, 4) from an image.
OPERATORS = [
    lambda image: image.flatten(-2),
    lambda image: (image + image.flip(-1) / 2).flatten(-2),
    lambda image: torch.cat([image.mean(-1), image[..., 0]], -1),
    lambda image: torch.cat([image.sum((-1, -2))[..., None] / 2, image.flatten(-2)[..., 1:]], -1),
    lambda image: image.flatten(-2).sort().values,
]
# A latent's distribution, then its values and their chances.
LATENTS = {
    "continuous": (dist.Uniform(0.0, 1.0), QUANTILES, torch.ones(60)),
    "implicit": (
        Implicit(lambda noise: noise.sigmoid(), STANDARD),
        STANDARD.icdf(QUANTILES).sigmoid(),
        torch.ones(60),
    ),
    "switch": (dist.Bernoulli(0.3), torch.arange(2.0), torch.tensor([0.7, 0.3])),
    "count": (
        dist.Poisson(0.7),
        torch.arange(9.0),
        dist.Poisson(0.7).log_prob(torch.arange(9.0)).exp(),
    ),
}


class RandomModel:
    """The latent "a" sets the coupling or the gain, and "b" the noise or an offset."""

    def __init__(self, rng):
        self.num_labels = int(rng.integers(2, 4))
        self.logits = torch.randn(*SHAPE, self.num_labels) / 2
        self.given = torch.tensor([[-1, 1], [-1, -1]]) if rng.random() < 0.3 else None
        self.operator = OPERATORS[rng.integers(len(OPERATORS))]
        self.kinds = rng.choice(list(LATENTS), 2)
        self.sets_coupling, self.sets_noise = rng.random(2) < 0.5
        self.likelihood = rng.choice(["normal", "poisson", "mixture"])
        self.has_a_second_field = rng.random() < 0.25 and self.num_labels == 2
        self.data = torch.tensor(rng.integers(3, size=4)).float()

    def coupling(self, a):
        return 0.2 + 0.8 * a * self.sets_coupling

    def distribution(self, z, a, b):
        mean = self.operator(z.float()) * (1 + 0.5 * a * (not self.sets_coupling))[..., None]
        mean = mean + 0.6 * (b * (not self.sets_noise))[..., None]
        spread = (0.7 + 0.5 * b * self.sets_noise)[..., None].expand(mean.shape)
        if self.likelihood == "poisson":
            return dist.Poisson(mean + spread).to_event(1)
        if self.likelihood == "normal":
            return dist.Normal(mean, spread).to_event(1)
        parts = dist.Normal(torch.stack([mean, 0 * mean + 1], -2), spread[..., None, :]).to_event(1)
        return dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.8, 0.2])), parts)

    def __call__(self):
        a, b = (
            pyro.sample(name, LATENTS[kind][0]) for name, kind in zip("ab", self.kinds, strict=True)
        )
        z = pyro.sample(
            "z", FactorGraph.potts(self.coupling(a), logits=self.logits), obs=self.given
        )
        if self.has_a_second_field:
            z = pyro.sample("w", FactorGraph.potts(0.6, logits=1.0 * one_hot(z, 2)))
        pyro.sample("x", self.distribution(z, a, b), obs=self.data)

    def posterior(self, states):
        """(a, b, z)"""
        (_, a, of_a), (_, b, of_b) = (LATENTS[kind] for kind in self.kinds)
        unaries = (one_hot(states, self.num_labels) * self.logits).sum((1, 2, 3))
        prior = (self.coupling(a)[:, None] * agreements(states) + unaries).log_softmax(1)
        if self.given is not None:
            prior = prior.where(states[:, 0, 1] == 1, -torch.inf)
        grids = torch.broadcast_tensors(a[:, None, None], b[:, None], torch.empty(len(states)))
        data = self.distribution(states, *grids[:2]).log_prob(self.data)
        if self.has_a_second_field:
            given_z = (
                0.6 * agreements(states) + (states[:, None] == states).sum((2, 3))
            ).log_softmax(1)
            data = (data[..., None, :] + given_z).logsumexp(-1)
        return normalised(prior[:, None] + data + of_a.log()[:, None, None] + of_b.log()[:, None])


@pytest.mark.parametrize(
    "seed",
    [
        *range(4),
        *(pytest.param(seed, marks=pytest.mark.long) for seed in LONG),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60) if seed not in LONG),
    ],
)
def test_a_random_model_matches_the_sum_over_its_states(seed, monkeypatch):
    pyro.set_rng_seed(seed)
    rng = np.random.default_rng(seed)
    model = RandomModel(rng)
    if rng.random() < 0.4:
        monkeypatch.setattr(routes, "_ENTRIES_PER_SQUARED_PARAMETER", 0)
    kernel = ParallelTempering(model, 2, 2.0) if rng.random() < 0.2 else Gibbs(model)
    states = labellings(SHAPE, model.num_labels)
    weights = model.posterior(states)
    draws = sample(kernel, num_samples=400, warmup_steps=50)
    assert_labels_follow(draws["z"], states, weights.sum((0, 1)))
    for name, kind, marginal in zip(
        "ab", model.kinds, (weights.sum((1, 2)), weights.sum((0, 2))), strict=True
    ):
        assert_mean(draws[name], marginal @ LATENTS[kind][1].double())
