"""Split points at the dips in their density, which are sought along several directions."""

from itertools import combinations

import numpy as np
from sklearn.utils.extmath import randomized_svd

_SIGNIFICANCE = 4.0  # standard errors, high because many directions and widths are tried
_DOUBT = 0.8  # more of them for a valley that is not empty, as chance makes many of those
_DEEPEST_SHARE = 0.45  # a valley holds at most this share of the lower peak

_NUM_DIRECTIONS = 6
_MOST_COORDINATES = 16
_POINTS_PER_FITTED_DIRECTION = 30


def assign_modes(points: np.ndarray, blur: float, rng: np.random.Generator) -> np.ndarray:
    """Number the groups of points (draw, coordinate), which are in time order.

    ``blur`` is noise to add, so that the steps between labels do not count as dips.
    """
    assignments = np.zeros(len(points), int)
    pending = [np.arange(len(points))]
    while pending:
        members = pending.pop()
        above = _split(points[members], blur, rng)
        if above is not None:
            assignments[members[above]] = assignments.max() + 1
            pending += [members[above], members[~above]]
    return _merge_slices(points, assignments, blur, rng)


def _split(points: np.ndarray, blur: float, rng: np.random.Generator) -> np.ndarray | None:
    points -= points.mean(0)
    if len(points) < _SIGNIFICANCE**2 or not points.any():
        return None
    axes = _projections(points)
    valleys = [_deepest_valley(axis + blur * rng.normal(size=len(axis))) for axis in axes]
    best = int(np.argmax([strength for strength, _ in valleys]))
    strength, place = valleys[best]
    above = axes[best] > place
    return above if strength > _SIGNIFICANCE and 0 < above.sum() < len(above) else None


def _merge_slices(
    points: np.ndarray, assignments: np.ndarray, blur: float, rng: np.random.Generator
) -> np.ndarray:
    """A cut between two modes may pass through a third, leaving halves with no valley between."""
    for first, second in combinations(range(assignments.max() + 1), 2):
        in_first = assignments == first
        in_second = assignments == second
        if assignments.max() > 1 and in_first.any() and in_second.any():
            both = points[in_first | in_second]
            if _split(both, blur, rng) is None:
                assignments[in_second] = first
    return np.unique(assignments, return_inverse=True)[1]


def _deepest_valley(values: np.ndarray) -> tuple[float, float]:
    """The significance and place of the emptiest window, against the fullest on either side."""
    best = (0.0, 0.0)
    for low, high in np.quantile(values, [[0.005, 0.995], [0.05, 0.95]]):
        margin = (high - low) / 4  # room for the outer modes' windows
        span = (low - margin, high + margin + 1e-9)
        counts, edges = np.histogram(values.astype(np.float64), 192, span)
        for width in (2, 4, 8, 16, 32, 48):
            strengths = _valley_strengths(counts, width)
            strongest = strengths.max()
            if strongest > max(best[0], _SIGNIFICANCE):
                ties = np.flatnonzero(strengths == strongest)
                place = edges[ties[len(ties) // 2] + width + width // 2]
                significance = strongest / np.sqrt(_clumping(values, values > place))
                best = max(best, (significance, place))
    return best


def _valley_strengths(counts: np.ndarray, width: int) -> np.ndarray:
    """In standard errors, for each window of so many bins that has a window on either side."""
    windows = np.convolve(counts, np.ones(width), "valid")
    fullest_left = np.maximum.accumulate(windows)
    fullest_right = np.maximum.accumulate(windows[::-1])[::-1]
    peaks = np.minimum(fullest_left[: -2 * width], fullest_right[2 * width :])
    valleys = windows[width:-width]
    strengths = (peaks - valleys) / np.sqrt(peaks + valleys + 1) - _DOUBT * (valleys > 1)
    return strengths * (valleys <= _DEEPEST_SHARE * peaks)


def _clumping(values: np.ndarray, above: np.ndarray) -> float:
    """How many draws weigh as much as an independent one, since slow chains leave clumps.

    It goes by single steps within either side, and is 1 if the gap between the sides is so wide
    that no clumping could explain it.
    """
    if above.all() or not above.any():
        return np.inf
    residuals = values - np.where(above, values[above].mean(), values[~above].mean())
    steps = abs(np.diff(values))[above[1:] == above[:-1]]
    gap = np.quantile(values[above], 0.02) - np.quantile(values[~above], 0.98)
    if len(steps) and gap > 3 * np.quantile(steps, 0.9) and gap > residuals.std() / 2:
        return 1.0
    persistence = residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-300)
    persistence = np.clip(persistence, 0, 0.999)
    return (1 + persistence) / (1 - persistence)


def _projections(centred: np.ndarray) -> list[np.ndarray]:
    """Onto principal axes, their diagonals, and the flattest directions and coordinates."""
    if centred.shape[1] == 1:
        return [centred[:, 0]]
    principal = _principal_components(centred)
    axes = list(principal.T)
    for first, second in combinations(axes[:3], 2):
        axes += [(first + second) / np.sqrt(2), (first - second) / np.sqrt(2)]
    num_fitted = max(len(centred) // _POINTS_PER_FITTED_DIRECTION, 1)
    return axes + _flattest_directions(principal[:, :num_fitted]) + _flattest_coordinates(centred)


def _principal_components(centred: np.ndarray) -> np.ndarray:
    # Transposed, it starts from noise over the draws, so the coordinates' order does not matter.
    components, sizes, _ = randomized_svd(
        centred,
        _NUM_DIRECTIONS,
        n_oversamples=2 * _NUM_DIRECTIONS,
        n_iter=2,
        power_iteration_normalizer="LU",
        transpose=True,
        random_state=0,
    )
    is_real = sizes > 1e-3 * sizes[0]
    return components[:, is_real] * sizes[is_real]


def _flattest_directions(principal: np.ndarray) -> list[np.ndarray]:
    """Modes may differ in a direction of little variance. The fourth moments find it."""
    scales = principal.std(0)
    white = principal / scales
    squared_norms = np.square(white).sum(1, keepdims=True)
    fourth_moments = (white * squared_norms).T @ white
    directions = np.linalg.eigh(fourth_moments).eigenvectors[:, :2]
    for _ in range(10):  # FastICA's fixed point sharpens them
        directions = white.T @ (white @ directions) ** 3 / len(white) - 3 * directions
        directions /= np.linalg.norm(directions, axis=0) + 1e-30
    lengths = np.linalg.norm(directions / scales[:, None], axis=0) + 1e-30
    return list((white @ directions / lengths).T)


def _flattest_coordinates(centred: np.ndarray) -> list[np.ndarray]:
    squares = np.square(centred)
    kurtosis = np.einsum("ij,ij->j", squares, squares) / np.maximum(squares.sum(0) ** 2, 1e-30)
    order = np.argsort(np.where(kurtosis > 0, kurtosis, np.inf))
    return list(centred[:, order[:_MOST_COORDINATES]].T)
