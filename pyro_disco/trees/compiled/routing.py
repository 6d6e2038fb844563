"""Evaluate feature tests, and send factors down the trees."""

import numpy as np

from pyro_disco.fields.compiled import compiled, inlined
from pyro_disco.trees.compiled.layout import (
    COLUMN,
    MEMBER,
    PLANE,
    REFERENCE_DEPTH,
    ROW,
    SECOND_PROBE,
    SIGN,
    Forest,
    Planes,
)

Site = tuple[int, int, int, int, int]


@inlined
def _probe(planes: Planes, offsets: np.ndarray, site: Site, tests: np.ndarray, test: int, probe: int) -> int:
    first_pixel, height, width, row, column = site
    member = np.uint32(tests[test, probe + MEMBER])
    row, column = row + offsets[member, 0], column + offsets[member, 1]
    down, across = np.int64(tests[test, probe + ROW]), np.int64(tests[test, probe + COLUMN])
    if planes.depth_normalised:
        scale = REFERENCE_DEPTH / max(planes.values[first_pixel + row * width + column, 0], 1)
        down, across = round(down * scale), round(across * scale)
    row, column = min(max(row + down, 0), height - 1), min(max(column + across, 0), width - 1)
    return planes.values[np.uint64(first_pixel + row * width + column), np.uint32(tests[test, probe + PLANE])]


@inlined
def respond(planes: Planes, offsets: np.ndarray, site: Site, tests: np.ndarray, test: int) -> int:
    first = _probe(planes, offsets, site, tests, test, 0)
    return first + tests[test, SIGN] * _probe(planes, offsets, site, tests, test, SECOND_PROBE)


@compiled
def list_factors(offsets: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each tree's factors that lie inside ``is_free`` (H, W) and have a free member.

    Returns their pixel numbers (factor, member), and where each tree's factors start.
    """
    height, width = is_free.shape
    num_trees, arity, _ = offsets.shape
    rows, columns = np.nonzero(is_free)
    members = np.empty((num_trees * min(arity * len(rows), height * width) + 1, arity), np.int32)
    starts, count = np.zeros(num_trees + 1, np.int64), 0
    for tree in range(num_trees):
        for pixel in range(len(rows)):
            for first_free in range(arity):  # so that each factor is listed by just one of its members
                for member in range(arity):
                    row = rows[pixel] + offsets[tree, member, 0] - offsets[tree, first_free, 0]
                    column = columns[pixel] + offsets[tree, member, 1] - offsets[tree, first_free, 1]
                    inside = 0 <= row < height and 0 <= column < width
                    if not inside or (member < first_free and is_free[row, column]):
                        break
                    members[count, member] = row * width + column
                else:
                    count += 1
        starts[tree + 1] = count
    return members[:count].copy(), starts


@compiled
def find_leaves(
    forest: Forest,
    planes: Planes,
    image: tuple[int, int, int],
    rows: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """The leaf of each factor, from its first member's place. ``image`` is (first pixel, height, width)."""
    tests, thresholds, left_children = forest.tests, forest.thresholds, forest.left_children
    leaves = np.empty(len(rows), np.uint32)
    for tree in range(len(forest.roots)):
        offsets = forest.offsets[tree]
        # All the factors descend together, so that the processor overlaps their memory reads.
        moving = np.arange(starts[tree], starts[tree + 1]).astype(np.uint32)
        leaves[starts[tree] : starts[tree + 1]] = forest.roots[tree]
        num_moving = len(moving) if left_children[forest.roots[tree]] else 0
        while num_moving:
            num_still_moving = 0
            for factor in moving[:num_moving]:
                node = leaves[factor]
                site = (*image, np.int64(rows[factor]), np.int64(columns[factor]))
                child = np.uint32(
                    left_children[node] + (respond(planes, offsets, site, tests, node) > thresholds[node])
                )
                leaves[factor], moving[num_still_moving] = child, factor
                num_still_moving += left_children[child] != 0
            num_moving = num_still_moving
    return leaves


@compiled
def add_ancestors(left_children: np.ndarray, tables: np.ndarray) -> None:
    """Turn each node's table (node, entry) into the sum over its path from the root."""
    for node, left in enumerate(left_children):
        if left:
            for entry in range(tables.shape[1]):
                tables[left, entry] += tables[node, entry]
                tables[left + 1, entry] += tables[node, entry]


@compiled
def add_descendants(left_children: np.ndarray, tables: np.ndarray) -> None:
    """The transpose of :func:`add_ancestors`: turn each node's table into the sum over its subtree."""
    for node in range(len(left_children) - 1, -1, -1):
        left = left_children[node]
        if left:
            for entry in range(tables.shape[1]):
                tables[node, entry] += tables[left, entry] + tables[left + 1, entry]
