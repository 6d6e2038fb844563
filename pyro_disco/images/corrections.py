"""Spread a given label that contradicts the prediction over the region that it lies in.

The region ends where the image, or the prediction, changes. Distances are those of the cheapest
path, so they grow little within a region and much across an edge.
"""

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter, label
from scipy.sparse.csgraph import dijkstra

from pyro_disco.images.data.patches import cut_into_patches
from pyro_disco.images.io.no_data import filled, is_in_bulk

_PATCHES = {2: (512, 128), 3: (48, 24)}  # by the number of axes: a core's side, and its halo
_BLUR = 1.0
_COST_OF_A_STEP = 0.01
_COST_OF_AN_EDGE = 1.0  # for each standard deviation of the image
_COST_OF_ANOTHER_PREDICTION = 1.5
_LEAD = 1.0
_LEAST_CHANCE = 1e-5
_MOST_OF_BACKGROUND = 2000  # pixels
_COST_OF_FLOODING = 8
_FARTHEST = 1.6


def spread_corrections(
    image: np.ndarray, given: np.ndarray, unaided: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Mend ``probabilities`` in place. ``unaided`` was predicted without the given labels.

    A region gains the log odds that its correction lacked, so what was surer than that stays.
    """
    is_correction = (given >= 0) & unaided.any(-1) & (given != unaided.argmax(-1))
    for patch in cut_into_patches(given.shape, *_PATCHES[given.ndim]):
        window = patch.window
        if not is_correction[window].any():
            continue
        distances, nearest = _distances(
            image[window], given[window], unaided[window], is_correction[window]
        )
        is_reached = np.isfinite(distances[patch.inner])
        sources = np.unravel_index(nearest[patch.inner][is_reached], patch.shape)
        labels = given[window][sources]
        weights = np.exp(-(distances[patch.inner][is_reached] ** 4))
        gains = weights * _shortfall(unaided[window][sources], labels)
        core = probabilities[patch.core]
        core[is_reached] = _raised(core[is_reached], labels, gains)
    return probabilities


def _distances(
    image: np.ndarray, given: np.ndarray, unaided: np.ndarray, is_correction: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each (*shape): how far the nearest given pixel is, and its flat number.

    The distance is infinite unless that pixel is a correction, and the own one is free.
    """
    distances, _, nearest = dijkstra(
        _steps(image, unaided),
        directed=False,
        indices=np.flatnonzero(given >= 0),
        return_predecessors=True,
        limit=_FARTHEST,
        min_only=True,
    )
    nearest = nearest.clip(min=0).reshape(given.shape)
    is_open = is_correction.ravel()[nearest] & (given < 0) & unaided.any(-1)
    distances = np.where(is_open, distances.reshape(given.shape), np.inf)

    # A faint object that looks like the background has no edge, and would flood the image.
    predicted = unaided.argmax(-1)
    is_background = predicted == np.bincount(predicted.ravel()).argmax()
    strokes = label(is_correction, np.ones((3,) * given.ndim))[0].ravel()[nearest]
    sizes = np.bincount(strokes.ravel(), (is_background & (distances < 1)).ravel())
    distances[sizes[strokes] > _MOST_OF_BACKGROUND] *= _COST_OF_FLOODING
    return distances, nearest


def _shortfall(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The log odds that each label lacks to lead."""
    of_label = probabilities[np.arange(len(labels)), labels]
    return np.log(probabilities.max(1) / np.maximum(of_label, _LEAST_CHANCE)) + _LEAD


def _raised(probabilities: np.ndarray, labels: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """(pixel, L)"""
    places = np.arange(len(labels)), labels
    odds = probabilities.astype(float)
    odds[places] = np.maximum(odds[places], _LEAST_CHANCE) * np.exp(gains)
    return odds / odds.sum(1, keepdims=True)


def _steps(image: np.ndarray, unaided: np.ndarray) -> sparse.csr_array:
    """(pixel, pixel): the cost of going to a neighbour."""
    shape = image.shape[:-1]
    axes = tuple(range(len(shape)))
    smooth = gaussian_filter(_standardised(image), _BLUR, mode="nearest", axes=axes)
    numbers = np.arange(smooth[..., 0].size).reshape(shape)
    costs = []
    starts = []
    ends = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        edges = np.sqrt((np.diff(smooth, axis=axis) ** 2).mean(-1))
        above_noise = np.maximum(edges - np.median(edges), 0)
        change = abs(np.diff(unaided, axis=axis)).sum(-1) / 2
        cost = _COST_OF_AN_EDGE * above_noise + _COST_OF_ANOTHER_PREDICTION * change
        costs.append(_COST_OF_A_STEP + cost.ravel())
        starts.append(np.delete(numbers, -1, axis).ravel())
        ends.append(np.delete(numbers, 0, axis).ravel())
    pairs = np.concatenate([[], *starts]), np.concatenate([[], *ends])
    entries = np.concatenate([[], *costs]), tuple(ends.astype(np.int32) for ends in pairs)
    return sparse.csr_array(entries, shape=(numbers.size, numbers.size))


def _standardised(image: np.ndarray) -> np.ndarray:
    values = filled(image).astype(np.float32)
    spreads = [channel[is_in_bulk(channel)].std() or 1 for channel in np.moveaxis(values, -1, 0)]
    return values / np.array(spreads, np.float32)
