"""Evaluate feature tests, and send factors down the trees."""

import numpy as np

from pyro_disco.runtime.jit import compiled, inlined
from pyro_disco.runtime.simd import Width, count_true, load, width_of
from pyro_disco.trees.compiled.layout import MAX_THRESHOLDS, REFERENCE_DEPTH, Forest, Planes

_THRESHOLD_LANES = width_of(MAX_THRESHOLDS)
_SITES_AT_ONCE = 256
_RESPONSES_AT_ONCE = 1024


@inlined
def _move(pixel: np.uint32, size: int, place: int) -> np.uint32:
    """Append an axis to a pixel's number, clamping to the image.

    Staying in 32 bits lets LLVM vectorise.
    """
    return np.uint32(pixel * size + min(max(np.int32(place), np.int32(0)), np.int32(size - 1)))


@inlined
def _scale(
    values: np.ndarray,
    depth_plane: int | None,
    axes: Width,
    sites: np.ndarray,
    site: int,
    offsets: np.ndarray,
    member: int | np.uint32,
) -> float:
    """What the depth at a factor's member multiplies a probe's offset by."""
    if depth_plane is None:
        return 1.0
    pixel = np.uint32(0)
    for axis in range(len(axes)):
        pixel = _move(
            pixel, sites[site, 1 + axis], sites[site, 1 + len(axes) + axis] + offsets[member, axis]
        )
    return REFERENCE_DEPTH / max(values[depth_plane, sites[site, 0] + pixel], 1)


@inlined
def _scaled(depth_plane: int | None, step: int, scale: float) -> int:
    return step if depth_plane is None else round(step * scale)


@compiled
def respond(
    planes: Planes, offsets: np.ndarray, sites: np.ndarray, tests: np.ndarray
) -> np.ndarray:
    """(test, site). Addresses come first and reads second, so that many cache misses overlap."""
    values, depth_plane, axes = planes
    probe_size = len(axes) + 2
    responses = np.zeros((len(tests), len(sites)), np.float32)
    columns = np.empty((sites.shape[1], _RESPONSES_AT_ONCE), np.int32)
    scales = np.empty((len(offsets), _RESPONSES_AT_ONCE))
    pixels = np.empty(_RESPONSES_AT_ONCE, np.uint32)
    for first in range(0, len(sites), _RESPONSES_AT_ONCE):
        some = sites[first : first + _RESPONSES_AT_ONCE]
        for site in range(len(some)):
            for column in range(2 * len(axes) + 1):
                columns[column, site] = some[site, column]
            for member in range(len(offsets)):
                scale = _scale(values, depth_plane, axes, some, site, offsets, member)
                scales[member, site] = scale
        for test in range(len(tests)):
            sums = responses[test, first : first + len(some)]
            sign = tests[test, -1]
            for start in range(0, 2 * probe_size if sign else probe_size, probe_size):
                member = tests[test, start]
                pixels[:] = 0
                for axis in range(len(axes)):
                    sizes = columns[1 + axis]
                    places = columns[1 + len(axes) + axis]
                    offset = offsets[member, axis]
                    look = tests[test, start + 1 + axis]
                    for site in range(len(some)):
                        step = offset + _scaled(depth_plane, look, scales[member, site])
                        pixels[site] = _move(pixels[site], sizes[site], places[site] + step)
                plane = values[tests[test, start + probe_size - 1]]
                weight = np.float32(sign if start else 1)
                for site in range(len(some)):
                    sums[site] += weight * plane[np.uint32(columns[0, site] + pixels[site])]
    return responses


@compiled
def rank_responses(responses: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """(test, site): how many of the test's thresholds its response is above."""
    ranks = np.empty(responses.shape, np.uint8)
    for test in range(len(responses)):
        lanes = load(thresholds, test * MAX_THRESHOLDS, _THRESHOLD_LANES)
        for site in range(responses.shape[1]):
            ranks[test, site] = count_true(lanes < responses[test, site])
    return ranks


@compiled
def find_leaves(forest: Forest, tree: int, planes: Planes, sites: np.ndarray) -> np.ndarray:
    """The leaf that the factor at each site reaches. Many descend together, a level at a time."""
    values, depth_plane, axes = planes
    offsets = forest.offsets[tree]
    root = forest.roots[tree]
    tests = forest.tests
    thresholds = forest.thresholds
    left_children = forest.left_children
    flat = values.reshape(-1)
    num_pixels = values.shape[1]
    probe_size = len(axes) + 2
    leaves = np.full(len(sites), root, np.uint32)
    moving = np.empty(_SITES_AT_ONCE, np.uint32)
    addresses = np.empty((_SITES_AT_ONCE, 2), np.uint64)
    for first in range(0, len(sites), _SITES_AT_ONCE):
        num_moving = min(_SITES_AT_ONCE, len(sites) - first) if left_children[root] else 0
        for place in range(num_moving):
            moving[place] = first + place
        while num_moving:
            # Addresses come first and reads second, so that many cache misses overlap.
            for place in range(num_moving):
                site = moving[place]
                node = leaves[site]
                for probe in range(2):
                    start = probe * probe_size
                    member = np.uint32(tests[node, start])
                    scale = _scale(values, depth_plane, axes, sites, site, offsets, member)
                    pixel = np.uint32(0)
                    for axis in range(len(axes)):
                        look = _scaled(depth_plane, tests[node, start + 1 + axis], scale)
                        target = sites[site, 1 + len(axes) + axis] + offsets[member, axis] + look
                        pixel = _move(pixel, sites[site, 1 + axis], target)
                    plane = tests[node, start + probe_size - 1]
                    addresses[place, probe] = plane * num_pixels + sites[site, 0] + pixel
            num_still_moving = 0
            for place in range(num_moving):
                site = moving[place]
                node = leaves[site]
                sign = tests[node, 2 * probe_size]
                response = flat[addresses[place, 0]] + sign * flat[addresses[place, 1]]
                child = np.uint32(left_children[node] + (response > thresholds[node]))
                leaves[site] = child
                moving[np.uint32(num_still_moving)] = site
                num_still_moving += left_children[child] != 0
            num_moving = num_still_moving
    return leaves


@compiled
def add_leaf_tables(
    rows: np.ndarray, leaves: np.ndarray, tables: np.ndarray, energies: np.ndarray
) -> None:
    """``energies[rows] += tables[leaves]``, where a row may occur several times."""
    for factor in range(len(leaves)):
        row = np.uint32(rows[factor])
        for label in range(tables.shape[1]):
            energies[row, label] += tables[leaves[factor], label]
