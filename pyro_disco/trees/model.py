"""A fitted field's structure, and how it turns images into factor graphs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pyro_disco.fields.factors import Factors
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.threads import thread_map
from pyro_disco.trees.boosting import Ensemble
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.patches import Patch
from pyro_disco.trees.stages import apply_stage, num_marginal_planes
from pyro_disco.trees.tiles import Tile
from pyro_disco.trees.unrolled import Tables, energies_of, route_factors

_OFF_BACKGROUND = 40
NUM_SWEEPS = 50  # of each chain at prediction


def default_chains(num_labels: int) -> int:
    """The chains' own variance adds to the Brier score, and binary chains are cheap."""
    return 64 if num_labels == 2 else 16


@dataclass(frozen=True)
class Structure:
    """All that is fixed once the trees are grown."""

    features: FeatureTests
    factor_types: list[FactorType]
    stages: list[Ensemble]
    forests: list[Forest]
    num_labels: int
    background_label: int  # −1 if the background has no class
    expects_given: bool

    def fingerprint(self) -> bytes:
        """Of the trees. Users' state dicts hold it, so its definition must not change."""
        digest = hashlib.sha256()
        for forest in (*(stage.forest for stage in self.stages), *self.forests):
            for array in (forest.offsets, forest.tests, forest.thresholds, forest.left_children):
                digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.digest()[:16]

    def known_labels(self, background: np.ndarray, given: np.ndarray) -> np.ndarray:
        return np.where(background & (given < 0), self.background_label, given)

    def read(
        self,
        images: Sequence[np.ndarray],
        given: Sequence[np.ndarray],
        patches: Sequence[Patch] | None = None,
        labels: Sequence[np.ndarray] | None = None,
    ) -> Dataset:
        """The images' planes, with the boosted stages run on them."""
        spare = num_marginal_planes(self.features, self.num_labels) if self.stages else 0
        data = Dataset.build(self.features, images, labels or given, given, self.num_labels, spare, patches)
        for stage in self.stages:
            apply_stage(data, stage, self.features)
        return data

    def graph(
        self, weights: Tables, images: Sequence[np.ndarray], given: Sequence[np.ndarray], batch_shape: tuple[int, ...]
    ) -> FactorGraph:
        """The graph of images of one size. Factors among pixels given in all of them are constant, and left out."""
        data, shape = self.read(images, given), images[0].shape[:-1]
        is_free = np.logical_not(data.is_given.reshape(len(images), *shape).all(0))
        background = np.stack([data.background_of(image).ravel() for image in range(len(images))])
        groups = []
        for forest, tables in zip(self.forests, energies_of(self.forests, weights).nodes, strict=True):
            routed = thread_map(partial(route_factors, forest, data, is_free=is_free), map(Tile, range(len(images))))
            members, leaves = routed[0][0], np.stack([leaves for _, leaves in routed]).view(np.int32)
            if background.any():  # factors that touch it get a table of zeros
                leaves[background[:, members].any(2)] = len(tables)
                tables = torch.cat([tables, torch.zeros_like(tables[:1])])
            index = torch.from_numpy(leaves).reshape(*batch_shape, len(members))
            groups.append(Factors.trusted(torch.from_numpy(members), tables, index))
        unary = weights.trust * torch.from_numpy(data.base).to(weights.trust)
        if background.any():  # a finite penalty holds it, so that a labelled hole in a depth image has a likelihood
            is_wrong = background.reshape(-1, 1) & (np.arange(self.num_labels) != max(self.background_label, 0))
            unary = unary + _OFF_BACKGROUND * torch.from_numpy(is_wrong).to(unary)
        graph = FactorGraph._from_checked(unary.reshape(*batch_shape, -1, self.num_labels), groups, shape, NUM_SWEEPS)
        known = np.stack(given).reshape(graph.shape())
        return graph.clamp(known) if (known >= 0).any() else graph
