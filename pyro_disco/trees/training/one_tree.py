"""Grow one tree on a pool of tests."""

from collections.abc import Sequence

import numpy as np

from pyro_disco.runtime.threads import stop_if_cancelled
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS, Forest, Planes
from pyro_disco.trees.compiled.routing import rank_responses, respond
from pyro_disco.trees.compiled.splits import Classes, Growth, Limits, Slopes, split_nodes
from pyro_disco.trees.features.planes import Bank, propose_from

_NUM_THRESHOLDS = 20
_POOL_PER_TEST = 3  # a tree draws this many times the tests that a node tries
_SITES_FOR_THRESHOLDS = 80
_RESPONSES_AT_ONCE = 2**18
_TESTS_PER_CALL = 2**13


def draw_pool(
    banks: Sequence[tuple[Bank, float]],
    offsets: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
) -> np.ndarray:
    """The tests that one tree's nodes choose from."""
    return propose_from(banks, _POOL_PER_TEST * limits.tests_per_node, offsets.shape, rng)


def grow_tree(
    planes: Planes,
    offsets: np.ndarray,
    sites: np.ndarray,
    target: Classes | Slopes,
    pool: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
) -> Forest:
    """A forest of one tree, for the factors with these offsets at these sites."""
    thresholds, ranks = rank_tests(planes, offsets, sites, pool, rng)
    by_site = np.ascontiguousarray(ranks.T)
    tests, chosen_ranks, left_children = grow_nodes(by_site, target, limits, rng).T
    return Forest(
        offsets=offsets[None],
        roots=np.zeros(1, np.int64),
        factor_types=np.zeros(1, np.int64),
        tests=pool[tests],
        thresholds=np.where(left_children > 0, thresholds[tests, chosen_ranks], 0),
        left_children=left_children.astype(np.uint32),
    )


def rank_tests(
    planes: Planes,
    offsets: np.ndarray,
    sites: np.ndarray,
    pool: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds (test, rank), and how many of them each response is above (test, site)."""
    sample = sites[rng.integers(len(sites), size=_SITES_FOR_THRESHOLDS)] if len(sites) else sites
    thresholds = _thresholds(respond(planes, offsets, sample, pool))
    ranks = np.empty((len(pool), len(sites)), np.uint8)
    step = max(_RESPONSES_AT_ONCE // len(pool), 1)
    for first in range(0, len(sites), step):
        stop_if_cancelled()
        part = slice(first, first + step)
        ranks[:, part] = rank_responses(respond(planes, offsets, sites[part], pool), thresholds)
    return thresholds, ranks


def grow_nodes(
    ranks: np.ndarray, target: Classes | Slopes, limits: Limits, rng: np.random.Generator
) -> np.ndarray:
    """(node, 3): each node's test, rank and left child."""
    classes = target if isinstance(target, Classes) else None
    slopes = target if isinstance(target, Slopes) else None
    most_nodes = 2 * len(ranks) + 1
    growth = Growth(
        examples=np.arange(len(ranks), dtype=np.uint32),
        spans=np.zeros((most_nodes, 3), np.int64),
        nodes=np.zeros((most_nodes, 3), np.int64),
    )
    growth.spans[0] = 0, len(ranks), 1
    num_nodes = 1
    first = 0
    while first < num_nodes:  # a few nodes at a time, so that Ctrl-C is seen
        stop_if_cancelled()
        last = min(first + 1 + _TESTS_PER_CALL // limits.tests_per_node, num_nodes)
        num_nodes = split_nodes(ranks, classes, slopes, limits, rng, growth, first, last, num_nodes)
        first = last
    return growth.nodes[:num_nodes]


def subsample(pixels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """At most ``count`` of the pixels, still in order."""
    return pixels if len(pixels) <= count else np.sort(rng.choice(pixels, count, replace=False))


def _thresholds(responses: np.ndarray) -> np.ndarray:
    """(test, MAX_THRESHOLDS): evenly spaced among each test's distinct responses, then padded."""
    thresholds = np.full((len(responses), MAX_THRESHOLDS), np.inf, np.float32)
    if responses.size:
        ordered = np.sort(responses, axis=1)
        is_new = np.diff(ordered, axis=1, prepend=-np.inf) > 0
        distinct = np.sort(np.where(is_new, ordered, np.inf), axis=1)
        spacing = np.maximum(is_new.sum(1, keepdims=True) / _NUM_THRESHOLDS, 1)
        places = ((np.arange(_NUM_THRESHOLDS) + 0.5) * spacing).astype(int)
        thresholds[:, :_NUM_THRESHOLDS] = np.take_along_axis(distinct, places, 1)
    return thresholds
