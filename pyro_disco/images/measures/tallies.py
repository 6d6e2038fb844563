"""The areas, pieces and edges of label images."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pyro_disco.images.compiled.tallies import tally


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
    images: Iterable[np.ndarray], is_counted: np.ndarray | None, num_labels: int, cuts: int = 1
) -> Tallies:
    """Of label indices (*shape), where ``is_counted``. Each axis is cut into ``cuts`` windows."""
    hidden = None if is_counted is None else np.where(is_counted, 0, -1).astype(np.int16)
    areas = []
    pieces = []
    edges = []
    for image in images:
        shape = image.shape
        as_volume = (1,) * (3 - len(shape)) + shape
        windows = _window_numbers(shape, cuts).reshape(as_volume)
        shown = image if hidden is None else image | hidden
        labels = np.ascontiguousarray(shown, np.int16).reshape(as_volume)
        areas.append(np.zeros((cuts ** len(shape), num_labels), np.int64))
        pieces.append(np.zeros(num_labels, np.int64))
        edges.append(tally(labels, windows, areas[-1], pieces[-1]))
    by_window = np.reshape(areas, (len(areas), *[cuts] * len(shape), num_labels))
    return Tallies(by_window, np.array(pieces), np.array(edges))


@lru_cache(maxsize=2)
def _window_numbers(shape: tuple[int, ...], cuts: int) -> np.ndarray:
    numbers = np.zeros((), np.uint16)
    for size in shape:
        along_axis = (np.arange(size) * cuts // size).astype(np.uint16)
        numbers = numbers[..., None] * np.uint16(cuts) + along_axis
    return numbers
