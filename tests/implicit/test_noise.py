"""The noise is fixed for MCMC alone."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import HMC, NUTS, Predictive, RandomWalkKernel, Trace_ELBO, autoguide

from pyro_disco import FactorGraph, Gibbs, Implicit, scored

GIVEN = {"scale": torch.tensor(1.0)}


def simulator(**options):
    """A scored model, and the noise of each of its runs."""
    noises = []

    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))

        def generate(noise):
            if len(noise) != 256:  # the probe's runs
                noises.append(noise)
            return loc + scale * noise

        pyro.sample("y", Implicit(generate, dist.Normal(0.0, 1.0)), obs=torch.zeros(()))

    return scored(model, **options), noises


def is_fixed(noises):
    fixed = torch.equal(noises[-1], noises[-2])
    assert len(noises[-1]) == (128 if fixed else 32)
    return fixed


@pytest.mark.parametrize(
    "make_guide",
    [
        lambda model: lambda: pyro.sample("loc", dist.Normal(0.0, 1.0)),
        autoguide.AutoNormal,
        autoguide.AutoNormalMessenger,
    ],
)
def test_a_conditioned_model_gets_fresh_noise_under_svi(make_guide):
    model, noises = simulator()
    model = poutine.condition(model, GIVEN)
    guide = make_guide(model)
    for _ in range(2):
        Trace_ELBO().loss(model, guide)
    assert not is_fixed(noises)


def test_predictive_and_an_empty_guide_get_fresh_noise():
    model, noises = simulator()
    Predictive(model, {"loc": torch.zeros(2)})()
    assert not is_fixed(noises)
    Trace_ELBO(2).loss(poutine.condition(model, GIVEN | {"loc": torch.zeros(())}), lambda: None)
    assert not is_fixed(noises)


@pytest.mark.parametrize("make_kernel", [HMC, NUTS, RandomWalkKernel])
def test_pyros_kernels_get_fixed_noise(make_kernel):
    model, noises = simulator()
    kernel = make_kernel(poutine.condition(model, GIVEN))
    kernel.setup(0)
    kernel.potential_fn({"loc": torch.zeros(())})
    assert is_fixed(noises)


def test_our_kernels_get_fixed_noise():
    model, noises = simulator()
    Gibbs(lambda: (pyro.sample("z", FactorGraph(logits=torch.zeros(1, 2))), model())).setup(0)
    assert is_fixed(noises)


def test_a_hand_written_density_is_asked_which_noise_it_wants():
    def noise_of_two_calls(**options):
        model, noises = simulator(**options)
        for _ in range(2):
            poutine.trace(poutine.condition(model, GIVEN)).get_trace().log_prob_sum()
        return noises

    with pytest.warns(UserWarning, match="fresh noise.*fixed_noise=True"):
        assert not is_fixed(noise_of_two_calls())
    assert is_fixed(noise_of_two_calls(fixed_noise=True))
    assert not is_fixed(noise_of_two_calls(fixed_noise=False))
