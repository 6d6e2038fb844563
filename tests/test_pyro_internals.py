"""Pyro's private parts are as we take them to be."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import (
    HMC,
    MCMC,
    NUTS,
    Predictive,
    RandomWalkKernel,
    Trace_ELBO,
    TraceEnum_ELBO,
    autoguide,
    config_enumerate,
)
from pyro.poutine.plate_messenger import PlateMessenger

from pyro_disco import pyro_internals as internals
from tests.graphs import run_mcmc


def normal(*args, **kwargs):
    pyro.sample("x", dist.Normal(0.0, 1.0))


def watching(read):
    """A model, and what `read` gave in each of its runs."""
    seen = []

    def model():
        seen.append(read())
        normal()

    return model, seen


def test_the_handlers_come_outermost_first():
    with poutine.block() as outer, poutine.trace() as inner:
        assert internals.active_handlers() == (outer, inner)


@pytest.mark.parametrize("make_kernel", [HMC, NUTS, RandomWalkKernel])
def test_pyros_potential_is_recognised(make_kernel):
    model, seen = watching(internals.is_in_pyros_potential)
    kernel = make_kernel(model)
    kernel.setup(0)
    assert not seen[0]
    seen.clear()
    kernel.potential_fn({"x": torch.zeros(())})
    assert seen == [True]


@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no sample sites")
def test_no_other_inference_is_taken_for_the_potential():
    model, seen = watching(internals.is_in_pyros_potential)
    lookalike = poutine.enum(config_enumerate(model), first_available_dim=-2)
    for inner in (model, config_enumerate(model), lookalike):
        conditioned = poutine.condition(inner, {"other": torch.zeros(())})
        Trace_ELBO().loss(conditioned, normal)
        Trace_ELBO().loss(conditioned, autoguide.AutoNormalMessenger(conditioned))
        TraceEnum_ELBO(max_plate_nesting=0).loss(conditioned, normal)
        Predictive(inner, {"x": torch.zeros(2)})()
    poutine.trace(poutine.condition(config_enumerate(model), {})).get_trace()
    assert seen
    assert not any(seen)


def test_particle_plates_are_told_from_the_users():
    def plates():
        with pyro.plate("data", 2):
            handlers = internals.active_handlers()
        return [
            internals.is_particle_plate(handler)
            for handler in handlers
            if isinstance(handler, PlateMessenger)
        ]

    model, seen = watching(plates)
    Trace_ELBO(2, max_plate_nesting=1, vectorize_particles=True).loss(model, normal)
    assert seen[-1] == [True, False]
    Predictive(model, num_samples=2, parallel=True)()
    assert seen[-1] == [True, False]


def test_what_pyro_notes_at_sites():
    def model():
        pyro.deterministic("fixed", torch.zeros(()))
        pyro.sample("coin", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(()), obs_mask=torch.tensor(True))

    sites = poutine.trace(poutine.enum(model, first_available_dim=-3)).get_trace().nodes
    assert internals.enumeration_dim(sites["coin"]) == -3
    assert internals.enumeration_dim(sites["fixed"]) is None
    assert internals.is_deterministic(sites["fixed"])
    assert not internals.is_deterministic(sites["coin"])
    marked = {"infer": {}}
    internals.mark_deterministic(marked)
    assert internals.is_deterministic(marked)
    (split,) = filter(None, map(internals.split_by_obs_mask, sites))
    assert split == ("y", "y_observed")
    assert sites["y_observed"]["is_observed"]


def test_a_distributions_mask_is_read():
    mask = torch.tensor([True, False])
    assert torch.equal(internals.mask_of(dist.Normal(0.0, 1.0).mask(mask)), mask)


@pytest.mark.parametrize("make_guide", [autoguide.AutoNormal, autoguide.AutoNormalMessenger])
def test_a_guide_runs_the_model_that_it_is_lent(make_guide):
    model, seen = watching(lambda: True)
    guide = make_guide(normal)
    original = guide.model
    with internals.with_model(guide, model):
        guide()
    assert seen
    assert guide.model is original


@pytest.mark.parametrize("method", ["loss", "differentiable_loss", "loss_and_grads"])
def test_every_loss_reads_our_traces(method):
    model, seen = watching(lambda: True)

    class Swapping(internals.ELBOWithOwnTraces):
        def _own_traces(self, run, _, guide):
            return run(model)

    getattr(Swapping(), method)(normal, normal)
    assert seen


def test_recording_changes_no_step_of_nuts():
    model, seen = watching(lambda: True)
    plain = NUTS(model, adapt_step_size=False, step_size=0.3)
    recording = internals.RecordingNUTS.like(plain, {})

    pyro.set_rng_seed(0)
    plain.setup(0)
    expected = plain.sample(plain.initial_params)
    pyro.set_rng_seed(0)
    recording.setup(0)
    seen.clear()
    moved, statistics = recording.sample_with_statistics(recording.initial_params)

    assert moved == expected
    assert statistics["n_steps"] == len(seen)
    assert statistics["lp"] == pytest.approx(float(dist.Normal(0.0, 1.0).log_prob(moved["x"])))
    assert statistics["step_size"] == 0.3


def test_a_runner_keeps_its_arguments_and_reports():
    mcmc = MCMC(RandomWalkKernel(normal), 2, disable_progbar=True)
    assert not internals.has_run(mcmc)
    mcmc.run(1, key=2)
    assert internals.has_run(mcmc)
    assert internals.model_arguments(mcmc) == ((1,), {"key": 2})
    assert [list(report) for report in internals.chain_reports(mcmc)] == [["acceptance rate"]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_knows_its_chain(monkeypatch):
    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("this platform has no fork")

    class Reporting(RandomWalkKernel):
        def diagnostics(self):
            return internals.chain_of_this_worker()

    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8)
    mcmc = run_mcmc(Reporting(normal), num_samples=1, num_chains=2, mp_context="fork")
    assert internals.chain_reports(mcmc) == [0, 1]
    assert internals.chain_of_this_worker() is None
