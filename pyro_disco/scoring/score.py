"""The energy score."""

from typing import Any

from torch import Tensor

from pyro_disco.checks import as_tensor, check_finite
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, bind, prepare, read_samples


def energy_score(
    samples: Any, target: Any, *, event_dim: int, dissimilarity: Loss = EUCLIDEAN, gamma: float = 0.5
) -> Tensor:
    """The DISCO objective of each datum, (1/K) Σₖ Δ(y, Gₖ) − γ/(K(K − 1)) Σ_{k≠k′} Δ(Gₖ, Gₖ′). Lower is better.

    This is equation (1) of the supplement to DISCO Nets. It is unbiased for any K ≥ 2.

    :param samples: (K, *batch, *event)
    :param target: (*batch, *event)
    :param event_dim: how many trailing axes make up one outcome; 0 for scalars.
    :param gamma: ½ gives a proper score; 0 rewards a single point.

    >>> energy_score([0.0, 2.0], 3.0, event_dim=0)
    tensor(1.)
    """
    samples = prepare(dissimilarity, read_samples(samples, event_dim))
    target = prepare(dissimilarity, _read_target(target, samples, event_dim))
    check_gamma(gamma, len(samples))
    loss, count = bind(dissimilarity, event_dim), len(samples)
    accuracy = loss(samples, target).mean(0)
    if gamma == 0:
        return accuracy
    diversity = sum(loss(samples, samples.roll(shift, 0)).sum(0) for shift in range(1, count))
    return accuracy - gamma * diversity / (count * (count - 1))


def check_gamma(gamma: float, num_samples: int) -> None:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be between 0 and 1, not {gamma}. 0.5 gives a proper score.")
    if gamma and num_samples < 2:
        raise ValueError("The score compares samples with each other. Use at least 2 samples, or gamma=0.")


def _read_target(target: Any, samples: Tensor, event_dim: int) -> Tensor:
    target = as_tensor("target", target).to(samples.device)
    if target.shape != samples.shape[1:]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but samples has {tuple(samples.shape)}. Pass samples "
            "as (num_samples, *target.shape)."
        )
    check_finite("target", target, "Drop those data, or mask them.")
    return target
