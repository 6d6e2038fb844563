"""The baseline: scikit-learn's random forest on each pixel's surroundings."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier

from pyro_disco.experiments.images.labelled import Labelled
from pyro_disco.runtime.threads import thread_map

Describe = Callable[
    [np.ndarray, np.ndarray, np.ndarray], np.ndarray
]  # image, rows, columns → (pixel, feature)


class PixelForest:
    def __init__(
        self, describe: Describe, train: Labelled, num_trees: int, max_pixels: int, seed: int
    ) -> None:
        rng = np.random.default_rng(seed)
        masks = train.targets()
        share = max_pixels / sum(mask.sum() for mask in masks)
        masks = [mask & (rng.random(mask.shape) < share) for mask in masks]
        x = np.vstack(
            [
                describe(image, *np.nonzero(mask))
                for image, mask in zip(train.images, masks, strict=True)
            ]
        )
        y = np.concatenate([truth[mask] for truth, mask in zip(train.labels, masks, strict=True)])
        forest = RandomForestClassifier(
            num_trees, min_samples_leaf=2, n_jobs=torch.get_num_threads(), random_state=seed
        )
        self._describe = describe
        self._forest = forest.fit(x, y).set_params(n_jobs=1)
        self.num_labels = max(int(truth.max()) for truth in train.labels) + 1

    def probabilities(self, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """(H, W, L), and zero outside ``mask``."""
        result = np.zeros((*mask.shape, self.num_labels), np.float32)
        rows, columns = np.nonzero(mask)
        if len(rows):
            found = self._forest.predict_proba(self._describe(image, rows, columns))
            result[rows[:, None], columns[:, None], self._forest.classes_] = found
        return result

    def predict(self, part: Labelled) -> list[np.ndarray]:
        """Each target's likeliest label."""
        given = part.given or [np.array(-1)] * len(part)
        tasks = zip(part.images, part.targets(), given, strict=True)
        return thread_map(
            lambda task: np.where(task[1], self.probabilities(*task[:2]).argmax(2), task[2]), tasks
        )


def look_around(
    planes: np.ndarray, rows: np.ndarray, columns: np.ndarray, steps: Sequence[int]
) -> np.ndarray:
    """(pixel, feature): the planes (H, W, C) at each pair of steps from the pixels, clamped to the
    image.
    """
    down, across = np.array(list(product(steps, steps))).T
    found = look_up(planes, rows[:, None] + down, columns[:, None] + across)
    return found.reshape(len(rows), len(down) * planes.shape[2]).astype(np.float32)


def look_up(planes: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return planes[rows.clip(0, planes.shape[0] - 1), columns.clip(0, planes.shape[1] - 1)]
