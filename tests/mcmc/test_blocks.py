"""A kept packed graph draws what a new one would."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal

from pyro_disco import FactorGraph, Factors
from pyro_disco.fields.chains.device import DeviceChains
from pyro_disco.fields.chains.state import Chains, random_labels
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks import site_sweep
from pyro_disco.mcmc.sites import BoundModel
from tests.graphs import random_grid


@pytest.mark.parametrize(("num_labels", "num_chains"), [(2, 1), (2, 8), (3, 1), (3, None)])
def test_set_unary_equals_packing_again(num_labels, num_chains):
    graph, _ = random_grid(0, (8, 8), num_labels, [(0, 1), (1, 0), (1, -2)])
    given = torch.randint(-4, num_labels, (3, 8, 8)).clamp(min=-1)
    old = graph.clamp(given)._potentials()
    new = replace(old, unary=old.unary + 3 * torch.randn(old.unary.shape))
    labels = random_labels(old, num_chains or 2, np.random.default_rng(0))

    def chains_on(potentials):
        rng = np.random.default_rng(1)
        chains = Chains(potentials, num_chains, rng) if num_chains else DeviceChains(potentials, 2)
        chains.labels = labels
        return chains

    kept = chains_on(old)
    kept.sweep(np.ones(2))
    kept.labels = labels
    kept.energies()
    kept.set_unary(new)
    kept.reseed(np.random.default_rng(1))
    fresh = chains_on(new)
    for chains in (kept, fresh):
        torch.manual_seed(0)
        chains.energies()
        chains.sweep(np.ones(3))
    assert_array_equal(kept.labels, fresh.labels)
    assert_array_equal(kept.energies(), fresh.energies())
    with pytest.raises(ValueError, match="change the clamps"):
        kept.set_unary(graph.expand((3,))._potentials(with_copies=True))


@pytest.mark.parametrize(
    ("change", "num_packings"),
    [
        (lambda table, evidence: evidence.add_(torch.rand(3, 2)), 1),
        (lambda table, evidence: table.mul_(2), 2),
        (lambda table, evidence: evidence[0, 1].fill_(-torch.inf), 2),
        (lambda table, evidence: evidence[0, 1].fill_(-1e4), 2),
    ],
    ids=["unaries", "factors", "clamps", "float64"],
)
def test_the_sweep_packs_again_only_if_it_must(change, num_packings, monkeypatch):
    table = torch.tensor([[0, 1], [1, torch.inf]], dtype=torch.float64)
    evidence = torch.rand(3, 2)
    graph = FactorGraph(energies=torch.zeros(3, 2), factors=[Factors([[0, 1]], energies=table)])

    def model():
        z = pyro.sample("z", graph)
        pyro.sample(
            "x", dist.Delta(torch.zeros(3), evidence[torch.arange(3), z]), obs=torch.zeros(3)
        )

    packings = []

    def counted(*arguments):
        packings.append(arguments)
        return start_chains(*arguments)

    monkeypatch.setattr(site_sweep, "start_chains", counted)
    bound = BoundModel(model, (), {})
    sites = bound.run({"z": torch.zeros(3, dtype=torch.long)})
    block = site_sweep.SiteSweep(bound, sites, "z", True, np.random.default_rng(0))
    block.step(sites, 1.0)
    change(table, evidence)
    block.step(sites, 1.0)
    block.step(sites, 1.0)
    assert len(packings) == num_packings
