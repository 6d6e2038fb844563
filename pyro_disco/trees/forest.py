"""Grow a field's trees, and sum tables along their paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.threads import thread_map
from pyro_disco.trees.compiled.growing import Examples, Limits, grow_tree
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.routing import add_ancestors, add_descendants
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features import FeatureTests

_EXAMPLES_PER_TREE = 100_000
_EXAMPLES_PER_NODE = 1000
_MIN_LEAF_SIZE = 16
_POOL_SIZE = 20_000


def grow_forests(
    data: Dataset, factor_types: Sequence[FactorType], features: FeatureTests, rng: np.random.Generator
) -> list[Forest]:
    """One forest for each number of pixels that a factor has, the unary one first."""
    pixels = np.flatnonzero((data.labels >= 0) & ~data.is_given)
    owners = np.repeat(np.arange(len(factor_types)), [kind.num_trees for kind in factor_types])

    def grow(task: tuple[int, np.random.Generator]) -> tuple[np.ndarray, ...]:
        kind, own_rng = factor_types[task[0]], task[1]
        limits = Limits(kind.max_depth, _MIN_LEAF_SIZE, features.num_tests, _EXAMPLES_PER_NODE)
        pool = features.propose(max(_POOL_SIZE, features.num_tests), kind.arity, own_rng)
        return grow_tree(_draw_examples(data, pixels, np.array(kind.offsets), own_rng), pool, limits, own_rng)

    trees = thread_map(grow, zip(owners.tolist(), rng.spawn(len(owners)), strict=True))
    arities = np.array([factor_types[owner].arity for owner in owners])
    return [
        _join_trees(
            [trees[tree] for tree in np.flatnonzero(arities == arity)], owners[arities == arity], factor_types
        )
        for arity in np.unique(arities)
    ]


def _draw_examples(
    data: Dataset, pixels: np.ndarray, offsets: np.ndarray, rng: np.random.Generator
) -> Examples:
    """Factors that have one of ``pixels`` as a member, lie inside their image, and have no unknown label."""
    drawn = rng.choice(pixels, min(len(pixels), _EXAMPLES_PER_TREE // len(offsets)), replace=False)
    sites = np.repeat(data.sites(drawn), len(offsets), 0)
    sites[:, 3:] -= np.tile(offsets, (len(drawn), 1))
    places = sites[:, None, 3:] + offsets
    inside = ((places >= 0) & (places < sites[:, None, 1:3])).all((1, 2))
    members = (sites[:, :1] + places[..., 0] * sites[:, 2:3] + places[..., 1])[inside]
    members = members[np.unique(members[:, 0], return_index=True)[1]]
    members = members[(data.labels[members] >= 0).all(1)]
    classes = np.ravel_multi_index(tuple(data.labels[members].T), (data.num_labels,) * len(offsets))
    return Examples(data.planes, offsets, data.sites(members[:, 0]), classes)


def _join_trees(
    trees: list[tuple[np.ndarray, ...]], owners: np.ndarray, factor_types: Sequence[FactorType]
) -> Forest:
    tests, thresholds, left_children = map(np.concatenate, zip(*trees, strict=True))
    sizes = np.array([len(tree[0]) for tree in trees])
    roots = sizes.cumsum() - sizes
    left_children = np.where(left_children > 0, left_children + np.repeat(roots, sizes), 0).astype(np.uint32)
    offsets = np.array([factor_types[owner].offsets for owner in owners])
    return Forest(offsets, roots, owners, tests, thresholds, left_children)


def arity_of(forest: Forest) -> int:
    return forest.offsets.shape[1]


def factor_type_of_nodes(forest: Forest) -> np.ndarray:
    return np.repeat(forest.factor_types, np.diff(forest.roots, append=len(forest.tests)))


def path_sums(forest: Forest, weights: Tensor) -> Tensor:
    """Each node's energies: the sum of the tables from its root down to it. Differentiable."""
    return _SumOverRelatives.apply(weights, forest.left_children, add_ancestors, add_descendants)


def subtree_sums(forest: Forest, values: Tensor) -> Tensor:
    return _SumOverRelatives.apply(values, forest.left_children, add_descendants, add_ancestors)


class _SumOverRelatives(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tables: Tensor, left_children: np.ndarray, add: Any, transposed: Any) -> Tensor:
        context.arguments = left_children, transposed, add
        sums = tables.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        add(left_children, sums.numpy().reshape(len(sums), -1))
        return sums.to(tables.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _SumOverRelatives.apply(gradient, *context.arguments), None, None, None
