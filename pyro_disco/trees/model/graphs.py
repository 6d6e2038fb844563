"""Give unrolled images their energies: as a user's ``FactorGraph``, or as a solver's input."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.potentials import Potentials
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.model.forests import Tables, energies_of
from pyro_disco.trees.model.structure import Structure
from pyro_disco.trees.model.unaries import TREE_TERMS, Term, held_background, sum_of_terms
from pyro_disco.trees.model.unrolling import Unrolled, join, unroll

NUM_SWEEPS = 50  # of each chain at prediction


def to_potentials(
    graph: Unrolled, energies: Tables, terms: Sequence[Term] = TREE_TERMS
) -> Potentials:
    """Of a compact graph, with its given variables clamped."""
    unary = sum_of_terms(terms, graph, energies)
    num_variables, num_labels = unary.shape
    clamps = np.where(np.eye(num_labels), 0, np.inf)
    unary.numpy()[graph.is_given] = clamps[graph.labels[graph.is_given]]
    factors = _joint_factors(graph.members, graph.leaves, energies, batch_shape=(1,))
    return Potentials(unary[None], tuple(factors), np.full(num_variables, num_labels))


def to_factor_graph(
    structure: Structure,
    weights: Tables,
    images: Sequence[np.ndarray],
    given: Sequence[np.ndarray],
    batch_shape: tuple[int, ...],
) -> FactorGraph:
    """Of images of one size. Factors among pixels given in all of them are left out."""
    table = structure.read(images, given)
    shape = images[0].shape[:-1]
    is_free = np.logical_not(table.is_given.reshape(len(images), *shape).all(0))
    unroll_tile = partial(unroll, structure.forests, table, is_free=is_free)
    graphs = thread_map(unroll_tile, map(Tile, range(len(images))))
    joined = join(graphs)

    energies = energies_of(structure.forests, weights)
    terms = list(TREE_TERMS)
    if joined.is_background.any():
        # The graphs of a batch share their factors, so those that do not count get zeros.
        for leaves, tables in zip(joined.leaves, energies.nodes, strict=True):
            np.minimum(leaves, len(tables), out=leaves)
        energies = energies._replace(nodes=[_with_zero_table(tables) for tables in energies.nodes])
        terms.append(held_background(max(structure.background_label, 0)))
    unary = sum_of_terms(terms, joined, energies).reshape(*batch_shape, -1, structure.num_labels)
    factors = _joint_factors(graphs[0].members, joined.leaves, energies, batch_shape)

    graph = FactorGraph._from_checked(unary, factors, shape, NUM_SWEEPS)
    known = np.stack(given).reshape(graph.shape())
    return graph.clamp(known) if (known >= 0).any() else graph


def graph_of_no_images(weights: Tables, shape: tuple[int, ...], num_labels: int) -> FactorGraph:
    """``shape`` is (0, *the shape of a label image)."""
    unary = weights.trust * weights.trust.new_zeros(*shape, num_labels)
    return FactorGraph._from_checked(unary.flatten(1, -2), [], shape[1:], NUM_SWEEPS)


def _joint_factors(
    members: list[np.ndarray],
    leaves: list[np.ndarray],
    energies: Tables,
    batch_shape: tuple[int, ...],
) -> list[Factors]:
    """Those of two or more pixels."""
    groups = []
    for variables, own_leaves, tables in zip(members, leaves, energies.nodes, strict=True):
        if variables.shape[1] > 1 and len(variables):
            index = torch.from_numpy(own_leaves.view(np.int32)).reshape(*batch_shape, -1)
            groups.append(Factors.trusted(torch.from_numpy(variables), tables, index))
    return groups


def _with_zero_table(tables: Tensor) -> Tensor:
    return torch.cat([tables, torch.zeros_like(tables[:1])])
