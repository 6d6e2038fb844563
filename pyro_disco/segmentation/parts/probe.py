"""A linear probe of the encoder's features, with trees for the fine detail, as a part."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.ndimage import gaussian_filter

from pyro_disco.runtime.checks import require
from pyro_disco.segmentation.parts.base import Arrays, Task
from pyro_disco.segmentation.parts.trees import BoostedTrees
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.inputs import centres

# Saved models rest on these.
_WEIGHT_OF_TREES = 1.5
_WEIGHT_OF_THEIR_BLUR = -1.3
_BLUR = 2  # pixels


@dataclass(frozen=True)
class Probe:
    """Features tell regions apart better than trees do, and are too coarse to place an edge."""

    trees: BoostedTrees
    slopes: np.ndarray  # (feature, L)

    def logits(self, scene: Scene) -> np.ndarray:
        assert scene.features is not None
        coarse = scene.features.at(list(map(centres, scene.given.shape)), self.slopes)
        fine = self.trees.logits(scene._replace(given=np.full_like(scene.given, -1)))
        blur = gaussian_filter(fine, _BLUR, axes=range(scene.given.ndim))
        return coarse.numpy() + _WEIGHT_OF_TREES * fine + _WEIGHT_OF_THEIR_BLUR * blur

    def save(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = self.trees.save()
        return settings, arrays | {"slopes": self.slopes}

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        slopes = arrays["slopes"].astype(np.float32)
        require(
            task.num_features and slopes.shape == (task.num_features, task.num_labels), "slopes"
        )
        require(np.isfinite(slopes).all(), "slopes")
        return cls(BoostedTrees.load(task, settings, arrays), slopes)
