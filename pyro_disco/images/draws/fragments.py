"""Cut what may be objects into more fragments than there are objects, and describe their contacts.

A seam parts nothing unless it is drawn along its whole length, so each contact is decided as one.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.special import logit

from pyro_disco.images.io.objects import INSIDE, SEAM

NUM_TERMS = 6

# Saved models rest on these.
_POSSIBLE = 0.05  # the chance of being of any object
_LEAST_CHANCE = 1e-4
_BLUR = 1.2  # pixels


class Fragments(NamedTuple):
    numbers: np.ndarray  # (*shape), from 1. A pixel that lies in none has the nearest one's.
    total: int  # how many there are
    contacts: np.ndarray  # (2, contact): pairs of numbers, which form no cycle
    terms: np.ndarray  # (contact, term): of the log odds that two objects meet there

    @classmethod
    def of(cls, marginals: np.ndarray) -> Self:
        """The basins of a watershed, around the peaks of the chance of being inside an object."""
        from skimage.segmentation import watershed  # it takes a while, and classes need none of it

        foreground = marginals[..., INSIDE] + marginals[..., SEAM]
        heights = ndimage.gaussian_filter(_logit(marginals[..., INSIDE]), _BLUR)
        is_possible = foreground > _POSSIBLE
        if not is_possible.any():
            return cls(
                np.ones(heights.shape, np.int32), 1, np.empty((2, 0), int), np.empty((0, NUM_TERMS))
            )
        heights[~is_possible] = heights.min() - 1
        # Peaks that are level with each other form one.
        is_peak = is_possible & (
            heights == ndimage.grey_dilation(heights, footprint=_cross(heights))
        )
        peaks, count = ndimage.label(is_peak)
        numbers = watershed(-heights, peaks, mask=is_possible).astype(np.int32, copy=False)
        tops = np.zeros(count + 1)
        tops[peaks[is_peak]] = heights[is_peak]
        sizes = np.bincount(numbers[is_possible], foreground[is_possible], count + 1)

        pixels = _pixels_in_contact(numbers)
        pairs = np.sort(numbers.flat[pixels], 0).astype(np.int64)
        keys, places = np.unique(pairs[0] * (count + 1) + pairs[1], return_inverse=True)
        contacts = np.array(np.divmod(keys, count + 1))
        lengths = np.bincount(places, foreground.flat[pixels].mean(0), len(keys))
        seams = np.bincount(places, marginals[..., SEAM].flat[pixels].mean(0), len(keys)) / lengths
        passes = np.full(len(keys), -np.inf)
        np.maximum.at(passes, places, heights.flat[pixels].min(0))
        smaller = sizes[contacts].min(0)
        terms = [
            np.ones(len(keys)),
            _logit(seams),
            passes,
            tops[contacts].min(0) - passes,
            np.log(smaller),
            np.log(lengths) - np.log(smaller) * (1 - 1 / numbers.ndim),
        ]
        kept = _tree_of(contacts, -passes, count + 1)
        nearest = ndimage.distance_transform_edt(
            ~is_possible, return_distances=False, return_indices=True
        )
        return cls(numbers[tuple(nearest)], count, contacts[:, kept], np.column_stack(terms)[kept])

    def joined(self, is_cut: np.ndarray) -> np.ndarray:
        """(fragment + 1,): a number from 1 that it shares with those that it is joined to."""
        count = self.total + 1
        ends = self.contacts[:, ~is_cut]
        graph = sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count))
        return 1 + connected_components(graph, directed=False)[1]


def _pixels_in_contact(numbers: np.ndarray) -> np.ndarray:
    """(2, pair): the flat places of neighbours in different fragments."""
    pairs = []
    for axis in range(numbers.ndim):
        along = numbers.swapaxes(axis, 0)
        differs = np.zeros(numbers.shape, bool)
        differs.swapaxes(axis, 0)[:-1] = (
            (along[:-1] != along[1:]) & (along[:-1] > 0) & (along[1:] > 0)
        )
        first = np.flatnonzero(differs)
        pairs.append([first, first + differs.strides[axis]])
    return np.hstack(pairs)


def _tree_of(contacts: np.ndarray, costs: np.ndarray, count: int) -> np.ndarray:
    """The places of the contacts in a minimum spanning forest. Then each cut adds one object."""
    order = np.argsort(costs, kind="stable")
    ends = contacts[:, order].astype(np.int32)
    graph = sparse.coo_array((1.0 + np.arange(len(order)), tuple(ends)), (count, count))
    return np.sort(order[minimum_spanning_tree(graph).data.astype(int) - 1])


def _cross(values: np.ndarray) -> np.ndarray:
    return ndimage.generate_binary_structure(values.ndim, 1)


def _logit(chances: np.ndarray) -> np.ndarray:
    return logit(chances.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))
