"""The paper's baseline for body parts: a field's own trees, with histograms in their leaves."""

import numpy as np

from pyro_disco import DecisionTreeField, FactorGraph, Factors
from pyro_disco.experiments.images.labelled import Labelled
from pyro_disco.images.data.hold_out import Tile
from pyro_disco.trees.model.forests import arity_of
from pyro_disco.trees.model.unrolling import NO_LEAF, unroll

_PRIOR_COUNT = 0.1  # of each pair of labels
_LEAST_CHANCE = 1e-3


class HistogramField:
    """The unary trees vote as a random forest. A pair's energy is minus its log frequency.

    The histograms count the same share of the pixels as the field's tables were fitted on.
    """

    def __init__(self, field: DecisionTreeField, train: Labelled) -> None:
        self._field = field
        rng = np.random.default_rng(field.random_state)
        size = len(field.classes_)
        counts = [
            np.zeros((len(forest.tests), *[size] * arity_of(forest)))
            for forest in field._fitted().forests
        ]
        for image, truth in zip(train.images, train.labels, strict=True):
            labels = np.asarray(field.encode(truth))[image > 0]
            is_drawn = rng.random(len(labels)) < (field.subsample or 1)
            for histogram, (members, leaves) in zip(counts, self._factors(image), strict=True):
                is_counted = (labels[members] >= 0).all(1) & is_drawn[members].any(1)
                np.add.at(histogram, (leaves[is_counted], *labels[members[is_counted]].T), 1)
        unary, *pairs = counts
        self._votes = unary / unary.sum(1, keepdims=True).clip(min=1)
        smoothed = [histogram + _PRIOR_COUNT for histogram in pairs]
        self._energies = [
            -np.log(histogram / histogram.sum((1, 2), keepdims=True)) for histogram in smoothed
        ]

    def graph(self, image: np.ndarray, weight: float) -> FactorGraph:
        """Over the foreground pixels, row by row."""
        (pixels, unary_leaves), *pairs = self._factors(image)
        votes = np.zeros(((image > 0).sum(), self._votes.shape[1]))
        np.add.at(votes, pixels[:, 0], self._votes[unary_leaves])
        chances = votes / self._field.factor_types_[0].num_trees
        factors = [
            Factors(members, energies=weight * tables, index=leaves)
            for (members, leaves), tables in zip(pairs, self._energies, strict=True)
            if len(members)
        ]
        return FactorGraph(logits=np.log(chances + _LEAST_CHANCE), factors=factors)

    def _factors(self, image: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each forest: its factors' foreground pixels, and the leaves that they reach."""
        structure = self._field._fitted()
        query = self._field._read("image", image, None)
        graph = unroll(structure.forests, structure.read(query.images, query.given), Tile(0))
        numbers = np.cumsum(image > 0) - 1
        return [
            (numbers[members[leaves != NO_LEAF]], leaves[leaves != NO_LEAF].astype(np.int64))
            for members, leaves in zip(graph.members, graph.leaves, strict=True)
        ]
