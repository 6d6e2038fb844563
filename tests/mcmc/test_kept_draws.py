"""A run is stopped while its draws still fit, and only if it keeps them."""

import gc
import multiprocessing
import tracemalloc

import numpy as np
import psutil
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.api import StreamingMCMC

from pyro_disco import Gibbs, ParallelTempering, SimulatedAnnealing
from pyro_disco.runtime import memory
from tests.graphs import field_model, ising, run_mcmc


@pytest.fixture
def small_machine(monkeypatch):
    limit = psutil.Process().memory_info().rss + 150e6
    monkeypatch.setattr(memory, "_container_limit", lambda: limit)


@pytest.fixture(scope="module")
def graph():
    graph = ising(300, 0.1)
    run_mcmc(Gibbs(field_model), graph, num_samples=1)  # compiling takes memory too
    return graph


@pytest.mark.usefixtures("small_machine")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("num_chains", [1, 2])
def test_a_stock_run_is_stopped_with_a_remedy(graph, num_chains, monkeypatch):
    if num_chains > 1 and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this platform has no fork")
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8)
    options = {"num_samples": 1500, "warmup_steps": 0, "num_chains": num_chains}
    with pytest.raises(MemoryError, match=r"MCMC keeps would take [\d.]+ GB.*Keep fewer"):
        run_mcmc(Gibbs(field_model), graph, mp_context="fork", **options)


@pytest.mark.usefixtures("small_machine")
def test_draws_that_nobody_keeps_are_not_counted(graph):
    run_mcmc(Gibbs(field_model), graph, runner=StreamingMCMC, num_samples=200, warmup_steps=0)
    run_mcmc(Gibbs(field_model), graph, num_samples=2, warmup_steps=200)


def shifted_model(graph):
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    labels = pyro.sample("y", graph)
    pyro.sample("x", dist.Normal(shift + labels, 1.0).to_event(2), obs=torch.zeros(2, 2))


def count_traced_arrays():
    gc.collect()
    traces = tracemalloc.take_snapshot().traces
    return sum(trace.domain == np.lib.tracemalloc_domain for trace in traces)


@pytest.mark.parametrize(
    "kernel",
    [
        Gibbs(field_model),
        SimulatedAnnealing(field_model),
        ParallelTempering(field_model, num_temperatures=2),
        Gibbs(shifted_model),
        ParallelTempering(shifted_model, num_temperatures=2),
    ],
    ids=["Gibbs", "annealing", "tempering", "joint Gibbs", "joint tempering"],
)
@pytest.mark.filterwarnings("ignore:SimulatedAnnealing cools over the warm-up")
def test_a_step_leaves_no_array_behind(kernel):
    """Such arrays split the heap, and then a streaming run grows as if it kept its draws."""
    num_steps = 20
    kernel.setup(5, ising(2, 0.1))
    params = kernel.initial_params
    counts = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(num_steps):
                params = kernel.sample(params)
            counts.append(count_traced_arrays())
    finally:
        tracemalloc.stop()
    assert counts[1] - counts[0] < num_steps / 2
    assert len(kernel.diagnostics()["energy"]) == 2 * num_steps
