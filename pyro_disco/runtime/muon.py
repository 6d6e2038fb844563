"""Muon (Jordan et al. 2024): momentum, with each layer's step made nearly orthogonal.

A small network reaches a given loss in about half of Adam's steps. torch's own Muon takes no
convolutions, and is missing from the older releases that we support.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.9
_DECAY = 0.1
_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the Newton–Schulz iteration
_NUM_ITERATIONS = 4


class Muon:
    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = weights
        self._momenta = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, momentum in zip(self._weights, self._momenta, strict=True):
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            direction = weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)
            step = orthogonalised(direction.flatten(1)).view(direction.shape).movedim(-1, 1)
            weight.mul_(1 - rate * _DECAY).sub_(step, alpha=rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1. It is fastest on a wide matrix."""
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NUM_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
