import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine

from pyro_disco import Gibbs, SimulatedAnnealing
from pyro_disco.fields.chains.state import Chains
from tests.graphs import field_model, ising, random_graph, run_mcmc
from tests.oracles import assert_draws_follow


@pytest.mark.parametrize("num_labels", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_gibbs_draws_match_enumeration(seed, num_labels):
    graph, naive = random_graph(seed, 4, num_labels, scale=0.5)

    def model():
        with pyro.plate("copies", 500):
            pyro.sample("y", graph)

    draws = run_mcmc(Gibbs(model), num_samples=400, warmup_steps=20).get_samples()["y"]
    assert draws.dtype == torch.int64
    assert_draws_follow(draws[19::20].flatten(0, 1), naive)


@pytest.mark.parametrize(("num_variables", "num_labels"), [(10, 2), (6, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_annealing_finds_the_enumerated_minimum(seed, num_variables, num_labels):
    graph, naive = random_graph(seed, num_variables, num_labels, arities=(2, 2))
    mcmc = run_mcmc(SimulatedAnnealing(field_model), graph, num_samples=2, warmup_steps=500)
    assert_allclose(naive.energy(mcmc.get_samples()["y"]), naive.minimum())


@pytest.mark.parametrize(("kernel", "end"), [(Gibbs, 1.0), (SimulatedAnnealing, 0.05)])
def test_the_schedule_is_the_papers(kernel, end, monkeypatch):
    seen, sweep = [], Chains.sweep
    monkeypatch.setattr(Chains, "sweep", lambda self, taus: (seen.extend(taus), sweep(self, taus)))
    run_mcmc(kernel(field_model), ising(3, 0.1), num_samples=7, warmup_steps=50)
    alpha = np.exp(np.log(end / 20) / 50)
    assert_allclose(seen, [20 * alpha**b for b in range(51)] + [end] * 7)


@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_chains_are_independent(context, monkeypatch):
    """Frozen chains land in either phase. One that continued or copied another would share it."""
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1 if context is None else 8)
    graph = ising(2, 8.0).expand((400,))
    run_mcmc(
        Gibbs(field_model), graph.expand((50, 400)), num_samples=1
    )  # threads exist before the fork
    mcmc = run_mcmc(
        Gibbs(field_model, cluster_moves=False),
        graph,
        num_samples=2,
        warmup_steps=30,
        num_chains=2,
        mp_context=context,
    )
    assert type(mcmc.sampler).__name__ == ("_UnarySampler" if context is None else "_MultiSampler")
    phases = mcmc.get_samples(group_by_chain=True)["y"][:, -1, :, 0, 0]
    assert abs((phases[0] == phases[1]).float().mean() - 0.5) < 4 * 0.5 / 20


def test_initial_params_start_each_chain_and_stay_unchanged():
    starts = torch.tensor([0, 1]).reshape(2, 1, 1).repeat(1, 4, 4)
    kernel = Gibbs(field_model, start_temperature=1.0, cluster_moves=False)
    mcmc = run_mcmc(
        kernel, ising(4, 5.0), num_samples=3, num_chains=2, initial_params={"y": starts}
    )
    assert torch.equal(mcmc.get_samples(group_by_chain=True)["y"][:, -1], starts)
    assert starts.sum((1, 2)).tolist() == [0, 16]


def test_a_kernel_steps_from_the_state_that_it_is_handed():
    kernel = Gibbs(field_model, cluster_moves=False)
    kernel.setup(0, ising(4, 5.0))
    params = kernel.sample({"y": torch.ones(4, 4, dtype=torch.long)})
    assert params["y"].all()
    params["y"].zero_()
    assert not kernel.sample(params)["y"].any()


def test_wrapped_fields_and_deterministic_sites_are_accepted():
    def model():
        with pyro.plate("images", 2):
            y = pyro.sample("y", ising(3, 0.1).expand((5,)).to_event(1))
        pyro.deterministic("count", y.sum())

    assert run_mcmc(Gibbs(model), num_samples=4).get_samples()["y"].shape == (4, 2, 5, 3, 3)


def test_annealing_warns_of_a_short_warm_up():
    with pytest.warns(UserWarning, match="warmup_steps=200"):
        run_mcmc(SimulatedAnnealing(field_model), ising(3, 0.1), num_samples=1)


def test_stock_mcmc_runs_in_inference_mode():
    with torch.inference_mode():
        assert run_mcmc(Gibbs(field_model), ising(3, 0.1), num_samples=4).get_samples()[
            "y"
        ].shape == (4, 3, 3)


def branching(graph):
    if field_model(graph).any():
        pyro.factor("x", torch.tensor(-5.0))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            lambda graph: pyro.sample("x", dist.Normal(0, 1)),
            {},
            "model has no latent field. Give it",
        ),
        (poutine.condition(field_model, {"y": torch.zeros(3, 3)}), {}, "model has no latent field"),
        (poutine.mask(field_model, mask=torch.ones(3, 3).bool()), {}, "seen, -1"),
        (poutine.scale(field_model, scale=2.0), {}, "scaled or subsampled"),
        (branching, {}, "'x'"),
        (
            field_model,
            {"initial_params": {"y": torch.zeros(2, 3)}},
            r"initial_params .* shape \(3, 3\)",
        ),
        (
            field_model,
            {"initial_params": {"y": torch.full((3, 3), 2)}},
            r"initial_params\['y'\] holds 2",
        ),
        (field_model, {"initial_params": {"y": torch.zeros(3, 3)}}, "infinite energy"),
    ],
)
def test_models_that_cannot_be_sampled_are_refused(model, options, message):
    graph = ising(3, 0.1).clamp(torch.eye(3) * 2 - 1)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        run_mcmc(Gibbs(model), graph, num_samples=2, **options)
