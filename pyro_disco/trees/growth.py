"""Grow one tree on a pool of tests."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.threads import stop_if_cancelled
from pyro_disco.trees.compiled.growing import Classes, Growth, Limits, Slopes, split_nodes
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS, Forest, Planes
from pyro_disco.trees.compiled.routing import rank_responses, respond

NUM_THRESHOLDS = 20
POOL_PER_TEST = 3  # a tree draws this many times the tests that a node tries
_SITES_FOR_THRESHOLDS = 80
_RESPONSES_AT_ONCE = 2**17
_TESTS_PER_CALL = 2**13


def grow(
    planes: Planes,
    offsets: np.ndarray,
    sites: np.ndarray,
    target: Classes | Slopes,
    pool: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
) -> Forest:
    """A forest of one tree."""
    sample = sites[rng.integers(len(sites), size=_SITES_FOR_THRESHOLDS)] if len(sites) else sites
    thresholds = _thresholds(respond(planes, offsets, sample, pool).T)
    ranks, step = np.empty((len(sites), len(pool)), np.uint8), max(_RESPONSES_AT_ONCE // len(pool), 1)
    for first in range(0, len(sites), step):
        stop_if_cancelled()
        responses = respond(planes, offsets, sites[first : first + step], pool)
        rank_responses(responses, thresholds, ranks[first : first + step])
    tests, chosen_ranks, left_children = grow_nodes(ranks, target, limits, rng).T
    node_thresholds = np.where(left_children > 0, thresholds[tests, chosen_ranks], 0)
    zero = np.zeros(1, np.int64)
    return Forest(offsets[None], zero, zero, pool[tests], node_thresholds, left_children.astype(np.uint32))


def grow_nodes(ranks: np.ndarray, target: Classes | Slopes, limits: Limits, rng: np.random.Generator) -> np.ndarray:
    """(node, 3): each node's test, rank and left child. A few are split at a time, so that Ctrl-C is seen."""
    classes, slopes = (target, None) if isinstance(target, Classes) else (None, target)
    growth = Growth(np.arange(len(ranks), dtype=np.uint32), *np.zeros((2, 2 * len(ranks) + 1, 3), np.int64))
    growth.spans[0], num_done, num_nodes = (0, len(ranks), 1), 0, 1
    while num_done < num_nodes:
        stop_if_cancelled()
        last = min(num_done + 1 + _TESTS_PER_CALL // limits.tests_per_node, num_nodes)
        num_done, num_nodes = last, split_nodes(ranks, classes, slopes, limits, rng, growth, num_done, last, num_nodes)
    return growth.nodes[:num_nodes]


def _thresholds(responses: np.ndarray) -> np.ndarray:
    """(test, MAX_THRESHOLDS): evenly spaced among each test's distinct responses, then padded."""
    thresholds = np.full((len(responses), MAX_THRESHOLDS), np.inf, np.float32)
    if responses.size:
        ordered = np.sort(responses, axis=1)
        is_new = np.diff(ordered, axis=1, prepend=-np.inf) > 0
        distinct = np.sort(np.where(is_new, ordered, np.inf), axis=1)
        spacing = np.maximum(is_new.sum(1, keepdims=True) / NUM_THRESHOLDS, 1)
        places = ((np.arange(NUM_THRESHOLDS) + 0.5) * spacing).astype(int)
        thresholds[:, :NUM_THRESHOLDS] = np.take_along_axis(distinct, places, 1)
    return thresholds


def join_trees(trees: Sequence[Forest]) -> Forest:
    joined = Forest(*map(np.concatenate, zip(*trees, strict=True)))
    sizes = np.array([len(tree.tests) for tree in trees])
    firsts = sizes.cumsum() - sizes
    left_children = np.where(joined.left_children > 0, joined.left_children + np.repeat(firsts, sizes), 0)
    roots = joined.roots + np.repeat(firsts, [len(tree.roots) for tree in trees])
    return joined._replace(roots=roots, left_children=left_children.astype(np.uint32))
