"""A run is stopped while its draws still fit, and only if it keeps them."""

import multiprocessing

import psutil
import pytest
import torch
from pyro.infer.mcmc.api import StreamingMCMC

from pyro_disco import Gibbs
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
