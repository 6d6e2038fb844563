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
    """Asymmetric tables, parallel factors and both orientations. One hidden labelling stays feasible."""
    rng = np.random.default_rng(seed)
    feasible = rng.integers(num_labels, size=num_variables)
    unary = rng.normal(size=(num_variables, num_labels))
    unary[(rng.random(unary.shape) < forbidden) & (np.arange(num_labels) != feasible[:, None])] = (
        np.inf
    )
    groups, factors = [], []
    for arity in arities:
        variables = np.array(
            [rng.permutation(num_variables)[:arity] for _ in range(num_variables + 1)]
        )
        tables = rng.normal(0, scale, (3, *[num_labels] * arity))
        index, is_forbidden = (
            rng.integers(3, size=len(variables)),
            rng.random(tables.shape) < forbidden,
        )
        is_forbidden[(index, *feasible[variables].T)] = False
        tables[is_forbidden] = np.inf
        groups.append(Factors(variables, energies=tables, index=index))
        factors += [
            (tuple(members), tables[table]) for members, table in zip(variables, index, strict=True)
        ]
    graph = FactorGraph(energies=unary, factors=groups, **options)
    given = np.where(rng.permutation(num_variables) < clamped, feasible, -1)
    unary = np.where(
        (given[:, None] >= 0) & (given[:, None] != np.arange(num_labels)), np.inf, unary
    )
    return graph.clamp(given), NaiveGraph(unary, factors)


def random_grid_arrays(seed, shape, num_labels, offsets, scale=0.7):
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(*shape, num_labels))
    tables = rng.normal(0, scale, (len(offsets), 3, num_labels, num_labels))
    return unary, {
        offset: (t, rng.integers(3, size=shape)) for offset, t in zip(offsets, tables, strict=True)
    }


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
