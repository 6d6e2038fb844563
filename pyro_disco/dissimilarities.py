"""The losses Δ(y, y′) that scores and decisions are built on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Euclidean", "Hamming"]


class Dissimilarity(ABC):
    """Called as ``loss(a, b, event_dim)``: broadcast two tensors and reduce their last ``event_dim`` axes."""

    @abstractmethod
    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor: ...


def flatten_event(values: Tensor, event_dim: int) -> Tensor:
    return values.flatten(-event_dim) if event_dim else values[..., None]


@dataclass(frozen=True)
class Euclidean(Dissimilarity):
    """‖a − b‖₂^β. Its score is strictly proper for 0 < β < 2; at β = 2 it sees only the mean.

    >>> Euclidean()(torch.tensor([3.0, 4.0]), torch.zeros(2), event_dim=1)
    tensor(5.)
    """

    beta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.beta <= 2:
            raise ValueError(f"beta must be above 0 and at most 2, not {self.beta}. 1 is the usual choice.")

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        distance = torch.linalg.vector_norm(flatten_event(a - b, event_dim), dim=-1)
        if self.beta >= 1:
            return distance**self.beta
        tied = distance == 0  # the power's slope is infinite there
        return (distance.masked_fill(tied, 1) ** self.beta).masked_fill(tied, 0)


@dataclass(frozen=True)
class Hamming(Dissimilarity):
    """The number of coordinates that differ. It suits labels, sees only marginals, and has no gradient.

    >>> Hamming()(torch.tensor([3, 7, 7]), torch.tensor([3, 7, 12]), event_dim=1)
    tensor(1.)
    """

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        dtype = a.dtype if a.is_floating_point() else torch.get_default_dtype()
        return flatten_event(a != b, event_dim).sum(-1, dtype=dtype)
