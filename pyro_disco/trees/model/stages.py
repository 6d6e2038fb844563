"""Boosted stages: unary trees whose energies the field starts from."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.compiled.routing import add_leaf_tables, find_leaves
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.marginals import marginal_bank
from pyro_disco.trees.features.planes import box_averages
from pyro_disco.trees.model.pixel_table import PixelTable

_PIXELS_AT_ONCE = 4096  # their part of the planes stays in the cache from tree to tree
_BAND_PIXELS = 2**16
_STRIP_WIDTH = 64


class Ensemble(NamedTuple):
    forest: Forest
    tables: np.ndarray  # (node, label) the energies of the pixels that end there


def apply_stage(table: PixelTable, stage: Ensemble, features: FeatureTests) -> None:
    """Leave the stage's energies in the table, and its marginals in the table's planes."""
    set_energies(table, stage, np.flatnonzero(~table.is_given))
    show_marginals(table, features)


def set_energies(table: PixelTable, ensemble: Ensemble, pixels: np.ndarray) -> None:
    pixels = _in_strips(table, pixels)

    def set_some(first: int) -> None:
        some = pixels[first : first + _PIXELS_AT_ONCE]
        sites = table.sites(some)
        rows = np.arange(len(some), dtype=np.int32)
        energies = np.zeros((len(some), table.num_labels), np.float32)
        for tree in range(len(ensemble.forest.roots)):
            leaves = find_leaves(ensemble.forest, tree, table.planes, sites)
            add_leaf_tables(rows, leaves, ensemble.tables, energies)
        table.boosted[some] = energies

    thread_map(set_some, range(0, len(pixels), _PIXELS_AT_ONCE))


def show_marginals(table: PixelTable, features: FeatureTests) -> None:
    bank = marginal_bank(features, table.num_labels)

    def planes_of(image: int) -> np.ndarray:
        is_free = ~table.view(table.is_given, image)
        labels = table.view(table.labels, image)
        marginals = (labels[..., None] == np.arange(table.num_labels)).astype(np.float32)
        marginals[is_free] = softmax(-table.view(table.boosted, image)[is_free], -1)
        return box_averages(marginals, bank.radii)

    table.fill_planes(slice(bank.first_plane, bank.end), planes_of)


def _in_strips(table: PixelTable, pixels: np.ndarray) -> np.ndarray:
    """Reordered so that consecutive pixels are close. A wide row's reads would miss the cache."""
    ordered = []
    for band in np.split(pixels, range(_BAND_PIXELS, len(pixels), _BAND_PIXELS)):
        strips = table.sites(band)[:, -1] // _STRIP_WIDTH
        ordered.append(band[np.argsort(strips, kind="stable")])
    return np.concatenate(ordered)
