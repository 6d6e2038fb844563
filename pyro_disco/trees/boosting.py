"""Boost unary trees: each is grown on the errors of those before it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled.simd import width_of
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.fields.packing import aligned, padded_size
from pyro_disco.trees.compiled.growing import Limits, Slopes
from pyro_disco.trees.compiled.layout import Forest, Planes
from pyro_disco.trees.compiled.objectives import add_leaf_tables, softmax_slopes, sum_by_leaf
from pyro_disco.trees.compiled.paths import add_descendants, newton_steps
from pyro_disco.trees.compiled.routing import find_leaves
from pyro_disco.trees.growth import POOL_PER_TEST, grow, join_trees
from pyro_disco.trees.planes import Bank, propose_from

MAX_ROUNDS = 50
_PATIENCE = 4
_EXAMPLES_PER_TREE = 40_000
_MAX_DEPTH = 14
_MIN_LEAF_SIZE = 24
_RATE = 0.25
_PRECISION = 40.0
_LARGEST_STEP = 3.0


class Ensemble(NamedTuple):
    forest: Forest
    tables: np.ndarray  # (node, label) the energies of the pixels that end there

    def add_energies(self, planes: Planes, sites: np.ndarray, energies: np.ndarray) -> None:
        for tree in range(len(self.forest.roots)):
            add_leaf_tables(find_leaves(self.forest, tree, planes, sites), self.tables, energies)


def join_ensembles(ensembles: Sequence[Ensemble], weight: float = 1.0) -> Ensemble:
    forests, tables = zip(*ensembles, strict=True)
    return Ensemble(join_trees(forests), np.concatenate(tables) * np.float32(weight))


class Pixels:
    """Labelled pixels, their energies so far, and the derivatives of their log loss."""

    def __init__(self, sites: np.ndarray, labels: np.ndarray, num_labels: int) -> None:
        self.sites, self.labels, self.num_labels = sites, labels, num_labels
        padded = padded_size(num_labels + 1)  # the spare lane takes the curvature
        self.width = width_of(padded)
        self.energies, self.slopes = (aligned((len(sites), padded), FORBIDDEN), aligned((len(sites), padded), 0))
        self.energies[:, :num_labels] = 0
        self.curvatures, self.squared_slopes = np.empty((2, len(sites)), np.float32)
        self._differentiate()

    def add(self, leaves: np.ndarray, tables: np.ndarray) -> None:
        add_leaf_tables(leaves, tables, self.energies)
        self._differentiate()

    def _differentiate(self) -> None:
        self.loss = softmax_slopes(
            self.energies, self.labels, self.width, self.slopes, self.curvatures, self.squared_slopes
        )


def boost(
    planes: Planes,
    train: Pixels,
    held_out: Pixels,
    banks: Sequence[tuple[Bank, float]],
    num_tests: int,
    rng: np.random.Generator,
) -> Ensemble:
    """Add trees until the held-out loss stops falling."""
    limits, unary = Limits(_MAX_DEPTH, _MIN_LEAF_SIZE, num_tests), np.zeros((1, len(planes.axes)), np.int64)
    trees: list[Ensemble] = []
    losses: list[float] = []
    while len(trees) < MAX_ROUNDS and len(trees) - np.argmin(losses or 0) <= _PATIENCE:
        pool = propose_from(banks, POOL_PER_TEST * num_tests, unary.shape, rng)
        tree = grow(planes, unary, *_informative_sample(train, rng), pool, limits, rng)
        leaves = find_leaves(tree, 0, planes, train.sites)
        tables = _newton_tables(tree, leaves, train)
        train.add(leaves, tables)
        held_out.add(find_leaves(tree, 0, planes, held_out.sites), tables)
        trees.append(Ensemble(tree, tables))
        losses.append(held_out.loss)
    return join_ensembles(trees[: np.argmin(losses) + 1])


def _informative_sample(pixels: Pixels, rng: np.random.Generator) -> tuple[np.ndarray, Slopes]:
    """Draw pixels in proportion to their error and doubt, and weigh them so that sums stay unbiased."""
    interest = np.sqrt(pixels.squared_slopes + 0.5 * pixels.curvatures**2) + 1e-4
    chances = np.minimum(interest * (_EXAMPLES_PER_TREE / interest.sum()), 1)
    chosen = np.flatnonzero(rng.random(len(chances), np.float32) < chances)
    values = pixels.slopes[chosen]
    values[:, -1] = pixels.curvatures[chosen] + 1e-3
    values /= chances[chosen, None]
    return pixels.sites[chosen], Slopes(values / values[:, -1].mean(), pixels.width)


def _newton_tables(tree: Forest, leaves: np.ndarray, pixels: Pixels) -> np.ndarray:
    slopes, curvatures = np.zeros((2, len(tree.tests), pixels.slopes.shape[1]), np.float32)
    sum_by_leaf(leaves, pixels.slopes, pixels.width, slopes, curvatures)
    for sums in (slopes, curvatures):
        add_descendants(tree.left_children, sums)
    steps = newton_steps(tree.left_children, slopes, curvatures, _PRECISION)[:, : pixels.num_labels]
    # Moving every label by its own Newton step overshoots by L / (L − 1) (Friedman 2001).
    return steps.clip(-_LARGEST_STEP, _LARGEST_STEP) * (_RATE * (1 - 1 / pixels.num_labels))
