"""Grow one tree from ranked test responses, ``ranks[example, test]``.

A split sends low ranks to the left.
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width, full, lane_numbers, load, store, sum_of, to_float, where
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS

_NUM_RANKS = MAX_THRESHOLDS + 1
_EXAMPLES_PER_NODE = 2000  # a node chooses its test on at most this many
_RIDGE = 5.0

Split = tuple[float, int, int]  # gain, test, highest rank on the left


class Limits(NamedTuple):
    max_depth: int
    min_leaf_size: int
    tests_per_node: int


class Classes(NamedTuple):
    """Split by information gain."""

    labels: np.ndarray  # (example,) the joint label
    n_log_n: np.ndarray  # n·ln n, up to the examples of a node


class Slopes(NamedTuple):
    """Split by the gain of a Newton step.

    Each row holds a loss's slopes, and in its last place the curvature.
    """

    values: np.ndarray  # (example, lane), with curvatures of mean 1
    width: Width


def classes_to_split(labels: np.ndarray) -> Classes:
    counts = np.arange(_EXAMPLES_PER_NODE + 1)
    return Classes(labels, counts * np.log(np.maximum(counts, 1)))


@compiled
def _split_classes(
    classes: Classes, ranks: np.ndarray, examples: np.ndarray, first_test: int, limits: Limits
) -> Split:
    labels, n_log_n = classes
    places = np.full(labels.max() + 1, -1)
    totals = np.zeros(len(examples), np.uint32)
    num_classes = 0
    size = len(examples)
    for example in examples:  # number only the classes that are present, out of up to L² or L³
        if places[labels[example]] < 0:
            places[labels[example]] = num_classes
            num_classes += 1
        totals[places[labels[example]]] += 1
    best = (1e-6, -1, 0)
    entropy = n_log_n[size]
    if num_classes == 1:
        return best
    for place in range(num_classes):
        entropy -= n_log_n[totals[place]]
    counts = np.zeros((limits.tests_per_node, _NUM_RANKS, num_classes + 1), np.uint16)
    for example in examples:
        column = np.uint32(places[labels[example]])
        for test, rank in enumerate(
            ranks[example, first_test : first_test + limits.tests_per_node]
        ):
            counts[test, rank, column] += 1
            counts[test, rank, num_classes] += 1
    for test in range(limits.tests_per_node):
        left = np.zeros(num_classes, np.uint32)
        num_left = 0
        for rank in range(MAX_THRESHOLDS):
            if counts[test, rank, num_classes]:
                num_left += counts[test, rank, num_classes]
                gain = entropy - n_log_n[num_left] - n_log_n[size - num_left]
                for place in range(num_classes):
                    left[place] += counts[test, rank, place]
                    gain += n_log_n[left[place]] + n_log_n[totals[place] - left[place]]
                if (
                    gain > best[0]
                    and limits.min_leaf_size <= num_left <= size - limits.min_leaf_size
                ):
                    best = gain, first_test + test, rank
    return best


@compiled
def _split_slopes(
    slopes: Slopes, ranks: np.ndarray, examples: np.ndarray, first_test: int, limits: Limits
) -> Split:
    values, width = slopes
    padded = len(width)
    total = full(0, width)
    total_weight = 0.0
    sums = np.zeros((limits.tests_per_node, _NUM_RANKS, padded), np.float32)
    for example in examples:
        row = load(values, example * padded, width)
        total = total + row
        total_weight += values[example, padded - 1]
        for test in range(limits.tests_per_node):
            position = (test * _NUM_RANKS + ranks[example, np.uint32(first_test + test)]) * padded
            store(sums, position, load(sums, position, width) + row)
    is_slope = to_float(lane_numbers(width)) < padded - 1
    unsplit = sum_of(where(is_slope, total * total, 0)) / (total_weight + _RIDGE)
    best = (1e-4, -1, 0)
    for test in range(limits.tests_per_node):
        left = full(0, width)
        weight = 0.0
        for rank in range(MAX_THRESHOLDS):
            if sums[test, rank, padded - 1] == 0:
                continue
            left = left + load(sums, (test * _NUM_RANKS + rank) * padded, width)
            weight += sums[test, rank, padded - 1]
            right = total - left
            other_weight = total_weight - weight
            squares = left * left / (weight + _RIDGE) + right * right / (other_weight + _RIDGE)
            gain = sum_of(where(is_slope, squares, 0)) - unsplit
            if gain > best[0] and min(weight, other_weight) >= limits.min_leaf_size:
                best = gain, first_test + test, rank
    return best


@compiled
def _partition(examples: np.ndarray, ranks: np.ndarray, test: int, rank: int) -> int:
    """Move the examples that go left to the front, keeping their order, and count them."""
    right = np.empty_like(examples)
    num_left = 0
    num_right = 0
    for example in examples:
        examples[num_left] = right[num_right] = example
        goes_left = ranks[example, test] <= rank
        num_left += goes_left
        num_right += not goes_left
    for place in range(num_right):
        examples[num_left + place] = right[place]
    return num_left


class Growth(NamedTuple):
    """A tree that is growing breadth first. Each node owns a span of the examples."""

    examples: np.ndarray
    spans: np.ndarray  # (node, 3): first example, size, depth
    nodes: np.ndarray  # (node, 3): test, rank, left child; all 0 at a leaf


@compiled
def split_nodes(
    ranks: np.ndarray,
    classes: Classes | None,
    slopes: Slopes | None,
    limits: Limits,
    rng: np.random.Generator,
    growth: Growth,
    first_node: int,
    last_node: int,
    num_nodes: int,
) -> int:
    """Try a random run of the tests at each node from ``first_node`` to ``last_node``.

    Returns the nodes' new count.
    """
    examples, spans, nodes = growth
    chosen = np.empty(_EXAMPLES_PER_NODE, np.uint32)
    for node in range(first_node, last_node):
        first, size, depth = spans[node]
        if depth >= limits.max_depth or size < 2 * limits.min_leaf_size:
            continue
        test = -1
        rank = 0
        num_chosen = min(size, _EXAMPLES_PER_NODE)
        phase = rng.random()
        first_test = int(rng.random() * (ranks.shape[1] - limits.tests_per_node + 1))
        for place in range(num_chosen):
            chosen[place] = examples[
                first + min(int((place + phase) * size / num_chosen), size - 1)
            ]
        if classes is not None:
            _, test, rank = _split_classes(classes, ranks, chosen[:num_chosen], first_test, limits)
        if slopes is not None:
            _, test, rank = _split_slopes(slopes, ranks, chosen[:num_chosen], first_test, limits)
        if test >= 0:
            num_left = _partition(examples[first : first + size], ranks, test, rank)
            _set_row(nodes, node, test, rank, num_nodes)
            _set_row(spans, num_nodes, first, num_left, depth + 1)
            _set_row(spans, num_nodes + 1, first + num_left, size - num_left, depth + 1)
            num_nodes += 2
    return num_nodes


@inlined
def _set_row(array: np.ndarray, row: int, first: int, second: int, third: int) -> None:
    array[row, 0] = first
    array[row, 1] = second
    array[row, 2] = third
