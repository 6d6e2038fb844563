"""An implicit likelihood among Pyro's plates, masks, guides and handlers."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from pyro.infer.inspect import get_model_relations
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from pyro.optim import Adam, ClippedAdam
from torch.testing import assert_close

from pyro_disco import DiscoNet, EnergyScoreELBO, Implicit, energy_score, scored
from pyro_disco.dissimilarities import Euclidean, FrameWithin, Hamming, MaxJointError, Variogram
from tests.implicit.test_training import no_guide, regression


def shifted(loc, scale=1.0):
    return Implicit(lambda noise: loc + scale * noise, dist.Normal(0.0, 1.0))


def location(y, batch_size=None, size=None):
    loc = pyro.sample("loc", dist.Normal(0.0, 5.0))
    with pyro.plate("data", size or len(y), subsample_size=batch_size) as rows:
        pyro.sample("y", shifted(loc), obs=None if y is None else y[rows])


def stacked(y, last=shifted, observed=True):
    loc = pyro.sample("loc", dist.Normal(0.0, 5.0))
    shared = pyro.sample("shared", shifted(loc, 0.6))
    with pyro.plate("data", len(y)):
        per_datum = pyro.sample("per_datum", shifted(shared, 0.8))
        pyro.sample("y", last(per_datum, 0.01), obs=y if observed else None)


def log_density(model, *arguments, **options):
    trace = poutine.trace(scored(model, **options)).get_trace(*arguments)
    trace.compute_log_prob()
    return trace.nodes["y"]["log_prob"]


def normal_crps(y):
    normal = dist.Normal(0.0, 1.0)
    return y * (2 * normal.cdf(y) - 1) + 2 * normal.log_prob(y).exp() - torch.pi**-0.5


def test_shapes_follow_plates_and_predictive():
    net, x = DiscoNet(3, (2, 4)).double(), torch.randn(5, 3)
    assert net(x).expand((7, 5)).sample((2,)).shape == (2, 7, 5, 2, 4)
    assert net(x).to_event(1).sample().dtype == torch.float64
    for parallel in (False, True):
        draws = Predictive(regression, num_samples=6, parallel=parallel)(net, x)["y"]
        assert draws.shape == (6, 5, 2, 4)
        assert draws.std(0).min() > 0
    assert Predictive(stacked, num_samples=6, parallel=True)(x[:, 0], observed=False)[
        "y"
    ].shape == (6, 5)


def test_a_net_follows_its_device():
    net = DiscoNet(3, 2, noise="uniform", noise_at=[1, 2]).to("meta")

    assert net(torch.zeros(5, 3, dtype=torch.long)).rsample((4,)).device.type == "meta"


def test_the_graph_for_render_model_has_the_generators_parents():
    relations = get_model_relations(stacked, (torch.zeros(3),))
    assert relations["sample_sample"] == {
        "loc": [],
        "shared": ["loc"],
        "per_datum": ["shared"],
        "y": ["per_datum"],
    }
    assert get_model_relations(regression, (DiscoNet(1, ()), torch.zeros(3, 1)))["sample_dist"] == {
        "y": "Implicit"
    }


def test_subsampling_is_unbiased():
    y = torch.randn(12) * torch.arange(12.0)
    model = poutine.condition(location, {"loc": torch.tensor(0.0)})
    elbo = EnergyScoreELBO(weight=2.0)
    losses = torch.tensor([elbo.loss(model, no_guide, y, 4) for _ in range(400)])
    exact = 2 * normal_crps(y).sum() - dist.Normal(0.0, 5.0).log_prob(torch.tensor(0.0))
    assert abs(losses.mean() - exact) < 4 * losses.std() / 20


@pytest.mark.filterwarnings("ignore:No gradient reaches")
def test_ordinary_terms_equal_those_of_trace_elbo():
    y, counts = torch.randn(5), torch.tensor([1.0, 4.0])

    def ordinary():
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("counts", 2):
            pyro.sample("count", dist.Poisson(rate), obs=counts)

    def both():
        ordinary()
        with pyro.plate("data", 5):
            pyro.sample("y", shifted(0.0, 0.0), obs=y)

    guide = autoguide.AutoNormal(ordinary)
    guide()
    results = []
    for model, elbo in ((ordinary, Trace_ELBO), (both, lambda: EnergyScoreELBO(weight=3))):
        pyro.set_rng_seed(1)
        loss = elbo().differentiable_loss(model, guide)
        results.append((loss, torch.autograd.grad(loss, list(guide.parameters()))))
    assert_close(results[1][0], results[0][0] + 3 * y.abs().sum())
    assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize("particles", [{}, {"num_particles": 8, "vectorize_particles": True}])
@pytest.mark.parametrize(
    "make_guide",
    [
        autoguide.AutoNormal,
        autoguide.AutoDelta,
        autoguide.AutoMultivariateNormal,
        lambda model: autoguide.AutoNormalMessenger(scored(model, weight=1)),
        lambda model: autoguide.AutoNormal(scored(model, weight=1)),
    ],
)
def test_guides_fit_latents_above_stacked_stages_and_do_not_see_those(make_guide, particles):
    y, guide = 2 + torch.randn(100), make_guide(stacked)
    optimizer = ClippedAdam({"lr": 0.3, "lrd": 0.93, "betas": (0.5, 0.99)})
    svi = SVI(stacked, guide, optimizer, EnergyScoreELBO(weight=1, **particles))
    for _ in range(40):
        svi.step(y)
    assert abs(guide.median(y)["loc"] - 2) < 0.6
    assert not any("per_datum" in name or "shared" in name for name in pyro.get_param_store())


def test_upstream_noise_is_redrawn_for_each_sample():
    y, model = torch.tensor([0.0, 2.0]), poutine.condition(stacked, {"loc": torch.tensor(0.0)})
    assert_close(
        -log_density(model, y, num_samples=20_000, weight=1), normal_crps(y), atol=0.03, rtol=0
    )


def test_a_net_reads_the_draws_of_another():
    first, second, x, y = DiscoNet(3, 2), DiscoNet(2, 4), torch.randn(8, 3), torch.randn(8, 4)

    def model():
        with pyro.plate("data", 8):
            pyro.sample("y", second(pyro.sample("hidden", first(x))), obs=y)

    expected = energy_score(second(first(x).sample((500,))).sample(), y, event_dim=1)
    scores = -log_density(model, num_samples=500, weight=1)
    assert_close(scores, expected, atol=0.05, rtol=0)
    assert torch.autograd.grad(scores.sum(), first.noise_layer.weight)[0].any()


@pytest.mark.parametrize(
    ("observed", "kind"), [(True, "unscored likelihood"), (False, "latent variable")]
)
def test_a_density_below_an_implicit_stage_is_refused(observed, kind):
    with pytest.raises(
        ValueError, match=f"{kind} 'y' depends on an unobserved implicit site .*'per_datum'"
    ):
        scored(stacked)(torch.zeros(3), dist.Normal, observed)


def test_a_guide_that_samples_a_stage_is_refused():
    guide = autoguide.AutoNormal(stacked)
    guide(torch.zeros(3))
    with (
        pyro.validation_enabled(False),
        pytest.raises(ValueError, match=r"guide samples 'shared'.*scored\(model\)"),
    ):
        EnergyScoreELBO(weight=1).loss(stacked, guide, torch.zeros(3))


@pytest.mark.parametrize("way", ["method", "inner handler", "outer handler"])
def test_masked_data_count_for_nothing_even_if_nan(way):
    y, loc = torch.tensor([1.0, torch.nan, 3.0]), torch.zeros((), requires_grad=True)

    def model(y, mask):
        with (
            pyro.plate("data", len(y)),
            poutine.mask(mask=mask if way == "inner handler" else True),
        ):
            pyro.sample(
                "y", shifted(loc, 0.0).mask(mask) if way == "method" else shifted(loc, 0.0), obs=y
            )

    with poutine.mask(mask=y.isfinite() if way == "outer handler" else True):
        masked = log_density(model, y, y.isfinite()).sum()
    assert_close(masked, log_density(model, y[::2], torch.tensor([True, True])).sum())
    assert torch.autograd.grad(masked, loc)[0].isfinite()


def test_a_mask_inside_the_event_scores_the_seen_coordinates():
    y = torch.tensor([3.0, torch.nan, 4.0])
    source = (
        Implicit(torch.zeros_like, dist.Normal(torch.zeros(3), 1.0)).mask(y.isfinite()).to_event(1)
    )
    assert log_density(lambda: pyro.sample("y", source, obs=y), weight=1) == -5


def in_plate(source, **options):
    with pyro.plate("data", 3):
        pyro.sample("y", source, **{"obs": torch.zeros(3), **options})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            lambda: in_plate(shifted(0.0), obs_mask=torch.ones(3).bool()),
            "obs_mask cannot impute at .* 'y'",
        ),
        (
            lambda: in_plate(dist.Poisson(1.0), infer={"score": True}),
            "'y' cannot be scored: it has no rsample",
        ),
        (
            lambda: poutine.mask(in_plate, mask=torch.ones(2, 3).bool())(shifted(0.0)),
            r"mask .* shape \(2, 3\)",
        ),
        (scored(lambda: in_plate(shifted(0.0)), gamma=0.25), "scored twice"),
        (
            lambda: in_plate(Implicit(torch.abs, dist.Poisson(torch.ones((), requires_grad=True)))),
            "no rsample",
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        scored(model)()


def test_conditioning_outside_the_score_is_refused():
    with pytest.raises(ValueError, match="'per_datum' was conditioned after it was scored"):
        poutine.condition(scored(stacked), {"per_datum": torch.zeros(3)})(torch.zeros(3))


@pytest.mark.parametrize("loss", [MaxJointError(), FrameWithin(1), Hamming()])
def test_training_on_a_bad_score_warns(loss):
    with pytest.warns(UserWarning, match="Train on Euclidean"):
        scored(regression, dissimilarity=loss)(
            DiscoNet(1, (2, 3)), torch.zeros(4, 1), torch.zeros(4, 2, 3)
        )


def test_a_simulator_without_a_gradient_is_refused():
    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        in_plate(Implicit(lambda noise: noise.numpy() + loc.item(), dist.Normal(0.0, 1.0)))

    with pytest.raises(ValueError, match="No gradient reaches"):
        EnergyScoreELBO().loss_and_grads(model, autoguide.AutoNormal(model))


def test_a_net_that_an_older_one_shadows_in_the_store_is_refused_at_every_try():
    data = torch.zeros(3, 1), torch.zeros(3)
    SVI(regression, no_guide, Adam({}), EnergyScoreELBO()).step(DiscoNet(1, ()), *data)
    svi = SVI(regression, no_guide, Adam({}), EnergyScoreELBO())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"will not train 7 weight tensors.*clear_param_store"):
            svi.step(DiscoNet(1, ()), *data)


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope, self.offset = PyroSample(dist.Normal(0.0, 5.0)), torch.nn.Linear(1, 1)

    def forward(self, x, y):
        def generate(noise):
            return self.slope * x + self.offset(noise[..., None])[..., 0]

        with pyro.plate("data", len(x)):
            pyro.sample("y", Implicit(generate, dist.Normal(0.0, 1.0)), obs=y)


def test_weights_that_a_generator_reads_are_guided_and_registered():
    x, model = torch.randn(200), Line()
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, Adam({"lr": 0.05}), EnergyScoreELBO())
    y = 3 * x + 1 + 0.5 * torch.randn(200)
    for _ in range(200):
        svi.step(x, y)
    assert guide.median()["slope"].item() == pytest.approx(3, abs=0.2)
    assert model.offset.bias.item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("particles", [{}, {"num_particles": 3, "vectorize_particles": True}])
def test_a_nets_sampled_weights_are_shared_by_the_data(particles):
    net, x = DiscoNet(1, (), hidden_dims=[4]), torch.randn(50, 1)
    to_pyro_module_(net)
    net.layers[1].bias = PyroSample(dist.Normal(0.0, 5.0).expand([1]).to_event(1))
    net.layers[1].weight = PyroSample(dist.Normal(0.0, 0.01).expand([1, 4]).to_event(2))

    def model(y=None):
        with pyro.plate("data", 50):
            pyro.sample("y", net(x), obs=y)

    guide, y = autoguide.AutoNormal(model), 4 + torch.randn(50)
    optimizer = ClippedAdam({"lr": 0.4, "lrd": 0.96, "betas": (0.5, 0.99)})
    svi = SVI(model, guide, optimizer, EnergyScoreELBO(**particles))
    for _ in range(70):
        svi.step(y)
    assert guide.median()["layers.1.weight"].shape == (1, 4)
    draws = Predictive(model, guide=guide, num_samples=20, parallel=bool(particles))()["y"]
    assert draws.shape == (20, 50)
    assert abs(draws.mean() - 4) < 0.7


def test_the_elbo_trains_as_a_module_under_a_torch_optimiser():
    x = torch.randn(200)
    y = 3 * x + torch.randn(200)
    with pyro.settings.context(module_local_params=True):
        model = Line()
        guide = autoguide.AutoNormal(model)
        loss = EnergyScoreELBO()(model, guide)
        loss(x, y)
        optimizer = torch.optim.Adam(loss.parameters(), 0.05)
        for _ in range(150):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
        assert guide.median()["slope"].item() == pytest.approx(3, abs=0.3)


def test_fixed_noise_gives_a_steady_validation_loss():
    arguments = (
        DiscoNet(2, 3, noise="uniform", noise_at=[0, 2]),
        torch.randn(9, 2),
        torch.randn(9, 3),
    )
    elbo, state = EnergyScoreELBO(100, fixed_noise=True), torch.get_rng_state()
    assert elbo.loss(regression, no_guide, *arguments) == copy.deepcopy(elbo).loss(
        regression, no_guide, *arguments
    )
    assert torch.equal(state, torch.get_rng_state())


def test_noise_is_joined_where_it_is_asked_for():
    net = DiscoNet(2, 3, hidden_dims=[4, 5], noise_dim=2, noise="uniform", noise_at=[1, 2])
    x = torch.randn(6, 2)
    source = net(x)
    noise = source.noise.sample((7,))
    hidden = torch.nn.functional.silu(net.layers[0](x)).expand(7, -1, -1)
    for layer, join, part in zip(
        net.layers[1:], [net.noise_layer, *net.later_noise_layers], noise.chunk(2, 2), strict=True
    ):
        output = (
            torch.cat([hidden, part], 2) @ torch.cat([layer.weight, join.weight], 1).T + layer.bias
        )
        hidden = torch.nn.functional.silu(output)
    assert_close(source.generator(noise), output)
    assert 0.9 < noise.abs().max() <= 1


def test_a_laplace_approximation_of_kinks_is_refused():
    guide = autoguide.AutoLaplaceApproximation(scored(location, weight=1))
    guide(torch.randn(5))
    with pytest.raises(ValueError, match="Hessian"):
        guide.laplace_approximation(torch.randn(5))


@pytest.mark.filterwarnings("ignore")
def test_jit_is_refused():
    with pytest.raises(ValueError, match="JIT compilation would break"):
        pyro.infer.NUTS(scored(location), jit_compile=True).setup(1, torch.randn(5))


def test_one_automatic_weight_refuses_enumerated_values():
    def marked():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 3):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(loc * z, 1.0), obs=torch.zeros(3), infer={"score": True})

    with pytest.raises(ValueError, match=r"enumerated \['z'\].*a number as weight"):
        pyro.infer.NUTS(scored(marked, dissimilarity=Euclidean(beta=0.5))).setup(1)


def test_a_variogram_refuses_hidden_coordinates():
    source = shifted(0.0).expand([3]).mask(torch.tensor([True, True, False])).to_event(1)
    with pytest.raises(ValueError, match="hides single coordinates"):
        log_density(lambda: pyro.sample("y", source, obs=torch.zeros(3)), dissimilarity=Variogram())


def test_indexing_a_stage_from_the_left_gets_a_hint():
    with pytest.raises(IndexError, match=r"z\[\.\.\., group\]"):
        scored(lambda: pyro.sample("z", shifted(0.0).expand([20]).to_event(1))[15])()


def test_a_messenger_guide_runs_the_scored_model():
    y = torch.cat([2 + torch.randn(50), torch.tensor([500.0])])
    guide = autoguide.AutoNormalMessenger(location)
    svi = SVI(location, guide, Adam({"lr": 0.1}), EnergyScoreELBO(weight=2))
    for _ in range(80):
        svi.step(y)
    assert abs(guide.median(y)["loc"] - 2) < 0.6
    with pytest.raises(ValueError, match=r"implicit sites \['shared', 'per_datum'\]"):
        EnergyScoreELBO(weight=1).loss(stacked, autoguide.AutoNormalMessenger(stacked), y)
