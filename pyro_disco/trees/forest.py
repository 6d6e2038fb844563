"""Grow a field's trees, and sum tables along their paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.ranks import ALONE, Team
from pyro_disco.trees.compiled.growing import Limits, classes_to_split
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.paths import add_ancestors, add_descendants
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.growth import POOL_PER_TEST, grow, join_trees
from pyro_disco.trees.planes import Bank, propose_from
from pyro_disco.trees.tiles import subsample

_EXAMPLES_PER_TREE = 100_000
MIN_LEAF_SIZE = 8


def grow_forests(
    data: Dataset,
    pixels: np.ndarray,
    factor_types: Sequence[FactorType],
    banks: Sequence[tuple[Bank, float]],
    num_tests: int,
    rng: np.random.Generator,
    team: Team = ALONE,
) -> list[Forest]:
    """Grow trees by information gain on the joint labels of the factors at ``pixels``.

    There is one forest for each number of pixels that a factor has.
    """
    owners = [number for number, kind in enumerate(factor_types) for _ in range(kind.num_trees)]

    def grow_one(task: tuple[int, np.random.Generator]) -> Forest:
        owner, own_rng = task
        kind = factor_types[owner]
        offsets = np.array(kind.offsets)
        sites, labels = _draw_factors(data, pixels, offsets, own_rng)
        own_banks = [(bank.within(kind.max_offset), share) for bank, share in banks]
        pool = propose_from(own_banks, POOL_PER_TEST * num_tests, offsets.shape, own_rng)
        limits = Limits(kind.max_depth, MIN_LEAF_SIZE, num_tests)
        tree = grow(data.planes, offsets, sites, classes_to_split(labels), pool, limits, own_rng)
        return tree._replace(factor_types=np.array([owner]))

    trees = team.map(grow_one, zip(owners, rng.spawn(len(owners)), strict=True))
    arities = sorted({kind.arity for kind in factor_types})
    return [join_trees([tree for tree in trees if arity_of(tree) == arity]) for arity in arities]


def _draw_factors(
    data: Dataset, pixels: np.ndarray, offsets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sites and joint labels of factors that touch ``pixels``, lie inside their image, and are fully labelled."""
    drawn = subsample(pixels, _EXAMPLES_PER_TREE // len(offsets), rng)
    firsts, shapes, places = np.split(
        np.repeat(data.sites(drawn), len(offsets), 0)[:, None], [1, 1 + offsets.shape[1]], 2
    )
    places = places - np.tile(offsets, (len(drawn), 1))[:, None] + offsets
    strides = np.cumprod(shapes[..., ::-1], 2)[..., ::-1] // shapes
    members = (firsts[..., 0] + (places * strides).sum(2))[((places >= 0) & (places < shapes)).all((1, 2))]
    members = members[np.unique(members[:, 0], return_index=True)[1]]
    members = members[(data.labels[members] >= 0).all(1)]
    return data.sites(members[:, 0]), np.ravel_multi_index(
        tuple(data.labels[members].T), (data.num_labels,) * len(offsets)
    )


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
