"""The one way from an image to a graph: which pixels each factor joins, and the leaf it reaches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.fields.grid import list_factors
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.runtime.threads import stop_if_cancelled
from pyro_disco.trees.compiled.layout import Forest, Strip
from pyro_disco.trees.compiled.routing import find_leaves
from pyro_disco.trees.compiled.rows import leaves_in_rows
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.strips import fill_by_rows, reach_of_tests, suits_rows

NO_LEAF = np.iinfo(np.uint32).max  # of a factor that touches the background, and does not count
_FACTORS_AT_ONCE = 2**18
_PIXELS_AT_ONCE = 2**13


class Unrolled(NamedTuple):
    """One graph, without its tables."""

    labels: np.ndarray  # (variable,) −1 where unknown
    is_given: np.ndarray  # (variable,)
    boosted: np.ndarray  # (variable, label) energies
    members: list[np.ndarray]  # for each forest, (factor, member)
    leaves: list[np.ndarray]  # for each forest, (factor,)

    @property
    def is_target(self) -> np.ndarray:
        return (self.labels >= 0) & ~self.is_given

    @property
    def is_background(self) -> np.ndarray:
        return (self.labels < 0) & self.is_given

    @property
    def num_free(self) -> int:
        return int((~self.is_given).sum())


def unroll(
    forests: Sequence[Forest], table: PixelTable, tile: Tile, is_free: np.ndarray | None = None
) -> Unrolled:
    """A variable for every pixel of the tile, and the factors that have a free member.

    :param is_free: in the tile's shape; by default, the pixels that are not given.
    """

    def within_tile(values: np.ndarray) -> np.ndarray:
        return table.view(values, tile.image)[tile.window]

    is_given = within_tile(table.is_given)
    is_free = ~is_given if is_free is None else is_free
    graph = Unrolled(
        labels=within_tile(table.labels).ravel(),
        is_given=is_given.ravel(),
        boosted=within_tile(table.boosted).reshape(-1, table.num_labels),
        members=[],
        leaves=[],
    )
    is_background = graph.is_background
    is_whole = is_free.size == table.images[tile.image, 1:].prod()
    route = _route_rows if is_whole and suits_rows(table, is_free) else _route_factors
    for forest in forests:
        members, leaves = route(forest, table, tile, is_free)
        if is_background.any():
            leaves[is_background[members].any(1)] = NO_LEAF
        graph.members.append(members)
        graph.leaves.append(leaves)
    return graph


def compact(graph: Unrolled) -> Unrolled:
    """The graph without the factors that do not count, or the given pixels that then have none."""
    if not graph.is_given.any():
        return graph
    in_use = ~graph.is_given
    kept_members = []
    kept_leaves = []
    for members, leaves in zip(graph.members, graph.leaves, strict=True):
        counts = leaves != NO_LEAF
        kept = slice(None) if counts.all() else counts
        kept_members.append(members[kept])
        kept_leaves.append(leaves[kept])
        in_use[kept_members[-1]] = True
    new_numbers = np.cumsum(in_use, dtype=np.int32) - 1
    return Unrolled(
        labels=graph.labels[in_use],
        is_given=graph.is_given[in_use],
        boosted=graph.boosted[in_use],
        members=[new_numbers[members] for members in kept_members],
        leaves=kept_leaves,
    )


def join(graphs: Sequence[Unrolled]) -> Unrolled:
    """Several graphs as one that is disconnected."""
    if len(graphs) == 1:
        return graphs[0]
    sizes = [len(graph.labels) for graph in graphs]
    firsts = np.cumsum([0, *sizes[:-1]]).tolist()
    members = []
    leaves = []
    for forest in range(len(graphs[0].members)):
        moved = [graph.members[forest] + first for graph, first in zip(graphs, firsts, strict=True)]
        members.append(np.concatenate(moved))
        leaves.append(np.concatenate([graph.leaves[forest] for graph in graphs]))
    return Unrolled(
        labels=np.concatenate([graph.labels for graph in graphs]),
        is_given=np.concatenate([graph.is_given for graph in graphs]),
        boosted=np.concatenate([graph.boosted for graph in graphs]),
        members=members,
        leaves=leaves,
    )


def _route_rows(
    forest: Forest, table: PixelTable, tile: Tile, is_free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As :func:`_route_factors`, for a whole image."""
    trees = range(len(forest.roots))

    def of_rows(strip: Strip, rows: np.ndarray) -> np.ndarray:
        return np.stack([leaves_in_rows(strip, rows, forest, tree) for tree in trees], -1)

    reach = reach_of_tests(forest.tests) + int(abs(forest.offsets).max())
    everywhere = np.empty((*is_free.shape, len(trees)), np.uint32)
    fill_by_rows(everywhere, table.planes_of(tile.image), reach, _PIXELS_AT_ONCE, of_rows)
    members = [list_factors(offsets, is_free)[0] for offsets in forest.offsets]
    leaves = [everywhere.reshape(-1, len(trees))[members[tree][:, 0], tree] for tree in trees]
    return np.concatenate(members), np.concatenate(leaves)


def _route_factors(
    forest: Forest, table: PixelTable, tile: Tile, is_free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each factor's pixels, numbered within the tile, and its leaf."""
    image = table.images[tile.image]
    corner = [part.start for part in tile.window] or 0
    members = []
    leaves = []
    for tree, offsets in enumerate(forest.offsets):
        pixels, places = list_factors(offsets, is_free)
        members.append(pixels)
        for part in np.array_split(places, 1 + len(places) // _FACTORS_AT_ONCE):
            stop_if_cancelled()
            sites = np.empty((len(part), len(image) + is_free.ndim), np.int32)
            sites[:, : len(image)] = image
            sites[:, len(image) :] = part + corner
            leaves.append(find_leaves(forest, tree, table.planes, sites))
    return np.concatenate(members), np.concatenate(leaves)
