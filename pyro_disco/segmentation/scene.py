"""What a part sees of an image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.patches import Patch, aligned_patches
from pyro_disco.segmentation.encoder.feature_map import FeatureMap

LARGEST_WHOLE_IMAGE = 2**20  # pixels
# By the number of axes: a core's side, and its halo.
PATCHES = {2: (768, 128), 3: (64, 32)}


class Scene(NamedTuple):
    image: np.ndarray  # (*shape, channel), without holes
    given: np.ndarray  # (*shape) label indices, and −1 where unknown
    patch: Patch  # where it lies in the whole image
    features: FeatureMap | None = None  # of the encoder
    variants: tuple[FeatureMap, ...] = ()  # of changed copies of the image, to train on


def patch_by_patch(predict: Callable[[Scene], np.ndarray], scene: Scene) -> np.ndarray:
    """``predict(scene)``, (*shape, L), in parts if the image is large."""
    image, given, _, features, _ = scene
    if given.size <= LARGEST_WHOLE_IMAGE:
        return predict(scene)
    results = np.empty(0)
    for patch in aligned_patches(given.shape, *PATCHES[given.ndim]):
        window = patch.window
        solved = predict(
            Scene(image[window], given[window], patch, features and features.within(window))
        )
        if not results.size:
            results = np.empty((*given.shape, solved.shape[-1]), np.float32)
        results[patch.core] = solved[patch.inner]
    return results
