"""Boosted trees, as a part."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyro_disco.images.data.patches import Patch
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.parts.base import Arrays, Fitted, Task, Training
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Stage, join_stages, set_energies
from pyro_disco.trees.serialization import stage_from_arrays, stage_to_arrays


@dataclass(frozen=True)
class BoostedTrees:
    features: IntensityTests
    ensemble: Stage
    num_labels: int

    @classmethod
    def fit(cls, task: Task, training: Training) -> Fitted:
        """A set for each fold, whose held-out tiles say when to stop. New images get their mean."""
        from pyro_disco.trees.training.cross_fitting import boost_among  # prediction needs none

        training.bar.set_description("Boosting trees")
        features = task.features
        rngs = training.rng.spawn(len(training.folds))

        def boost(number: int) -> BoostedTrees:
            train, held_out = training.folds[number]
            table = PixelTable.of_examples(features, training.examples.shared, task.num_labels)
            masks = table.targets_in(train), table.targets_in(held_out or train)
            ensemble = boost_among(table, *masks, features, features.banks(), rngs[number])
            return cls(features, ensemble, task.num_labels)

        by_fold = current_team().map(boost, range(len(training.folds)))
        ensembles = [trees.ensemble for trees in by_fold]
        share = 1 / len(ensembles)
        return Fitted(by_fold, lambda: replace(by_fold[0], ensemble=join_stages(ensembles, share)))

    def logits(self, image: np.ndarray, given: np.ndarray, patch: Patch) -> np.ndarray:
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
