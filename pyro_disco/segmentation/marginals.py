"""A fitted DiscoField's probabilities for each pixel."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import nn

from pyro_disco.images.data.patches import whole
from pyro_disco.images.io.no_data import filled, lacks_data
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.encoder.encoder import Encoder
from pyro_disco.segmentation.parts.base import Part
from pyro_disco.segmentation.scene import Scene, patch_by_patch


class Marginals(nn.Module):
    encoder: Encoder | None = None  # older pickles lack it

    def __init__(
        self, parts: Mapping[str, Part], blend: Blend, encoder: Encoder | None = None
    ) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)  # so that torch knows those that are modules
        self.blend = blend
        self.encoder = encoder

    @property
    def parts(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in self.blend.weights}

    def forward(
        self, image: np.ndarray, given: np.ndarray, note_unlikeness: Callable[[float], None]
    ) -> np.ndarray:
        """(*shape, L), from (*shape, channel) and label indices (*shape) with −1 where unknown."""
        pixels = filled(image)
        features = self.encoder(pixels) if self.encoder else None
        if features and self.encoder and self.encoder.content:
            note_unlikeness(self.encoder.content.unlikeness(features, lacks_data(image)))
        by_slices = any(getattr(part, "by_slices", False) for part in self.parts.values())
        scene = Scene(pixels, given, whole(given.shape), features)
        probabilities = patch_by_patch(self._blended, scene, by_slices)
        probabilities[lacks_data(image)] = 0
        return with_given(probabilities, given)

    def _blended(self, scene: Scene) -> np.ndarray:
        logits = {name: part.logits(scene) for name, part in self.parts.items()}
        (name, first), *_ = logits.items()
        if first.ndim == scene.image.ndim:
            return self.blend(logits)
        # The mean of the members' probabilities has the bias that their held-out images showed.
        return np.asarray(sum(self.blend({name: one}) for one in first) / np.float32(len(first)))


def with_given(probabilities: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Make the given labels certain, in place."""
    is_given = given >= 0
    probabilities[is_given] = np.eye(probabilities.shape[-1])[given[is_given]]
    return probabilities
