"""What a part sees of an image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.patches import Patch, aligned_patches, whole
from pyro_disco.segmentation.encoder.feature_map import FeatureMap

LARGEST_WHOLE_IMAGE = 2**20  # pixels
# By the number of axes: a core's side, and its halo.
PATCHES = {2: (768, 128), 3: (64, 32)}
_OF_THICK_SLICES = (6, 1)


class Scene(NamedTuple):
    image: np.ndarray  # (*shape, channel), without holes
    given: np.ndarray  # (*shape) label indices, and −1 where unknown
    patch: Patch  # where it lies in the whole image
    features: FeatureMap | None = None  # of the encoder
    variants: tuple[FeatureMap, ...] = ()  # of changed copies of the image, to train on

    def slices(self) -> list["Scene"]:
        """Of a volume. Each has the channels of the slice before it, its own, and the next's."""
        last = len(self.image) - 1
        return [
            Scene(
                np.concatenate(
                    [self.image[np.clip(place + step, 0, last)] for step in (-1, 0, 1)], -1
                ),
                given,
                whole(given.shape),
                self.features and self.features.slice(place),
                tuple(variant.slice(place) for variant in self.variants),
            )
            for place, given in enumerate(self.given)
        ]


def patch_by_patch(
    predict: Callable[[Scene], np.ndarray], scene: Scene, by_slices: bool = False
) -> np.ndarray:
    """``predict(scene)``, (*shape, L), in parts if the image is large."""
    image, given, _, features, _ = scene
    if given.size <= LARGEST_WHOLE_IMAGE:
        return predict(scene)
    results = np.empty(0)
    by_axis = (
        [_OF_THICK_SLICES, *[PATCHES[2]] * 2] if by_slices else [PATCHES[given.ndim]] * given.ndim
    )
    for patch in aligned_patches(given.shape, *zip(*by_axis, strict=True)):
        window = patch.window
        solved = predict(
            Scene(image[window], given[window], patch, features and features.within(window))
        )
        if not results.size:
            results = np.empty((*given.shape, solved.shape[-1]), np.float32)
        results[patch.core] = solved[patch.inner]
    return results
