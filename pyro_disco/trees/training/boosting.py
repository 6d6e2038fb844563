"""Boost unary trees: each is grown on the errors of those before it."""

from collections.abc import Iterator, Sequence

import numpy as np

from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.runtime.simd import aligned, padded_size, width_of
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.compiled.objectives import softmax_slopes, sum_by_leaf
from pyro_disco.trees.compiled.paths import add_descendants, newton_steps
from pyro_disco.trees.compiled.routing import add_leaf_tables, find_leaves
from pyro_disco.trees.compiled.splits import Limits, Slopes
from pyro_disco.trees.features.planes import Bank
from pyro_disco.trees.model.stages import Ensemble, Stage, join_stages
from pyro_disco.trees.training.one_tree import draw_pool, grow_tree

MAX_ROUNDS = 50
_PATIENCE = 4
_EXAMPLES_PER_TREE = 40_000
_MAX_DEPTH = 14
_MIN_LEAF_SIZE = 24
_RATE = 0.25
_PRECISION = 40.0
_LARGEST_STEP = 3.0


class Pixels:
    """Labelled pixels, their energies so far, and the derivatives of their log loss."""

    def __init__(self, sites: np.ndarray, labels: np.ndarray, num_labels: int) -> None:
        self.sites = sites
        self.labels = labels
        self.num_labels = num_labels
        padded = padded_size(num_labels + 1)  # the spare lane takes the curvature
        self.width = width_of(padded)
        self.energies = aligned((len(sites), padded), FORBIDDEN)
        self.energies[:, :num_labels] = 0
        self.slopes = aligned((len(sites), padded), 0)
        self.curvatures = np.empty(len(sites), np.float32)
        self.squared_slopes = np.empty(len(sites), np.float32)
        self._rows = np.arange(len(sites), dtype=np.int32)
        self._differentiate()

    def add(self, leaves: np.ndarray, tables: np.ndarray) -> None:
        add_leaf_tables(self._rows, leaves, tables, self.energies)
        self._differentiate()

    def _differentiate(self) -> None:
        outputs = self.slopes, self.curvatures, self.squared_slopes
        self.loss = softmax_slopes(self.energies, self.labels, self.width, *outputs)


def boost(
    planes: Planes,
    train: Pixels,
    held_out: Pixels,
    banks: Sequence[tuple[Bank, float]],
    num_tests: int,
    rng: np.random.Generator,
) -> Stage:
    """Add trees until the held-out loss stops falling, and keep those up to its lowest."""
    limits = Limits(_MAX_DEPTH, _MIN_LEAF_SIZE, num_tests)
    offsets = np.zeros((1, len(planes.axes)), np.int64)

    def trees() -> Iterator[Stage]:
        while True:
            pool = draw_pool(banks, offsets, limits, rng)
            sites, slopes = informative_sample(train, _EXAMPLES_PER_TREE, rng)
            tree = grow_tree(planes, offsets, sites, slopes, pool, limits, rng)
            leaves = find_leaves(tree, 0, planes, train.sites)
            tables = newton_tables(tree.left_children, leaves, train)
            train.add(leaves, tables)
            held_out.add(find_leaves(tree, 0, planes, held_out.sites), tables)
            yield Ensemble(tree, tables)

    return keep_best(trees(), held_out, MAX_ROUNDS, _PATIENCE)


def keep_best(trees: Iterator[Stage], held_out: Pixels, max_rounds: int, patience: int) -> Stage:
    """Each tree must have been added to ``held_out`` when it is yielded."""
    grown: list[Stage] = []
    losses = []
    num_kept = 1
    while len(grown) < min(max_rounds, num_kept + patience):
        grown.append(next(trees))
        losses.append(held_out.loss)
        num_kept = int(np.argmin(losses)) + 1
    return join_stages(grown[:num_kept])


def informative_sample(
    pixels: Pixels, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, Slopes]:
    """Draw pixels in proportion to their error and doubt, weighed so that sums stay unbiased."""
    interest = np.sqrt(pixels.squared_slopes + 0.5 * pixels.curvatures**2) + 1e-4
    chances = np.minimum(interest * (count / interest.sum()), 1)
    chosen = np.flatnonzero(rng.random(len(chances), np.float32) < chances)
    values = pixels.slopes[chosen]
    values[:, -1] = pixels.curvatures[chosen] + 1e-3
    values /= chances[chosen, None]
    return pixels.sites[chosen], Slopes(values / values[:, -1].mean(), pixels.width)


def newton_tables(left_children: np.ndarray, leaves: np.ndarray, pixels: Pixels) -> np.ndarray:
    slopes = np.zeros((len(left_children), len(pixels.width)), np.float32)
    curvatures = np.zeros_like(slopes)
    sum_by_leaf(leaves, pixels.slopes, pixels.width, slopes, curvatures)
    add_descendants(left_children, slopes)
    add_descendants(left_children, curvatures)
    steps = newton_steps(left_children, slopes, curvatures, _PRECISION)
    steps = steps[:, : pixels.num_labels].clip(-_LARGEST_STEP, _LARGEST_STEP)
    # Moving every label by its own Newton step overshoots by L / (L − 1) (Friedman 2001).
    return steps * (_RATE * (1 - 1 / pixels.num_labels))
