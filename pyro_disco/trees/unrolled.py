"""Images unrolled into factor graphs: which variables each factor joins, and which leaf it reaches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.potentials import Potentials
from pyro_disco.threads import stop_if_cancelled
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.objectives import add_unary_factors
from pyro_disco.trees.compiled.routing import find_leaves, list_factors
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.forest import path_sums
from pyro_disco.trees.tiles import Tile

_FACTORS_AT_ONCE = 2**18


class Tables(NamedTuple):
    """One tensor for each forest, (node, L, …, L); and the trust, which multiplies the boosted energies."""

    nodes: list[Tensor]
    trust: Tensor

    def tensors(self) -> list[Tensor]:
        return [*self.nodes, self.trust]


class Unrolled(NamedTuple):
    """One graph. Its variables are the free pixels, and the given ones that share a factor with them."""

    labels: np.ndarray  # (variable,) −1 where unknown
    is_given: np.ndarray
    base: np.ndarray  # (variable, label)
    members: list[np.ndarray]  # for each forest, (factor, member)
    leaves: list[np.ndarray]  # for each forest, (factor,)

    @property
    def is_target(self) -> np.ndarray:
        return (self.labels >= 0) & ~self.is_given


def route_factors(forest: Forest, data: Dataset, tile: Tile, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixel numbers within the tile, and the leaf, of each factor that has a free member."""
    free_places, header = np.argwhere(is_free), data.images[tile.image]
    corner, members, leaves = [part.start for part in tile.window] or 0, [], []
    for tree, offsets in enumerate(forest.offsets):
        pixels, places = list_factors(offsets, is_free.shape, is_free.ravel(), free_places)
        members.append(pixels)
        for part in np.array_split(places, 1 + len(places) // _FACTORS_AT_ONCE):
            stop_if_cancelled()
            sites = np.empty((len(part), len(header) + is_free.ndim), np.int32)
            sites[:, : len(header)], sites[:, len(header) :] = header, part + corner
            leaves.append(find_leaves(forest, tree, data.planes, sites))
    return np.concatenate(members), np.concatenate(leaves)


def unroll(forests: Sequence[Forest], data: Dataset, tile: Tile) -> Unrolled:
    labels, is_given, base = (data.view(v, tile.image)[tile.window] for v in (data.labels, data.is_given, data.base))
    background, members, leaves = data.background_of(tile.image)[tile.window].ravel(), [], []
    for forest in forests:
        pixels, reached = route_factors(forest, data, tile, ~is_given)
        kept = ~background[pixels].any(1) if background.any() else slice(None)
        members.append(pixels[kept])
        leaves.append(reached[kept])
    in_use = ~np.ascontiguousarray(is_given)
    for pixels in members:
        in_use.reshape(-1)[pixels] = True
    variable_of_pixel = np.cumsum(in_use, dtype=np.int32) - 1
    variables = [variable_of_pixel[pixels] for pixels in members]
    return Unrolled(labels[in_use], is_given[in_use], base[in_use], variables, leaves)


def join(graphs: Sequence[Unrolled]) -> Unrolled:
    """Several graphs as one that is disconnected."""
    firsts = np.cumsum([0, *(len(graph.labels) for graph in graphs[:-1])]).tolist()
    forests = range(len(graphs[0].members))
    return Unrolled(
        np.concatenate([graph.labels for graph in graphs]),
        np.concatenate([graph.is_given for graph in graphs]),
        np.concatenate([graph.base for graph in graphs]),
        [np.concatenate([g.members[f] + first for g, first in zip(graphs, firsts, strict=True)]) for f in forests],
        [np.concatenate([graph.leaves[f] for graph in graphs]) for f in forests],
    )


def energies_of(forests: Sequence[Forest], weights: Tables) -> Tables:
    return Tables([path_sums(*pair) for pair in zip(forests, weights.nodes, strict=True)], weights.trust)


def to_potentials(graph: Unrolled, energies: Tables) -> Potentials:
    """``energies`` are already summed along the trees' paths."""
    unary, factors = graph.base * float(energies.trust), []
    for members, leaves, tables in zip(graph.members, graph.leaves, energies.nodes, strict=True):
        if members.shape[1] == 1:
            add_unary_factors(members, leaves, tables.numpy(), unary)
        elif len(members):
            index = torch.from_numpy(leaves.view(np.int32))
            factors.append(Factors.trusted(torch.from_numpy(members), tables, index[None]))
    unary[graph.is_given] = np.where(np.eye(unary.shape[1]), 0, np.inf)[graph.labels[graph.is_given]]
    return Potentials(torch.from_numpy(unary)[None], tuple(factors), np.full(len(unary), unary.shape[1]))
