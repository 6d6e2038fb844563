"""Evaluate feature tests, and send factors down the trees."""

import numpy as np

from pyro_disco.fields.compiled import compiled, inlined
from pyro_disco.fields.compiled.simd import count_true, load, width_of
from pyro_disco.trees.compiled.layout import (
    COLUMN,
    MAX_THRESHOLDS,
    MEMBER,
    PLANE,
    REFERENCE_DEPTH,
    ROW,
    SECOND_PROBE,
    SIGN,
    Forest,
    Planes,
)

_THRESHOLD_LANES = width_of(MAX_THRESHOLDS)
_SITES_AT_ONCE = 256

Site = tuple[int, int, int, int, int]


@inlined
def _address(site: Site, down: int, across: int, plane: int, num_planes: int) -> np.uint32:
    """Where a probe reads, counted from its image's first value. Staying in 32 bits lets LLVM vectorise."""
    _, height, width, row, column = site
    inside_row = min(max(np.int32(row + down), np.int32(0)), np.int32(height - 1))
    inside_column = min(max(np.int32(column + across), np.int32(0)), np.int32(width - 1))
    return np.uint32((inside_row * width + inside_column) * num_planes + plane)


@inlined
def _site(sites: np.ndarray, number: int) -> Site:
    return sites[number, 0], sites[number, 1], sites[number, 2], sites[number, 3], sites[number, 4]


@inlined
def _reach(
    values: np.ndarray, depth_plane: int | None, site: Site, member_row: int, member_column: int, down: int, across: int
) -> tuple[int, int]:
    """A probe's offset from the factor's first member."""
    if depth_plane is None:
        return member_row + down, member_column + across
    first_pixel, _, width, row, column = site
    scale = REFERENCE_DEPTH / max(
        values[first_pixel + (row + member_row) * width + column + member_column, depth_plane], 1
    )
    return member_row + round(down * scale), member_column + round(across * scale)


@compiled
def respond(planes: Planes, offsets: np.ndarray, sites: np.ndarray, tests: np.ndarray) -> np.ndarray:
    """(site, test). Addresses come first and reads second, so that many cache misses overlap."""
    (values, depth_plane), count = planes, len(tests)
    probes, signs = np.empty((5, 2 * count), np.int32), tests[:, SIGN].copy()
    for probe in range(2 * count):
        test, start = tests[probe % count], probe // count * SECOND_PROBE
        probes[0, probe], probes[1, probe] = (offsets[test[start + MEMBER], 0], offsets[test[start + MEMBER], 1])
        probes[2, probe], probes[3, probe], probes[4, probe] = (
            test[start + ROW],
            test[start + COLUMN],
            test[start + PLANE],
        )
    responses, addresses = np.empty((len(sites), count), np.float32), np.empty(2 * count, np.uint32)
    for number in range(len(sites)):
        site = _site(sites, number)
        for probe in range(2 * count):
            down, across = _reach(
                values, depth_plane, site, probes[0, probe], probes[1, probe], probes[2, probe], probes[3, probe]
            )
            addresses[probe] = _address(site, down, across, probes[4, probe], values.shape[1])
        image = values[site[0] :].reshape(-1)
        for test in range(count):
            responses[number, test] = image[addresses[test]] + signs[test] * image[addresses[count + test]]
    return responses


@compiled
def rank_responses(responses: np.ndarray, thresholds: np.ndarray, ranks: np.ndarray) -> None:
    """Set ``ranks[site, test]`` to the number of the test's thresholds that its response is above."""
    for site in range(len(responses)):
        for test in range(len(thresholds)):
            lanes = load(thresholds, test * MAX_THRESHOLDS, _THRESHOLD_LANES)
            ranks[site, test] = count_true(lanes < responses[site, test])


@compiled
def find_leaves(forest: Forest, tree: int, planes: Planes, sites: np.ndarray) -> np.ndarray:
    """The leaf that the factor at each site reaches. Many descend together, a level at a time."""
    offsets, tests, thresholds, left_children = (
        forest.offsets[tree],
        forest.tests,
        forest.thresholds,
        forest.left_children,
    )
    values, depth_plane = planes
    flat, num_planes = values.reshape(-1), values.shape[1]
    leaves = np.full(len(sites), forest.roots[tree], np.uint32)
    moving, addresses = np.empty(_SITES_AT_ONCE, np.uint32), np.empty((_SITES_AT_ONCE, 2), np.uint64)
    for first in range(0, len(sites), _SITES_AT_ONCE):
        num_moving = min(_SITES_AT_ONCE, len(sites) - first) if left_children[forest.roots[tree]] else 0
        for place in range(num_moving):
            moving[place] = first + place
        while num_moving:
            for place in range(num_moving):
                site, node = _site(sites, moving[place]), leaves[moving[place]]
                for probe in range(2):
                    start = probe * SECOND_PROBE
                    member = np.uint32(tests[node, start + MEMBER])
                    down, across = _reach(
                        values,
                        depth_plane,
                        site,
                        offsets[member, 0],
                        offsets[member, 1],
                        tests[node, start + ROW],
                        tests[node, start + COLUMN],
                    )
                    addresses[place, probe] = site[0] * num_planes + _address(
                        site, down, across, tests[node, start + PLANE], num_planes
                    )
            num_still_moving = 0
            for place in range(num_moving):
                number = moving[place]
                node = leaves[number]
                response = flat[addresses[place, 0]] + tests[node, SIGN] * flat[addresses[place, 1]]
                child = np.uint32(left_children[node] + (response > thresholds[node]))
                leaves[number], moving[np.uint32(num_still_moving)] = child, number
                num_still_moving += left_children[child] != 0
            num_moving = num_still_moving
    return leaves


@compiled
def list_factors(offsets: np.ndarray, is_free: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(factor, member, 2): the places of the factors that lie inside ``is_free`` (H, W) and have a free member.

    ``rows`` and ``columns`` list the free pixels.
    """
    (height, width), arity = is_free.shape, len(offsets)
    places, count = np.empty((min(arity * len(rows), height * width) + 1, arity, 2), np.int32), 0
    for pixel in range(len(rows)):
        for first_free in range(arity):  # so that each factor is listed by just one of its members
            for member in range(arity):
                row = rows[pixel] + offsets[member, 0] - offsets[first_free, 0]
                column = columns[pixel] + offsets[member, 1] - offsets[first_free, 1]
                inside = 0 <= row < height and 0 <= column < width
                if not inside or (member < first_free and is_free[row, column]):
                    break
                places[count, member, 0], places[count, member, 1] = row, column
            else:
                count += 1
    return places[:count]
