"""Grow an oblivious tree from ranked test responses, ``ranks[test, example]``."""

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width, full, lane_numbers, load, store, sum_of, to_float, where
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS, NUM_LEVELS
from pyro_disco.trees.compiled.splits import Slopes

_NUM_RANKS = MAX_THRESHOLDS + 1
_RIDGE = 10.0


@compiled
def gains_of_level(
    ranks: np.ndarray, tests: np.ndarray, leaves: np.ndarray, level: int, slopes: Slopes
) -> np.ndarray:
    """(test, threshold): the gain of a Newton step if every leaf so far is split there.

    The gains lack a term that is the same for all.
    """
    values, width = slopes
    padded = len(width)
    is_slope = to_float(lane_numbers(width)) < padded - 1
    gains = np.empty((len(tests), MAX_THRESHOLDS), np.float32)
    sums = np.empty((2**level, _NUM_RANKS, padded), np.float32)
    gains_by_lane = np.empty((MAX_THRESHOLDS, padded), np.float32)
    for place, test in enumerate(tests):
        sums[:] = 0
        for example in range(len(leaves)):
            position = (leaves[example] * _NUM_RANKS + ranks[test, example]) * padded
            row = load(values, example * padded, width)
            store(sums, position, load(sums, position, width) + row)
        gains_by_lane[:] = 0
        for leaf in range(len(sums)):
            _add_gains(sums, leaf, width, gains_by_lane)
        for rank in range(MAX_THRESHOLDS):
            by_lane = load(gains_by_lane, rank * padded, width)
            gains[place, rank] = sum_of(where(is_slope, by_lane, 0))
    return gains


@inlined
def _add_gains(sums: np.ndarray, leaf: int, width: Width, gains: np.ndarray) -> None:
    padded = len(width)
    first = leaf * _NUM_RANKS * padded
    total = full(0, width)
    right_weight = 0.0
    for rank in range(_NUM_RANKS):
        total = total + load(sums, first + rank * padded, width)
        right_weight += sums[leaf, rank, padded - 1]
    if right_weight == 0:
        return
    left = full(0, width)
    left_weight = 0.0
    for rank in range(MAX_THRESHOLDS):
        left = left + load(sums, first + rank * padded, width)
        right = total - left
        left_weight += sums[leaf, rank, padded - 1]
        right_weight -= sums[leaf, rank, padded - 1]
        gain = left * left / (left_weight + _RIDGE) + right * right / (right_weight + _RIDGE)
        store(gains, rank * padded, load(gains, rank * padded, width) + gain)


@compiled
def spell_leaves(responses: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """(site,), from one tree's responses (level, site)."""
    leaves = np.zeros(responses.shape[1], np.uint32)
    for level in range(NUM_LEVELS):
        threshold = thresholds[level]
        for site in range(len(leaves)):
            leaves[site] = 2 * leaves[site] + (responses[level, site] > threshold)
    return leaves
