"""Drawing from models as people write them, and seeing what their data are."""

import cProfile
import random
import secrets
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_disco import scored
from pyro_disco.simulation.model.exchangeability import find_groups
from pyro_disco.simulation.simulator.batching import Batcher
from pyro_disco.simulation.simulator.seeds import GeneratorWatch
from pyro_disco.simulation.simulator.simulations import latents_of, prepare, simulate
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
@pytest.mark.usefixtures("small_heap")
def test_a_model_that_broadcasts_is_run_many_times_at_once(model):
    assert Batcher(*prepare(model, (), {}, ["y"]), 400).works(GeneratorWatch())


def with_noise(draw_noise):
    def model():
        theta = pyro.sample("theta", STANDARD)
        pyro.sample("y", dist.Normal(theta + draw_noise(), 0.01))

    return model


RNG = np.random.default_rng(0)
LEGACY = np.random.RandomState(0)
PYTHONS = random.Random(0)
TORCHS = torch.Generator()
SEEDS = iter(range(10**9))
UNIFORMS = {
    "a NumPy generator": lambda: RNG.random(),
    "NumPy's global one": lambda: np.random.random(),  # noqa: NPY002
    "a new NumPy one": lambda: np.random.default_rng().random(),
    "counted seeds": lambda: np.random.RandomState(next(SEEDS)).random(),
    "seeds from torch": lambda: np.random.default_rng(int(torch.randint(2**31, ()))).random(),
    "random": lambda: random.random(),
    "a Random": lambda: PYTHONS.random(),
    "the system": lambda: secrets.SystemRandom().random(),
    "torch": lambda: torch.rand(()),
    "a torch generator": lambda: torch.rand((), generator=TORCHS),
}


@pytest.mark.parametrize("uniform", UNIFORMS.values(), ids=UNIFORMS)
def test_randomness_that_never_shows_is_not_shared_and_is_no_seed(uniform):
    model = with_noise(lambda: 50.0 * (uniform() < 0))
    assert not Batcher(*prepare(model, (), {}, ["y"]), 400).works(GeneratorWatch())
    assert len(draw(model, 3)) == 3


def test_a_rare_event_is_as_frequent_as_it_should_be():
    rng = np.random.default_rng(0)
    simulations = draw(with_noise(lambda: 50.0 * (rng.random() < 0.05)), 600)
    assert abs(int((simulations.data["y"] > 25).sum()) - 30) < 4 * (600 * 0.05 * 0.95) ** 0.5


@pytest.mark.usefixtures("small_heap")
def test_a_rare_event_from_a_source_that_cannot_be_watched_shows_in_the_replays():
    calls = iter(range(1, 10**9))
    simulations = draw(with_noise(lambda: 50.0 * (next(calls) % 50 == 0)))
    assert (simulations.data["y"] > 25).sum() == 8


def after(seed, draw_noise):
    return lambda: [seed(5), draw_noise()][1]


def in_a_fork():
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        return torch.randn(())


SEEDED = {
    "default_rng": lambda: np.random.default_rng(5).normal(),
    "RandomState": lambda: np.random.RandomState(5).normal(),
    "np.random.seed": after(np.random.seed, np.random.normal),
    "a RandomState's seed": after(LEGACY.seed, LEGACY.normal),
    "random.seed": after(random.seed, random.random),
    "Random": lambda: random.Random(5).random(),
    "manual_seed": after(torch.manual_seed, STANDARD.sample),
    "set_rng_seed": after(pyro.set_rng_seed, lambda: 0.0),
    "a new torch generator": lambda: torch.randn((), generator=torch.Generator()),
    "fork_rng": in_a_fork,
}


@pytest.mark.parametrize("noise", SEEDED.values(), ids=SEEDED)
def test_a_model_that_seeds_itself_is_refused(noise):
    with pytest.raises(ValueError, match="model seeds a random number generator"):
        draw(with_noise(noise))


def test_a_seed_is_seen_where_the_latents_set_how_much_is_drawn():
    def model():
        size = int(pyro.sample("theta", dist.Uniform(1e3, 1e5)))
        pyro.deterministic("y", torch.tensor(np.random.default_rng(5).normal(size=size).sum()))

    with pytest.raises(ValueError, match="model seeds"):
        draw(model)


def test_a_model_without_noise_and_a_seed_from_a_site_are_taken():
    def model():
        theta = pyro.sample("theta", STANDARD)
        seed = int(pyro.sample("seed", dist.Uniform(0, 2**24)))
        pyro.deterministic("y", theta + np.random.default_rng(seed).normal())

    assert len(simulate(*prepare(model, (), {}, ["y"]), ["theta"], 3)) == 3
    assert len(draw(lambda: pyro.deterministic("y", pyro.sample("theta", PAIR).sum(-1)))) == 400


def test_watching_leaves_other_generators_and_a_profiler_alone():
    rng = np.random.default_rng(1)
    with cProfile.Profile():
        profiler = sys.getprofile()
        draw(broadcasts, 3)
        assert sys.getprofile() is profiler
    assert rng.random() == np.random.default_rng(1).random()


@pytest.mark.usefixtures("small_heap")
def test_the_real_data_are_replaced_and_a_scored_model_is_taken():
    model = scored(simulators.hidden_autoregression)
    simulations = draw(model, args=(torch.zeros(100),), observed=None)
    assert float(simulations.data["y"].std()) == pytest.approx(1.02, abs=0.05)


@pytest.mark.usefixtures("small_heap")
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
@pytest.mark.usefixtures("small_heap")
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
@pytest.mark.usefixtures("small_heap")
def test_only_exchangeable_data_are_taken_as_a_set(model, kind, has_positions):
    simulations = draw(model, 1000)
    latents = torch.stack(list(simulations.latents.values()), 1)
    (group,) = find_groups(simulations.data, prepare(model, (), {}, ["y"])[1], latents, {})
    assert (group.kind, group.has_positions) == (kind, has_positions)
