import copy
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_array_equal

import pyro_disco
from pyro_disco import DiscoNet, DiscoRegressor, FactorGraph, Gibbs, VectorizedMCMC
from pyro_disco.runtime.threads import stop_if_cancelled, thread_map
from tests.graphs import field_model, ising, random_graph, run_mcmc
from tests.oracles import assert_draws_follow
from tests.trees.toys import blocks, quick_field

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.fixture
def interrupt_soon():
    """A process that a shell starts in the background ignores SIGINT, unless it sets a handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    yield timer.start
    timer.cancel()
    signal.signal(signal.SIGINT, previous)


@posix
def test_ctrl_c_cancels_the_tasks_that_are_running(interrupt_soon):
    cancelled = []

    def wait_for_it(task):
        try:
            for _ in range(10_000):
                stop_if_cancelled()
                time.sleep(0.01)
        except CancelledError:
            cancelled.append(task)

    torch.set_num_threads(2)
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        thread_map(wait_for_it, range(4))
    assert sorted(cancelled)[:2] == [0, 1]
    assert thread_map(abs, [-1, -2]) == [1, 2]


@posix
@pytest.mark.parametrize("num_threads", [1, 2])
def test_ctrl_c_ends_sweeps_that_would_take_hours(num_threads, interrupt_soon):
    dtf = quick_field().fit(*blocks(2))
    images, _ = blocks(2)
    expected = dtf.predict_proba(images, num_chains=64)
    torch.set_num_threads(num_threads)
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        dtf.predict_proba(images, num_chains=64, num_sweeps=10**7)
    assert_array_equal(dtf.predict_proba(images, num_chains=64), expected)


@posix
def test_a_kill_during_a_save_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    code = "import os; from pyro_disco.runtime.files import write_atomically\n"
    code += "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    assert python(code + f"write_atomically({str(tmp_path / 'file')!r}, b'new')").returncode == -9
    assert (tmp_path / "file").read_text() == "old"


@posix
@pytest.mark.parametrize("has_user_cache", [True, False])
def test_a_read_only_installation_compiles_elsewhere(has_user_cache, tmp_path):
    """A file in the place of each cache folder stops even root from writing there.

    Building a grid runs one small compiled loop.
    """
    package = shutil.copytree(
        Path(pyro_disco.__file__).parent,
        tmp_path / "pyro_disco",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for marker in package.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    home = tmp_path / "home"
    home.mkdir() if has_user_cache else home.touch()
    environment = os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home),
        "NUMBA_CACHE_DIR": "",
    }
    code = """
from pyro_disco import FactorGraph
graph = FactorGraph.grid(energies=[[0, 1], [1, 0]], pair_energies={(1,): [[0, 0], [0, 0]]})
print(graph.energy([[0, 1], [1, 0]]))"""
    result = python(code, cwd=tmp_path, env=environment)
    assert result.stdout == "tensor([0., 2.])\n", result.stderr
    assert bool(list(tmp_path.glob("home/**/*.nbi"))) == has_user_cache


def test_two_threads_sample_at_once():
    cases = [random_graph(seed, num_labels=3) for seed in range(2)]
    barrier = threading.Barrier(2)
    dtf = quick_field().fit(*blocks(4))
    images = blocks(4)[0]

    def sample(case):
        barrier.wait()
        options = {"num_samples": 1, "warmup_steps": 60, "num_chains": 3000}
        mcmc = run_mcmc(Gibbs(field_model), case[0], runner=VectorizedMCMC, **options)
        barrier.wait()
        return (
            dtf.predict_proba(images),
            case[0].marginals("gibbs", num_chains=500),
            mcmc.get_samples()["y"],
        )

    with ThreadPoolExecutor(2) as pool:
        for (probabilities, marginals, draws), (_, naive) in zip(
            pool.map(sample, cases), cases, strict=True
        ):
            assert_array_equal(probabilities, dtf.predict_proba(images))
            assert abs(marginals.numpy() - naive.marginals()).max() < 0.05
            assert_draws_follow(draws, naive)


COPIERS = [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


@pytest.mark.parametrize("duplicate", COPIERS)
def test_copies_of_fitted_models_give_the_same_draws(duplicate):
    images, labels = blocks(3)
    x = torch.randn(20, 2)
    models = [
        (quick_field(boosted_stages=1).fit(images, labels), lambda dtf: dtf(images[0]).sample()),
        (DiscoRegressor(num_steps=2).fit(x, x[:, 0]), lambda regressor: regressor.sample(x, 3)),
        (DiscoNet(2, 3, torch.nn.Tanh()), lambda net: net(x).sample()),
        (ising(3, 0.5).clamp(np.eye(3) - 1), FactorGraph.sample),
    ]
    for model, draw in models:
        pyro.set_rng_seed(0)
        expected = draw(model)
        twin = duplicate(model)
        pyro.set_rng_seed(0)
        assert_array_equal(draw(twin), expected)


@pytest.mark.parametrize("duplicate", COPIERS)
@pytest.mark.parametrize("runner", [pyro.infer.MCMC, VectorizedMCMC])
@pytest.mark.parametrize("name", ["Gibbs", "SimulatedAnnealing", "ParallelTempering"])
def test_copies_of_used_kernels_give_the_same_draws(name, runner, duplicate):
    first = run_mcmc(
        getattr(pyro_disco, name)(field_model), ising(3, 0.5), runner=runner, num_samples=10
    )
    twin = duplicate(first if runner is VectorizedMCMC else first.kernel)
    pyro.set_rng_seed(0)
    second = run_mcmc(getattr(twin, "kernel", twin), ising(3, 0.5), runner=runner, num_samples=10)
    assert torch.equal(first.get_samples()["y"], second.get_samples()["y"])


def test_a_diverged_model_says_so_and_predicts_nothing(monkeypatch):
    net = DiscoNet(1, ())
    x = torch.ones(4, 1)
    net.layers[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        net(x).sample()
    monkeypatch.setattr("pyro_disco.regression.training.loop._RATE", 1e30)
    with pytest.raises(FloatingPointError, match="diverged"):
        DiscoRegressor(num_steps=5).fit(torch.randn(30, 2), torch.randn(30))
    dtf = quick_field().fit(*blocks(2))
    dtf.trust.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        dtf.predict(blocks(1)[0])


@pytest.mark.parametrize(
    "ask",
    [
        lambda graph: run_mcmc(
            Gibbs(field_model), graph, runner=VectorizedMCMC, num_samples=10**10, warmup_steps=9
        ),
        lambda graph: graph.sample((10**10,)),
        lambda graph: graph.marginals("gibbs", num_chains=10**10),
        lambda graph: (
            DiscoRegressor(num_steps=1).fit(np.eye(3), np.arange(3)).sample(np.eye(3), 10**13)
        ),
    ],
)
def test_what_would_not_fit_in_memory_is_refused_with_its_size_and_a_remedy(ask):
    with pytest.raises(MemoryError, match=r"would take [\d,.]+ GB, and this machine has .* fewer"):
        ask(ising(100, 0.1))
