"""Distances between all pairs of many samples, in blocks that fit the cache."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyro_disco.dissimilarities import magnitude, ordinary_range

BLOCK_SIZE = 2**18  # entries of a table of distances
_LEAST_SAFE_SQUARE = 1000  # in units of the rounding error of the largest squared norm


def is_autocast_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()


def sum_over_pairs(points: Tensor, beta: float) -> Tensor:
    """Σ_{k<k′} ‖xₖ − xₖ′‖^β, from (K, *batch, D) to (*batch)."""
    count = len(points)
    if beta == 2 or not points.numel():
        return count * (points - points.mean(0)).square().sum((0, -1))
    if beta == 1 and points.shape[-1] == 1:
        centred = points - points.detach().mean(0)
        ordered = centred[..., 0].movedim(0, -1).sort().values
        below_minus_above = torch.arange(1 - count, count, 2, device=points.device)
        return (ordered * below_minus_above).sum(-1)
    by_datum = points.reshape(count, points.shape[1:-1].numel(), points.shape[-1]).transpose(0, 1)
    with full_precision(points.device):
        return _PairSums.apply(by_datum, beta).view(points.shape[1:-1])


def distance_factors(points: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of the squared distances (B, K, K) of centred points (B, K, D)."""
    squares = points.square().sum(2, keepdim=True)
    ones = torch.ones_like(squares)
    left = torch.cat([-2 * points, squares, ones], 2)
    right = torch.cat([points, ones, squares], 2)
    return left, right.mT


def exact_distances(rows: Tensor, columns: Tensor) -> Tensor:
    return torch.cdist(rows, columns, compute_mode="donot_use_mm_for_euclid_dist")


class _PairSums(torch.autograd.Function):
    """Works out each block's gradient along with its sum, so that no K×K table is kept."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, beta: float) -> Tensor:
        needs_slopes = ctx.needs_input_grad[0]
        unit = magnitude(points, (1, 2))
        lowest, highest = ordinary_range(points.dtype)
        if ((unit > lowest) & (unit < highest)).all():
            sums, slopes = _sums_and_slopes(points, beta, needs_slopes)
        else:
            sums, slopes = _sums_and_slopes(points / unit, beta, needs_slopes)
            sums *= unit.flatten() ** beta
            if needs_slopes:
                slopes *= unit ** (beta - 1)
        ctx.save_for_backward(slopes)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[:, None, None] * ctx.saved_tensors[0], None


def _sums_and_slopes(points: Tensor, beta: float, needs_slopes: bool) -> tuple[Tensor, Tensor]:
    num_data, count, _ = points.shape
    sums = points.new_zeros(num_data)
    slopes = points.new_empty(points.shape if needs_slopes else 0)
    num_rows = max(BLOCK_SIZE // count, 1)
    step = max(num_rows // count, 1)
    for first_datum in range(0, num_data, step):
        data = slice(first_datum, first_datum + step)
        columns = (points[data] - points[data].mean(1, keepdim=True)).contiguous()
        for first in range(0, count, num_rows):
            rows = columns[:, first : first + num_rows]
            distances = _distances(rows, columns, first)
            powers = distances if beta == 1 else distances**beta
            sums[data] += powers.sum((1, 2)) / 2
            if needs_slopes:
                pulls = distances.pow_(beta - 2).nan_to_num_(posinf=0)  # ties pull nowhere
                weighted_rows = rows * pulls.sum(2, keepdim=True)
                slope = torch.baddbmm(weighted_rows, pulls, columns, beta=beta, alpha=-beta)
                slopes[data, first : first + num_rows] = slope
    return sums, slopes


def _distances(rows: Tensor, columns: Tensor, first_row: int) -> Tensor:
    """By the fast product, except for data with two points too close together for it."""
    left, right = distance_factors(columns)
    squares = torch.bmm(left[:, first_row : first_row + rows.shape[1]], right)
    diagonal = squares.diagonal(first_row, 1, 2).fill_(torch.inf)
    rounding = torch.finfo(rows.dtype).eps * right[:, -1].amax(1)
    is_close = squares.amin((1, 2)) <= _LEAST_SAFE_SQUARE * rounding
    diagonal.fill_(0)
    distances = squares.clamp_(min=0).sqrt_()
    if is_close.any():
        distances[is_close] = exact_distances(rows[is_close], columns[is_close])
    return distances
