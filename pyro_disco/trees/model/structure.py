"""All of a field that is fixed once its trees are grown."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyro_disco.images.data.patches import Patch
from pyro_disco.trees.compiled.layout import Forest, ObliviousTrees
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.features.marginals import num_marginal_planes
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.stages import Ensemble, Stage, apply_stage


@dataclass(frozen=True)
class Structure:
    features: FeatureTests
    factor_types: list[FactorType]
    stages: list[Stage]
    forests: list[Forest]
    num_labels: int
    background_label: int  # −1 if the background has no class
    expects_given: bool
    mean_field_share: float | None = None  # of the tables, if it gives the marginals

    def read(
        self,
        images: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        patches: Sequence[Patch] | None = None,
        labels: Sequence[np.ndarray] | None = None,
    ) -> PixelTable:
        """The images' planes, with the boosted stages run on them."""
        spare = num_marginal_planes(self.features, self.num_labels) if self.stages else 0
        table = PixelTable.build(
            self.features, images, labels or given, given, self.num_labels, spare, patches
        )
        for stage in self.stages:
            apply_stage(table, stage, self.features)
        return table

    def known_labels(self, is_background: np.ndarray, given: np.ndarray) -> np.ndarray:
        return np.where(is_background & (given < 0), self.background_label, given)

    def fingerprint(self) -> bytes:
        """Of the trees. Users' state dicts hold it, so its definition must not change."""
        digest = hashlib.sha256()
        for trees in (*self.stages, *self.forests):
            for array in _shape_of(trees):
                digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.digest()[:16]


def _shape_of(trees: Stage | Forest) -> tuple[np.ndarray, ...]:
    if isinstance(trees, ObliviousTrees):
        return trees.tests, trees.thresholds
    forest = trees.forest if isinstance(trees, Ensemble) else trees
    return forest.offsets, forest.tests, forest.thresholds, forest.left_children
