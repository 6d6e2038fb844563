"""Forests as flat arrays, and their nodes' tables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.paths import add_ancestors, add_descendants

_Adder = Callable[[np.ndarray, np.ndarray], None]


class Tables(NamedTuple):
    """A field's weights, or anything of their shapes."""

    nodes: list[Tensor]  # for each forest, (node, L, …, L)
    trust: Tensor  # multiplies the boosted energies

    def tensors(self) -> list[Tensor]:
        return [*self.nodes, self.trust]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tables":
        return Tables([function(tables) for tables in self.nodes], function(self.trust))

    def weakened(self, share: float) -> "Tables":
        """On the way from the boosted energies alone, at 0, to these tables, at 1."""
        if share == 1:
            return self
        return Tables([share * tables for tables in self.nodes], 1 + share * (self.trust - 1))

    def are_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors())


def arity_of(forest: Forest) -> int:
    return forest.offsets.shape[1]


def factor_type_of_nodes(forest: Forest) -> np.ndarray:
    tree_sizes = np.diff(forest.roots, append=len(forest.tests))
    return np.repeat(forest.factor_types, tree_sizes)


def join_forests(forests: Sequence[Forest]) -> Forest:
    joined = Forest(*map(np.concatenate, zip(*forests, strict=True)))
    sizes = np.array([len(forest.tests) for forest in forests])
    first_nodes = sizes.cumsum() - sizes
    roots = joined.roots + np.repeat(first_nodes, [len(forest.roots) for forest in forests])
    moved_children = joined.left_children + np.repeat(first_nodes, sizes)
    left_children = np.where(joined.left_children > 0, moved_children, 0)
    return joined._replace(roots=roots, left_children=left_children.astype(np.uint32))


def energies_of(forests: Sequence[Forest], weights: Tables) -> Tables:
    """Each node's energies: the sum of the weights from its root down to it. Differentiable."""
    nodes = [
        _SumOverRelatives.apply(tables, forest.left_children, add_ancestors, add_descendants)
        for forest, tables in zip(forests, weights.nodes, strict=True)
    ]
    return Tables(nodes, weights.trust)


def subtree_sums(forest: Forest, values: Tensor) -> Tensor:
    return _SumOverRelatives.apply(values, forest.left_children, add_descendants, add_ancestors)


class _SumOverRelatives(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tables: Tensor, left_children: np.ndarray, add: _Adder, transposed: _Adder
    ) -> Tensor:
        context.arguments = left_children, transposed, add
        sums = tables.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        add(left_children, sums.numpy().reshape(len(sums), -1))
        return sums.to(tables.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _SumOverRelatives.apply(gradient, *context.arguments), None, None, None
