import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer import MCMC
from pyro.infer.mcmc.api import StreamingMCMC

from pyro_disco import (
    Gibbs,
    ParallelTempering,
    SimulatedAnnealing,
    VectorizedMCMC,
    diagnose,
    to_arviz,
)
from tests.graphs import field_model, ising, random_graph, run_mcmc
from tests.oracles import assert_draws_follow

KERNELS = [Gibbs, SimulatedAnnealing, ParallelTempering]


def vectorized(kernel, graph, **options):
    return run_mcmc(kernel, graph, runner=VectorizedMCMC, **options)


@pytest.mark.parametrize("kernel", [Gibbs, ParallelTempering])
@pytest.mark.parametrize(("num_labels", "forbidden"), [(2, 0), (3, 0.05)])
def test_vectorized_draws_match_enumeration(kernel, num_labels, forbidden):
    graph, naive = random_graph(1, 4, num_labels, forbidden=forbidden, clamped=1)
    mcmc = vectorized(
        kernel(field_model), graph.expand((10,)), num_samples=50, num_chains=19, thinning=15
    )
    draws = mcmc.get_samples(group_by_chain=True)["y"]
    assert (draws.shape, draws.dtype, mcmc.draws["y"].dtype) == (
        (19, 50, 10, 4),
        torch.int64,
        np.uint8,
    )
    assert_draws_follow(draws.flatten(0, 2), naive)
    energies = mcmc.diagnostics()["energy"]["chain 18"]
    assert energies.shape == (100, 10)
    assert_allclose(energies[50:], naive.energy(draws[18]), atol=1e-3)


def test_thinning_keeps_every_nth_sweep():
    runs = []
    for thinning in (1, 3):
        pyro.set_rng_seed(0)
        mcmc = vectorized(
            Gibbs(field_model),
            ising(4, 0.1),
            num_samples=12 // thinning,
            warmup_steps=5,
            thinning=thinning,
        )
        runs.append(mcmc.get_samples()["y"])
    assert torch.equal(runs[0][2::3], runs[1])


def test_tempering_weighs_two_phases_that_gibbs_cannot_cross():
    graph = ising(5, 1.0, 0.02)
    options = {"num_samples": 2000, "warmup_steps": 300, "num_chains": 8, "thinning": 6}
    stuck = vectorized(Gibbs(field_model, cluster_moves=False), graph, **options)
    assert not diagnose(stuck).converged
    mcmc = vectorized(ParallelTempering(field_model, num_temperatures=8), graph, **options)
    shares = mcmc.get_samples(group_by_chain=True)["y"][..., 2, 2].float().mean(1)
    assert abs(shares.mean() - graph.marginals()[2, 2, 1]) < 5 * shares.std() / np.sqrt(8) < 0.05
    assert diagnose(mcmc).converged
    rates = mcmc.diagnostics()["swap_rates"]["chain 0"]
    assert rates.shape == (7,)
    assert np.ptp(rates) < 0.15


def test_tempering_warns_when_its_rungs_are_too_far_apart():
    with pytest.warns(UserWarning, match="Raise num_temperatures"):
        vectorized(
            ParallelTempering(field_model, num_temperatures=3), ising(30, 0.6), num_samples=64
        )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("runner", [MCMC, VectorizedMCMC])
def test_every_kernel_runs_under_both_runners_from_a_given_start(kernel, runner):
    graph = ising(3, 0.2).clamp(torch.eye(3) * 2 - 1)
    starts = {"y": torch.ones(2, 3, 3, dtype=torch.long)}
    mcmc = run_mcmc(
        kernel(field_model),
        graph,
        runner=runner,
        num_samples=20,
        num_chains=2,
        initial_params=starts,
    )
    assert mcmc.get_samples(7)["y"].shape == (7, 3, 3)
    assert graph.energy(mcmc.get_samples()["y"]).isfinite().all()
    data = to_arviz(mcmc)
    assert data.posterior["y"].dtype == np.int64
    assert_allclose(
        data.sample_stats["energy"], graph.energy(data.posterior["y"].to_numpy()), atol=1e-4
    )
    assert data.warmup_sample_stats["energy"].shape == (2, 20)


@pytest.mark.parametrize("kernel", KERNELS)
def test_streaming_statistics_equal_those_of_the_kept_draws(kernel):
    runs = []
    for runner in (MCMC, StreamingMCMC):
        pyro.set_rng_seed(0)
        runs.append(
            run_mcmc(
                kernel(field_model), ising(3, 0.2), runner=runner, num_samples=30, num_chains=2
            )
        )
    draws = runs[0].get_samples()["y"].float()
    statistics = runs[1].get_statistics(group_by_chain=False)["y"]
    assert_allclose(statistics["mean"], draws.mean(0), atol=1e-5)
    assert_allclose(statistics["variance"], draws.var(0), atol=1e-5)


def test_summary_puts_stuck_variables_first(capsys):
    graph = ising(2, 9.0).clamp([[-1, -1], [-1, -1]])
    vectorized(
        Gibbs(field_model, cluster_moves=False), graph, num_samples=50, num_chains=16
    ).summary()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["mode", "share", "n_eff", "r_hat", "90%", "set"]
    assert lines[1].strip().startswith("y[0, 0]")
    assert lines[1].split()[5] == "inf"


def test_misuse_of_the_vectorized_runner_is_explained():
    with pytest.raises(TypeError, match="Run others under Pyro's MCMC"):
        VectorizedMCMC(pyro.infer.RandomWalkKernel(field_model), 10)
    with pytest.raises(ValueError, match=r"Call run\(\) first"):
        VectorizedMCMC(Gibbs(field_model), 10).get_samples()
    with pytest.raises(MemoryError, match=r"10,000.0 GB.*thinning"):
        vectorized(Gibbs(field_model), ising(100, 0.1), num_samples=10**9, warmup_steps=10)
