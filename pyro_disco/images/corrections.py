"""Spread a given label that contradicts the prediction over the region that it lies in.

The region ends where the image, or the prediction, changes. Distances are those of the cheapest
path, so they grow little within a region and much across an edge.
"""

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import dijkstra

from pyro_disco.images.no_data import filled, is_in_bulk
from pyro_disco.images.patches import cut_into_patches

_PATCHES = {2: (512, 128), 3: (48, 24)}  # by the number of axes: a core's side, and its halo
_BLUR = 1.0
_COST_OF_A_STEP = 0.008
_COST_OF_AN_EDGE = 1.0  # for each standard deviation of the image
_COST_OF_ANOTHER_PREDICTION = 1.5
_MOST_WEIGHT = 0.95
_FARTHEST = 1.6


def find_corrections(given: np.ndarray, unaided: np.ndarray) -> np.ndarray:
    """(*shape), where ``unaided`` (*shape, L) was predicted without the given labels."""
    return (given >= 0) & unaided.any(-1) & (given != unaided.argmax(-1))


def spread_corrections(
    image: np.ndarray, given: np.ndarray, unaided: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Mend ``probabilities`` in place. A given label that agrees stops a correction."""
    is_correction = find_corrections(given, unaided)
    for patch in cut_into_patches(given.shape, *_PATCHES[given.ndim]):
        window = patch.window
        if not is_correction[window].any():
            continue
        steps = _steps(image[window], unaided[window])
        sources = np.flatnonzero(given[window] >= 0)
        distances, _, nearest = dijkstra(
            steps, False, sources, return_predecessors=True, limit=_FARTHEST, min_only=True
        )
        nearest = nearest.clip(min=0)  # those out of reach are infinitely far
        weights = _MOST_WEIGHT * np.exp(-(distances**4)) * is_correction[window].ravel()[nearest]
        weights = weights.reshape(patch.shape)[patch.inner][..., None]
        labels = given[window].ravel()[nearest].reshape(patch.shape)[patch.inner]
        own = probabilities[patch.core]
        corrected = (labels[..., None] == np.arange(own.shape[-1])) * own.any(-1, keepdims=True)
        own += weights * (corrected - own)
    return probabilities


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
    entries = np.concatenate([[], *costs]), tuple(own.astype(np.int32) for own in pairs)
    return sparse.csr_array(entries, shape=(numbers.size, numbers.size))


def _standardised(image: np.ndarray) -> np.ndarray:
    values = filled(image).astype(np.float32)
    spreads = [own[is_in_bulk(own)].std() or 1 for own in np.moveaxis(values, -1, 0)]
    return values / np.array(spreads, np.float32)
