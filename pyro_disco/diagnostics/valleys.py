"""Split points at the dips in their density."""

from itertools import combinations

import numpy as np

_NUM_DIRECTIONS = 6
_MOST_COORDINATES = 16
_POINTS_PER_FITTED_DIRECTION = 30
_SIGNIFICANCE = 4.0  # standard errors, high because many directions and widths are tried
_DOUBT = 0.8  # more of them for a valley that is not empty, as chance makes many of those
_DEEPEST_SHARE = 0.45  # a valley holds at most this share of the lower peak


def assign_modes(points: np.ndarray, blur: float, rng: np.random.Generator) -> np.ndarray:
    """Number the groups of points (draw, coordinate), which are in time order.

    ``blur`` is noise to add, so that the steps between labels do not count as dips.
    """
    assignments, pending = np.zeros(len(points), int), [np.arange(len(points))]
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
    """A cut between two modes may pass through a third, whose halves have no valley between them."""
    for first, second in combinations(range(assignments.max() + 1), 2):
        in_first, in_second = assignments == first, assignments == second
        if assignments.max() > 1 and in_first.any() and in_second.any():
            both = points[in_first | in_second]
            if _split(both, blur, rng) is None:
                assignments[in_second] = first
    return np.unique(assignments, return_inverse=True)[1]


def _projections(centred: np.ndarray) -> list[np.ndarray]:
    """Onto unit vectors: principal axes, their diagonals, the flattest directions and the flattest coordinates."""
    principal = _principal_components(centred)
    axes = list(principal.T)
    axes += [(a + sign * b) / np.sqrt(2) for a, b in combinations(axes[:3], 2) for sign in (1, -1)]
    if centred.shape[1] > 1:
        axes += _flattest(principal[:, : max(len(centred) // _POINTS_PER_FITTED_DIRECTION, 1)])
        squares = np.square(centred)
        kurtosis = np.einsum("ij,ij->j", squares, squares) / np.maximum(squares.sum(0) ** 2, 1e-30)
        axes += list(
            centred[:, np.argsort(np.where(kurtosis > 0, kurtosis, np.inf))[:_MOST_COORDINATES]].T
        )
    return axes


def _principal_components(centred: np.ndarray) -> np.ndarray:
    """By subspace iteration, from a start that does not depend on the order of the coordinates."""
    size = min(3 * _NUM_DIRECTIONS, *centred.shape)
    basis = np.random.default_rng(0).normal(size=(len(centred), size)).astype(centred.dtype)
    for _ in range(3):
        basis = np.linalg.qr(centred @ (basis.T @ centred).T)[0]
    small = basis.T @ centred
    variances, rotation = np.linalg.eigh(small @ small.T)
    kept = np.flatnonzero(variances > 1e-6 * variances[-1])[::-1][:_NUM_DIRECTIONS]
    return basis @ rotation[:, kept] * np.sqrt(variances[kept])


def _flattest(principal: np.ndarray) -> list[np.ndarray]:
    """Modes may differ in a direction of little variance. The eigenvectors of the fourth moments find it."""
    scales = principal.std(0)
    white = principal / scales
    directions = np.linalg.eigh((white * np.square(white).sum(1, keepdims=True)).T @ white)[1][
        :, :2
    ]
    for _ in range(10):  # FastICA's fixed point sharpens them
        directions = white.T @ (white @ directions) ** 3 / len(white) - 3 * directions
        directions /= np.linalg.norm(directions, axis=0) + 1e-30
    return list(
        (white @ directions / (np.linalg.norm(directions / scales[:, None], axis=0) + 1e-30)).T
    )


def _deepest_valley(values: np.ndarray) -> tuple[float, float]:
    """The significance and place of the window that holds fewest values against the fullest on either side."""
    best = (0.0, 0.0)
    for low, high in np.quantile(values, [[0.005, 0.995], [0.05, 0.95]]):
        margin = (high - low) / 4  # room for the outer modes' windows
        counts, edges = np.histogram(
            values.astype(np.float64), 192, (low - margin, high + margin + 1e-9)
        )
        for width in (2, 4, 8, 16, 32, 48):
            windows = np.convolve(counts, np.ones(width), "valid")
            left, right = np.maximum.accumulate(windows), np.maximum.accumulate(windows[::-1])[::-1]
            peaks, valleys = (
                np.minimum(left[: -2 * width], right[2 * width :]),
                windows[width:-width],
            )
            strengths = (peaks - valleys) / np.sqrt(peaks + valleys + 1) - _DOUBT * (valleys > 1)
            strengths *= valleys <= _DEEPEST_SHARE * peaks
            if strengths.max() > max(best[0], _SIGNIFICANCE):
                ties = np.flatnonzero(strengths == strengths.max())
                place = edges[ties[len(ties) // 2] + width + width // 2]
                best = max(
                    best,
                    (strengths.max() / np.sqrt(_correlation_time(values, values > place)), place),
                )
    return best


def _correlation_time(values: np.ndarray, above: np.ndarray) -> float:
    """Of the steps within either side. Slow chains leave clumps, which weigh less than independent draws do.

    It is 1 if the gap between the sides is so wide that no clumping could explain it.
    """
    if above.all() or not above.any():
        return np.inf
    residuals = values - np.where(above, values[above].mean(), values[~above].mean())
    correlation = np.clip(
        residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-300), 0, 0.999
    )
    steps = abs(np.diff(values))[above[1:] == above[:-1]]
    inner_gap = np.quantile(values[above], 0.02) - np.quantile(values[~above], 0.98)
    is_leap = (
        len(steps) > 0
        and inner_gap > 3 * np.quantile(steps, 0.9)
        and inner_gap > residuals.std() / 2
    )
    return 1.0 if is_leap else (1 + correlation) / (1 - correlation)
