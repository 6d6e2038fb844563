"""Check that trees which were read from a file cannot send a compiled loop out of bounds."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.runtime.checks import require
from pyro_disco.trees.compiled.layout import MAX_OFFSET, NUM_LEVELS, Forest, ObliviousTrees
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.model.forests import arity_of
from pyro_disco.trees.model.stages import Ensemble


def check_ensemble(
    name: str, ensemble: Ensemble, factor_shape: tuple[int, int], num_planes: int, num_labels: int
) -> None:
    forest, tables = ensemble
    arity, num_axes = factor_shape
    num_trees = len(forest.roots)
    num_nodes = len(forest.tests)
    layouts = [
        (forest.offsets, (num_trees, arity, num_axes), np.int64),
        (forest.roots, (num_trees,), np.int64),
        (forest.factor_types, (num_trees,), np.int64),
        (forest.tests, (num_nodes, 2 * num_axes + 5), np.int32),
        (forest.thresholds, (num_nodes,), np.float32),
        (forest.left_children, (num_nodes,), np.uint32),
    ]
    require(num_trees > 0, name)
    for array, shape, dtype in layouts:
        require(array.shape == shape and array.dtype == dtype, name)
    table_shape = (num_nodes, *[num_labels] * arity)
    require(tables.shape == table_shape and tables.dtype.kind == "f", f"{name}.tables")
    require(np.isfinite(tables).all() and np.isfinite(forest.thresholds).all(), f"{name}.tables")
    require(_are_trees(forest), f"{name}.left_children")
    require(not forest.offsets[:, 0].any(), f"{name}.offsets")
    require(_stay_in_bounds(forest.tests, arity, num_planes), f"{name}.tests")


def check_oblivious_trees(
    name: str, trees: ObliviousTrees, num_axes: int, num_planes: int, num_labels: int
) -> None:
    """Their tables are not padded yet."""
    count = len(trees.tests)
    layouts = [
        (trees.tests, (count, NUM_LEVELS, 2 * num_axes + 5), np.int32),
        (trees.thresholds, (count, NUM_LEVELS), np.float32),
        (trees.tables, (count, 2**NUM_LEVELS, num_labels), np.float32),
    ]
    require(count > 0, name)
    for array, shape, dtype in layouts:
        require(array.shape == shape and array.dtype == dtype and np.isfinite(array).all(), name)
    require(_stay_in_bounds(np.concatenate(trees.tests), 1, num_planes), f"{name}.tests")


def check_factor_types(forests: Sequence[Forest], kinds: Sequence[FactorType]) -> None:
    require(forests, "factor types")
    for forest in forests:
        most_trees = len(forest.roots) + 1  # a damaged count must not make a huge list
        owners = []
        for number, kind in enumerate(kinds):
            if kind.arity == arity_of(forest):
                owners += [number] * min(kind.num_trees, most_trees)
        require(owners == forest.factor_types.tolist(), "factor types")
        offsets = [kinds[number].offsets for number in owners]
        require(np.array_equal(forest.offsets, offsets), "factor types")


def _are_trees(forest: Forest) -> bool:
    """Every node is a root or the child of one earlier node."""
    parents = np.flatnonzero(forest.left_children)
    left = forest.left_children[parents].astype(np.int64)
    is_ordered = (left > parents).all() and (np.diff(forest.roots) > 0).all()
    named = np.sort(np.concatenate([forest.roots, left, left + 1]))
    return bool(is_ordered) and np.array_equal(named, np.arange(len(forest.tests)))


def _stay_in_bounds(tests: np.ndarray, arity: int, num_planes: int) -> bool:
    probes = np.vstack(np.hsplit(tests[:, :-1], 2))
    ranges = [
        (probes[:, 0], 0, arity - 1),
        (probes[:, 1:-1], -MAX_OFFSET, MAX_OFFSET),
        (probes[:, -1], 0, num_planes - 1),
        (tests[:, -1], -1, 1),
    ]
    return all(low <= values.min() and values.max() <= high for values, low, high in ranges)
