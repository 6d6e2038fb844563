"""Drawing from models as people write them, and seeing what their data are."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_disco import scored
from pyro_disco.simulation.batching import Batcher
from pyro_disco.simulation.layout import find_groups
from pyro_disco.simulation.simulations import latents_of, prepare, simulate
from tests import simulators
from tests.simulators import STANDARD

PAIR = STANDARD.expand([2]).to_event(1)


def draw(model, count=400, args=(), observed=("y",)):
    simulator, example = prepare(model, args, {}, observed and list(observed))
    return simulate(simulator, example, latents_of(simulator, example), count)


def broadcasts():
    theta = pyro.sample("theta", PAIR)
    pyro.sample("y", dist.Normal(theta[..., 0], 1.0))


def indexes_from_the_left():
    theta = pyro.sample("theta", PAIR)
    pyro.sample("y", dist.Normal(theta[0].sum(), 1.0))


def shares_its_noise():
    theta = pyro.sample("theta", PAIR)
    pyro.deterministic("y", theta[..., 0] + torch.randn(()))


def in_numpy(rng=np.random.default_rng(0)):  # noqa: B008
    theta = pyro.sample("theta", PAIR).numpy()
    pyro.deterministic("y", torch.as_tensor(rng.normal(theta[0])))


@pytest.mark.parametrize("model", [broadcasts, indexes_from_the_left, shares_its_noise, in_numpy])
def test_each_datum_comes_from_its_own_latents_and_noise(model):
    simulations = draw(model)
    noise = simulations.data["y"] - simulations.latents["theta"][:, 0]
    assert float(noise.std()) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize(
    "model", [broadcasts, simulators.hidden_autoregression, simulators.moving_average]
)
def test_a_model_that_broadcasts_is_run_many_times_at_once(model):
    assert Batcher(*prepare(model, (), {}, ["y"]), 100).works()


def test_the_real_data_are_replaced_and_a_scored_model_is_taken():
    model = scored(simulators.hidden_autoregression)
    simulations = draw(model, args=(torch.zeros(100),), observed=None)
    assert float(simulations.data["y"].std()) == pytest.approx(1.02, abs=0.05)


def test_failed_simulations_are_counted_and_left_out():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("theta", STANDARD).sqrt(), 1.0))

    with pytest.warns(UserWarning, match=r"of 400 simulations gave NaN .* \['y'\]"):
        simulations = draw(model)
    assert simulations.num_failed + len(simulations) == 400
    assert 160 < simulations.num_failed < 240
    assert (simulations.latents["theta"] >= 0).all()


def subsampled(theta):
    with pyro.plate("data", 10, subsample_size=5):
        pyro.sample("y", dist.Normal(theta, 1.0))


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (lambda theta: pyro.sample("x", STANDARD), r"names \['y'\].*pyro.deterministic"),
        (lambda theta: pyro.factor("f", theta), "factor 'f' cannot be simulated"),
        (lambda theta: pyro.sample("x", STANDARD, obs=theta), "'x' has data, which would be"),
        (lambda theta: pyro.sample("y", STANDARD, obs=torch.ones(5)), "Put it in a pyro.plate"),
        (lambda theta: pyro.sample("y", STANDARD.mask(False)), "masked, scaled or subsampled"),
        (subsampled, "masked, scaled or subsampled"),
        (
            lambda theta: pyro.deterministic("y", torch.ones(1 + int(theta > 0))),
            "changes its shape",
        ),
        (lambda theta: pyro.deterministic("y", theta * torch.nan), "400 of 400 .* Mend"),
    ],
)
def test_what_cannot_be_simulated_is_refused(rest, message):
    with pytest.raises(ValueError, match=message):
        draw(lambda: rest(pyro.sample("theta", STANDARD)))


def in_a_plate(likelihood, size):
    def model():
        theta = pyro.sample("theta", STANDARD)
        with pyro.plate("data", size):
            pyro.sample("y", likelihood(theta, torch.linspace(-1, 1, size)))

    return model


@pytest.mark.parametrize(
    ("model", "kind", "has_positions"),
    [
        (in_a_plate(lambda theta, x: dist.Normal(theta, 1.0), 50), "set", False),
        (in_a_plate(lambda theta, x: dist.Cauchy(theta, 1.0), 4), "set", False),
        (in_a_plate(lambda theta, x: dist.Bernoulli(logits=theta - 3), 30), "set", False),
        (in_a_plate(lambda theta, x: dist.Normal(0.2 * theta * x, 1.0), 50), "series", True),
        (in_a_plate(lambda theta, x: dist.Normal(0.0, (theta * x).exp()), 50), "series", True),
        (in_a_plate(lambda theta, x: dist.Normal(theta * x, 1.0), 4), "flat", False),
        (in_a_plate(lambda theta, x: dist.Normal(theta * x, 1.0), 2), "flat", False),
        (simulators.hidden_autoregression, "series", False),
        (simulators.moving_average, "series", False),
    ],
)
def test_only_exchangeable_data_are_taken_as_a_set(model, kind, has_positions):
    simulations = draw(model, 1000)
    latents = torch.stack(list(simulations.latents.values()), 1)
    (group,) = find_groups(simulations.data, prepare(model, (), {}, ["y"])[1], latents)
    assert (group.kind, group.has_positions) == (kind, has_positions)
