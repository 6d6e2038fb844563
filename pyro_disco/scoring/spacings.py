"""A scaled score that stands in for a log likelihood, from the spacings of sorted draws.

Let G be an estimate of the entropy from a set of points. The score of y is what y adds to it:
(K + 1)·G(draws and y) − K·G(draws). With the spacing of two points as G, that is the scaled CRPS.
With the spacings of more it nears −ln p(y), and so needs no weight.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

from pyro_disco.scoring.pairs import full_precision

_GROWTH = 1.45  # of the ranks at which the jackknife is worked out, counted from either end
_SHARE_OF_MEAN = 0.02  # in each spacing, so that tied draws leave none at zero
_LEAST_SPACING = 1e-6  # in units of the distance between the draws and the datum
_RIDGE = 1e-5


class _Maps(NamedTuple):
    """From the gaps between sorted points."""

    spacings: Tensor  # (gap, spacing)
    changes: Tensor  # (gap, rank × spacing): when the point of that rank is left out
    counts: Tensor  # (rank): how many ranks each stands for


def spacing_score(samples: Tensor, target: Tensor, order: int) -> Tensor:
    """The share (N, D) of each coordinate, from draws (N, D, K) and data (N, D).

    G is the mean log of the expected spacings between ``order`` of the points, in each coordinate
    once the earlier ones are regressed out of it.
    """
    count = samples.shape[-1]
    points = torch.cat([samples, target[..., None]], -1)
    points = points - samples.detach().mean(-1, keepdim=True)
    units = (points[..., :-1] - points[..., -1:]).abs().mean(-1, keepdim=True)
    units = units.masked_fill(units == 0, 1)
    points = points / units
    with full_precision(points.device):
        with_target = _entropy(points, order, is_jackknifed=True)
        without_target = _entropy(points[..., :-1], order, is_jackknifed=False)
    return units.log()[..., 0] + with_target + count * (with_target - without_target)


def decorrelate(points: Tensor) -> Tensor:
    """Of each coordinate of (N, D, K), what the earlier ones do not explain. Volumes are kept."""
    size = points.shape[1]
    if size == 1:
        return points
    centred = points - points.mean(-1, keepdim=True)
    products = centred @ centred.mT
    ridge = _RIDGE * products.diagonal(0, 1, 2) + _LEAST_SPACING**2
    # A failure leaves values that the caller's check for overflow, or NUTS, rejects.
    root = torch.linalg.cholesky_ex(products + ridge.diag_embed()).L
    slopes = root / root.diagonal(0, 1, 2)[:, None]
    return torch.linalg.solve_triangular(slopes, centred, upper=False, unitriangular=True)


def _entropy(points: Tensor, order: int, is_jackknifed: bool) -> Tensor:
    """The jackknife gives the mean G of all sets with one point fewer.

    Both terms of the score then have the same bias, and its gradient has the mean 0 at the truth.
    """
    maps = _maps(points.shape[-1], order, points.dtype, points.device)
    gaps = decorrelate(points).sort(-1).values.diff(dim=-1)
    spacings = gaps @ maps.spacings + _LEAST_SPACING
    entropies = spacings.log().mean(-1)
    if is_jackknifed:
        changes = (gaps @ maps.changes).unflatten(-1, (-1, order - 1)) / spacings[..., None, :]
        changes = changes.clamp(min=_LEAST_SPACING - 1)
        # The changes sum to 0 over all ranks, so only the logarithm's curvature needs summing.
        curvatures = (changes.log1p() - changes).mean(-1)
        entropies = entropies + curvatures @ maps.counts / points.shape[-1]
    return entropies


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # the result may be reused in training
def _maps(count: int, order: int, dtype: torch.dtype, device: torch.device) -> _Maps:
    spacings = _gap_weights(count, order)
    of_fewer = np.pad(_gap_weights(count - 1, order), ((1, 1), (0, 0)))
    # The outer ranks matter most. To skip one of them would bias a heavy-tailed fit.
    outer = np.append([0, 1, 2], 3 * _GROWTH ** np.arange(40)).round().astype(int)
    outer = outer[outer <= count // 2]
    ranks = np.union1d(outer, count - 1 - outer)
    gaps = np.arange(count - 1)
    changes = [of_fewer[gaps + (gaps < rank)] - spacings for rank in ranks]
    counts = [np.interp(np.arange(count), ranks, unit).sum() for unit in np.eye(len(ranks))]
    arrays = spacings, np.concatenate(changes, 1), np.array(counts)
    return _Maps(*(torch.tensor(array, dtype=dtype, device=device) for array in arrays))


def _gap_weights(count: int, order: int) -> np.ndarray:
    """(gap, j): the chance that j of ``order`` points, picked from ``count``, lie below the gap."""
    below = np.arange(1, count)[:, None]
    chances = hypergeom.pmf(np.arange(1, order), count, below, order)
    mean_spacing = hypergeom.pmf(1, count, below, 2) / order
    return order * (chances + _SHARE_OF_MEAN * mean_spacing)
