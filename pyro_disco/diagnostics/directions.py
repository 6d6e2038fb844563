"""The directions along which to look for a dip in the density of some points."""

from itertools import combinations

import numpy as np
from sklearn.utils.extmath import randomized_svd

_NUM_DIRECTIONS = 6
_MOST_COORDINATES = 16
_POINTS_PER_FITTED_DIRECTION = 30


def projections(centred: np.ndarray) -> list[np.ndarray]:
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
