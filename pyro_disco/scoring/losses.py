"""Check samples, and apply a dissimilarity to them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyro_disco.dissimilarities import Dissimilarity, Euclidean, Hamming
from pyro_disco.runtime.checks import check_count, check_finite
from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.scoring.digits import at_least_single, has_long_integers, widened
from pyro_disco.scoring.pairs import full_precision, is_autocast_on

Loss: TypeAlias = Dissimilarity | Callable[[Tensor, Tensor], Tensor]
EUCLIDEAN = Euclidean()


def read_samples(samples: Any, event_dim: int) -> Tensor:
    samples = as_exact_tensor("samples", samples)
    check_count("event_dim", event_dim, minimum=0)
    if samples.dim() <= event_dim or len(samples) == 0:
        raise ValueError(
            f"samples has shape {tuple(samples.shape)}, but event_dim={event_dim} needs "
            f"(num_samples, *batch, *event) with {event_dim} event axes. Put the draws on the "
            "first axis, or lower event_dim."
        )
    check_finite(
        "samples", samples, "If a network drew them, check its inputs and lower the learning rate."
    )
    return samples


def check_loss(dissimilarity: Any) -> None:
    if isinstance(dissimilarity, type) or not callable(dissimilarity):
        raise TypeError(
            f"dissimilarity is {dissimilarity!r}. Pass an instance, such as Euclidean(), or a "
            "function of two tensors."
        )


def as_numbers(values: Tensor, what: str) -> Tensor:
    """Floats to do arithmetic on. At most two labels pass, since their order cannot matter."""
    if values.is_floating_point():
        return values
    if has_long_integers(values):  # timestamps, say, and not labels
        return widened(values)
    whole = values.long()
    if whole.numel() and ((whole != whole.min()) & (whole != whole.max())).any():
        raise ValueError(
            f"{what} means nothing on integer labels with more than two values. Use Hamming(), "
            "or convert with .double() if these are counts or measurements."
        )
    return values.to(torch.get_default_dtype())


def bind(dissimilarity: Loss, event_dim: int) -> Callable[[Tensor, Tensor], Tensor]:
    """The dissimilarity as a function of two tensors, whose result's shape is checked."""
    check_loss(dissimilarity)

    def loss(a: Tensor, b: Tensor) -> Tensor:
        if isinstance(dissimilarity, Dissimilarity):
            return dissimilarity(a, b, event_dim)
        result = _call(dissimilarity, a, b)
        shape = torch.broadcast_shapes(a.shape, b.shape)
        if result.shape != shape[: len(shape) - event_dim]:
            raise ValueError(
                f"dissimilarity turned tensors of shape {tuple(shape)} into {tuple(result.shape)}. "
                f"It must reduce the last {event_dim} axes and no others."
            )
        return at_least_single(result)  # a sum in half precision is too coarse

    return loss


def _call(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    if not is_autocast_on(a.device):
        return function(a, b)
    with full_precision(a.device):  # which no longer matches half-precision draws to its weights
        return function(at_least_single(a), at_least_single(b))


def is_numeric(dissimilarity: Loss) -> bool:
    """Whether it is one of ours that does arithmetic, and so takes any float type."""
    return isinstance(dissimilarity, Dissimilarity) and not isinstance(dissimilarity, Hamming)


def prepare(dissimilarity: Loss, values: Tensor) -> Tensor:
    """Values that the dissimilarity can do its arithmetic on."""
    if not is_numeric(dissimilarity):
        return values
    return at_least_single(as_numbers(values, type(dissimilarity).__name__))
