"""A kept packed graph draws what a new one would."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal

from pyro_disco import FactorGraph, Factors
from pyro_disco.fields.chains.state import Chains, random_labels
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks import site_sweep
from pyro_disco.mcmc.sites import BoundModel


@pytest.mark.parametrize("kind", ["dense", "weighted", "triples"])
@pytest.mark.parametrize(("num_labels", "num_chains"), [(2, 1), (2, 8), (3, 1)])
def test_set_energies_equals_packing_again(num_labels, num_chains, kind):
    given = torch.randint(-4, num_labels, (3, 64)).clamp(min=-1)
    arity = 3 if kind == "triples" else 2
    variables = torch.rand(100, 64).argsort(1)[:, :arity]
    index = torch.randint(4, (100,))

    def potentials():
        weights = torch.rand(3, 100) if kind == "weighted" else None
        tables = torch.randn(4, *[num_labels] * arity)
        group = Factors(variables, energies=tables, index=index, weights=weights)
        graph = FactorGraph(energies=3 * torch.randn(64, num_labels), factors=[group])
        return graph.clamp(given)._potentials()

    old, new = potentials(), potentials()
    labels = random_labels(old, num_chains, np.random.default_rng(0))

    def chains_on(energies):
        chains = Chains(energies, num_chains, np.random.default_rng(1))
        chains.labels = labels
        return chains

    kept = chains_on(old)
    for energies in (potentials(), new):
        kept.sweep(np.ones(2))
        kept.energies()
        assert kept.can_set_energies(energies)
        kept.set_energies(energies)
    kept.labels = labels
    kept.reseed(np.random.default_rng(1))
    fresh = chains_on(new)
    for chains in (kept, fresh):
        chains.energies()
        chains.sweep(np.ones(3))
    assert_array_equal(kept.labels, fresh.labels)
    assert_array_equal(kept.energies(), fresh.energies())
    assert not kept.can_set_energies(replace(new, unary=torch.zeros_like(new.unary)))


@pytest.mark.parametrize(
    ("change", "num_packings"),
    [
        (lambda table, evidence: evidence.add_(torch.rand(3, 2)), 1),
        (lambda table, evidence: table.mul_(2), 1),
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
