"""Grow one tree by information gain."""

from typing import NamedTuple

import numpy as np

from pyro_disco.fields.compiled import compiled, inlined
from pyro_disco.fields.compiled.simd import count_true, load, width_of
from pyro_disco.trees.compiled.layout import Planes
from pyro_disco.trees.compiled.routing import respond

NUM_THRESHOLDS = 20
_THRESHOLD_LANES = width_of(24)


class Examples(NamedTuple):
    planes: Planes
    offsets: np.ndarray  # (member, 2)
    sites: np.ndarray  # (example, SITE_SIZE)
    classes: np.ndarray  # (example,) the joint label, numbered from 0


class Limits(NamedTuple):
    max_depth: int
    min_leaf_size: int
    tests_per_node: int
    examples_per_node: int  # a node chooses its test on at most this many


@inlined
def _respond(examples: Examples, example: int, tests: np.ndarray, test: int) -> int:
    sites = examples.sites
    site = (sites[example, 0], sites[example, 1], sites[example, 2], sites[example, 3], sites[example, 4])
    return respond(examples.planes, examples.offsets, site, tests, test)


@compiled
def _best_threshold(
    responses: np.ndarray,
    classes: np.ndarray,
    totals: np.ndarray,
    min_size: int,
    n_log_n: np.ndarray,
    scratch: tuple,
) -> tuple[float, float]:
    """The least entropy (times the count) after a split, over thresholds that are themselves responses."""
    thresholds, histogram = scratch
    size, num_classes = len(responses), len(totals)
    count = min(NUM_THRESHOLDS, 1 + size // 4)
    thresholds[:] = np.inf
    for place in range(count):
        thresholds[place] = responses[place * size // count]
    lanes = load(thresholds, 0, _THRESHOLD_LANES)
    histogram[: count + 1, :num_classes] = 0
    for example in range(size):
        histogram[count_true(lanes < responses[example]), classes[example]] += 1
    best_entropy, best_rank, num_left = np.inf, -1, 0
    for rank in range(count):
        previous, entropy = num_left, 0.0
        num_left = 0
        for label in range(num_classes):
            left = histogram[rank, label]
            histogram[rank + 1, label] += left
            entropy -= n_log_n[np.uint32(left)] + n_log_n[np.uint32(totals[label] - left)]
            num_left += left
        entropy += n_log_n[num_left] + n_log_n[size - num_left]
        if num_left > previous and min_size <= num_left <= size - min_size and entropy < best_entropy:
            best_entropy, best_rank = entropy, rank
    for place in range(count):
        if count_true(lanes < thresholds[place]) == best_rank:
            return best_entropy, thresholds[place]
    return np.inf, 0.0


@compiled
def _best_split(
    examples: Examples, chosen: np.ndarray, candidates: np.ndarray, min_size: int, n_log_n: np.ndarray
) -> tuple[int, float]:
    """The best candidate and its threshold, or −1 if none gains anything."""
    present = np.unique(examples.classes[chosen])
    if len(present) == 1:
        return -1, 0.0
    classes = np.searchsorted(present, examples.classes[chosen]).astype(np.uint32)
    totals = np.bincount(classes)
    responses = np.empty((len(candidates), len(chosen) | 16), np.float32)  # no power of two, for the cache
    for place, example in enumerate(chosen):
        for test in range(len(candidates)):
            responses[test, place] = _respond(examples, example, candidates, test)
    scratch = (
        np.empty(len(_THRESHOLD_LANES), np.float32),
        np.empty((NUM_THRESHOLDS + 1, len(totals)), np.int32),
    )
    best_test, best_threshold = -1, 0.0
    best_entropy = n_log_n[len(chosen)] - n_log_n[totals].sum() - 1e-6
    for test in range(len(candidates)):
        entropy, threshold = _best_threshold(
            responses[test, : len(chosen)], classes, totals, min_size, n_log_n, scratch
        )
        if entropy < best_entropy:
            best_test, best_threshold, best_entropy = test, threshold, entropy
    return best_test, best_threshold


@compiled
def grow_tree(
    examples: Examples, pool: np.ndarray, limits: Limits, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split breadth first, each node trying a run of the shuffled ``pool`` of tests.

    Returns the nodes' tests, thresholds and left children.
    """
    max_nodes = 2 * len(examples.classes) // limits.min_leaf_size + 1
    tests, thresholds = np.zeros((max_nodes, pool.shape[1]), np.int32), np.zeros(max_nodes, np.float32)
    left_children = np.zeros(max_nodes, np.uint32)
    counts = np.arange(limits.examples_per_node + 1)
    n_log_n = counts * np.log(np.maximum(counts, 1))
    nodes, node = [(np.arange(len(examples.classes)), 1)], -1
    while node + 1 < len(nodes):
        node += 1
        members, depth = nodes[node]
        nodes[node] = (np.arange(0), depth)  # frees its examples
        if depth >= limits.max_depth or len(members) < 2 * limits.min_leaf_size:
            continue
        size = min(len(members), limits.examples_per_node)
        chosen = members[((np.arange(size) + rng.random()) * (len(members) / size)).astype(np.int64)]
        first = int(rng.random() * (max(len(pool) - limits.tests_per_node, 0) + 1))
        candidates = pool[first : first + limits.tests_per_node]
        best, threshold = _best_split(examples, chosen, candidates, limits.min_leaf_size, n_log_n)
        if best < 0:
            continue
        goes_right = np.empty(len(members), np.bool_)
        for place, example in enumerate(members):
            goes_right[place] = _respond(examples, example, candidates, best) > threshold
        for column in range(pool.shape[1]):
            tests[node, column] = candidates[best, column]
        thresholds[node], left_children[node] = threshold, len(nodes)
        nodes.append((members[~goes_right], depth + 1))
        nodes.append((members[goes_right], depth + 1))
    return tests[: len(nodes)].copy(), thresholds[: len(nodes)].copy(), left_children[: len(nodes)].copy()
