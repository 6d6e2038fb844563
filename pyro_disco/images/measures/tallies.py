"""The areas, pieces and edges of label images."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pyro_disco.images.compiled.runs import Runs, add_up
from pyro_disco.images.measures.objects import count_objects


class Tallies(NamedTuple):
    """Of some label images of one shape."""

    areas: np.ndarray  # (image, *windows, label) in pixels
    pieces: np.ndarray  # (image, label): connected sets, in which neighbours share a side
    edges: np.ndarray  # (image,): pairs of neighbours with different labels

    def areas_in(self, cuts: int) -> np.ndarray:
        """(image, window, label) with fewer windows: ``cuts`` along each axis."""
        count, *windows, num_labels = self.areas.shape
        split = [size for count in windows for size in (cuts, count // cuts)]
        merged = tuple(range(2, 1 + len(split), 2))
        areas = self.areas.reshape(count, *split, num_labels).sum(merged)
        return areas.reshape(count, -1, num_labels)


def tallies_of(
    images: Iterable[np.ndarray],
    is_counted: np.ndarray | None,
    num_labels: int,
    cuts: int = 1,
    are_objects: bool = False,
) -> Tallies:
    """Of label indices (*shape), where ``is_counted``. Each axis is cut into ``cuts`` windows.

    :param are_objects: then an index is an object's number, and all of them are label 1.
    """
    hidden = None if is_counted is None or is_counted.all() else is_counted.astype(np.int16) - 1
    areas = []
    pieces = []
    edges = []
    for image in images:
        shape = image.shape
        runs = Runs.of(image if hidden is None else image | hidden)
        areas.append(np.zeros((cuts ** len(shape), num_labels), np.int64))
        pieces.append(np.zeros(num_labels, np.int64))
        add_up(*runs[:4], *_windows_of(shape, cuts), areas[-1], pieces[-1])
        if are_objects:  # one may be in several pieces
            pieces[-1][1] = count_objects(runs.values)
        edges.append(runs.num_edges)
    by_window = np.reshape(areas, (len(areas), *[cuts] * len(shape), num_labels))
    return Tallies(by_window, np.array(pieces), np.array(edges))


@lru_cache(maxsize=256)
def _windows_of(shape: tuple[int, ...], cuts: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first window, and the columns at which those of a row end."""
    numbers = np.zeros((), int)
    for size in shape[:-1]:
        numbers = numbers[..., None] * cuts + np.arange(size) * cuts // size
    return cuts * numbers.ravel(), -(-np.arange(1, cuts + 1) * shape[-1] // cuts)
