"""The losses Δ(y, y′) that scores and decisions are built on."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_disco.runtime.checks import as_array, check_count, check_positive
from pyro_disco.runtime.precision import in_float64

__all__ = [
    "Euclidean",
    "FrameWithin",
    "GaussianKernel",
    "Hamming",
    "Manhattan",
    "MaxJointError",
    "MeanJointError",
    "Patches",
    "Variogram",
]


class Dissimilarity(ABC):
    """A loss between two outcomes, symmetric in them."""

    training_fault: ClassVar[str | None] = None  # why nobody should train on it

    @abstractmethod
    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        """The loss for each pair of outcomes, in the batch's shape.

        :param a: outcomes ``(*batch, *event)``.
        :param b: outcomes that broadcast with ``a``.
        :param event_dim: how many trailing axes make up one outcome.
        """


class DistancePower(Dissimilarity):
    """‖φ(a) − φ(b)‖₂^β, for which scores and decisions have fast paths."""

    beta: float

    @abstractmethod
    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        """φ, ``(*batch, feature)``.

        :param values: outcomes ``(*batch, *event)``.
        :param event_dim: how many trailing axes make up one outcome.
        """

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        return norm_power(self.embed(a, event_dim) - self.embed(b, event_dim), self.beta)


class JointDissimilarity(Dissimilarity):
    """A function of the distances between the joints of two poses, (…, joints, coordinates)."""

    @abstractmethod
    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        """The loss of each pair of poses.

        :param distances: between corresponding joints, with the batch on the other axes.
        :param dim: the axis of the joints, which is reduced.
        """

    def __call__(self, a: Tensor, b: Tensor, event_dim: int = 2) -> Tensor:
        offsets = self.as_joints(_difference(a, b), event_dim)
        return self.from_distances(norm_power(offsets, 1), -1)

    def as_joints(self, values: Tensor, event_dim: int) -> Tensor:
        """Poses as ``(*batch, joint, coordinate)``.

        :param values: poses ``(*batch, *joints, coordinate)``.
        :param event_dim: how many trailing axes make up one pose; at least 2.
        """
        if event_dim < 2:
            raise ValueError(
                f"{self} needs poses of shape (joints, coordinates). Reshape them, as in (14, 3), "
                "and use event_dim=2."
            )
        return values.flatten(-event_dim, -2)


def flatten_event(values: Tensor, event_dim: int) -> Tensor:
    return values.flatten(-event_dim) if event_dim else values[..., None]


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """a − b, without wrapping short integers around or rounding long ones."""
    if a.is_floating_point() and b.is_floating_point():
        return a - b
    if not a.is_floating_point() and not b.is_floating_point():
        return a.long() - b.long()
    wide = in_float64(a) - in_float64(b)
    return wide.to(torch.result_type(a, b)).to(a.device if a.dim() else b.device)


def norm_power(vectors: Tensor, beta: float) -> Tensor:
    """‖·‖₂^β along the last axis, with a gradient of zero at zero."""
    norms = _norms(vectors)
    if beta >= 1:
        return norms if beta == 1 else norms**beta
    tied = norms == 0  # the power's slope is infinite there
    return (norms.masked_fill(tied, 1) ** beta).masked_fill(tied, 0)


def ordinary_range(dtype: torch.dtype) -> tuple[float, float]:
    """Lengths whose squares are far from underflow and overflow."""
    return (1e-100, 1e100) if dtype == torch.float64 else (1e-12, 1e12)


def magnitude(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """A power of two near the largest value, so that dividing by it rounds nothing."""
    largest = values.detach().abs().amax(dim, keepdim=True)
    largest = largest.masked_fill(largest == 0, 1)
    limits = torch.finfo(values.dtype)
    return largest.clamp(limits.tiny, limits.max / 2).log2().floor().exp2()


def _norms(vectors: Tensor) -> Tensor:
    if vectors.shape[-1] == 1:
        return vectors[..., 0].abs()
    if not vectors.is_floating_point():
        vectors = vectors.to(torch.get_default_dtype())
    norms = torch.linalg.vector_norm(vectors, dim=-1)
    if not vectors.numel() or _are_reliable(norms.detach(), vectors.detach()):
        return norms
    unit = magnitude(vectors, -1)
    return torch.linalg.vector_norm(vectors / unit, dim=-1) * unit[..., 0]


def _are_reliable(norms: Tensor, vectors: Tensor) -> bool:
    """Whether no square has overflowed or underflowed. False where values cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    try:
        least, most = map(float, norms.aminmax())
    except RuntimeError:  # under vmap
        return False
    lowest, highest = ordinary_range(norms.dtype)
    if not most < highest:
        return False
    return least > lowest or not vectors[norms <= lowest].any()  # ties are exact


@dataclass(frozen=True)
class Euclidean(DistancePower):
    """(Σᵢ wᵢ (aᵢ − bᵢ)²)^(β/2).

    :param beta: β, above 0 and at most 2. The score is strictly proper below 2; at 2 it sees only
        the mean.
    :param weights: the wᵢ, which broadcast to the event's shape. 1 / variance puts outputs on one
        scale.

    >>> Euclidean()(torch.tensor([3.0, 4.0]), torch.zeros(2), event_dim=1)
    tensor(5.)
    """

    beta: float = 1.0
    weights: ArrayLike | Tensor | None = None

    def __post_init__(self) -> None:
        if not 0 < self.beta <= 2:
            raise ValueError(
                f"beta must be above 0 and at most 2, not {self.beta}. 1 is the usual choice."
            )
        if self.weights is not None:
            weights = as_array("weights", self.weights).astype(np.float64)
            if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
                raise ValueError(
                    "weights must be finite and not negative, and at least one must be positive."
                )
            # Tuples can be compared and hashed.
            object.__setattr__(self, "weights", _nested_tuples(weights.tolist()))

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        # Subtracting before weighing keeps the digits of data far from the origin.
        return norm_power(self.embed(_difference(a, b), event_dim), self.beta)

    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        """The coordinates times √wᵢ, ``(*batch, coordinate)``.

        :param values: outcomes ``(*batch, *event)``.
        :param event_dim: how many trailing axes make up one outcome.
        """
        if self.weights is not None:
            values = values * self.roots_for(values, event_dim)
        return flatten_event(values, event_dim)

    def weights_for(self, values: Tensor, event_dim: int) -> Tensor:
        """The wᵢ, in the shape of one outcome and the type of ``values``.

        :param values: outcomes ``(*batch, *event)``.
        :param event_dim: how many trailing axes make up one outcome.
        """
        weights = values.new_tensor(1.0 if self.weights is None else self.weights)
        return _expand_to_event(weights, values, event_dim)

    def roots_for(self, values: Tensor, event_dim: int) -> Tensor:
        """√wᵢ, in the shape of one outcome and the type of ``values``.

        :param values: outcomes ``(*batch, *event)``.
        :param event_dim: how many trailing axes make up one outcome.
        """
        like = values if values.is_floating_point() else values.to(torch.get_default_dtype())
        if self.weights is None:
            roots = like.new_ones(())
        else:
            # An inverse variance may be out of the data's range, so take out a power of 4 first.
            weights = np.array(self.weights)
            exponents = np.frexp(weights)[1] // 2
            rests = like.new_tensor(np.ldexp(weights, -2 * exponents))
            roots = rests.sqrt() * like.new_tensor(2.0**exponents)
        return _expand_to_event(roots, values, event_dim)


def _expand_to_event(weights: Tensor, values: Tensor, event_dim: int) -> Tensor:
    event_shape = values.shape[values.dim() - event_dim :]
    try:
        return weights.expand(event_shape)
    except RuntimeError:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but one outcome has {tuple(event_shape)}. "
            "Give a weight for each coordinate, and check event_dim."
        ) from None


def _nested_tuples(values: Any) -> Any:
    return tuple(map(_nested_tuples, values)) if isinstance(values, list) else values


@dataclass(frozen=True)
class Variogram(DistancePower):
    """Σᵢⱼ (\\|aᵢ − aⱼ\\|ᵖ − \\|bᵢ − bⱼ\\|ᵖ)², after Scheuerer and Hamill (2015).

    It sees wrong correlations, which the energy score hardly does, but not a shift of all
    coordinates.

    :param p: the positive power of the gaps between coordinates.

    >>> Variogram(1)(torch.tensor([0.0, 3.0]), torch.tensor([5.0, 6.0]), event_dim=1)
    tensor(8.0000)
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        check_positive("p", self.p)

    @property
    def beta(self) -> float:  # type: ignore[override]
        """The power of the distance between embeddings, always 2."""
        return 2.0

    def embed(self, values: Tensor, event_dim: int) -> Tensor:
        """√2 times the p-th power of each gap between coordinates, ``(*batch, pair)``.

        :param values: outcomes ``(*batch, *event)``.
        :param event_dim: how many trailing axes make up one outcome.
        """
        values = flatten_event(values, event_dim)
        size = values.shape[-1]
        if size < 2:
            raise ValueError(
                "Variogram compares coordinates, but an outcome has only one. Raise event_dim."
            )
        first, second = torch.triu_indices(size, size, 1, device=values.device)
        gaps = _difference(values[..., first], values[..., second])
        return math.sqrt(2) * norm_power(gaps[..., None], self.p)


@dataclass(frozen=True)
class Patches(Dissimilarity):
    """The Euclidean distance between patches, averaged over their places (Pacchiardi et al. 2024).

    In a whole image or series, the energy score hardly feels how neighbours depend on each other.
    In a patch it does. The score is proper, and sees the distribution of each patch.

    :param size: of a patch, along each axis of the outcome. A shorter axis is taken whole, as three
        colours are.

    >>> Patches(2)(torch.tensor([3.0, 4.0, 0.0]), torch.zeros(3), event_dim=1)
    tensor(4.5000)
    """

    size: int = 3

    def __post_init__(self) -> None:
        check_count("size", self.size)

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        differences = flatten_event(_difference(a, b), event_dim)
        units = magnitude(differences, -1)
        squares = (differences / units).square()
        if event_dim:
            squares = squares.unflatten(-1, torch.broadcast_shapes(a.shape, b.shape)[-event_dim:])
        for axis in range(-event_dim, 0):
            size = min(self.size, squares.shape[axis])
            length = squares.shape[axis] - size + 1
            squares = reduce(
                torch.add, (squares.narrow(axis, start, length) for start in range(size))
            )
        is_tied = squares == 0  # the root's slope is infinite there
        distances = squares.masked_fill(is_tied, 1).sqrt().masked_fill(is_tied, 0)
        return distances.flatten(-max(event_dim, 1)).mean(-1) * units[..., 0]


@dataclass(frozen=True)
class Manhattan(Dissimilarity):
    """Σᵢ \\|aᵢ − bᵢ\\|. Its score is the sum of the coordinates' CRPS, so it sees only marginals.

    >>> Manhattan()(torch.tensor([3.0, 4.0]), torch.zeros(2), event_dim=1)
    tensor(7.)
    """

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        return flatten_event(_difference(a, b), event_dim).abs().sum(-1)


@dataclass(frozen=True)
class Hamming(Dissimilarity):
    """The number of coordinates that differ.

    It suits labels, sees only marginals, and has no gradient.

    >>> Hamming()(torch.tensor([3, 7, 7]), torch.tensor([3, 7, 12]), event_dim=1)
    tensor(1.)
    """

    training_fault = "has no gradient"

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        dtype = a.dtype if a.is_floating_point() else torch.get_default_dtype()
        dtype = torch.promote_types(dtype, torch.float32)  # bfloat16 counts only to 256
        return flatten_event(a != b, event_dim).sum(-1, dtype=dtype)


@dataclass(frozen=True)
class GaussianKernel(Dissimilarity):
    """1 − exp(−‖a − b‖² / 2h²). Its score is strictly proper, and bounded against outliers.

    :param bandwidth: h, a positive length in the units of the data.

    >>> GaussianKernel(1.0)(torch.tensor(0.0), torch.tensor(100.0), event_dim=0)
    tensor(1.)
    """

    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        check_positive("bandwidth", self.bandwidth)

    def __call__(self, a: Tensor, b: Tensor, event_dim: int) -> Tensor:
        scaled = flatten_event(_difference(a, b) / self.bandwidth, event_dim)
        return -torch.expm1(scaled.square().sum(-1) / -2)


@dataclass(frozen=True)
class MeanJointError(JointDissimilarity):
    """The mean distance between joints: MeJEE in table 1 of the supplement to DISCO Nets.

    >>> MeanJointError()(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(3.)
    """

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        """The mean distance.

        :param distances: between corresponding joints, with the batch on the other axes.
        :param dim: the axis of the joints, which is reduced.
        """
        return distances.mean(dim)


@dataclass(frozen=True)
class MaxJointError(JointDissimilarity):
    """The largest distance between joints: MaJEE.

    It is for decisions and evaluation; its score is not proper.

    >>> MaxJointError()(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(5.)
    """

    training_fault = "does not give a proper score"

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        """The largest distance.

        :param distances: between corresponding joints, with the batch on the other axes.
        :param dim: the axis of the joints, which is reduced.
        """
        return distances.amax(dim)


@dataclass(frozen=True)
class FrameWithin(JointDissimilarity):
    """−1 if every joint is within ``distance``, else 0.

    Its mean is minus the paper's fraction of frames, FF.

    :param distance: the largest error allowed, a positive length in the units of the poses.

    >>> FrameWithin(5.0)(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.zeros(2, 2))
    tensor(-1.)
    """

    distance: float
    training_fault = "does not give a proper score, and has no gradient"

    def __post_init__(self) -> None:
        check_positive("distance", self.distance)

    def from_distances(self, distances: Tensor, dim: int) -> Tensor:
        """−1 where no distance is too large, else 0.

        :param distances: between corresponding joints, with the batch on the other axes.
        :param dim: the axis of the joints, which is reduced.
        """
        is_within = distances.amax(dim) <= self.distance
        return 0 - is_within.to(distances.dtype)  # a plain minus would give −0
