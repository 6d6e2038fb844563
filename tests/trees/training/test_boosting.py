"""Boosting against a naive version, which is given only the trees' shapes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from pyro_disco import IntensityTests
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.trees.compiled.routing import find_leaves
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.training import boosting
from pyro_disco.trees.training.boosting import Pixels, boost
from pyro_disco.trees.training.cross_fitting import fit_stage
from tests.trees.toys import blocks

NUM_LABELS = 3


def pixel_table(images, labels):
    features = IntensityTests(max_offset=2, num_tests=16).calibrate(images)
    return PixelTable.build(
        features, images, labels, np.full_like(labels, -1), NUM_LABELS
    ), features


def naive_steps(forest, root, leaves, energies, truths):
    """Each node's penalised Newton step, which starts from its parent's."""
    chances = softmax(-energies, 1)
    slopes = np.eye(NUM_LABELS)[truths] - chances
    curvatures = chances * (1 - chances)
    steps = {}

    def is_below(node):
        left = forest.left_children[node]
        return is_below(left) | is_below(left + 1) if left else leaves == node

    def visit(node, start):
        slope = slopes[is_below(node)].sum(0)
        curvature = curvatures[is_below(node)].sum(0)
        steps[node] = start - (slope + curvature * start) / (curvature + 40)
        if left := forest.left_children[node]:
            visit(left, steps[node])
            visit(left + 1, steps[node])

    visit(root, np.zeros(NUM_LABELS))
    return {node: step.clip(-3, 3) * 0.25 * (1 - 1 / NUM_LABELS) for node, step in steps.items()}


@pytest.fixture(scope="module")
def boosted():
    table, features = pixel_table(*blocks(6, NUM_LABELS, noise=150))
    parts = np.split(np.arange(len(table.labels)), 2)
    train, held_out = (Pixels(table.sites(part), table.labels[part], NUM_LABELS) for part in parts)
    ensemble = boost(table.planes, train, held_out, features.banks(), 16, np.random.default_rng(0))
    return table, train, held_out, ensemble


def test_each_tree_takes_a_newton_step_from_the_trees_before_it(boosted):
    table, train, _, (forest, tables) = boosted
    energies = np.zeros((len(train.labels), NUM_LABELS))
    assert len(forest.roots) > 3
    for tree, root in enumerate(forest.roots):
        leaves = find_leaves(forest, tree, table.planes, train.sites)
        steps = naive_steps(forest, root, leaves, energies, train.labels)
        assert_allclose(tables[list(steps)], list(steps.values()), atol=1e-4)
        energies += [steps[leaf] for leaf in leaves]


@pytest.mark.full_training
def test_boosting_keeps_the_trees_up_to_the_lowest_held_out_loss(boosted):
    table, _, held_out, (forest, tables) = boosted
    energies = np.zeros((len(held_out.labels), NUM_LABELS))
    losses = []
    for tree in range(len(forest.roots)):
        energies += tables[find_leaves(forest, tree, table.planes, held_out.sites)]
        losses.append(-log_softmax(-energies, 1)[np.arange(len(energies)), held_out.labels].mean())
    assert len(losses) < boosting.MAX_ROUNDS
    assert losses[-1] == min(losses) < held_out.loss  # which includes the trees that were dropped


def test_cross_fitting_shows_no_skill_on_labels_that_are_noise():
    images, _ = blocks(8)
    labels = np.random.default_rng(1).integers(NUM_LABELS, size=images.shape[:3])
    features = IntensityTests(max_offset=2, num_tests=16).calibrate(images)
    table = PixelTable.build(features, images, labels, np.full_like(labels, -1), NUM_LABELS, 9)
    fit_stage(
        table,
        [Tile(n, group=n) for n in range(8)],
        features,
        features.banks(),
        np.random.default_rng(0),
    )
    assert table.boosted.any(1).all()
    assert (table.boosted.argmin(1) == table.labels).mean() == pytest.approx(1 / 3, abs=0.035)
