"""Blocks come from a table, and a kept packed graph draws what a new one would."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal

from pyro_disco import FactorGraph, Factors, Gibbs, VectorizedMCMC
from pyro_disco.fields.chains.state import Chains, random_labels
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.mcmc.blocks import sweep
from pyro_disco.mcmc.blocks.chain import BLOCKS, JointChain
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.sites import latent_values
from tests.graphs import ising, run_mcmc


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

    monkeypatch.setattr(sweep, "start_chains", counted)
    bound = BoundModel(model, (), {})
    start = {"z": torch.zeros(3, dtype=torch.long)}
    chain = JointChain(bound, start, {})
    chain.start(1.0, 0)
    change(table, evidence)
    chain.step(1.0)
    chain.step(1.0)
    assert len(packings) == num_packings


def two_means(num_fields=1):
    means = pyro.sample("low", dist.Normal(0.0, 1.0)), pyro.sample("high", dist.Normal(2.0, 1.0))
    for number in range(num_fields):
        z = pyro.sample(f"z{number}", ising(2, 0.3))
        pixels = dist.Normal(torch.stack(means)[z], 1.0).to_event(2)
        pyro.sample(f"x{number}", pixels, obs=torch.eye(2))


@pytest.mark.parametrize(
    ("num_fields", "expected"),
    [(1, [["low", "high", "z0"]]), (2, [["low", "high"], ["z0"], ["z1"]])],
)
def test_each_latent_is_in_one_block(num_fields, expected):
    chain = JointChain(BoundModel(two_means, (num_fields,), {}), {}, {})
    assert [block.latents for block in chain.blocks] == expected


class Counting:
    """No valid move, but one whose work is plain to see."""

    def __init__(self, model):
        self.latents = ["low"]
        self.model = model

    @classmethod
    def claim(cls, setup, latents):
        return cls(setup.model) if "low" in latents else None

    def start(self, sites, temperature, warmup_steps):
        return sites

    def step(self, sites, step, temperature):
        return self.model.run(latent_values(sites) | {"low": torch.tensor(float(step))}), {}

    def report(self):
        return {}


def test_a_new_kind_of_block_needs_only_a_place_in_the_table(monkeypatch):
    monkeypatch.setattr("pyro_disco.mcmc.blocks.chain.BLOCKS", [Counting, *BLOCKS])
    mcmc = run_mcmc(Gibbs(two_means), runner=VectorizedMCMC, num_samples=3, warmup_steps=2)
    assert mcmc.draws["low"].tolist() == [[2, 3, 4]]
