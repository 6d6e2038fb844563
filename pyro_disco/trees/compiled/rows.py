"""Send whole rows of pixels down the trees. Neighbours then read neighbouring values.

``rows`` holds places in a strip's ``row_starts``. Results are (row, column), with the columns
rounded up to whole vectors.
"""

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Vector, Width, full, load, store, where, width_of
from pyro_disco.trees.compiled.layout import (
    NUM_LEVELS,
    PIXELS_IN_LANES,
    Forest,
    ObliviousTrees,
    Strip,
)

_LANES = width_of(PIXELS_IN_LANES)
_MOST_NODES_TO_TRY = 255  # up to here, testing every node beats each pixel's own walk


@inlined
def _padded_columns(strip: Strip) -> int:
    return -(-strip.num_columns // PIXELS_IN_LANES) * PIXELS_IN_LANES


@compiled
def _steps_of(strip: Strip, offsets: np.ndarray, tests: np.ndarray) -> np.ndarray:
    """(test, probe, 2): a step in ``row_starts``, and then one in the strip's values."""
    num_axes = len(strip.halos)
    plane_size = strip.values[0].size
    steps = np.zeros((len(tests), 2, 2), np.int64)
    for test in range(len(tests)):
        for probe in range(2):
            start = probe * (num_axes + 2)
            steps[test, probe, 1] = tests[test, start + num_axes + 1] * plane_size
            for axis in range(num_axes):
                offset = offsets[tests[test, start], axis] + tests[test, start + 1 + axis]
                offset = min(max(offset, -strip.halos[axis]), strip.halos[axis])
                if axis < num_axes - 1:
                    steps[test, probe, 0] += offset * strip.row_strides[axis]
                else:
                    steps[test, probe, 1] += offset
    return steps


@inlined
def _start(row_starts: np.ndarray, row: int, steps: np.ndarray, test: int, probe: int) -> int:
    """Where a probe reads for a row's first pixel."""
    return row_starts[np.uint32(row + steps[test, probe, 0])] + steps[test, probe, 1]


@inlined
def _responses(values: np.ndarray, first: int, second: int, sign: int) -> Vector:
    return load(values, first, _LANES) + sign * load(values, second, _LANES)


@compiled
def oblivious_energies(
    strip: Strip, rows: np.ndarray, trees: ObliviousTrees, width: Width
) -> np.ndarray:
    """(row, column, lane)"""
    values = strip.values
    row_starts = strip.row_starts
    tests, thresholds, tables = trees
    num_columns = _padded_columns(strip)
    origin = np.zeros((1, len(strip.halos)), np.int64)
    energies = np.zeros((len(rows), num_columns, len(width)), np.float32)
    leaves = np.empty(len(rows) * num_columns, np.uint8)
    starts = np.empty((NUM_LEVELS, 2), np.int64)
    for tree in range(len(tests)):
        steps = _steps_of(strip, origin, tests[tree])
        signs = tests[tree, :, -1].astype(np.float32)
        for place in range(len(rows)):
            for level in range(NUM_LEVELS):
                for probe in range(2):
                    starts[level, probe] = _start(row_starts, rows[place], steps, level, probe)
            for column in range(0, num_columns, PIXELS_IN_LANES):
                leaf = full(0, _LANES)
                for level in range(NUM_LEVELS):
                    first = starts[level, 0] + column
                    second = starts[level, 1] + column
                    responses = _responses(values, first, second, signs[level])
                    leaf = leaf + where(thresholds[tree, level] < responses, leaf + 1, leaf)
                store(leaves, place * num_columns + column, leaf)
        table = tables[tree]
        for pixel in range(len(leaves)):
            added = load(table, leaves[pixel] * len(width), width)
            store(energies, pixel * len(width), load(energies, pixel * len(width), width) + added)
    return energies


@compiled
def leaves_in_rows(strip: Strip, rows: np.ndarray, forest: Forest, tree: int) -> np.ndarray:
    """(row, column): the leaf of the factor whose first member lies there."""
    root = forest.roots[tree]
    end = forest.roots[tree + 1] if tree + 1 < len(forest.roots) else len(forest.tests)
    steps = _steps_of(strip, forest.offsets[tree], forest.tests[root:end])
    signs = forest.tests[root:end, -1].copy()
    thresholds = forest.thresholds[root:end]
    left_children = np.maximum(forest.left_children[root:end] - root, 0).astype(np.uint32)
    leaves = np.zeros((len(rows), _padded_columns(strip)), np.uint32)
    if end - root <= _MOST_NODES_TO_TRY:
        _try_every_node(strip, rows, steps, signs, thresholds, left_children, leaves)
    else:
        _walk(strip, rows, steps, signs, thresholds, left_children, leaves)
    leaves += np.uint32(root)
    return leaves


@compiled
def _try_every_node(
    strip: Strip,
    rows: np.ndarray,
    steps: np.ndarray,
    signs: np.ndarray,
    thresholds: np.ndarray,
    left_children: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Each node tests a whole row, and moves the pixels that are at it."""
    values = strip.values
    row_starts = strip.row_starts
    nodes = np.empty(leaves.shape[1], np.float32)
    for place in range(len(rows)):
        nodes[:] = 0
        for node in range(len(left_children)):
            left = np.float32(left_children[node])
            if left == 0:
                continue
            first = _start(row_starts, rows[place], steps, node, 0)
            second = _start(row_starts, rows[place], steps, node, 1)
            for column in range(0, len(nodes), PIXELS_IN_LANES):
                responses = _responses(values, first + column, second + column, signs[node])
                children = where(thresholds[node] < responses, left + 1, left)
                current = load(nodes, column, _LANES)
                store(nodes, column, where(current == node, children, current))
        for column in range(len(nodes)):
            leaves[place, column] = np.int32(nodes[column])


@compiled
def _walk(
    strip: Strip,
    rows: np.ndarray,
    steps: np.ndarray,
    signs: np.ndarray,
    thresholds: np.ndarray,
    left_children: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """A row's pixels descend together, a level at a time, so that their reads overlap."""
    values = strip.values.reshape(-1)
    row_starts = strip.row_starts
    moving = np.empty(strip.num_columns, np.uint32)
    for place in range(len(rows)):
        row = rows[place]
        nodes = leaves[place]
        num_moving = len(moving)
        for column in range(num_moving):
            moving[column] = column
        while num_moving:
            num_still_moving = 0
            for turn in range(num_moving):
                column = moving[turn]
                node = nodes[column]
                first = values[np.uint64(_start(row_starts, row, steps, node, 0) + column)]
                second = values[np.uint64(_start(row_starts, row, steps, node, 1) + column)]
                goes_right = np.float32(first + signs[node] * second) > thresholds[node]
                child = np.uint32(left_children[node] + goes_right)
                nodes[column] = child
                moving[np.uint32(num_still_moving)] = column
                num_still_moving += left_children[child] != 0
            num_moving = num_still_moving
