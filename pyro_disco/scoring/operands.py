"""Bring samples and their target to one device, in a type that keeps their differences."""

import torch
from torch import Tensor

from pyro_disco.dissimilarities import Hamming
from pyro_disco.scoring import digits
from pyro_disco.scoring.losses import Loss


def align(samples: Tensor, target: Tensor, event_dim: int, loss: Loss) -> tuple[Tensor, Tensor]:
    """The target takes the samples' float type. If that would spoil it, both take float64."""
    if not samples.is_floating_point():
        return _align_with_labels(samples, target)
    if target.dtype == samples.dtype:
        return samples, target.to(samples.device)
    # Half precision is too coarse for a target, and promotes to float32 by itself.
    dtype = torch.promote_types(samples.dtype, torch.float32)
    if dtype == torch.float64:
        return _in_float64(samples, target)
    if isinstance(loss, Hamming) and _is_short_floats(target):
        # Python's 0.1 must equal float32's.
        return samples, digits.move(target, samples.dtype, samples.device)
    rounded = digits.move(target, dtype, samples.device)
    if _is_spoiled(samples.detach(), target.detach(), rounded.detach(), event_dim):
        return _in_float64(samples, target)
    return samples.to(dtype), rounded


def _align_with_labels(samples: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Integer samples stay integers if they can, because a user's function may index with them."""
    if not target.is_floating_point() and target.dtype != samples.dtype:
        target = target.long() if target.dtype in digits.UNSIGNED_WORDS else target
        samples = samples.long() if samples.dtype in digits.UNSIGNED_WORDS else samples
    if target.is_floating_point() and digits.has_long_integers(samples):
        return _in_float64(samples, target)
    if target.dtype == torch.float64:
        target = digits.narrowed(target[None])[0]
    if target.dtype == torch.float64:
        return _in_float64(samples, target)
    return samples, target.to(samples.device)


def _is_short_floats(values: Tensor) -> bool:
    return values.is_floating_point() and bool((values.abs() < digits.WHOLE_IN_FLOAT32).all())


def _in_float64(samples: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    samples = digits.widened(samples)
    return samples, digits.widened(target).to(samples.device)


def _is_spoiled(samples: Tensor, target: Tensor, rounded: Tensor, event_dim: int) -> bool:
    """Whether rounding noticeably changes a coordinate's distance from the samples."""
    exact = digits.widened(target)
    errors = (rounded.to(exact.device) - exact).abs()
    distances = (samples - rounded).abs().mean(0).to(exact.device)
    excess = errors - digits.HARMLESS_SHARE * distances
    event_shape = target.shape[target.dim() - event_dim :]
    return not (excess.sum_to_size(event_shape) <= 0).all()  # an overflow gives NaN
