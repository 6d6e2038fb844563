"""Weigh the parts' logits on held-out pixels. The weights are their inverse temperatures too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from pyro_disco.images.measures.report import brier_scores

_MOST_PIXELS = 100_000
_LEAST_GAIN = 0.01  # in the held-out Brier score, for which a second part is kept
_PRIOR_PIXELS = 10  # so that a few pixels, all of them right, cannot make the weights infinite

Logits = Mapping[str, np.ndarray]  # by the part's name, each (…, L)


@dataclass(frozen=True)
class Blend:
    weights: dict[str, float]  # by the name of each part that is kept
    biases: tuple[float, ...]  # by class

    @classmethod
    def even(cls, names: Collection[str], num_labels: int) -> "Blend":
        return cls(dict.fromkeys(names, 1 / len(names)), (0.0,) * num_labels)

    def __call__(self, logits: Logits) -> np.ndarray:
        total: np.ndarray = np.array(self.biases, np.float32)
        for name, weight in self.weights.items():
            total = total + np.float32(weight) * logits[name]
        return softmax(total, -1)


def fit_blend(logits: Logits, labels: np.ndarray, fits_biases: bool) -> Blend:
    """From (pixel, L) and (pixel,). A part that earns nothing is left out."""
    sample = slice(None, None, 1 + len(labels) // _MOST_PIXELS)
    logits = {name: values[sample] for name, values in logits.items()}
    labels = labels[sample]
    truth = np.eye(next(iter(logits.values())).shape[1], dtype=np.float32)[labels]

    def brier(blend: Blend) -> float:
        return float(brier_scores(blend(logits), labels).mean())

    alone = [_most_likely({name: values}, truth, fits_biases) for name, values in logits.items()]
    best_alone = min(alone, key=brier)
    if len(logits) == 1:
        return best_alone
    together = _most_likely(logits, truth, fits_biases)
    return together if brier(together) < (1 - _LEAST_GAIN) * brier(best_alone) else best_alone


def _most_likely(logits: Logits, truth: np.ndarray, fits_biases: bool) -> Blend:
    stacked = np.stack(list(logits.values()), dtype=float)  # (part, pixel, L)
    num_parts, num_pixels, num_labels = stacked.shape
    start = np.concatenate([np.full(num_parts, 1 / num_parts), np.zeros(num_labels)])

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, biases = np.split(point, [num_parts])
        log_chances = log_softmax(np.tensordot(weights, stacked, 1) + biases, 1)
        errors = np.exp(log_chances) - truth
        pull = _PRIOR_PIXELS * (point - start)
        loss = pull @ (point - start) / 2 - (log_chances * truth).sum()
        gradient = pull + np.concatenate([np.tensordot(stacked, errors, 2), errors.sum(0)])
        return loss / num_pixels, gradient / num_pixels

    bounds = [(0, None)] * num_parts + [(None, None) if fits_biases else (0, 0)] * num_labels
    point = minimize(loss_and_gradient, start, jac=True, bounds=bounds).x.tolist()
    return Blend(dict(zip(logits, point, strict=False)), tuple(point[num_parts:]))
