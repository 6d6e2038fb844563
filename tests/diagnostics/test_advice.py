"""Whether a run is usable, and whether the advice on a bad one works when it is followed."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions.transforms import OrderedTransform
from pyro.infer import NUTS
from pyro.infer.reparam import LocScaleReparam

from pyro_disco import Gibbs, ParallelTempering, VectorizedMCMC, diagnose
from tests.diagnostics.cases import autoregressive
from tests.graphs import field_model, ising, run_mcmc


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample(kernel, *args, num_samples=300, warmup_steps=100, num_chains=2, **options):
    options |= {"num_samples": num_samples, "warmup_steps": warmup_steps, "num_chains": num_chains}
    return run_mcmc(kernel, *args, runner=VectorizedMCMC, **options)


def advice_on(run):
    verdict = diagnose(run)
    assert not verdict.usable
    return verdict.findings[-1]


def is_usable(kernel, *args):
    """1,000 or so effective draws leave R-hat and the ESS far from their limits, on any CPU."""
    return diagnose(sample(kernel, *args, num_samples=1500, warmup_steps=200)).usable


def check(verdict, title):
    return next(entry for entry in verdict.checks if entry.title == title)


def test_a_short_run_has_converged_and_is_not_usable(rng):
    draws = rng.normal(size=(4, 200, 2, 3))
    draws[..., 1, 2] = autoregressive(rng, 0.8, 1)[..., 0]
    verdict = diagnose({"<x>": draws})
    assert verdict.converged
    assert repr(verdict).startswith("Not usable")
    assert re.search(r"Bulk ESS: \d+ for <x>\[1, 2\]\. It should be at least 400", repr(verdict))
    assert not re.search("onverged|no drift|One mode|urnt in", repr(verdict))
    assert "<td>&lt;x&gt;[1, 2]</td><td><strong>fails" in verdict._repr_html_()


def test_many_good_parameters_are_usable(rng):
    verdict = diagnose({"x": autoregressive(rng, 0.05, 400)})
    assert verdict.r_hat > 1.01
    assert verdict.usable


@pytest.mark.parametrize(("mean", "shift"), [(1000, 45), (1000, 0), (30, 4), (30, 0)])
def test_counts_are_tested_as_numbers(mean, shift, rng):
    verdict = diagnose({"n": rng.poisson(mean, (4, 500)) + shift * (np.arange(4) == 0)[:, None]})
    assert verdict.converged == verdict.usable == (shift == 0)


def test_more_draws():
    mcmc = sample(Gibbs(field_model, cluster_moves=False), ising(12, 0.33), num_samples=100)
    mcmc.extend(int(re.search(r"mcmc.extend\((\d+)\)", advice_on(mcmc))[1]))
    assert diagnose(mcmc).usable


def test_a_longer_warm_up():
    def run(warmup_steps):
        starts = {"y": torch.zeros(4, 32, 32, dtype=torch.long)}
        kernel = Gibbs(field_model, 1, cluster_moves=False)
        options = {"warmup_steps": warmup_steps, "num_chains": 4, "initial_params": starts}
        return sample(kernel, ising(32, 0.45, 0.15), **options)

    assert diagnose(run(int(re.search(r"higher by (\d+)", advice_on(run(0)))[1]))).usable


def test_tempering_for_a_field():
    starts = {"y": torch.arange(2)[:, None, None].expand(2, 5, 5)}
    graph = ising(5, 1.0, 0.01)
    stuck = sample(Gibbs(field_model, 1, cluster_moves=False), graph, initial_params=starts)
    assert "use ParallelTempering" in advice_on(stuck)
    assert diagnose(sample(ParallelTempering(field_model), graph, num_samples=2000)).usable


def test_no_tempering_without_a_field(rng):
    advice = advice_on({"x": rng.normal(size=(4, 200)) + 20 * (np.arange(4) % 2)[:, None]})
    assert "modes of 'x'" in advice
    assert "Tempering" not in advice


def funnel():
    tau = pyro.sample("tau", dist.LogNormal(0.0, 1.5))
    with pyro.plate("groups", 5):
        pyro.sample("theta", dist.Normal(0.0, tau))


@pytest.fixture(scope="module")
def advice_on_the_funnel():
    pyro.set_rng_seed(0)
    return advice_on(sample(NUTS(funnel, max_tree_depth=5), num_samples=100, warmup_steps=60))


def test_a_funnel_is_named(advice_on_the_funnel):
    assert advice_on_the_funnel.startswith("Next: tau sets the spread of 'theta'")


@pytest.mark.long
def test_the_non_centred_form_mends_the_funnel(advice_on_the_funnel):
    names = {"poutine": poutine, "model": funnel, "LocScaleReparam": LocScaleReparam}
    mended = eval(re.search(r"poutine.reparam.*\)", advice_on_the_funnel)[0], names)
    assert is_usable(NUTS(mended))


UNORDERED = dist.Normal(torch.zeros(2), 3.0).to_event(1)


def two_clusters():
    return torch.cat([torch.randn(20) - 4, torch.randn(20) + 4])


def mixture(prior, y):
    parts = dist.Normal(pyro.sample("means", prior), 1.0)
    pyro.factor("y", parts.log_prob(y[:, None]).logsumexp(1).sum())


def test_swapped_entries_ask_for_an_order():
    starts = {"means": torch.tensor([[-4.0, 4.0], [4.0, -4.0]])}
    options = {"num_samples": 50, "warmup_steps": 30, "initial_params": starts}
    swapped = sample(NUTS(mixture), UNORDERED, two_clusters(), **options)
    assert re.search("entries of 'means'.*OrderedTransform", advice_on(swapped))


@pytest.mark.long
def test_an_order_mends_swapped_entries():
    ordered = dist.TransformedDistribution(UNORDERED, OrderedTransform())
    assert is_usable(NUTS(mixture), ordered, two_clusters())


def wall():
    pyro.factor("wall", -(6 * pyro.sample("x", dist.Normal(0.0, 1.0))).exp())


def test_divergences_ask_for_smaller_steps():
    assert "target_accept_prob=0.99" in advice_on(sample(NUTS(wall, target_accept_prob=0.6)))


@pytest.mark.long
def test_smaller_steps_mend_divergences():
    mended = sample(NUTS(wall, target_accept_prob=0.99), num_samples=150)
    assert check(diagnose(mended), "Divergences").passes


def normal():
    pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))


def test_cut_trees_ask_for_more_depth():
    assert "max_tree_depth=10" in advice_on(sample(NUTS(normal, max_tree_depth=1)))


@pytest.mark.long
def test_more_depth_mends_cut_trees():
    assert is_usable(NUTS(normal, max_tree_depth=10))
