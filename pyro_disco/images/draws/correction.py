"""Weights and offsets of logits that make held-out labels most likely."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from pyro_disco.images.draws.held_out import HeldOut
from pyro_disco.images.measures.scores import brier_scores

_MOST_PIXELS = 200_000
_PRIOR_PIXELS = 10  # so that a few pixels, all of them right, cannot make a weight infinite
_LEAST_CHANCE = 1e-30


class Weighing(NamedTuple):
    weights: np.ndarray  # (term,)
    offsets: np.ndarray  # (L,)
    brier: float


class Correction(NamedTuple):
    """Of any model's probabilities."""

    power: float
    offsets: np.ndarray  # (L,)

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """What is impossible stays so."""
        logits = np.float32(self.power) * _log(probabilities) + self.offsets.astype(np.float32)
        logits[(probabilities == 0) & (probabilities.max(-1, keepdims=True) == 1)] = -np.inf
        return softmax(logits, -1) * probabilities.any(-1, keepdims=True)


def fit_correction(cases: Sequence[HeldOut]) -> tuple[Correction, float]:
    """And the Brier score that it leaves."""
    logits = [_log(case.probabilities)[..., None] for case in cases]
    (power,), offsets, brier = fit_weights(logits, [case.truth for case in cases])
    return Correction(float(power), offsets), brier


def fit_weights(terms: Sequence[np.ndarray], truths: Sequence[np.ndarray]) -> Weighing:
    """The prior gives the first term the weight 1, and none is negative.

    :param terms: (*shape, L, term) for each held-out tile.
    :param truths: (*shape) label indices, and −1 where they do not count.
    """
    stride = 1 + sum(np.count_nonzero(truth >= 0) for truth in truths) // _MOST_PIXELS
    samples = [np.flatnonzero(truth >= 0)[n % stride :: stride] for n, truth in enumerate(truths)]
    num_labels, num_terms = terms[0].shape[-2:]
    values = np.concatenate(
        [
            one.reshape(-1, num_labels, num_terms)[sample]
            for one, sample in zip(terms, samples, strict=True)
        ],
        dtype=float,
    )
    labels = np.concatenate([one.flat[sample] for one, sample in zip(truths, samples, strict=True)])
    shown = np.unique(labels)  # another class may only be rare, so it keeps its logit
    by_term = np.ascontiguousarray(values[:, shown].T)
    truth = shown[:, None] == labels
    start = np.eye(1, num_terms + len(shown))[0]

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.tensordot(point[:num_terms], by_term, 1) + point[num_terms:, None]
        log_chances = log_softmax(logits, 0)
        errors = np.exp(log_chances) - truth
        pull = _PRIOR_PIXELS * (point - start)
        loss = pull @ (point - start) / 2 - log_chances[truth].sum()
        gradient = pull + np.append(np.tensordot(by_term, errors, 2), errors.sum(1))
        return loss / len(labels), gradient / len(labels)

    bounds = [(0, None)] * num_terms + [(None, None)] * len(shown)
    point = minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    offsets = np.zeros(num_labels)
    weights, offsets[shown] = np.split(point, [num_terms])
    brier = brier_scores(softmax(values @ weights + offsets, 1), labels).mean()
    return Weighing(weights, offsets, float(brier))


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _LEAST_CHANCE), dtype=np.float32)
