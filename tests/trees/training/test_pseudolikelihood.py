import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco import CategoryTests, FactorGraph, Factors, FactorType
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.trees.model.forests import Tables, arity_of
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.unrolling import compact, unroll
from pyro_disco.trees.training.field_trees import grow_forests
from pyro_disco.trees.training.pseudolikelihood import Terms

FACTOR_TYPES = [
    FactorType([(0, 0)], 2, 3),
    FactorType([(0, 0), (1, -1)], 2, 3),
    FactorType([(0, 0), (0, 2)], 1, 1),
    FactorType([(0, 0), (0, 1), (1, 0)], 1, 2),
]


def unrolled_example(num_labels):
    rng = np.random.default_rng(0)
    images = [rng.integers(3, size=(*shape, 1)) for shape in [(12, 14), (9, 8)]]
    labels = [rng.integers(-1, num_labels, size=image.shape[:2]) for image in images]
    given = [np.where(rng.random(image.shape) < 0.2, image, -1) for image in labels]
    features = CategoryTests(max_offset=2).calibrate(images)
    data = PixelTable.build(features, images, labels, given, num_labels)
    data.boosted[:] = rng.normal(size=data.boosted.shape)
    forests = grow_forests(
        data, np.flatnonzero(data.is_target), FACTOR_TYPES, features.banks(), 10, rng
    )
    return forests, [compact(unroll(forests, data, Tile(image))) for image in range(len(images))]


def naive_path_sums(forest, weights):
    tables = list(weights)
    for node, left in enumerate(forest.left_children):
        if left:
            tables[left], tables[left + 1] = (
                tables[left] + tables[node],
                tables[left + 1] + tables[node],
            )
    return torch.stack(tables)


@pytest.mark.parametrize("num_labels", [2, 3, 9])
def test_pseudolikelihood_and_its_gradient_match_autograd(num_labels):
    forests, graphs = unrolled_example(num_labels)
    weights = [
        (0.3 * torch.randn(len(f.tests), *[num_labels] * arity_of(f))).requires_grad_()
        for f in forests
    ]
    trust = torch.tensor(0.7, requires_grad=True)
    expected = 0
    for graph in graphs:
        groups = zip(
            graph.members, graph.leaves, map(naive_path_sums, forests, weights), strict=True
        )
        factors = [
            Factors(members, energies=tables, index=leaves) for members, leaves, tables in groups
        ]
        field = FactorGraph(energies=trust * torch.from_numpy(graph.boosted), factors=factors)
        expected -= (
            field.clamp(np.where(graph.is_given, graph.labels, -1))
            .pseudolikelihood()
            .log_prob(graph.labels)
        )
    gradients = torch.autograd.grad(expected, [*weights, trust])

    loss = Terms(forests, graphs, 1.0, np.random.default_rng(0)).loss(Tables(weights, trust))
    assert_allclose(loss, expected.item(), rtol=1e-5)
    for table, gradient in zip([*weights, trust], gradients, strict=True):
        assert_allclose(table.grad, gradient, atol=2e-4)
