"""Likelihoods that couple a field's pixels, against enumeration."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC
from torch.nn.functional import avg_pool2d

from pyro_disco import (
    FactorGraph,
    Factors,
    Gibbs,
    Implicit,
    ParallelTempering,
    SimulatedAnnealing,
    VectorizedMCMC,
    diagnose,
    marginalized,
    scored,
)
from pyro_disco.implicit.scopes import AsDensity
from pyro_disco.mcmc.blocks.cells import CellMoves
from tests.graphs import run_mcmc
from tests.mcmc.enumeration import (
    agreements,
    assert_labels_follow,
    assert_mean,
    labellings,
    normalised,
    sample,
)

STATES = labellings((2, 4))
LOGITS = torch.linspace(-0.6, 0.6, 16).view(2, 4, 2).flip(1) * torch.tensor([0.0, 1.0])
FIELD = FactorGraph.potts(0.5, logits=LOGITS)
PRIOR = 0.5 * agreements(STATES) + (STATES * LOGITS[..., 1]).sum((1, 2))
IMAGE = torch.tensor([[0.9, 1.1, 0.2, 0.4], [0.6, 0.7, -0.2, 0.1]])
REGIONS = torch.tensor([0, 1, 1, 2, 0, 0, 2, 2])


def blur(z):
    return avg_pool2d(z.float().view(-1, 1, 2, 4), (1, 2), 1).view(*z.shape[:-2], 2, 3)


def by_fourier(z):
    return torch.fft.irfft(torch.fft.rfft(z.float()) * torch.tensor([1, 0.6, 0.2]))


def counts(z):
    rates = torch.zeros(3).index_add(0, REGIONS, 0.2 + 3.0 * z.flatten())
    pyro.sample("x", dist.Poisson(rates).to_event(1), obs=torch.tensor([9.0, 1.0, 3.0]))


def image_and_total(z):
    pyro.sample("x", dist.Normal(1.0 * z, 0.8).to_event(2), obs=IMAGE)
    pyro.sample("total", dist.Normal(z[:, :3].sum().float(), 0.5), obs=torch.tensor(2.0))


def whole_image(z):
    noise = dist.Normal(0.0, 0.5).expand((2, 4)).to_event(2)
    pyro.sample("x", Implicit(lambda e: z + e, noise, (2, 4)), obs=IMAGE)


def normal(mean, sd, data):
    pyro.sample("x", dist.Normal(mean, sd).to_event(data.dim()), obs=data)


LIKELIHOODS = {
    "blur": lambda z: normal(blur(z), 0.3, IMAGE[:, :3]),
    "pooling": lambda z: normal(avg_pool2d(1.0 * z[None], 2)[0], 0.15, IMAGE[:1, 1:3]),
    "fourier": lambda z: normal(by_fourier(z), 0.4, IMAGE),
    "regions": counts,
    "image and total": image_and_total,
    "exact total": lambda z: pyro.sample("x", dist.Delta(z.sum().float()), obs=torch.tensor(3.0)),
    "heavy tails": lambda z: pyro.sample("x", dist.StudentT(3, blur(z), 0.3), obs=IMAGE[:, :3]),
    "uneven noise": lambda z: normal(blur(z), 0.3 + 0.2 * blur(z), IMAGE[:, :3]),
    "summed": lambda z: pyro.factor("x", (2 * z * IMAGE).sum()),
    "through numpy": lambda z: normal(torch.from_numpy(np.sort(z.numpy())).float(), 0.7, IMAGE),
    "scored": lambda z: scored(whole_image, weight=4, fixed_noise=True)(z),
}


def below(likelihood, graph=FIELD):
    return lambda: likelihood(pyro.sample("z", graph))


def log_likelihoods(likelihood, states=STATES):
    with AsDensity():
        return torch.stack([poutine.trace(likelihood).get_trace(z).log_prob_sum() for z in states])


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_any_likelihood_matches_enumeration(name):
    weights = normalised(PRIOR + log_likelihoods(LIKELIHOODS[name]))
    draws = sample(Gibbs(below(LIKELIHOODS[name])), num_samples=500)
    assert_labels_follow(draws["z"], STATES, weights)


@pytest.mark.long
@pytest.mark.parametrize("kind", range(6))
def test_each_kind_of_proposal_keeps_the_posterior(kind, monkeypatch):
    """With three labels, a clamp, a forbidden pair, a triple, and a stand-in that is far off."""
    rng = np.random.default_rng(0)
    pair, triple = rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 3))
    pair[0, 2] = np.inf
    groups = Factors([[0, 1], [3, 4]], energies=pair), Factors([[1, 2, 5]], energies=triple)
    graph = FactorGraph(energies=torch.zeros(10, 3), factors=groups)
    graph = graph.clamp([-1] * 6 + [1, 0, 2, 1])
    states = torch.cat([labellings((6,), 3), torch.tensor([1, 0, 2, 1]).expand(729, 4)], 1)

    def log_terms(z):
        wide, narrow = z[..., [0, 1, 2, 6, 7, 8, 9, 5, 3]].sum(-1), z[..., 3] * z[..., 4]
        return torch.stack([-((wide - 11.0) ** 2) / 4, 0.4 * narrow], -1)

    plan = CellMoves.plan

    def only_one_kind(self, gain):
        plan(self, gain)
        self._shares = 0.9 * (np.arange(6) == kind) + 0.1 * (np.arange(6) == 0)
        self._fitted.energies = self._tilt.energies = rng.normal(size=(10, 3))

    monkeypatch.setattr(CellMoves, "plan", only_one_kind)
    model = below(lambda z: pyro.factor("x", log_terms(z)), graph)
    weights = normalised(log_terms(states).sum(-1) - graph.energy(states))
    assert_labels_follow(sample(Gibbs(model), num_samples=1000)["z"], states, weights)


def uneven_blur(z, means):
    return blur(means[z] * torch.tensor([1.0, 2.0, 1.0, 3.0]))


@pytest.mark.parametrize("noise", [lambda mean: dist.Normal(mean, 0.6), dist.Poisson])
def test_sums_with_normal_or_poisson_noise_get_compiled_proposals_that_are_exact(noise):
    """With three labels, a gap in the data, and weights that must be found by trial."""
    data, means = (
        torch.tensor([[1.0, 3.0, torch.nan], [0.0, 2.0, 4.0]]),
        torch.tensor([0.2, 2.0, 1.0]),
    )
    graph = FactorGraph.potts(0.5, logits=torch.randn(2, 4, 3) / 2).clamp(
        [[-1] * 4, [2, -1, -1, -1]]
    )

    def model():
        pixels = noise(uneven_blur(pyro.sample("z", graph), means))
        pyro.sample("x", pixels.mask(~data.isnan()).to_event(2), obs=data)

    mcmc = run_mcmc(Gibbs(model), runner=VectorizedMCMC, num_samples=1500, warmup_steps=20)
    assert min(mcmc._kept.run._chains[0].blocks[0]._linear._chances) > 0.999
    states = labellings((2, 4), 3)
    terms = noise(uneven_blur(states, means)).log_prob(data.nan_to_num()) * ~data.isnan()
    weights = normalised(terms.sum((1, 2)) - graph.energy(states))
    assert_labels_follow(mcmc.get_samples(group_by_chain=True)["z"], states, weights)


def test_images_in_a_plate_are_judged_apart():
    totals = torch.tensor([1.0, 6.0])

    def model():
        with pyro.plate("images", 2):
            z = pyro.sample("z", FIELD)
            pyro.sample("total", dist.Normal(z.sum((-1, -2)).float(), 0.7), obs=totals)

    draws = sample(Gibbs(model), runner=MCMC, num_samples=600)["z"]
    for image, total in enumerate(totals):
        weights = normalised(PRIOR + dist.Normal(total, 0.7).log_prob(STATES.sum((1, 2))))
        assert_labels_follow(draws[:, :, image], STATES, weights)


def unknown_noise():
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    normal(blur(pyro.sample("z", FIELD)), noise, IMAGE[:, :3])


NOISES = torch.linspace(-3.5, 1, 451).exp()
JOINT = PRIOR + dist.Normal(blur(STATES), NOISES.view(-1, 1, 1, 1)).log_prob(IMAGE[:, :3]).sum(
    (2, 3)
)


@pytest.mark.parametrize("kernel", [Gibbs, lambda model: ParallelTempering(model, 3, 3.0)])
def test_an_unknown_noise_matches_quadrature(kernel):
    weights = normalised(JOINT + dist.Normal(-1.0, 0.5).log_prob(NOISES.log())[:, None])
    draws = sample(kernel(unknown_noise), num_samples=400, warmup_steps=60)
    assert_labels_follow(draws["z"], STATES, weights.sum(0))
    assert_mean(draws["noise"], weights.sum(1) @ NOISES.double())


def test_annealing_finds_the_mode_below_a_blur():
    weights = PRIOR + log_likelihoods(LIKELIHOODS["blur"])
    found = sample(SimulatedAnnealing(below(LIKELIHOODS["blur"])), num_samples=1, warmup_steps=100)
    assert torch.equal(found["z"][0, 0], STATES[weights.argmax()])


def test_annealing_finds_the_joint_mode_with_a_continuous_latent():
    density = JOINT + dist.LogNormal(-1.0, 0.5).log_prob(NOISES)[:, None]
    noise, state = divmod(int(density.argmax()), len(STATES))
    found = sample(SimulatedAnnealing(unknown_noise), num_samples=1, warmup_steps=100)
    assert torch.equal(found["z"][0, 0], STATES[state])
    assert found["noise"].item() == pytest.approx(NOISES[noise].item(), rel=0.01)


def test_a_form_that_changes_with_another_latent_is_followed():
    def mean(z, k):
        return z.float() if k == 0 else z.float().mean(-1, keepdim=True).expand(z.shape)

    def model():
        k = pyro.sample("k", dist.Bernoulli(0.5))
        normal(mean(pyro.sample("z", FIELD), k), 0.5, IMAGE)

    parts = [dist.Normal(mean(STATES, k), 0.5).log_prob(IMAGE).sum((1, 2)) for k in (0, 1)]
    weights = normalised(PRIOR + torch.stack(parts))
    draws = sample(Gibbs(model), num_samples=300, initial_params={"k": torch.tensor(0.0)})
    assert_mean(draws["k"], weights[1].sum())
    assert_labels_follow(draws["z"], STATES, weights.sum(0))


# One frame in a hundred is a failed exposure.

SQUARE = torch.nn.functional.pad(torch.ones(6, 6), (2, 2, 2, 2))
POTTS = FactorGraph.potts(0.6, logits=torch.zeros(10, 10, 2))


def exposures(z):
    means = torch.stack([z.float(), torch.full(z.shape, 0.5)], -3)
    return dist.Normal(means, torch.tensor([0.3, 1.0])[:, None, None]).to_event(2)


def as_a_mixture(image):
    which = dist.Categorical(torch.tensor([0.99, 0.01]))
    pyro.sample("x", dist.MixtureSameFamily(which, exposures(pyro.sample("z", POTTS))), obs=image)


def with_a_switch(image):
    failed = pyro.sample("failed", dist.Bernoulli(0.01))
    z = pyro.sample("z", POTTS)
    normal(torch.where(failed > 0, 0.5, z), 0.3 + 0.7 * failed, image)


def by_hand(image):
    by_part = exposures(pyro.sample("z", POTTS)).log_prob(image)
    pyro.factor("x", (by_part + torch.tensor([0.99, 0.01]).log()).logsumexp(0))


def marginals_given(image):
    logits = dist.Normal(torch.arange(2.0), 0.3).log_prob(image[..., None])
    return FactorGraph.potts(0.6, logits=logits).marginals("exact")[..., 1]


@pytest.mark.parametrize("model", [as_a_mixture, with_a_switch])
@pytest.mark.parametrize("has_failed", [False, True])
def test_a_mixture_over_the_whole_image_finds_its_component(model, has_failed):
    image = 0.5 + torch.randn(10, 10) if has_failed else SQUARE + 0.3 * torch.randn(10, 10)
    options = {"num_samples": 250, "warmup_steps": 24, "num_chains": 2}
    mcmc = run_mcmc(Gibbs(model), image, runner=VectorizedMCMC, **options)
    expected = 0.5 if has_failed else marginals_given(image)
    assert (mcmc.get_samples()["z"].float().mean(0) - expected).abs().max() < 0.09
    assert diagnose(mcmc).usable


@pytest.mark.long
def test_a_switch_has_its_exact_chance_where_the_labels_alone_would_pin_it():
    images = torch.stack([SQUARE, SQUARE.roll(3)]) + 0.3 * torch.randn(2, 10, 10)
    logits = dist.Normal(torch.arange(2.0), 0.3).log_prob(images[..., None])
    evidence = FactorGraph.potts(0.6, logits=logits).log_partition() - POTTS.log_partition()
    chances = torch.tensor([0.3, 0.6])
    odds = evidence - dist.Normal(0.5, 1.0).log_prob(images).sum((1, 2)) + chances.logit()

    def model():
        with pyro.plate("frames", 2):
            failed = pyro.sample("failed", dist.Bernoulli(torch.tensor(0.5)))
            pyro.factor("odds", failed * odds)
            z = pyro.sample("z", POTTS)
            failed = failed[:, None, None]
            pixels = dist.Normal(torch.where(failed > 0, 0.5, z), 0.3 + 0.7 * failed)
            pyro.sample("x", pixels.to_event(2), obs=images)

    draws = sample(Gibbs(model), num_samples=500, warmup_steps=60)["failed"]
    assert (draws.diff(dim=1) != 0).sum(1).min() > 20
    assert_mean(draws, chances)


def test_data_that_ignore_the_labels_are_refused_and_the_advice_works():
    image = SQUARE + 0.3 * torch.randn(10, 10)
    with pytest.raises(ValueError, match=r"do not respond.*MixtureSameFamily.*initial_params"):
        sample(Gibbs(by_hand), image)
    start = {"z": (image > 0.5).long()}
    draws = sample(
        Gibbs(by_hand, 1), image, initial_params=start, warmup_steps=100, num_samples=200
    )
    assert (draws["z"][0].float().mean(0) - marginals_given(image)).abs().mean() < 0.02


@pytest.mark.parametrize("model", [as_a_mixture, by_hand])
def test_a_mixture_cannot_be_summed_out(model):
    with pytest.raises(ValueError, match=r"couples the pixels of 'z'.*Gibbs\(model\)"):
        marginalized(model)(SQUARE + 0.3 * torch.randn(10, 10))


def test_a_hard_constraint_that_is_not_found_is_refused_and_a_slope_finds_it():
    def model(noise):
        total = pyro.sample("z", POTTS).sum().float()
        likelihood = dist.Normal(total, noise) if noise else dist.Delta(total)
        pyro.sample("total", likelihood, obs=torch.tensor(99.0))

    with pytest.raises(ValueError, match=r"no values under which.*a narrow Normal"):
        sample(Gibbs(lambda: pyro.factor("x", (pyro.sample("z", POTTS) == SQUARE).all().log())))
    assert (sample(Gibbs(model), 0.1, num_samples=20)["z"].sum((2, 3)) == 99).all()
    start = {"z": (torch.arange(100) > 0).long().view(10, 10)}
    draws = sample(Gibbs(model, 1), 0, num_samples=20, initial_params=start)["z"]
    assert (draws.sum((2, 3)) == 99).all()
    assert len(draws[0].unique(dim=0)) > 5


# A switch above a blur


def wide_blur(z):
    return avg_pool2d(z.float().view(-1, 1, *z.shape[-2:]), 3, 1, 1, count_include_pad=False).view(
        z.shape
    )


def test_a_switch_crosses_below_a_blur():
    states = labellings((3, 4))
    graph = FactorGraph.potts(0.5, logits=torch.tensor([0.0, -0.3]).expand(3, 4, 2))
    image = 1 - wide_blur(states[0b110011000000]) + 0.1 * torch.randn(3, 4)

    def model():
        is_inverted = pyro.sample("s", dist.Bernoulli(0.3)).bool()
        blurred = wide_blur(pyro.sample("z", graph))
        normal(torch.where(is_inverted, 1 - blurred, blurred), 0.1, image)

    means = torch.stack([wide_blur(states), 1 - wide_blur(states)])
    joint = dist.Normal(means, 0.1).log_prob(image).sum((2, 3)) - graph.energy(states)
    weights = normalised(joint + torch.tensor([[0.7], [0.3]]).log())
    draws = sample(Gibbs(model), num_samples=400)
    assert (draws["s"].diff() != 0).sum() > 20
    assert_mean(draws["s"], weights[1].sum())
    assert_labels_follow(draws["z"], states, weights.sum(0))


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_mixture_above_a_blur_finds_its_component(has_failed):
    image = (
        torch.normal(torch.full((10, 10), 0.5), 0.3)
        if has_failed
        else torch.normal(wide_blur(SQUARE), 0.1)
    )

    def model():
        means = torch.stack([wide_blur(pyro.sample("z", POTTS)), torch.full((10, 10), 0.5)])
        parts = dist.Normal(means, torch.tensor([0.1, 0.3])[:, None, None]).to_event(2)
        which = dist.Categorical(torch.tensor([0.99, 0.01]))
        pyro.sample("x", dist.MixtureSameFamily(which, parts), obs=image)

    chances = sample(Gibbs(model), num_samples=60, num_chains=3)["z"].float().mean(1)
    assert (chances - (0.5 if has_failed else SQUARE)).abs().mean((1, 2)).max() < 0.12


def test_a_switch_that_the_labels_cannot_follow_is_refused_and_each_case_can_be_sampled():
    image = torch.normal(wide_blur(SQUARE), 0.1)

    def model():
        failed = pyro.sample("failed", dist.Bernoulli(0.01))
        mean = torch.where(failed > 0, 0.5, wide_blur(pyro.sample("z", POTTS)))
        pyro.sample("x", dist.Laplace(mean, 0.1 + 0.2 * failed).to_event(2), obs=image)

    with pytest.raises(ValueError, match=r"'failed' never moves.*poutine\.condition"):
        sample(Gibbs(model))
    good = poutine.condition(model, {"failed": torch.tensor(0.0)})
    z = sample(Gibbs(good), num_samples=60, warmup_steps=150)["z"]
    assert (z.float().mean((0, 1)) - SQUARE).abs().mean() < 0.1


def test_a_weak_total_is_no_plateau():
    draws = sample(Gibbs(below(lambda z: normal(z.sum().float(), 80.0, torch.tensor(4.0)))))
    assert_labels_follow(draws["z"], STATES, normalised(PRIOR))
