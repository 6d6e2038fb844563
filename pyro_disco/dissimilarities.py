"""The losses Δ(y, y′) that scores and decisions are built on."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyro_disco.checks import as_floats, check_positive

__all__ = [
    "Euclidean",
    "FrameWithin",
    "GaussianKernel",
    "Hamming",
    "Manhattan",
    "MaxJointError",
    "MeanJointError",
    "Variogram",
]


class Dissimilarity(ABC):
    """Called as ``loss(a, b, event_dim)``: broadcast two tensors and reduce their last ``event_dim`` axes.

    It is symmetric in ``a`` and ``b``.
    """

    training_fault: ClassVar[str | None] = None  # why nobody should train on it

    @abstractmethod
    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor: ...


class DistancePower(Dissimilarity):
    """‖φ(a) − φ(b)‖₂^β, for which scores and decisions have fast paths."""

    beta: float

    @abstractmethod
    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        """φ, from (…, *event) to (…, features)."""

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        return norm_power(self.embed(a, event_dim) - self.embed(b, event_dim), self.beta)


class JointDissimilarity(Dissimilarity):
    """A function of the distances between the joints of two poses, (…, joints, coordinates)."""

    @abstractmethod
    def from_distances(self, distances: Tensor, dim: int) -> Tensor: ...

    def __call__(self, a: Tensor, b: Tensor, event_dim: int = 2) -> Tensor:
        return self.from_distances(norm_power(self.as_joints(a - b, event_dim), 1), -1)

    def as_joints(self, values: Tensor, event_dim: int) -> Tensor:
        if event_dim < 2:
            raise ValueError(
                f"{self} needs poses of shape (joints, coordinates). Reshape them, as in (14, 3), and use event_dim=2."
            )
        return values.flatten(-event_dim, -2)


def flatten_event(values: Tensor, event_dim: int) -> Tensor:
    return values.flatten(-event_dim) if event_dim else values[..., None]


def norm_power(vectors: Tensor, beta: float) -> Tensor:
    """‖·‖₂^β along the last axis, with a gradient of zero at zero."""
    norms = vectors[..., 0].abs() if vectors.shape[-1] == 1 else torch.linalg.vector_norm(vectors, dim=-1)
    if beta >= 1:
        return norms if beta == 1 else norms**beta
    tied = norms == 0  # the power's slope is infinite there
    return (norms.masked_fill(tied, 1) ** beta).masked_fill(tied, 0)


@dataclass(frozen=True)
class Euclidean(DistancePower):
    """(Σᵢ wᵢ (aᵢ − bᵢ)²)^(β/2). Its score is strictly proper for 0 < β < 2; at β = 2 it sees only the mean.

    :param weights: the wᵢ, which broadcast to the event's shape. 1 / variance puts outputs on one scale.

    >>> Euclidean()(torch.tensor([3.0, 4.0]), torch.zeros(2), event_dim=1)
    tensor(5.)
    """

    beta: float = 1.0
    weights: Any = None

    def __post_init__(self) -> None:
        if not 0 < self.beta <= 2:
            raise ValueError(f"beta must be above 0 and at most 2, not {self.beta}. 1 is the usual choice.")
        if self.weights is not None:
            weights = as_floats("weights", self.weights).detach()
            if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
                raise ValueError("weights must be finite and not negative, and at least one must be positive.")
            object.__setattr__(self, "weights", _nested_tuples(weights.tolist()))  # to compare and hash

    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        if self.weights is not None:
            values = values * self.weights_for(values, event_dim).sqrt()
        return flatten_event(values, event_dim)

    def weights_for(self, values: Tensor, event_dim: int) -> Tensor:
        weights = values.new_tensor(1.0 if self.weights is None else self.weights)
        event_shape = values.shape[values.dim() - event_dim :]
        try:
            return weights.expand(event_shape)
        except RuntimeError:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but one outcome has {tuple(event_shape)}. Give a weight "
                "for each coordinate, and check event_dim."
            ) from None


def _nested_tuples(values: Any) -> Any:
    return tuple(map(_nested_tuples, values)) if isinstance(values, list) else values


@dataclass(frozen=True)
class Variogram(DistancePower):
    """Σᵢⱼ (\\|aᵢ − aⱼ\\|ᵖ − \\|bᵢ − bⱼ\\|ᵖ)², after Scheuerer and Hamill (2015).

    It sees wrong correlations, which the energy score hardly does, but not a shift of all coordinates.

    >>> Variogram(1)(torch.tensor([0.0, 3.0]), torch.tensor([5.0, 6.0]), event_dim=1)
    tensor(8.0000)
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        check_positive("p", self.p)

    @property
    def beta(self) -> float:  # type: ignore[override]
        return 2.0

    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        values = flatten_event(values, event_dim)
        if values.shape[-1] < 2:
            raise ValueError("Variogram compares coordinates, but an outcome has only one. Raise event_dim.")
        first, second = torch.triu_indices(values.shape[-1], values.shape[-1], 1, device=values.device)
        return math.sqrt(2) * norm_power((values[..., first] - values[..., second])[..., None], self.p)


@dataclass(frozen=True)
class Manhattan(Dissimilarity):
    """Σᵢ \\|aᵢ − bᵢ\\|. Its score is the sum of the coordinates' CRPS, so it sees only marginals.

    >>> Manhattan()(torch.tensor([3.0, 4.0]), torch.zeros(2), event_dim=1)
    tensor(7.)
    """

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        return flatten_event(a - b, event_dim).abs().sum(-1)


@dataclass(frozen=True)
class Hamming(Dissimilarity):
    """The number of coordinates that differ. It suits labels, sees only marginals, and has no gradient.

    >>> Hamming()(torch.tensor([3, 7, 7]), torch.tensor([3, 7, 12]), event_dim=1)
    tensor(1.)
    """

    training_fault = "has no gradient"

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        dtype = a.dtype if a.is_floating_point() else torch.get_default_dtype()
        return flatten_event(a != b, event_dim).sum(-1, dtype=dtype)


@dataclass(frozen=True)
class GaussianKernel(Dissimilarity):
    """1 − exp(−‖a − b‖² / 2h²), with h the bandwidth. Its score is strictly proper, and bounded against outliers.

    >>> GaussianKernel(1.0)(torch.tensor(0.0), torch.tensor(100.0), event_dim=0)
    tensor(1.)
    """

    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        check_positive("bandwidth", self.bandwidth)

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        return -torch.expm1(flatten_event((a - b) / self.bandwidth, event_dim).square().sum(-1) / -2)


@dataclass(frozen=True)
class MeanJointError(JointDissimilarity):
    """The mean distance between joints: MeJEE in table 1 of the supplement to DISCO Nets.

    >>> MeanJointError()(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(3.)
    """

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        return distances.mean(dim)


@dataclass(frozen=True)
class MaxJointError(JointDissimilarity):
    """The largest distance between joints: MaJEE. It is for decisions and evaluation; its score is not proper.

    >>> MaxJointError()(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(5.)
    """

    training_fault = "does not give a proper score"

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        return distances.amax(dim)


@dataclass(frozen=True)
class FrameWithin(JointDissimilarity):
    """−1 if every joint is within ``distance``, else 0. Its mean is minus the paper's fraction of frames, FF.

    >>> FrameWithin(5.0)(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(-1.)
    """

    distance: float
    training_fault = "does not give a proper score, and has no gradient"

    def __post_init__(self) -> None:
        check_positive("distance", self.distance)

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        return 0 - (distances.amax(dim) <= self.distance).to(distances.dtype)
