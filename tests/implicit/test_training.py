import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import ClippedAdam

from pyro_disco import DiscoNet, EnergyScoreELBO, Implicit, energy_score


def regression(net, x, y=None, batch_size=None):
    pyro.module("net", net)
    with pyro.plate("data", len(x), subsample_size=batch_size) as rows:
        return pyro.sample("y", net(x[rows]), obs=None if y is None else y[rows])


def no_guide(*arguments):
    pass


def test_a_net_learns_a_bimodal_target():
    x = torch.rand(2000, 1)
    y = x[:, 0] + 2 * torch.randint(2, (2000,)) - 1 + 0.05 * torch.randn(2000)
    net = DiscoNet(1, (), hidden_dims=(32, 32), noise_dim=2)
    svi = SVI(regression, no_guide, ClippedAdam({"lr": 0.04, "lrd": 0.998}), EnergyScoreELBO())
    losses = torch.tensor([svi.step(net, x, y, 128) for _ in range(1500)])
    residuals = Predictive(regression, num_samples=10)(net, x)["y"] - x[:, 0]
    assert losses[-50:].mean() < losses[:5].mean()
    assert 0.45 < (residuals > 0).float().mean() < 0.55
    assert (residuals.abs() < 0.5).float().mean() < 0.06
    assert residuals.abs().median() == pytest.approx(1, abs=0.05)


def test_the_encoder_runs_once_for_all_draws():
    calls, encoder = [], torch.nn.Flatten()
    encoder.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    EnergyScoreELBO(16).loss(
        regression, no_guide, DiscoNet(6, 2, encoder), torch.randn(5, 2, 3), torch.randn(5, 2)
    )
    assert calls == [5]


def test_trace_elbo_points_to_the_right_objective():
    with pytest.raises(NotImplementedError, match=r"no density\. Train with EnergyScoreELBO"):
        Trace_ELBO().loss(regression, no_guide, DiscoNet(1, ()), torch.zeros(3, 1), torch.zeros(3))


@pytest.mark.parametrize(
    ("ask", "advice"),
    [
        (lambda noisy: noisy.cdf(torch.tensor(1.0)), "draws <= value"),
        (lambda noisy: noisy.icdf(torch.tensor(0.9)), "draws.quantile"),
        (lambda noisy: noisy.mean, "draws.mean"),
        (lambda noisy: noisy.stddev, "draws.var"),
    ],
)
def test_a_missing_formula_points_to_draws(ask, advice):
    with pytest.raises(NotImplementedError, match=advice):
        ask(Implicit(torch.exp, dist.Normal(0.0, 1.0)))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.zeros(3, 1), None, "nothing to score.*obs="),
        (torch.zeros(3, 2), torch.zeros(3), r"x has shape \(3, 2\), but input_dim is 1"),
        (torch.zeros(3, 1), torch.zeros(3, 1), r"obs at site 'y' has shape \(3, 1\)"),
        (torch.full((3, 1), torch.nan), torch.zeros(3), "x holds 3 NaN"),
        (torch.zeros(3, 1), torch.full((3,), torch.nan), "obs at site 'y' holds 3 NaN"),
    ],
)
def test_bad_data_is_refused_with_its_cause(x, y, message):
    with pytest.raises(ValueError, match=message):
        EnergyScoreELBO().loss(regression, no_guide, DiscoNet(1, ()), x, y)


def test_a_model_without_an_implicit_site_is_refused():
    with pytest.raises(ValueError, match=r"nothing to score.*Trace_ELBO"):
        EnergyScoreELBO().loss(
            lambda: pyro.sample("y", dist.Normal(0, 1), obs=torch.zeros(())), no_guide
        )


def test_a_generator_must_keep_the_batch_shape():
    with pytest.raises(ValueError, match=r"generator turned noise of shape \(\) into \(3,\)"):
        Implicit(lambda noise: torch.zeros(3) + noise, dist.Normal(0, 1)).sample()


def test_negative_scores_do_not_blow_up_the_weight():
    loss = EnergyScoreELBO(gamma=1).loss(
        regression, no_guide, DiscoNet(1, ()), torch.zeros(64, 1), torch.zeros(64)
    )
    assert abs(loss) < 64 * 10


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
def test_a_net_is_scored_on_the_coordinates_that_were_seen(shape):
    net, x, y = DiscoNet(2, shape), torch.randn(4, 2), torch.randn(4, *shape)
    seen = torch.rand(y.shape) > 0.3

    def model():
        with pyro.plate("data", 4):
            pyro.sample("y", net(x).mask(seen).to_event(len(shape)), obs=y.where(seen, torch.nan))

    found = EnergyScoreELBO(4000, weight=1).loss(model, lambda: None)
    expected = energy_score(net(x).sample((4000,)) * seen, y * seen, event_dim=len(shape)).sum()
    assert found == pytest.approx(float(expected), rel=0.03)


def test_a_decoder_gets_each_draw_as_a_row_and_is_trained():
    decoder = torch.nn.Sequential(
        torch.nn.Unflatten(1, (2, 2, 2)), torch.nn.ConvTranspose2d(2, 1, 3, 2)
    )
    net = DiscoNet(3, (5, 5), decoder=decoder, hidden_dims=(16, 8))
    source = net(torch.randn(6, 3))
    noise = source.noise.sample((4,))
    draws = source.generator(noise)
    torch.testing.assert_close(draws[2], source.generator(noise[2]))
    assert draws.shape == (4, 6, 5, 5)
    draws.sum().backward()
    assert all(weight.grad.any() for weight in net.parameters())
    with pytest.raises(ValueError, match=r"output_shape is \(25,\)"):
        DiscoNet(3, 25, decoder=decoder, hidden_dims=(8,))(torch.randn(6, 3)).sample()
