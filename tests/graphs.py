"""Random graphs, each built both by the package and as its oracle."""

import numpy as np
import pyro
import torch

from pyro_disco import FactorGraph, Factors
from tests.oracles import NaiveGraph, naive_grid


def random_graph(
    seed,
    num_variables=4,
    num_labels=2,
    arities=(2,),
    forbidden=0.0,
    clamped=0,
    scale=0.7,
    **options,
):
    """Asymmetric tables, parallel factors and both orientations. One labelling stays feasible."""
    rng = np.random.default_rng(seed)
    feasible = rng.integers(num_labels, size=num_variables)
    is_other_label = np.arange(num_labels) != feasible[:, None]
    unary = rng.normal(size=(num_variables, num_labels))
    unary[(rng.random(unary.shape) < forbidden) & is_other_label] = np.inf
    groups = []
    factors = []
    for arity in arities:
        scopes = [rng.permutation(num_variables)[:arity] for _ in range(num_variables + 1)]
        variables = np.array(scopes)
        tables = rng.normal(0, scale, (3, *[num_labels] * arity))
        index = rng.integers(3, size=len(variables))
        is_forbidden = rng.random(tables.shape) < forbidden
        is_forbidden[(index, *feasible[variables].T)] = False
        tables[is_forbidden] = np.inf
        groups.append(Factors(variables, energies=tables, index=index))
        factors += zip(map(tuple, variables), tables[index], strict=True)
    graph = FactorGraph(energies=unary, factors=groups, **options)
    is_given = rng.permutation(num_variables) < clamped
    given = np.where(is_given, feasible, -1)
    clamped_unary = np.where(is_given[:, None] & is_other_label, np.inf, unary)
    return graph.clamp(given), NaiveGraph(clamped_unary, factors)


def random_grid_arrays(seed, shape, num_labels, offsets, scale=0.7):
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(*shape, num_labels))
    stacks = rng.normal(0, scale, (len(offsets), 3, num_labels, num_labels))
    pairs = {}
    for offset, tables in zip(offsets, stacks, strict=True):
        pairs[offset] = (tables, rng.integers(3, size=shape))
    return unary, pairs


def random_grid(*arguments, **options):
    unary, pairs = random_grid_arrays(*arguments, **options)
    return FactorGraph.grid(energies=unary, pair_energies=pairs), naive_grid(unary, pairs)


def ising(side, coupling, field=0.0, **options):
    """Spins ±1 with energy −coupling·s·s′ − field·s."""
    table = -coupling * torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    unary = torch.tensor([field, -field]).expand(side, side, 2)
    return FactorGraph.grid(energies=unary, pair_energies={(0, 1): table, (1, 0): table}, **options)


def field_model(graph):
    return pyro.sample("y", graph)


def run_mcmc(kernel, *arguments, runner=pyro.infer.MCMC, **options):
    mcmc = runner(kernel, disable_progbar=True, **options)
    mcmc.run(*arguments)
    return mcmc
