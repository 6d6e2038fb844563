"""The paper's baseline for body parts: a forest, with pairwise energies from the histograms in
trees' leaves.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from pyro_disco import FactorGraph, Factors
from pyro_disco.experiments.images.forest import PixelForest, look_up
from pyro_disco.experiments.images.labelled import Labelled
from pyro_disco.runtime.threads import thread_map

Step = tuple[int, int]
_PAIRS_PER_TREE = 10_000
_FAR = 8  # the background's depth, in typical depths


class DepthProbes:
    """Differences of depth at random, normal offsets that shrink with distance."""

    def __init__(self, train: Labelled, count: int, rng: np.random.Generator) -> None:
        self._typical = float(
            np.median(np.concatenate([image[image > 0] for image in train.images]))
        )
        self._offsets = rng.normal(size=(2, 2, count)) * rng.choice([0, 4, 12, 30], (2, 1, count))

    def __call__(
        self, image: np.ndarray, rows: np.ndarray, columns: np.ndarray, step: Step = (0, 0)
    ) -> np.ndarray:
        depth = np.where(image > 0, image / self._typical, _FAR).astype(np.float32)

        def probe(rows: np.ndarray, columns: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            down, across = np.rint(offsets[:, None] / depth[rows, columns, None]).astype(np.int32)
            return look_up(depth, rows[:, None] + down, columns[:, None] + across)

        return probe(rows, columns, self._offsets[0]) - probe(
            rows + step[0], columns + step[1], self._offsets[1]
        )


class HistogramField:
    def __init__(
        self, train: Labelled, steps: Sequence[Step], num_trees: int, num_probes: int, seed: int
    ) -> None:
        rng = np.random.default_rng(seed)
        self._forest = PixelForest(
            DepthProbes(train, 2 * num_probes, rng),
            train,
            num_trees,
            2000 * min(len(train), 200),
            seed,
        )
        self._probes = DepthProbes(train, num_probes // 2, rng)
        self._pairs = dict(
            zip(
                steps,
                thread_map(lambda step: self._fit_pairs(train, step, seed), steps),
                strict=True,
            )
        )

    def graph(self, image: np.ndarray, steps: Sequence[Step], weight: float) -> FactorGraph:
        """Over the foreground pixels, row by row."""
        numbers = np.cumsum(image > 0).reshape(image.shape) - 1
        factors = []
        for step in steps:
            tree, tables = self._pairs[step]
            rows, columns = _pairs_within(image > 0, step)
            if len(rows):
                variables = np.column_stack(
                    [numbers[rows, columns], numbers[rows + step[0], columns + step[1]]]
                )
                leaves = tree.apply(self._probes(image, rows, columns, step))
                factors.append(Factors(variables, energies=weight * tables, index=leaves))
        return FactorGraph(
            logits=np.log(self._forest.probabilities(image, image > 0)[image > 0] + 1e-3),
            factors=factors,
        )

    def _fit_pairs(
        self, train: Labelled, step: Step, seed: int
    ) -> tuple[DecisionTreeClassifier, np.ndarray]:
        """The tree grows on a sample of the pairs, and its leaves count them all."""
        size = self._forest.num_labels
        features = []
        joint = []
        for image, truth in zip(train.at_most(200).images, train.at_most(200).labels, strict=True):
            rows, columns = _pairs_within(truth >= 0, step)
            features.append(self._probes(image, rows, columns, step))
            joint.append(
                truth[rows, columns].astype(int) * size + truth[rows + step[0], columns + step[1]]
            )
        x = np.vstack(features)
        y = np.concatenate(joint)
        tree = DecisionTreeClassifier(criterion="entropy", max_depth=5, random_state=seed)
        sample = slice(None, None, 1 + len(y) // _PAIRS_PER_TREE)
        counts = np.full(
            (
                tree.set_params(max_features=0.3).fit(x[sample], y[sample]).tree_.node_count,
                size * size,
            ),
            0.1,
        )
        np.add.at(counts, (tree.apply(x), y), 1)
        return tree, -np.log(counts / counts.sum(1, keepdims=True)).reshape(-1, size, size)


def _pairs_within(mask: np.ndarray, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """The first pixels of the pairs that lie in ``mask``."""
    rows, columns = np.nonzero(mask)
    both = look_up(np.pad(mask, 1), rows + step[0] + 1, columns + step[1] + 1)
    return rows[both], columns[both]
