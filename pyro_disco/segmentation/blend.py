"""Weigh the parts' logits. The weights are their inverse temperatures too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pyro_disco.images.draws.correction import fit_weights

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


def fit_blend(logits: Sequence[np.ndarray], truths: Sequence[np.ndarray]) -> tuple[Blend, float]:
    """The most likely for a network alone, and its Brier score."""
    (weight,), biases, brier = fit_weights([values[..., None] for values in logits], truths)
    return Blend({"network": float(weight)}, tuple(biases.tolist())), brier
