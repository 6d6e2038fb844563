"""Contrastive refinement against autograd, and against maximum likelihood by enumeration."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.model.forests import Tables, arity_of
from pyro_disco.trees.model.unrolling import Unrolled
from pyro_disco.trees.training.refinement import contrast, refine
from tests.trees.training.test_pseudolikelihood import unrolled_example


def naive_energy(graph, energies, labels):
    """Of the factors whose true labels are all known."""
    total = 0
    for variable in np.flatnonzero(graph.is_target):
        total += energies.trust * graph.boosted[variable, labels[variable]]
    for members, leaves, tables in zip(graph.members, graph.leaves, energies.nodes, strict=True):
        known = (graph.labels[members] >= 0).all(1)
        total += tables[leaves[known].astype(int), *labels[members[known]].T.astype(int)].sum()
    return total


def test_the_contrast_is_the_gradient_of_the_truths_energy_minus_the_draws():
    forests, (graph, _) = unrolled_example(3)
    nodes = [torch.randn(len(forest.tests), *[3] * arity_of(forest)) for forest in forests]
    energies = Tables(nodes, torch.tensor(0.7)).map(torch.Tensor.requires_grad_)
    draws = np.random.default_rng(0).integers(3, size=(1, len(graph.labels)), dtype=np.uint8)
    gap = naive_energy(graph, energies, graph.labels) - naive_energy(graph, energies, draws[0])
    expected = torch.autograd.grad(gap, energies.tensors())
    for found, gradient in zip(contrast(graph, energies, draws), expected, strict=True):
        assert_allclose(found, gradient, atol=1e-4)


@pytest.mark.full_training
def test_refinement_reaches_the_penalised_likelihoods_maximum_where_chains_mix():
    """On separate pairs that share one table, whose likelihood is a softmax over nine entries."""
    rng = np.random.default_rng(0)
    states = np.array(list(itertools.product(range(3), repeat=2)), np.int16)
    chosen = rng.choice(9, (8, 150), p=np.array([5, 4, 4, 4, 6, 4, 5, 4, 5]) / 41)
    members = np.arange(300, dtype=np.int32).reshape(150, 2)
    unaries = np.zeros(300, bool), np.zeros((300, 3), np.float32)
    leaves = np.zeros(150, np.uint32)
    graphs = [
        Unrolled(states[numbers].ravel(), *unaries, [members], [leaves]) for numbers in chosen
    ]
    root = Forest(np.zeros((1, 2, 2), int), *np.zeros((4, 1), int), np.zeros(1, np.uint32))
    precision = 100.0

    table = torch.zeros(9, requires_grad=True)
    for _ in range(200):
        loss = -(-table).log_softmax(0)[chosen].sum() + precision * (table**2).sum() / 2
        table.data -= torch.autograd.grad(loss, table)[0] / 300

    start = Tables([torch.zeros(1, 3, 3)], torch.tensor(0.0))
    precisions = Tables([torch.tensor(precision)], torch.tensor(1.0))
    *_, (num_steps, weights) = refine([root], graphs, start, precisions, rng)
    assert num_steps == 200
    assert table.abs().max() > 0.1
    assert weights.nodes[0].flatten().tolist() == pytest.approx(table.tolist(), abs=0.04)
