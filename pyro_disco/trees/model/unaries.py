"""The terms whose sum is an unrolled graph's unaries. Each takes the sum so far, and adds to it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_disco.trees.compiled.routing import add_leaf_tables
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.unrolling import Unrolled

Term = Callable[[Tensor, Unrolled, Tables], Tensor]  # from and to energies (variable, label)

_OFF_BACKGROUND = 40


def boosted_trees(unary: Tensor, graph: Unrolled, energies: Tables) -> Tensor:
    return unary.addcmul_(torch.from_numpy(graph.boosted).to(unary), energies.trust)


def field_trees(unary: Tensor, graph: Unrolled, energies: Tables) -> Tensor:
    for members, leaves, tables in zip(graph.members, graph.leaves, energies.nodes, strict=True):
        if members.shape[1] == 1:
            unary = _AddLeafTables.apply(unary, tables, members.ravel(), leaves)
    return unary


def held_background(label: int) -> Term:
    """A finite penalty, so that a labelled hole in a depth image still has a likelihood."""

    def term(unary: Tensor, graph: Unrolled, energies: Tables) -> Tensor:
        is_wrong = graph.is_background[:, None] & (np.arange(unary.shape[1]) != label)
        return unary + _OFF_BACKGROUND * torch.from_numpy(is_wrong).to(unary)

    return term


TREE_TERMS: tuple[Term, ...] = (boosted_trees, field_trees)


def sum_of_terms(terms: Sequence[Term], graph: Unrolled, energies: Tables) -> Tensor:
    """(variable, label), differentiable in the energies."""
    unary = energies.trust.new_zeros(graph.boosted.shape)
    for term in terms:
        unary = term(unary, graph, energies)
    return unary


class _AddLeafTables(torch.autograd.Function):
    """``unary.index_add(0, variables, tables[leaves])``, without a row for every factor."""

    @staticmethod
    def forward(
        context: Any, unary: Tensor, tables: Tensor, variables: np.ndarray, leaves: np.ndarray
    ) -> Tensor:
        context.arguments = variables, leaves, tables.shape
        total = unary.detach().to("cpu", copy=True)
        add_leaf_tables(variables, leaves, tables.numpy(force=True), total.numpy())
        return total.to(unary.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        variables, leaves, shape = context.arguments
        rows = gradient[torch.from_numpy(variables).to(gradient.device)]
        index = torch.from_numpy(leaves.view(np.int32)).to(gradient.device)
        return gradient, gradient.new_zeros(shape).index_add(0, index, rows), None, None
