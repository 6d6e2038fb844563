"""Messages through tables that depend only on the distance between two labels, up to a ceiling.

They cost O(L), where a dense table costs O(L²) (Felzenszwalb and Huttenlocher 2006).
"""

from typing import NamedTuple

import numpy as np

from pyro_disco.runtime.jit import inlined
from pyro_disco.runtime.simd import Vector, full_like, minimum, shifted_down, shifted_up

DENSE = -1


class Distances(NamedTuple):
    """For each row of the packed tables. A row that has no such shape has the reach ``DENSE``."""

    reach: np.ndarray  # the greatest distance that costs less than the ceiling
    ceiling: np.ndarray
    costs: np.ndarray  # (row, distance), from 0 at distance 0
    is_linear: np.ndarray  # up to the reach


@inlined
def message_by_distance(
    distances: Distances, row: int, weight: np.float32, source: Vector, least: float
) -> Vector:
    """min over a of source[a] + weight·cost(|a − b|), for each b. ``least`` is the least source."""
    reach = distances.reach[row]
    message = source
    if distances.is_linear[row]:
        distance = 1
        while distance <= reach:  # steps of 1, 2, 4, … add up to any distance
            nearby = minimum(shifted_up(message, distance), shifted_down(message, distance))
            message = minimum(message, nearby + weight * distances.costs[row, distance])
            distance *= 2
    else:
        below = above = source
        for distance in range(1, reach + 1):
            below = shifted_up(below, 1)
            above = shifted_down(above, 1)
            cost = weight * distances.costs[row, np.uint64(distance)]
            message = minimum(message, minimum(below, above) + cost)
    return minimum(message, full_like(message, least + weight * distances.ceiling[row]))
