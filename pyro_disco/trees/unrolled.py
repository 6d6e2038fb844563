"""Training images unrolled into factor graphs: which variables each factor joins, and which leaf it reaches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.potentials import Potentials
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.routing import find_leaves, list_factors
from pyro_disco.trees.dataset import Dataset


class Unrolled(NamedTuple):
    """One graph. Its variables are the free pixels, and the given ones that share a factor with them."""

    labels: np.ndarray  # (variable,) −1 where unknown
    is_given: np.ndarray
    members: list[np.ndarray]  # for each forest, (factor, member)
    leaves: list[np.ndarray]  # for each forest, (factor,)


def unroll(forests: Sequence[Forest], data: Dataset, image: int) -> Unrolled:
    is_given = data.view(data.is_given, image)
    in_use = ~is_given.ravel()
    members, leaves = [], []
    for forest in forests:
        pixels, starts = list_factors(forest.offsets, ~is_given)
        rows, columns = np.divmod(pixels[:, 0], is_given.shape[1])
        members.append(pixels)
        leaves.append(find_leaves(forest, data.planes, tuple(data.images[image]), rows, columns, starts))
        in_use[pixels] = True
    variable_of_pixel = np.cumsum(in_use, dtype=np.int32) - 1
    labels = data.view(data.labels, image).ravel()[in_use]
    return Unrolled(
        labels, is_given.ravel()[in_use], [variable_of_pixel[pixels] for pixels in members], leaves
    )


def join(graphs: Sequence[Unrolled]) -> Unrolled:
    """Several graphs as one that is disconnected."""
    firsts = np.cumsum([0, *(len(graph.labels) for graph in graphs[:-1])]).tolist()
    forests = range(len(graphs[0].members))
    return Unrolled(
        np.concatenate([graph.labels for graph in graphs]),
        np.concatenate([graph.is_given for graph in graphs]),
        [
            np.concatenate([g.members[f] + first for g, first in zip(graphs, firsts, strict=True)])
            for f in forests
        ],
        [np.concatenate([graph.leaves[f] for graph in graphs]) for f in forests],
    )


def to_potentials(graph: Unrolled, tables: Sequence[Tensor]) -> Potentials:
    num_labels = tables[0].shape[1]
    unary, factors = torch.zeros(len(graph.labels), num_labels), []
    for members, leaves, energies in zip(graph.members, graph.leaves, tables, strict=True):
        variables, index = torch.from_numpy(members), torch.from_numpy(leaves.view(np.int32))
        if members.shape[1] == 1:
            unary.index_add_(0, variables[:, 0], energies.index_select(0, index))
        elif len(members):
            factors.append(Factors.trusted(variables, energies, index[None]))
    ruled_out = graph.is_given[:, None] & (graph.labels[:, None] != np.arange(num_labels))
    unary.masked_fill_(torch.from_numpy(ruled_out), torch.inf)
    return Potentials(unary[None], tuple(factors), np.full(len(unary), num_labels))
