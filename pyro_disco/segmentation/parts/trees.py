"""Trees, as a part: those that learn from strokes, and the boosted ones of format 3."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pyro_disco.segmentation.parts.base import Arrays, Task
from pyro_disco.segmentation.scene import Scene
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Stage, set_energies
from pyro_disco.trees.serialization import stage_from_arrays, stage_to_arrays


@dataclass(frozen=True)
class BoostedTrees:
    features: IntensityTests
    ensemble: Stage
    num_labels: int

    def logits(self, scene: Scene) -> np.ndarray:
        image, given, patch, *_ = scene
        known = [given]
        table = PixelTable.build(self.features, [image], known, known, self.num_labels, 0, [patch])
        set_energies(table, self.ensemble, ~table.is_given)
        return -table.view(table.boosted, 0)

    def save(self) -> tuple[dict[str, Any], Arrays]:
        return {}, stage_to_arrays("trees", self.ensemble, self.num_labels)

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        sizes = task.features.num_axes, task.features.num_planes, task.num_labels
        return cls(task.features, stage_from_arrays("trees", arrays, *sizes), task.num_labels)
