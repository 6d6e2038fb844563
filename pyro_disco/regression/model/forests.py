"""Boosted trees as flat arrays. They predict each output's mean."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.regression.compiled.routing import sum_leaves
from pyro_disco.regression.reading.categories import RARE

_STEP = 0.25  # in sds of an input: wide enough to average over many thresholds


class Forest(NamedTuple):
    roots: np.ndarray  # (tree,)
    columns: np.ndarray  # (node,)
    values: np.ndarray  # (node,)
    children: np.ndarray  # (node, 2)
    encodings: np.ndarray  # (categorical column, 1 + code): the number that the trees read

    def predict(self, compact: np.ndarray) -> np.ndarray:
        return self.predict_encoded(encode(compact, self.encodings))

    def predict_encoded(self, rows: np.ndarray) -> np.ndarray:
        return sum_leaves(rows, self.roots, self.columns, self.values, self.children)


def encode(compact: np.ndarray, encodings: np.ndarray) -> np.ndarray:
    """In float32, as in training, so that no value crosses a threshold."""
    rows = np.array(compact, np.float32, order="C")
    first_code = rows.shape[1] - len(encodings)
    for column, numbers in enumerate(encodings, first_code):
        rows[:, column] = numbers[rows[:, column].astype(int) - RARE]
    return rows


def predict_by_forests(forests: list[list[Forest]], compact: Tensor, num_numeric: int) -> Tensor:
    """(row, output), each the mean over its folds.

    Trees are flat between their steps, so the gradient is their slope across many steps.
    """
    if not forests:
        return compact[:, :0]
    rows = compact.detach().numpy()
    results = _means(forests, rows)
    if not compact.requires_grad or not num_numeric:
        return results
    steps = _STEP * np.eye(num_numeric, rows.shape[1])[:, None]
    above = _means(forests, np.concatenate(rows + steps))
    below = _means(forests, np.concatenate(rows - steps))
    slopes = (above - below).view(num_numeric, *results.shape) / (2 * _STEP)
    zeros = (compact - compact.detach())[:, :num_numeric]
    return results + torch.einsum("ri,iro->ro", zeros, slopes)


def _means(forests: list[list[Forest]], rows: np.ndarray) -> Tensor:
    means = [np.mean([forest.predict(rows) for forest in folds], 0) for folds in forests]
    return torch.from_numpy(np.stack(means, 1))
