"""Fields under likelihoods and beside other latents, against enumeration and quadrature."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, Predictive
from torch.nn.functional import one_hot

from pyro_disco import (
    DiscoNet,
    FactorGraph,
    Gibbs,
    Implicit,
    ParallelTempering,
    SimulatedAnnealing,
    VectorizedMCMC,
    scored,
)
from pyro_disco.implicit.scopes import AsDensity
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import latent_values
from tests.graphs import ising, run_mcmc
from tests.mcmc.enumeration import assert_mean, sample

STATES = torch.tensor(list(itertools.product([0, 1], repeat=9))).view(-1, 3, 3)
SPINS = 2.0 * STATES - 1
BONDS = (SPINS[:, 1:] * SPINS[:, :-1]).sum((1, 2)) + (SPINS[..., 1:] * SPINS[..., :-1]).sum((1, 2))
IMAGE = torch.tensor([[1.9, 1.1, 0.2], [2.3, 0.7, -0.4], [1.2, 0.1, 0.6]])
MEANS = torch.tensor([0.0, 2.0])
FIELD = ising(3, 0.3)
SHORT_PATHS = {"max_tree_depth": 2}


def hidden(likelihood, graph=None):
    def model():
        likelihood(pyro.sample("z", FIELD if graph is None else graph))

    return model


def gaussian(z):
    pyro.sample("x", dist.Normal(MEANS[z], 1.0).to_event(2), obs=IMAGE)


def in_plates(z):
    with (
        pyro.plate("columns", 3),
        pyro.plate("rows", 3),
        pyro.plate("repeats", 2),
        poutine.scale(scale=0.7),
    ):
        pyro.sample("x", dist.Normal(MEANS[z], 1.0), obs=torch.stack([IMAGE, IMAGE.T]))


def with_holes(z):
    seen = IMAGE > 0.5
    pyro.sample(
        "x", dist.Normal(MEANS[z], 1.0).mask(seen).to_event(2), obs=IMAGE.where(seen, torch.nan)
    )


def weighted_views(z):
    with pyro.plate("views", 3), poutine.scale(scale=torch.tensor([1, 0.1, 0.01])):
        gaussian(z)


LIKELIHOODS = {
    "gaussian": gaussian,
    "plates": in_plates,
    "holes": with_holes,
    "weighted views": weighted_views,
    "transposed": lambda z: gaussian(z.T.flip(0)),
    "channels first": lambda z: pyro.sample(
        "x", dist.Poisson(1 + torch.stack([z, 2 - z])).to_event(3), obs=torch.ones(2, 3, 3)
    ),
    "vectors": lambda z: pyro.sample(
        "x", dist.MultivariateNormal(torch.eye(2)[z], torch.eye(2)), obs=IMAGE[..., None] * MEANS
    ),
    "some pixels": lambda z: pyro.sample(
        "x", dist.Normal(MEANS[z[IMAGE > 1]], 1.0), obs=IMAGE[IMAGE > 1]
    ),
    "hard": lambda z: pyro.sample(
        "x", dist.Uniform(MEANS[z] - 1.5, MEANS[z] + 1.5, False), obs=IMAGE
    ),
    "factor": lambda z: pyro.factor("x", z * IMAGE),
    "scaled score": lambda z: scored(per_pixel_implicit, fixed_noise=True)(z),
    "scored": lambda z: scored(per_pixel_implicit, weight=2, fixed_noise=True)(z),
}


def per_pixel_implicit(z):
    with pyro.plate("columns", 3), pyro.plate("rows", 3):
        pyro.sample("x", Implicit(lambda noise: MEANS[z] + noise, dist.Normal(0.0, 1.0)), obs=IMAGE)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_likelihood_gives_the_models_own_log_density(name):
    model = hidden(
        LIKELIHOODS[name],
        FactorGraph.grid(energies=torch.zeros(3, 3, 2), pair_energies={(0, 1): torch.zeros(2, 2)}),
    )
    with pyro.validation_enabled(False):
        bound = BoundModel(model, (), {})
        sites = bound.run({})
        likelihood = FieldLikelihood(bound, sites, "z")
        assert not likelihood.terms.is_coupled
        potentials = likelihood.posterior(latent_values(sites))
        states = STATES[::37]
        with AsDensity():
            traces = [poutine.trace(poutine.condition(model, {"z": z})).get_trace() for z in states]
        expected = [-trace.log_prob_sum(lambda name, site: name == "x").item() for trace in traces]
    energies = potentials.energies(states.view(-1, 1, 9).byte().numpy()) + likelihood.constants
    np.testing.assert_allclose(energies[:, 0], expected, rtol=1e-5)


def posterior_of_states():
    return (0.3 * BONDS + dist.Normal(MEANS[STATES], 1.0).log_prob(IMAGE).sum((1, 2))).softmax(0)


@pytest.mark.parametrize("kernel", [Gibbs, ParallelTempering])
def test_a_hidden_field_matches_enumeration(kernel):
    assert_mean(
        sample(kernel(hidden(gaussian)), num_chains=8)["z"],
        torch.tensordot(posterior_of_states(), STATES.float(), 1),
    )


def test_annealing_finds_the_posteriors_mode():
    found = sample(SimulatedAnnealing(hidden(gaussian)), num_samples=1, warmup_steps=200)["z"]
    assert torch.equal(found[0, 0], STATES[posterior_of_states().argmax()])


def unknown_scale(image=IMAGE):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.5))
    z = pyro.sample("z", FIELD)
    return pyro.sample("x", dist.Normal(MEANS[z], scale).to_event(2), obs=image)


def test_a_constrained_latent_matches_quadrature():
    logs = torch.linspace(-3, 3, 200)
    joint = 0.3 * BONDS + dist.Normal(MEANS[STATES], logs.exp().view(-1, 1, 1, 1)).log_prob(
        IMAGE
    ).sum((2, 3))
    joint = (
        (joint + dist.Normal(0.0, 0.5).log_prob(logs)[:, None])
        .flatten()
        .softmax(0)
        .view(joint.shape)
    )
    draws = sample(Gibbs(unknown_scale, nuts_options=SHORT_PATHS), runner=MCMC)
    assert (draws["z"].dtype, draws["scale"].dtype) == (torch.int64, torch.float32)
    assert_mean(draws["scale"], joint.sum(1) @ logs.exp())
    assert_mean(draws["z"], torch.tensordot(joint.sum(0), STATES.float(), 1))
    predicted = Predictive(unknown_scale, {name: values[0, :5] for name, values in draws.items()})(
        None
    )
    assert predicted["x"].shape == (5, 3, 3)


def unknown_coupling(side=3, pseudo=False):
    table = -pyro.sample("coupling", dist.Normal(0.0, 0.5)) * (2 * torch.eye(2) - 1)
    graph = FactorGraph.grid(
        energies=torch.zeros(side, side, 2), pair_energies={(0, 1): table, (1, 0): table}
    )
    z = pyro.sample("z", graph.pseudolikelihood() if pseudo else graph)
    pyro.sample("x", dist.Normal(MEANS[z[:3, :3]], 0.5).to_event(2), obs=IMAGE)


def test_a_prior_on_the_coupling_matches_quadrature():
    couplings = torch.linspace(-2.5, 2.5, 200)
    joint = (couplings[:, None] * BONDS).log_softmax(1) + dist.Normal(MEANS[STATES], 0.5).log_prob(
        IMAGE
    ).sum((1, 2))
    weights = (joint.logsumexp(1) + dist.Normal(0.0, 0.5).log_prob(couplings)).softmax(0)
    draws = sample(Gibbs(unknown_coupling, nuts_options=SHORT_PATHS), num_samples=150)["coupling"]
    assert_mean(draws, weights @ couplings)
    assert_mean(draws**2, weights @ couplings**2)


def test_a_hidden_pseudolikelihood_with_unknown_parameters_is_refused():
    with pytest.raises(ValueError, match="Use the graph itself"):
        sample(Gibbs(unknown_coupling), 40, True, num_samples=3, warmup_steps=0)


def test_two_fields_in_a_plate_match_enumeration():
    pair = FactorGraph.grid(
        energies=torch.tensor([[[0.0, 0.5]] * 2]), pair_energies={(0, 1): -torch.eye(2)}
    )
    data = torch.tensor([[[0.9, 2.8]], [[2.1, 0.2]]])

    def model():
        with pyro.plate("images", 2):
            first = pyro.sample("first", pair)
            second = pyro.sample("second", FactorGraph(logits=one_hot(first[..., 0, :], 2).float()))
            pyro.sample(
                "x", dist.Normal(first + 2.0 * second[..., None, :], 1.0).to_event(2), obs=data
            )

    first, second = torch.tensor(list(itertools.product([0, 1], repeat=4))).chunk(2, 1)
    prior = 1.0 * (first[:, 0] == first[:, 1]) - 0.5 * first.sum(1) + (first == second).sum(1)
    weights = (prior + dist.Normal(first + 2.0 * second, 1.0).log_prob(data).sum(2)).softmax(1)
    draws = sample(Gibbs(model), num_samples=300, warmup_steps=5)
    assert_mean(draws["first"][..., 0, :], weights @ first.float())
    assert_mean(draws["second"], weights @ second.float())


def test_conditioning_fixes_a_latent():
    draws = sample(
        Gibbs(poutine.condition(unknown_scale, {"scale": torch.tensor(1.0)})), num_chains=4
    )
    assert list(draws) == ["z"]
    assert_mean(draws["z"], torch.tensordot(posterior_of_states(), STATES.float(), 1))


def test_a_nets_noise_can_be_a_latent_above_the_unaries():
    source = (
        DiscoNet(1, (3, 3, 2), hidden_dims=[4], noise_dim=2)
        .requires_grad_(False)
        .eval()(torch.zeros(1))
    )

    def model(explicit):
        logits = (
            source.generator(pyro.sample("noise", source.noise))
            if explicit
            else pyro.sample("unaries", source)
        )
        gaussian(
            pyro.sample("z", FactorGraph.grid(logits=logits, pair_energies={(0, 1): -torch.eye(2)}))
        )

    assert sample(Gibbs(model), True, num_samples=4, warmup_steps=2)["noise"].shape == (1, 4, 2)
    assert sample(Gibbs(model), False, num_samples=4)["unaries"].shape == (1, 4, 3, 3, 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_parallel_chains_give_integers_and_keep_to_save_params(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8)
    options = {"num_chains": 2, "mp_context": "fork", "save_params": ["z", "scale"]}
    draws = sample(Gibbs(unknown_scale), runner=MCMC, num_samples=3, warmup_steps=2, **options)
    assert (draws["z"].dtype, draws["z"].shape) == (torch.int64, (2, 3, 3, 3))
    assert (draws["scale"] % 1 > 0).all()


def test_a_vectorized_run_summarises_both_kinds_of_site(capsys):
    options = {
        "num_samples": 8,
        "num_chains": 2,
        "thinning": 2,
        "initial_params": {"scale": torch.ones(2)},
    }
    run_mcmc(Gibbs(unknown_scale), runner=VectorizedMCMC, **options).summary()
    assert {"scale", "z:"} <= set(capsys.readouterr().out.split())


def subsampled(z):
    with pyro.plate("data", 9, subsample_size=3) as rows:
        pyro.sample("x", dist.Normal(MEANS[z.flatten()[rows]], 1.0), obs=IMAGE.flatten()[rows])


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda z: pyro.factor("noisy", z * torch.rand(3, 3)), "'noisy' is random"),
        (
            lambda z: pyro.sample("x", dist.Normal(MEANS[z], 1.0), obs=IMAGE * torch.nan),
            "site 'x' is NaN",
        ),
        (
            lambda z: pyro.factor("never", z - torch.inf),
            "no label under which the data are possible",
        ),
        (lambda z: pyro.sample("votes", dist.Multinomial(3, MEANS + 1)), "plate of Categorical"),
        (subsampled, "'data' is subsampled"),
        (
            lambda z: pyro.sample("x", dist.Normal(MEANS[z], 1.0), obs=IMAGE, obs_mask=IMAGE > 1),
            r"Use \.mask",
        ),
    ],
)
def test_what_would_be_approximated_is_refused(likelihood, message):
    with pytest.raises(ValueError, match=message):
        sample(Gibbs(hidden(likelihood)))


def test_kernels_refuse_what_they_cannot_do():
    with pytest.raises(ValueError, match="bake the first labels"):
        Gibbs(unknown_scale, nuts_options={"jit_compile": True})


def test_masked_categories_may_be_unknown():
    def likelihood(z):
        seen = torch.tensor([1, -1])
        pyro.sample(
            "x", dist.Categorical(logits=torch.eye(2)[z]).mask(seen >= 0).to_event(1), obs=seen
        )

    draws = sample(Gibbs(hidden(likelihood, FactorGraph(energies=torch.zeros(2, 2)))), num_chains=4)
    assert_mean(draws["z"], torch.tensor([1.0, 0.0]).sigmoid())


def test_supports_may_move_with_other_latents():
    def likelihood(z):
        low = pyro.sample("low", dist.Uniform(0.0, 1.0))
        pyro.sample("high", dist.Uniform(low, 1.0 + z[0]))

    draws = sample(
        Gibbs(hidden(likelihood, FactorGraph(energies=torch.zeros(1, 2)))), num_samples=300
    )
    assert_mean(draws["z"], 0.5)
    assert_mean(draws["high"], 1.0)
