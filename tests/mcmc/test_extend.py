"""Runs that go on, and Pyro's NUTS under our runner."""

import os
import pickle
import signal
import subprocess
import sys
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numba.core.event import install_recorder
from numpy.testing import assert_allclose, assert_array_equal
from pyro.infer import NUTS

from pyro_disco import FactorGraph, Gibbs, ParallelTempering, VectorizedMCMC
from pyro_disco.mcmc.running.kept_draws import KeptDraws
from pyro_disco.runtime.forks import num_forks
from tests.graphs import ising

IMAGE = torch.linspace(-1, 2, 36).view(6, 6)


def field():
    pyro.sample("z", ising(6, 0.4))


def hidden():
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
    z = pyro.sample("z", ising(6, 0.4))
    pyro.sample("x", dist.Normal(1.0 * z, scale).to_event(2), obs=IMAGE)


def coupled():
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 0.8))
    labels = torch.arange(400).view(20, 20) // 7 % 3
    pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(20, 20, 3)), obs=labels)


def plain():
    pyro.sample("scale", dist.LogNormal(torch.zeros(2), 0.5).to_event(1))


KERNELS = {
    "field": lambda: Gibbs(field),
    "tempered": lambda: ParallelTempering(field, 4),
    "hidden": lambda: Gibbs(hidden),
    "coupled": lambda: Gibbs(coupled),
    "nuts": lambda: NUTS(plain),
}


def runner(name, num_samples, **options):
    pyro.set_rng_seed(1)
    options = {"warmup_steps": 40, "num_chains": 2, "disable_progbar": True} | options
    return VectorizedMCMC(KERNELS[name](), num_samples, **options)


@cache
def run_in_one_go(name):
    torch.set_num_threads(1)
    whole = runner(name, 40, thinning=2)
    whole.run()
    return whole


@pytest.mark.parametrize("num_threads", [1, 2])
@pytest.mark.parametrize("name", KERNELS)
def test_two_halves_equal_one_run(name, num_threads):
    whole = run_in_one_go(name)
    torch.set_num_threads(num_threads)
    halves = runner(name, 12, thinning=2)
    halves.run()
    torch.rand(5)
    halves.extend(25)
    with install_recorder("numba:compile") as compiles:
        halves.extend(3)
    assert not compiles.buffer  # though the chains have come back from other processes
    assert halves.num_samples == 40
    for site, draws in whole.draws.items():
        assert_array_equal(halves.draws[site], draws)
    assert_array_equal(*(run.diagnostics()["energy"]["chain 1"] for run in (whole, halves)))


@pytest.fixture
def _ctrl_c_works():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
@pytest.mark.usefixtures("_ctrl_c_works")
@pytest.mark.parametrize("num_steps", [10, 50])
@pytest.mark.parametrize(("name", "num_threads"), [("field", 1), ("hidden", 1), ("nuts", 2)])
def test_ctrl_c_keeps_the_draws_so_far(name, num_threads, num_steps, monkeypatch):
    torch.set_num_threads(num_threads)
    store = KeptDraws._store

    def interrupted(self):
        if self._num_steps == num_steps:
            os.kill(os.getpid(), signal.SIGINT)
        store(self)

    mcmc = runner(name, 100_000, save_warmup=True)
    with monkeypatch.context() as patches:
        patches.setattr(KeptDraws, "_store", interrupted)
        with pytest.raises(KeyboardInterrupt):
            mcmc.run()
    num_kept = max(num_steps - 40, 0)
    if num_kept:
        assert all(len(draws) == 2 * num_kept for draws in mcmc.get_samples().values())
    mcmc.extend(7)
    assert all(draws.shape[:2] == (2, num_kept + 7) for draws in mcmc.draws.values())
    assert len(mcmc.diagnostics()["energy"]["chain 0"]) == 40 + num_kept + 7


@pytest.mark.parametrize("name", ["field", "nuts"])
def test_refused_calls_leave_the_chains_as_they_were(name):
    whole = runner(name, 9, warmup_steps=5)
    whole.run()
    mcmc = runner(name, 4, warmup_steps=5)
    mcmc.run()
    with pytest.raises(MemoryError, match="Keep fewer"):
        mcmc.extend(10**13)
    with pytest.raises(ValueError, match="num_samples"):
        mcmc.extend(0)
    with pytest.raises(TypeError, match="positional"):
        mcmc.run("an argument too many")
    assert mcmc.num_samples == 4
    mcmc.extend(5)
    for site, draws in whole.draws.items():
        assert_array_equal(mcmc.draws[site], draws)


BESIDE_AN_ACCELERATOR = """
import pyro, pyro_disco, torch

torch.utils.backend_registration._setup_privateuseone_for_python_backend()
torch.set_num_threads(2)
kernel = pyro.infer.NUTS(lambda: pyro.sample("c", pyro.distributions.Normal(1.0, 1.0)))
pyro_disco.VectorizedMCMC(kernel, 25, num_chains=2).run()
"""


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot pretend to see an accelerator",
)
def test_a_cpu_model_runs_where_torch_sees_an_accelerator():
    subprocess.run([sys.executable, "-c", BESIDE_AN_ACCELERATOR], check=True)


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="the chains take turns"
)
def test_without_an_accelerator_the_chains_are_still_forked():
    torch.set_num_threads(2)
    torch.zeros((), requires_grad=True).backward()
    assert num_forks() == 2


def test_a_pickle_keeps_the_draws_but_not_the_chains():
    mcmc = runner("field", 5)
    mcmc.run()
    copy = pickle.loads(pickle.dumps(mcmc))
    assert_array_equal(copy.draws["z"], mcmc.draws["z"])
    with pytest.raises(ValueError, match="no chains to extend"):
        copy.extend(5)


def test_nuts_gives_the_posterior_and_its_statistics():
    mcmc = runner("nuts", 300, warmup_steps=100)
    mcmc.run()
    logs = np.log(mcmc.draws["scale"])
    assert_allclose([logs.mean(), logs.std()], [0, 0.5], atol=0.06)
    traces = {
        name: by_chain["chain 0"]
        for name, by_chain in mcmc.diagnostics().items()
        if name != "scale"
    }
    expected = dist.Normal(0.0, 0.5).log_prob(torch.tensor(logs[0])).sum(1)
    assert_allclose(traces["lp"][100:], expected, atol=1e-4)
    kinetic = traces["energy"][101:] + traces["lp"][100:-1]
    assert kinetic.mean() == pytest.approx(1, abs=0.2)  # a half for each number
    assert (traces["n_steps"] < 2 ** traces["tree_depth"]).all()
    assert 0.7 < traces["acceptance_rate"][100:].mean() < 1


def test_nuts_starts_at_constrained_values():
    starts = {"scale": torch.tensor([[3.0, 3.0], [0.2, 0.2]])}
    kernel = NUTS(plain, step_size=1e-4, adapt_step_size=False, max_tree_depth=1)
    mcmc = VectorizedMCMC(kernel, 1, warmup_steps=0, num_chains=2, initial_params=starts)
    mcmc.run()
    assert_allclose(mcmc.draws["scale"][:, 0], starts["scale"], rtol=0.01)
