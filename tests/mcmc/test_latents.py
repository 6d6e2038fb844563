"""Missing labels, implicit and discrete latents, and fields on fields, against exact answers."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy.ndimage import gaussian_filter
from torch.nn.functional import one_hot

from pyro_disco import (
    DiscoField,
    DiscoNet,
    FactorGraph,
    Gibbs,
    Implicit,
    ParallelTempering,
    SimulatedAnnealing,
    VectorizedMCMC,
    diagnose,
    reparameterized,
    scored,
    to_arviz,
)
from pyro_disco.diagnostics.lazy_arviz import import_arviz
from pyro_disco.mcmc.model import routes
from tests.graphs import run_mcmc
from tests.mcmc.enumeration import (
    agreements,
    assert_labels_follow,
    assert_mean,
    labellings,
    normalised,
    sample,
)

STANDARD = dist.Normal(0.0, 1.0)


def tempering(model):
    return ParallelTempering(model, 2, 2.0)


@pytest.fixture(params=["exact", "exchange"])
def route(request, monkeypatch):
    if request.param == "exchange":
        monkeypatch.setattr(routes, "_ENTRIES_PER_SQUARED_PARAMETER", 0)


# Missing labels

LABELS = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]])
SEEN = torch.tensor([[1, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 0]]).bool()
FLAT = torch.zeros(3, 4, 2)
WAYS = {
    "minus one": lambda graph: pyro.sample("z", graph, obs=LABELS.where(SEEN, -1)),
    "obs_mask": lambda graph: pyro.sample("z", graph, obs=LABELS.where(SEEN, 99), obs_mask=SEEN),
}


def with_gaps(observe):
    z = observe(FactorGraph.potts(pyro.sample("coupling", dist.Uniform(0.0, 2.0)), logits=FLAT))
    pyro.deterministic("area", z.sum())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("route")
def test_missing_labels_and_their_coupling_match_quadrature(way):
    states, couplings = labellings((3, 4)), torch.linspace(0.005, 1.995, 200)
    joint = (couplings[:, None] * agreements(states)).log_softmax(1)
    weights = normalised(joint.where((states == LABELS)[:, SEEN].all(1), -torch.inf))
    draws = sample(Gibbs(with_gaps), WAYS[way], num_samples=300, warmup_steps=50)
    assert_mean(draws["coupling"], weights.sum(1) @ couplings.double())
    assert_mean(draws["coupling"] ** 2, weights.sum(1) @ couplings.double() ** 2)
    assert_labels_follow(draws["z"], states, weights.sum(0))


@pytest.mark.parametrize("way", WAYS)
def test_missing_labels_reach_arviz(way):
    options = {"num_samples": 10, "warmup_steps": 4, "num_chains": 2}
    mcmc = run_mcmc(Gibbs(with_gaps), WAYS[way], runner=VectorizedMCMC, **options)
    data = to_arviz(mcmc, log_likelihood=True)
    z, coupling = data.posterior["z"].values, data.posterior["coupling"].values
    assert (data.posterior["area"] == z.sum((2, 3))).all()
    assert data.observed_data["z_observed"].values.tolist() == LABELS[SEEN].tolist()
    margin = (z[..., 0, 1] == 1).astype(int) + z[..., 1, 0] - 1  # of the corner's label
    expected = -np.log1p(np.exp(-2 * coupling * margin))
    np.testing.assert_allclose(data.log_likelihood["z_observed"][..., 0], expected, atol=1e-5)


def test_obs_mask_hides_whole_images_of_a_plate_and_takes_no_room_on_a_large_one():
    graph = FactorGraph.potts(0.3, logits=torch.zeros(300, 300, 2))
    labels = torch.randint(2, (2, 300, 300))

    def model(seen):
        with pyro.plate("images", 2):
            pyro.sample("z", graph, obs=labels, obs_mask=seen)

    for seen in (
        torch.tensor([True, False]),
        torch.arange(2)[:, None, None].expand(2, 300, 300) < 1,
    ):
        z = sample(Gibbs(model), seen, num_samples=2, warmup_steps=2)["z"]
        assert (z[:, :, 0] == labels[0]).all()
        assert (z[:, :, 1] == labels[1]).float().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("observe", "advice"),
    [
        (lambda graph: pyro.sample("z", graph.clamp(LABELS.where(SEEN, -1))), "obs=, with -1"),
        (lambda graph: pyro.sample("z", graph.mask(SEEN), obs=LABELS), r"where\(seen, -1\)"),
    ],
)
def test_ways_round_that_would_give_the_prior_lead_to_minus_one(observe, advice):
    with pytest.raises(ValueError, match=advice):
        sample(Gibbs(with_gaps), observe)


def test_nuts_on_missing_labels_leads_to_gibbs():
    with pytest.raises(ValueError, match="missing ones, sample the model with Gibbs"):
        sample(NUTS(with_gaps), WAYS["minus one"], runner=MCMC)


# Implicit latents

DATA = torch.tensor([0.5, 1.5, 4.0])
NOISES = {
    "normal": (dist.Normal(0.5, 0.7), torch.exp),
    "uniform": (dist.Uniform(0.0, 3.0), torch.square),
    "no gradient": (STANDARD, lambda noise: torch.from_numpy(np.floor(2 * noise.numpy()) + 1)),
    "gamma": (dist.Gamma(2.0, 1.0), torch.sqrt),
    "discrete": (dist.Categorical(torch.ones(4)), lambda noise: noise * 1.5),
}


def measured(source):
    with pyro.plate("data", 3):
        pyro.sample("x", dist.Normal(pyro.sample("z", source), 0.6), obs=DATA)


def by_reweighting(source, power=1):
    prior = source.sample((200_000, 1)).double()
    return (dist.Normal(prior, 0.6).log_prob(DATA).softmax(0) * prior**power).sum(0)


@pytest.mark.parametrize("name", NOISES)
def test_an_implicit_latent_matches_reweighted_prior_draws(name):
    source = Implicit(*NOISES[name][::-1])
    draws = sample(Gibbs(measured), source, warmup_steps=60)
    assert list(draws) == ["z"]
    assert_mean(draws["z"], by_reweighting(source))
    assert_mean(draws["z"] ** 2, by_reweighting(source, 2))


@pytest.mark.parametrize("runner", [MCMC, VectorizedMCMC])
@pytest.mark.parametrize("kernel", [Gibbs, tempering])
def test_a_generator_that_mixes_its_batch_is_sliced_as_one(kernel, runner):
    source = Implicit(lambda noise: noise.cumsum(-1), STANDARD.expand((3,)))
    root = torch.ones(3, 3).tril()
    expected = torch.linalg.solve((root @ root.T).inverse() + torch.eye(3) / 0.36, DATA / 0.36)
    assert_mean(sample(kernel(measured), source, runner=runner)["z"], expected)


def test_a_regression_on_implicit_covariates_informs_them():
    y = torch.tensor([1.0, 2.5])

    def model():
        slope = pyro.sample("slope", dist.Normal(1.0, 0.5))
        with pyro.plate("data", 2):
            area = pyro.sample("area", Implicit(torch.exp, dist.Normal(0.0, 0.4)))
            pyro.sample("y", dist.Normal(slope * area, 0.5), obs=y)

    slopes, areas = 1 + 0.5 * torch.randn(400_000, 1), (0.4 * torch.randn(400_000, 2)).exp()
    weights = dist.Normal(slopes * areas, 0.5).log_prob(y).sum(1).softmax(0)
    draws = sample(Gibbs(model), num_samples=600, warmup_steps=60)
    assert_mean(draws["slope"], weights @ slopes[:, 0])
    assert_mean(draws["area"], weights @ areas)


def a_net():
    return (
        DiscoNet(1, (), hidden_dims=[8], noise_dim=2).requires_grad_(False).eval()(torch.zeros(1))
    )


def test_nuts_and_svi_take_a_differentiable_generator_as_the_refusal_advises():
    source = a_net()
    expected = by_reweighting(source)
    with pytest.raises(NotImplementedError, match=r"give NUTS and SVI reparameterized\(model\)"):
        sample(NUTS(measured), source, runner=MCMC)
    draws = sample(NUTS(measured, max_tree_depth=3), source, num_samples=200, warmup_steps=60)
    assert list(draws) == ["z"]
    assert_mean(draws["z"], expected)

    source = Implicit(lambda noise: 2 * noise + 1, STANDARD)
    model = reparameterized(measured)
    guide = AutoNormal(model)
    elbo = Trace_ELBO(num_particles=16, vectorize_particles=True, max_plate_nesting=1)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), elbo)
    for _ in range(300):
        svi.step(source)
    z = Predictive(model, guide=guide, num_samples=4000, parallel=True)(source)["z"].view(-1, 3)
    variance = 1 / (1 / 4 + 1 / 0.36)
    torch.testing.assert_close(z.mean(0), variance * (1 / 4 + DATA / 0.36), atol=0.06, rtol=0)
    torch.testing.assert_close(z.std(0), torch.full((3,), variance**0.5), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    "generator",
    [lambda noise: noise.sum(-1).floor(), lambda noise: noise[..., 0] + (noise[..., 1] > 0)],
)
def test_svi_refuses_noise_that_has_no_gradient(generator):
    model = reparameterized(measured)
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
    with pytest.raises(ValueError, match=r"jumps with its noise.*Gibbs\(model\)"):
        svi.step(Implicit(generator, STANDARD.expand((2,)).to_event(1)))


def test_a_scored_model_may_have_an_implicit_latent():
    def model():
        z = pyro.sample("z", Implicit(torch.exp, STANDARD))
        pyro.sample("side", dist.Normal(z, 1.0), obs=torch.tensor(2.0))
        with pyro.plate("data", 3):
            pyro.sample("y", Implicit(lambda noise: z + noise, STANDARD), obs=DATA)

    with pytest.raises(ValueError, match=r"reparameterized\(model\)"):
        scored(model)()
    trace = poutine.trace(scored(reparameterized(model))).get_trace()
    assert trace.nodes["z"]["value"] == trace.nodes["z_noise"]["value"].exp()
    assert trace.log_prob_sum().isfinite()


def test_an_implicit_latent_has_no_mode_and_no_start():
    source = Implicit(torch.exp, STANDARD)
    with pytest.raises(ValueError, match=r"no mode\. Sample with Gibbs"):
        sample(SimulatedAnnealing(measured), source)
    with pytest.raises(ValueError, match="Leave it out of initial_params"):
        sample(Gibbs(measured), source, initial_params={"z": DATA})


@pytest.fixture(scope="module")
def segmenter():
    """Outlines lie a little inside or outside of what the image suggests."""
    rng = np.random.default_rng(0)
    images = 9 * gaussian_filter(rng.normal(size=(12, 24, 24)), (0, 2.5, 2.5))
    masks = (images > rng.normal(0.3, 0.2, (12, 1, 1))).astype(int)
    network = torch.nn.Conv2d(1, 1, 1)
    network.weight.data[:], network.bias.data[:] = 20, -6
    return DiscoField(network, random_state=0).fit(images[:8], masks[:8]), images[8:10]


@pytest.mark.parametrize("is_a_loop", [False, True])
def test_one_measured_area_informs_another_image_through_the_shared_error(segmenter, is_a_loop):
    field, images = segmenter
    prior = field(images).sample((6000,)).sum((2, 3)).double()
    area, noise = prior[:, 0].quantile(0.9), prior[:, 0].std() / 5
    weights = dist.Normal(prior[:, 0], noise).log_prob(area).softmax(0)
    assert (weights @ prior - prior.mean(0))[1] > 0.1 * prior[:, 1].std()

    def model():
        if is_a_loop:
            z = torch.stack([pyro.sample(f"z{i}", field(image)) for i, image in enumerate(images)])
        else:
            with pyro.plate("images", 2):
                z = pyro.sample("z", field(images))
        pyro.sample("area", dist.Normal(z[0].sum().double(), noise), obs=area)

    mcmc = run_mcmc(
        Gibbs(model), runner=VectorizedMCMC, num_samples=300, num_chains=2, warmup_steps=20
    )
    assert {values.dtype for values in mcmc.draws.values()} == {np.dtype(np.uint8)}
    draws = mcmc.get_samples(group_by_chain=True)
    z = torch.stack([draws["z0"], draws["z1"]], 2) if is_a_loop else draws["z"]
    assert_mean(z.sum((3, 4)), weights @ prior)
    assert diagnose(mcmc).converged
    assert set(to_arviz(mcmc).posterior.data_vars) == draws.keys()


def test_svi_on_label_images_is_refused_either_way(segmenter):
    source = segmenter[0](segmenter[1][0])

    def plain():
        pyro.sample("area", dist.Normal(1.0 * pyro.sample("z", source).sum(), 3.0), obs=DATA[0])

    def by_hand():
        z = source.generator(pyro.sample("noise", source.noise))
        pyro.sample("area", dist.Normal(1.0 * z.sum(), 3.0), obs=DATA[0])

    for model in (reparameterized(plain), by_hand):
        with pytest.raises(ValueError, match=r"Gibbs\(model\)"):
            SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO()).step()


# Other discrete latents

STATES = labellings((2, 2))
IMAGE = torch.tensor([[1.2, 0.1], [0.8, 0.9]])


@pytest.mark.parametrize("runner", [pytest.param(MCMC, marks=pytest.mark.long), VectorizedMCMC])
def test_indicators_components_and_counts_match_enumeration(runner):
    def model():
        with pyro.plate("features", 2):
            on = pyro.sample("on", dist.Bernoulli(0.3))
        which = pyro.sample("which", dist.OneHotCategorical(torch.tensor([0.2, 0.3, 0.5])))
        with pyro.plate("sites", 2):
            count = pyro.sample("count", dist.Poisson(30.0))
            pyro.sample("seen", dist.Binomial(count, 0.5), obs=torch.tensor([3.0, 12.0]))
        mean = on.sum() + which @ DATA + count[0] / 20
        pyro.sample("x", dist.Normal(mean, 0.5), obs=torch.tensor(3.0))

    on, which, count = torch.meshgrid(
        torch.arange(3.0), torch.arange(3.0), 3 + torch.arange(60.0), indexing="ij"
    )
    weights = normalised(
        dist.Binomial(2, 0.3).log_prob(on)
        + torch.tensor([0.2, 0.3, 0.5]).log()[which.long()]
        + dist.Poisson(15.0).log_prob(count - 3)
        + dist.Normal(on + DATA[which.long()] + count / 20, 0.5).log_prob(torch.tensor(3.0))
    )
    mcmc = run_mcmc(Gibbs(model), runner=runner, num_samples=500, warmup_steps=40)
    draws = mcmc.get_samples(group_by_chain=True)
    assert {values.dtype for values in draws.values()} == {torch.float32}
    assert_mean(draws["on"], (weights * on).sum() / 2)
    assert_mean(draws["which"], weights.sum((0, 2)))
    assert_mean(draws["count"], torch.tensor([(weights * count).sum(), 27]))
    assert set(to_arviz(mcmc, log_likelihood=True).log_prior.data_vars) == draws.keys()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("kernel", [Gibbs, pytest.param(tempering, marks=pytest.mark.long)])
def test_a_field_may_depend_on_the_labels_of_another(kernel):
    def model():
        z = pyro.sample(
            "z", FactorGraph.potts(0.4, logits=torch.tensor([0.0, -0.5]).expand(2, 2, 2))
        )
        w = pyro.sample("w", FactorGraph.potts(1.5, logits=1.5 * one_hot(z, 2)))
        pyro.sample("x", dist.Normal(1.0 * w, 0.6).to_event(2), obs=IMAGE)

    given_z = (
        1.5 * agreements(STATES) + 1.5 * (STATES[:, None] == STATES).sum((2, 3))
    ).log_softmax(1)
    of_z = 0.4 * agreements(STATES) - 0.5 * STATES.sum((1, 2))
    of_w = dist.Normal(1.0 * STATES, 0.6).log_prob(IMAGE).sum((1, 2))
    weights = normalised(of_z[:, None] + given_z + of_w)
    draws = sample(kernel(model), num_samples=250)
    assert_labels_follow(draws["z"], STATES, weights.sum(1))
    assert_labels_follow(draws["w"], STATES, weights.sum(0))


@pytest.mark.usefixtures("route")
def test_an_implicit_draw_may_be_a_fields_unaries():
    def model():
        bias = pyro.sample("bias", Implicit(lambda noise: 2 * noise.tanh(), STANDARD))
        logits = torch.stack([0 * bias, bias]).expand(2, 2, 2)
        pyro.sample("z", FactorGraph.potts(0.5, logits=logits), obs=(IMAGE > 0.5).long())

    biases = 2 * torch.randn(100_000).tanh()
    chances = (0.5 * agreements(STATES) + biases[:, None] * STATES.sum((1, 2))).softmax(1)[
        :, 0b1011
    ]
    draws = sample(Gibbs(model), num_samples=300)["bias"]
    assert_mean(draws, chances @ biases / chances.sum())
    assert_mean(draws**2, chances @ biases**2 / chances.sum())


def test_a_masked_latent_is_refused_and_is_right_without_its_mask():
    def model(is_masked):
        on = pyro.sample("on", dist.Bernoulli(0.5))
        with poutine.mask(mask=on.bool() if is_masked else True):
            size = pyro.sample("size", STANDARD)
        pyro.sample("y", dist.Normal(on * size, 1.0), obs=torch.tensor(2.0))

    with pytest.raises(ValueError, match=r"'size' is masked.*Mask only data"):
        sample(Gibbs(model), True)
    odds = dist.Normal(0.0, torch.tensor([1, 2**0.5])).log_prob(torch.tensor(2.0)).softmax(0)
    assert_mean(sample(Gibbs(model), False, warmup_steps=60)["on"], odds[1])


def test_a_rare_value_of_a_latent_may_change_a_field():
    def model():
        is_rare = pyro.sample("k", dist.Categorical(torch.ones(20))) == 7
        graph = FactorGraph.potts(2.0 * is_rare, logits=torch.zeros(2, 2, 2))
        pyro.sample("z", graph, obs=torch.zeros(2, 2))

    chance = (2.0 * agreements(STATES)).softmax(0)[0]
    assert_mean(sample(Gibbs(model), num_samples=150)["k"] == 7, chance / (chance + 19 / 16))


def test_counts_start_where_the_data_are_possible():
    seen = torch.tensor([40.0, 3.0])

    def model():
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("sites", 2):
            pyro.sample("seen", dist.Binomial(pyro.sample("n", dist.Poisson(5.0)), share), obs=seen)

    assert (sample(Gibbs(model), num_samples=5, warmup_steps=5)["n"] >= seen).all()


# What a run shows


@pytest.fixture(scope="module")
def finished():
    def model():
        contrast = pyro.sample("contrast", dist.Normal(0.0, 0.3))
        z = pyro.sample("z", FactorGraph.potts(0.3, logits=torch.zeros(2, 2, 2)))
        pyro.sample("x", dist.Normal(contrast * z, 0.5).to_event(2), obs=IMAGE)

    pyro.set_rng_seed(0)
    return run_mcmc(Gibbs(model), runner=VectorizedMCMC, num_samples=100, num_chains=2)


def test_the_log_prior_lets_arviz_test_the_priors_influence(finished):
    data = to_arviz(finished, log_likelihood=True)
    expected = dist.Normal(0.0, 0.3).log_prob(finished.get_samples(group_by_chain=True)["contrast"])
    np.testing.assert_allclose(data.log_prior["contrast"], expected, rtol=1e-5)
    arviz = import_arviz()
    kind = "component" if arviz.__version__.startswith("0.") else "group"
    assert arviz.psens(data, **{kind: "prior"})["contrast"] > 0.05


def test_the_diagnostics_print_a_line_for_each_key(finished):
    report = finished.diagnostics()
    lines = str(report).splitlines()
    assert [line.split()[0] for line in lines] == list(report)
    assert all(key.isidentifier() and key.islower() for key in report)
    assert max(map(len, lines)) < 100
    assert report["energy"]["chain 1"].shape == (200,)
