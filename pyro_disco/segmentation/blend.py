"""Weigh the parts' logits. The weights are their inverse temperatures too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from pyro_disco.images.measures.report import brier_scores

_MOST_PIXELS = 200_000
_PRIOR_PIXELS = 10  # so that a few pixels, all of them right, cannot make the weight infinite

Logits = Mapping[str, np.ndarray]  # by the part's name, each (…, L)


@dataclass(frozen=True)
class Blend:
    weights: dict[str, float]  # by the name of each part that is kept
    biases: tuple[float, ...]  # by class

    def __call__(self, logits: Logits) -> np.ndarray:
        total: np.ndarray = np.array(self.biases, np.float32)
        for name, weight in self.weights.items():
            total = total + np.float32(weight) * logits[name]
        return softmax(total, -1)


def fit_blend(
    logits: Sequence[np.ndarray], truths: Sequence[np.ndarray], fits_biases: bool
) -> tuple[Blend, float]:
    """The most likely for a network alone, and its Brier score.

    :param logits: (*shape, L) for each held-out tile.
    :param truths: (*shape) label indices, and −1 where they do not count.
    """
    stride = 1 + sum(np.count_nonzero(truth >= 0) for truth in truths) // _MOST_PIXELS
    samples = [np.flatnonzero(truth >= 0)[n % stride :: stride] for n, truth in enumerate(truths)]
    num_labels = logits[0].shape[-1]
    values = np.concatenate(
        [one.reshape(-1, num_labels)[sample] for one, sample in zip(logits, samples, strict=True)],
        dtype=float,
    )
    labels = np.concatenate([one.flat[sample] for one, sample in zip(truths, samples, strict=True)])
    truth = np.eye(num_labels)[labels]
    start = np.append(1.0, np.zeros(num_labels))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = log_softmax(point[0] * values + point[1:], 1)
        errors = np.exp(log_chances) - truth
        pull = _PRIOR_PIXELS * (point - start)
        loss = pull @ (point - start) / 2 - (log_chances * truth).sum()
        gradient = pull + np.append((values * errors).sum(), errors.sum(0))
        return loss / len(labels), gradient / len(labels)

    bounds = [(0, None)] + [(None, None) if fits_biases else (0, 0)] * num_labels
    weight, *biases = minimize(loss_and_gradient, start, jac=True, bounds=bounds).x.tolist()
    blend = Blend({"network": weight}, tuple(biases))
    return blend, float(brier_scores(blend({"network": values}), labels).mean())
