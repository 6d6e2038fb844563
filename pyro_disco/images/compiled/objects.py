"""Number the objects of a label image, and find them again in another."""

import numpy as np

from pyro_disco.images.compiled.runs import Runs
from pyro_disco.runtime.jit import compiled


def number_objects(
    foreground: np.ndarray, fragments: np.ndarray, joined: np.ndarray, least_area: int
) -> np.ndarray:
    """From 1, as int32: the connected pieces of the joined fragments. Specks are dropped."""
    numbers = np.empty(fragments.shape, np.int32)
    flat = numbers.reshape(-1)
    _look_up(foreground.ravel(), fragments.ravel(), joined, flat)
    _paint(*Runs.of(numbers)[:4], least_area, flat)
    return numbers


@compiled
def matching_areas(
    pixels: np.ndarray, firsts: np.ndarray, other: np.ndarray, areas: np.ndarray
) -> None:
    """For each object, the area of the one in ``other`` that it overlaps by an IoU over 0.5; or 0.

    Object k is ``pixels[firsts[k] : firsts[k + 1]]``, which are places in the flat ``other``.
    """
    totals = np.zeros(max(other.max(), 0) + 1, np.int64)
    for value in other:
        if value > 0:
            totals[value] += 1
    for number in range(len(areas)):
        own = pixels[firsts[number] : firsts[number + 1]]
        match = lead = overlap = 0
        for pixel in own:  # a match must hold the majority, which Boyer and Moore's vote finds
            if not lead:
                match = other[pixel]
            lead += 1 if other[pixel] == match else -1
        for pixel in own:
            overlap += other[pixel] == match
        is_match = match > 0 and 3 * overlap > len(own) + totals[match]
        areas[number] = totals[match] if is_match else 0


@compiled
def _look_up(
    foreground: np.ndarray, fragments: np.ndarray, joined: np.ndarray, numbers: np.ndarray
) -> None:
    for pixel in range(len(numbers)):
        numbers[pixel] = joined[fragments[pixel]] if foreground[pixel] else 0


@compiled
def _paint(
    firsts: np.ndarray,
    ends: np.ndarray,
    values: np.ndarray,
    pieces: np.ndarray,
    least_area: int,
    numbers: np.ndarray,
) -> None:
    width = len(numbers) // (len(firsts) - 1)
    bounds = np.zeros(len(ends) + 1, np.int64)
    areas = np.zeros(len(ends), np.int64)
    for row in range(len(firsts) - 1):
        for run in range(firsts[row], firsts[row + 1]):
            bounds[run + 1] = row * width + ends[run]
            areas[pieces[run]] += bounds[run + 1] - bounds[run]
    of_pieces = np.zeros(len(ends), np.int32)
    count = 0
    for run in range(len(ends)):
        if values[run]:
            if pieces[run] == run and areas[run] >= least_area:
                count += 1
                of_pieces[run] = count
            numbers[bounds[run] : bounds[run + 1]] = of_pieces[pieces[run]]
