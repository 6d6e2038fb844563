"""Count the modes of draws."""

from itertools import combinations

import numpy as np

_NUM_DIRECTIONS = 4
_SIGNIFICANCE = 4.0  # standard errors, high because many directions and widths are tried
_DEEPEST_SHARE = 0.35  # a valley holds at most this share of the lower peak


def assign_modes(points: np.ndarray, blur: float, rng: np.random.Generator) -> np.ndarray:
    """Split points (draw, coordinate), in time order, at every real dip in their density.

    ``blur`` is noise to add, so that the steps between discrete values do not count as dips.
    """
    assignments, pending = np.zeros(len(points), int), [np.arange(len(points))]
    while pending:
        members = pending.pop()
        above = _split(points[members], blur, rng)
        if above is not None:
            assignments[members[above]] = assignments.max() + 1
            pending += [members[above], members[~above]]
    return assignments


def _split(points: np.ndarray, blur: float, rng: np.random.Generator) -> np.ndarray | None:
    from sklearn.utils.extmath import randomized_svd

    centred = points - points.mean(0)
    if len(points) < _SIGNIFICANCE**2 or not centred.any():
        return None
    left, lengths, _ = randomized_svd(centred, min(_NUM_DIRECTIONS, *centred.shape), random_state=0)
    axes = list((left * lengths).T)
    axes += [(a + sign * b) / np.sqrt(2) for a, b in combinations(axes, 2) for sign in (1, -1)]
    valleys = [_deepest_valley(axis + blur * rng.normal(size=len(axis))) for axis in axes]
    best = int(np.argmax([strength for strength, _ in valleys]))
    strength, place = valleys[best]
    above = axes[best] > place
    return above if strength > _SIGNIFICANCE and 0 < above.sum() < len(above) else None


def _deepest_valley(values: np.ndarray) -> tuple[float, float]:
    """The significance and place of the window that holds fewest values against the fullest on either side."""
    best, (low, high) = (0.0, 0.0), np.quantile(values, [0.005, 0.995])
    counts, edges = np.histogram(values, 128, (low, high))
    for width in (2, 4, 8, 16, 32):
        windows = np.convolve(counts, np.ones(width), "valid")
        left, right = np.maximum.accumulate(windows), np.maximum.accumulate(windows[::-1])[::-1]
        peaks, valleys = np.minimum(left[: -2 * width], right[2 * width :]), windows[width:-width]
        strengths = (peaks - valleys) / np.sqrt(peaks + valleys + 1) * (valleys <= _DEEPEST_SHARE * peaks)
        ties = np.flatnonzero(strengths == strengths.max())
        place = edges[ties[len(ties) // 2] + width + width // 2]
        best = max(best, (strengths.max() / np.sqrt(_correlation_time(values, values > place)), place))
    return best


def _correlation_time(values: np.ndarray, above: np.ndarray) -> float:
    """Within the two sides. Slow chains leave clumps, which weigh less than independent draws do."""
    if above.all() or not above.any():
        return np.inf
    residuals = values - np.where(above, values[above].mean(), values[~above].mean())
    correlation = np.clip(residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-300), 0, 0.999)
    return (1 + correlation) / (1 - correlation)
