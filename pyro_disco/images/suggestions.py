"""Where more labels would help most."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import minimum_filter, uniform_filter

from pyro_disco.images.data.patches import Window

_OUTLINE = 4  # pixels
_WORTH_OF_REGIONS = 3


@dataclass(frozen=True)
class Suggestion:
    """What ``suggest_labels`` gives for one image.

    ``image`` is its number, and ``doubt`` the share of its pixels that the model expects to get
    wrong. ``windows`` are tuples of slices, the most doubtful first, as in
    ``images[suggestion.image][suggestion.windows[0]]``.
    """

    image: int
    doubt: float
    windows: list[Window]


def doubts_of(probabilities: np.ndarray) -> np.ndarray:
    """(*shape): the chance that the likeliest label is wrong."""
    return np.where(probabilities.any(-1), 1 - probabilities.max(-1), 0)


def suggestion_for(number: int, probabilities: np.ndarray, count: int, side: int) -> Suggestion:
    """The windows do not overlap, and each holds some doubt."""
    doubts = doubts_of(probabilities)
    sides = np.minimum(side, doubts.shape)
    centres = tuple(map(slice, sides // 2, doubts.shape - (sides - 1) // 2))
    # Every outline is doubtful. A window that is so throughout has more to teach.
    least = minimum_filter(doubts, (sides + 2 * _OUTLINE).tolist())
    by_corner = (uniform_filter(doubts, sides.tolist()) + _WORTH_OF_REGIONS * least)[centres]
    windows: list[Window] = []
    while len(windows) < count and by_corner.max() > 1e-9:
        corner = np.array(np.unravel_index(by_corner.argmax(), by_corner.shape))
        windows.append(tuple(map(slice, corner.tolist(), (corner + sides).tolist())))
        by_corner[tuple(map(slice, np.maximum(corner - sides + 1, 0), corner + sides))] = 0
    return Suggestion(number, float(doubts.mean()), windows)
