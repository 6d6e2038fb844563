"""A fitted DiscoField's probabilities for each pixel."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import nn

from pyro_disco.images.data.patches import Patch, aligned_patches, whole
from pyro_disco.images.io.no_data import filled, lacks_data
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.parts.base import Part

LARGEST_WHOLE_IMAGE = 2**20  # pixels
# By the number of axes: a core's side, and its halo.
PATCHES = {2: (768, 128), 3: (64, 32)}


class Marginals(nn.Module):
    def __init__(self, parts: Mapping[str, Part], blend: Blend) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)  # so that torch knows those that are modules
        self.blend = blend

    @property
    def parts(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in self.blend.weights}

    def forward(self, image: np.ndarray, given: np.ndarray) -> np.ndarray:
        """(*shape, L), from (*shape, channel) and label indices (*shape) with −1 where unknown."""
        probabilities = patch_by_patch(self._blended, filled(image), given, whole(given.shape))
        probabilities[lacks_data(image)] = 0
        return with_given(probabilities, given)

    def _blended(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
        logits = {name: part.logits(image, given, patch) for name, part in self.parts.items()}
        return self.blend(logits)


def patch_by_patch(
    predict: Callable[[np.ndarray, np.ndarray, Patch], np.ndarray],
    image: np.ndarray,
    given: np.ndarray,
    origin: Patch,
) -> np.ndarray:
    """``predict(image, given, origin)``, (*shape, L), in parts if the image is large."""
    if given.size <= LARGEST_WHOLE_IMAGE:
        return predict(image, given, origin)
    results = np.empty(0)
    for patch in aligned_patches(given.shape, *PATCHES[given.ndim]):
        solved = predict(image[patch.window], given[patch.window], patch)
        if not results.size:
            results = np.empty((*given.shape, solved.shape[-1]), np.float32)
        results[patch.core] = solved[patch.inner]
    return results


def with_given(probabilities: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Make the given labels certain, in place."""
    is_given = given >= 0
    probabilities[is_given] = np.eye(probabilities.shape[-1])[given[is_given]]
    return probabilities
