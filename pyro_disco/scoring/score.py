"""The energy score."""

import math
from functools import lru_cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.dissimilarities import (
    Dissimilarity,
    DistancePower,
    Euclidean,
    Hamming,
    Manhattan,
    flatten_event,
    norm_power,
)
from pyro_disco.runtime.checks import as_floats, check_finite
from pyro_disco.runtime.precision import as_exact_tensor, float64_device, has_own_precision
from pyro_disco.scoring.digits import is_in_range, move, narrowed
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, bind, is_numeric, prepare, read_samples
from pyro_disco.scoring.operands import align
from pyro_disco.scoring.pairs import full_precision, sum_over_pairs
from pyro_disco.scoring.terms import term_lengths

_FEW_SAMPLES = 8


def energy_score(
    samples: ArrayLike | Tensor,
    target: ArrayLike | Tensor,
    *,
    event_dim: int,
    dissimilarity: Loss = EUCLIDEAN,
    gamma: float = 0.5,
) -> Tensor:
    """The DISCO objective of each datum, in the batch's shape. Lower is better.

    It is (1/K) Σₖ Δ(y, Gₖ) − γ/(K(K − 1)) Σ_{k≠k′} Δ(Gₖ, Gₖ′), equation (1) of the supplement to
    DISCO Nets, and is unbiased for any K ≥ 2.

    :param samples: the draws Gₖ, ``(K, *batch, *event)``.
    :param target: the truth y, ``(*batch, *event)``.
    :param event_dim: how many trailing axes make up one outcome; 0 for scalars.
    :param dissimilarity: Δ, from :mod:`pyro_disco.dissimilarities`, or a function that broadcasts
        two tensors and reduces their event axes.
    :param gamma: γ, from 0 to 1. ½ gives a proper score; 0 rewards a single point.

    >>> energy_score([0.0, 2.0], 3.0, event_dim=0)
    tensor(1.)
    """
    draws = read_samples(samples, event_dim)
    truth = _read_target(target, draws)
    check_gamma(gamma, len(draws))
    device = draws.device
    is_typed = has_own_precision(samples)
    dtype = draws.dtype if is_typed else torch.get_default_dtype()
    target_has_a_say = has_own_precision(target) and truth.dim() > 0  # as in torch, no scalar has
    if target_has_a_say and float64_device(device) == device:
        dtype = torch.promote_types(dtype, truth.dtype)

    if not is_typed and dtype != torch.float64 and _expects_default_type(dissimilarity, truth):
        draws = narrowed(draws)
    draws, truth = _operands(draws, truth, event_dim, dissimilarity, dtype)
    scores = score(draws, truth, event_dim, dissimilarity, gamma)

    if draws.dtype == torch.float64 and (is_typed or is_in_range(scores, dtype)):
        scores = move(scores, torch.promote_types(dtype, torch.float32), device)
    elif dtype == torch.float64:
        scores = scores.double()
    check_overflow("The score", scores, dissimilarity)
    return scores


def _operands(
    samples: Tensor, target: Tensor, event_dim: int, dissimilarity: Loss, result_type: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both in a type that the dissimilarity takes, and that keeps their differences."""
    if not samples.is_floating_point():
        target = prepare(dissimilarity, target)  # both may be labels
    samples = prepare(dissimilarity, samples)
    if result_type == torch.float64 and samples.is_floating_point():
        samples = samples.double()
    return align(samples, target, event_dim, dissimilarity)


def _expects_default_type(dissimilarity: Loss, target: Tensor) -> bool:
    """A user's function may hold float32 weights, and float32's 0.1 is not equal to Python's."""
    if isinstance(dissimilarity, Hamming):
        return target.dtype == torch.float32
    return not is_numeric(dissimilarity)


def check_overflow(what: str, scores: Tensor, dissimilarity: Loss) -> None:
    """The data are finite, so one of our scores can be infinite or NaN only by overflow."""
    if not is_numeric(dissimilarity) or scores.is_meta or math.isfinite(scores.detach().sum()):
        return
    if not scores.isfinite().all():
        remedy = "" if scores.dtype == torch.float64 else ", or use float64"
        raise ValueError(f"{what} overflows {scores.dtype}. Rescale the data{remedy}.")


def score(
    samples: Tensor, target: Tensor, event_dim: int, dissimilarity: Loss, gamma: float
) -> Tensor:
    """:func:`energy_score` of arguments that are already checked."""
    count = len(samples)
    pair_weight = 2 * gamma / (count * (count - 1)) if gamma else 0.0  # of each unordered pair
    if isinstance(dissimilarity, Manhattan):
        coordinates = flatten_event(samples - target, event_dim)
        return _distance_score(coordinates[..., None], 1, pair_weight).sum(-1)
    if isinstance(dissimilarity, Euclidean):
        # Subtracting first keeps the digits of data far from the origin.
        errors = dissimilarity.embed(samples - target, event_dim)
        return _distance_score(errors, dissimilarity.beta, pair_weight)
    if isinstance(dissimilarity, DistancePower):
        errors = dissimilarity.embed(samples, event_dim) - dissimilarity.embed(target, event_dim)
        return _distance_score(errors, dissimilarity.beta, pair_weight)
    return _general_score(samples, target, event_dim, dissimilarity, pair_weight)


def _general_score(
    samples: Tensor, target: Tensor, event_dim: int, dissimilarity: Loss, pair_weight: float
) -> Tensor:
    loss = bind(dissimilarity, event_dim)
    accuracy = as_floats("dissimilarity's result", loss(samples, target)).mean(0)
    if not pair_weight:
        return accuracy
    others = range(1, len(samples))
    if isinstance(dissimilarity, Dissimilarity):
        unordered_pairs = sum(loss(samples[k], samples[:k]).sum(0) for k in others)
        return accuracy - pair_weight * unordered_pairs
    # A user's function need not be symmetric.
    ordered_pairs = sum(loss(samples, samples.roll(k, 0)).sum(0) for k in others)
    return accuracy - pair_weight / 2 * ordered_pairs


def _distance_score(errors: Tensor, beta: float, pair_weight: float) -> Tensor:
    """From the samples minus the target, (K, *batch, D)."""
    count = len(errors)
    if not pair_weight:
        return norm_power(errors, beta).mean(0)
    if count > _FEW_SAMPLES:
        accuracy = norm_power(errors, beta).mean(0)
        return accuracy - pair_weight * sum_over_pairs(errors, beta)
    weights = _term_weights(count, pair_weight, errors.dtype, errors.device)
    with full_precision(errors.device):
        scores = weights @ term_lengths(errors, beta)
    return scores.view(errors.shape[1:-1])


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # the result may be reused in training
def _term_weights(
    count: int, pair_weight: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    weights = [1 / count] * count + [-pair_weight] * math.comb(count, 2)
    return torch.tensor(weights, dtype=dtype, device=device)


def check_gamma(gamma: float, num_samples: int) -> None:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be between 0 and 1, not {gamma}. 0.5 gives a proper score.")
    if gamma and num_samples < 2:
        raise ValueError(
            "The score compares samples with each other. Use at least 2 samples, or gamma=0."
        )


def _read_target(target: ArrayLike | Tensor, samples: Tensor) -> Tensor:
    target = as_exact_tensor("target", target)
    if target.shape != samples.shape[1:]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but samples has {tuple(samples.shape)}. "
            "Pass samples as (num_samples, *target.shape)."
        )
    check_finite("target", target, "Drop those data, or mask them.")
    return target
