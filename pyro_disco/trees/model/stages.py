"""Boosted stages: unary trees whose energies the field starts from."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from pyro_disco.runtime.simd import padded_size, width_of
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest, ObliviousTrees, Strip
from pyro_disco.trees.compiled.routing import add_leaf_tables, find_leaves
from pyro_disco.trees.compiled.rows import leaves_in_rows, oblivious_energies
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.marginals import marginal_bank
from pyro_disco.trees.features.planes import box_averages
from pyro_disco.trees.model.forests import join_forests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.strips import fill_by_rows, reach_of_tests, suits_rows

_PIXELS_AT_ONCE = 4096  # their part of the planes stays in the cache from tree to tree
_ENERGIES_AT_ONCE = 8192  # stay in the nearest cache from one oblivious tree to the next
_FEWEST_PIXELS_AT_ONCE = 1024  # pay for fetching a tree's table


class Ensemble(NamedTuple):
    forest: Forest
    tables: np.ndarray  # (node, label) the energies of the pixels that end there


Stage: TypeAlias = Ensemble | ObliviousTrees


def with_padded_tables(trees: ObliviousTrees) -> ObliviousTrees:
    """From tables (tree, leaf, label)."""
    num_labels = trees.tables.shape[-1]
    padding = (0, 0), (0, 0), (0, padded_size(num_labels) - num_labels)
    return trees._replace(tables=np.pad(trees.tables, padding))


def count_trees(stage: Stage) -> int:
    return len(stage.forest.roots if isinstance(stage, Ensemble) else stage.tests)


def join_stages(stages: Sequence[Stage], weight: float = 1.0) -> Stage:
    """Of one kind."""
    tables = np.concatenate([stage.tables for stage in stages]) * np.float32(weight)
    forests = [stage.forest for stage in stages if isinstance(stage, Ensemble)]
    if forests:
        return Ensemble(join_forests(forests), tables)
    tests, thresholds, _ = zip(*stages, strict=True)
    return ObliviousTrees(np.concatenate(tests), np.concatenate(thresholds), tables)


def apply_stage(table: PixelTable, stage: Stage, features: FeatureTests) -> None:
    """Leave the stage's energies in the table, and its marginals in the table's planes."""
    set_energies(table, stage, ~table.is_given)
    show_marginals(table, features)


def set_energies(table: PixelTable, stage: Stage, is_wanted: np.ndarray) -> None:
    """At the pixels of a mask (pixel,)."""
    if isinstance(stage, ObliviousTrees):
        num_lanes = stage.tables.shape[-1]
        of_rows = partial(oblivious_energies, trees=stage, width=width_of(num_lanes))
        reach = reach_of_tests(stage.tests)
        at_once = max(_ENERGIES_AT_ONCE // num_lanes, _FEWEST_PIXELS_AT_ONCE)
    elif suits_rows(table, is_wanted):
        of_rows = partial(_energies_in_rows, ensemble=stage)
        reach = reach_of_tests(stage.forest.tests)
        at_once = _PIXELS_AT_ONCE
    else:
        _set_energies_by_pixel(table, stage, np.flatnonzero(is_wanted))
        return
    for image, wanted in enumerate(table.views(is_wanted)):
        if wanted.any():
            energies = np.empty((*wanted.shape, table.num_labels), np.float32)
            fill_by_rows(energies, table.planes_of(image), reach, at_once, of_rows)
            np.copyto(table.view(table.boosted, image), energies, where=wanted[..., None])


def show_marginals(table: PixelTable, features: FeatureTests) -> None:
    bank = marginal_bank(features, table.num_labels)

    def planes_of(image: int) -> np.ndarray:
        # With the labels first, NumPy works on whole planes, which is several times as fast.
        energies = np.moveaxis(table.view(table.boosted, image), -1, 0).copy()
        marginals = np.exp(energies.min(0) - energies)
        marginals /= marginals.sum(0)
        is_given = table.view(table.is_given, image)
        labels = table.view(table.labels, image)[is_given]
        marginals[:, is_given] = np.arange(table.num_labels)[:, None] == labels
        return box_averages(np.moveaxis(marginals, 0, -1), bank.radii)

    table.fill_planes(slice(bank.first_plane, bank.end), planes_of)


def _energies_in_rows(strip: Strip, rows: np.ndarray, ensemble: Ensemble) -> np.ndarray:
    """(row, column, label)"""
    pixels = np.arange(len(rows) * strip.num_columns, dtype=np.int32)
    energies = np.zeros((len(pixels), ensemble.tables.shape[1]), np.float32)
    for tree in range(count_trees(ensemble)):
        leaves = leaves_in_rows(strip, rows, ensemble.forest, tree)[:, : strip.num_columns]
        add_leaf_tables(pixels, leaves.ravel(), ensemble.tables, energies)
    return energies.reshape(len(rows), strip.num_columns, -1)


def _set_energies_by_pixel(table: PixelTable, ensemble: Ensemble, pixels: np.ndarray) -> None:
    def set_some(first: int) -> None:
        some = pixels[first : first + _PIXELS_AT_ONCE]
        sites = table.sites(some)
        rows = np.arange(len(some), dtype=np.int32)
        energies = np.zeros((len(some), table.num_labels), np.float32)
        for tree in range(count_trees(ensemble)):
            leaves = find_leaves(ensemble.forest, tree, table.planes, sites)
            add_leaf_tables(rows, leaves, ensemble.tables, energies)
        table.boosted[some] = energies

    thread_map(set_some, range(0, len(pixels), _PIXELS_AT_ONCE))
