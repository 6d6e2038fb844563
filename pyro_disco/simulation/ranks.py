"""Where the true values rank among a posterior's draws, alone and together.

Functions of several numbers show a wrong joint (Modrák et al. 2023). Each treats the truth as it
treats a draw, so its rank is uniform if the posterior is right.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_NUMBERS = 1000
_MOST_PAIRS = 2016  # all among 64 numbers
_MOST_DRAWS = 200
_NUM_BLOCKS = 9
_NUM_NEIGHBOURS = 3
_RIDGE = 0.02


class Ranks(NamedTuple):
    ranks: Tensor  # (…, *site), uniform on (0, 1) if the posterior is right
    widths: Tensor  # the draws' mean distance from each other


def rank(draws: Tensor, truth: Tensor) -> Ranks:
    """Of ``truth`` among ``draws``, which have one more leading axis."""
    return Ranks(_share_below(draws, truth), mean_distance(draws))


def rank_jointly(draws: dict[str, Tensor], truths: dict[str, Tensor]) -> Tensor:
    """(quantity,): for one run, the ranks of functions of all sites. A single number has none."""
    truth = torch.cat([truths[name].flatten().double() for name in draws])
    if len(truth) < 2:
        return truth[:0]
    joined = torch.cat([values.reshape(len(values), -1).double() for values in draws.values()], 1)
    return torch.cat([_share_below(rows[1:], rows[0]) for rows in _joint_quantities(joined, truth)])


def _share_below(draws: Tensor, truth: Tensor) -> Tensor:
    """Ties are broken at random."""
    num_below = (draws < truth).sum(0)
    num_tied = (draws == truth).sum(0) + 1
    shares = torch.rand(truth.shape, dtype=torch.float64)
    return (num_below + shares * num_tied) / (len(draws) + 1)


def mean_distance(draws: Tensor) -> Tensor:
    count = len(draws)
    weights = 2 * torch.arange(count, dtype=torch.float64) - (count - 1)
    return draws.double().sort(0).values.movedim(0, -1) @ weights * 2 / (count * (count - 1))


def _spread_out(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def chosen_numbers(size: int) -> Tensor:
    return _spread_out(size, _MOST_NUMBERS)


@cache
def pairs(size: int) -> Tensor:
    """(2, pair). Where there are too many, those that lie nearest each other."""
    every = torch.triu_indices(size, size, 1)
    return every[:, (every[1] - every[0]).argsort(stable=True)[:_MOST_PAIRS]]


def _joint_quantities(draws: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """From draws (draw, number), two arrays (1 + draw, quantity) whose first row is the truth's.

    One has each pair's sum, then each pair's difference, then the sum of all. The other has the
    distances from a third of the draws, and only rows for the rest.
    """
    draws = draws[_spread_out(len(draws), _MOST_DRAWS)]
    scores = _normal_scores(torch.cat([truth[None], draws])[:, chosen_numbers(len(truth))])
    first, second = scores[:, pairs(scores.shape[1])].unbind(1)
    sums = torch.cat([first + second, first - second, scores.sum(1, keepdim=True)], 1)

    # Blocks keep a chain's draws apart from their neighbours, which are nearer than the truth is.
    blocks = torch.arange(len(draws)) * _NUM_BLOCKS // len(draws)
    is_reference = torch.cat([torch.tensor([False]), blocks % 3 == torch.randint(3, ())])
    return sums, _distances(scores[~is_reference], scores[is_reference])


def _normal_scores(values: Tensor) -> Tensor:
    """They leave only the dependence, whatever the scales and tails. Equal values stay equal."""
    columns = values.T.contiguous()
    ordered = columns.sort().values
    ranks = sum(torch.searchsorted(ordered, columns, side=side) for side in ("left", "right"))
    return torch.special.ndtri(torch.as_tensor(ranks).T.double() / (2 * len(values)))


def _distances(points: Tensor, references: Tensor) -> Tensor:
    """(point, 2): from the references' mean and from the nearest of them, both by Mahalanobis."""
    centre = references.mean(0)
    centred = references - centre
    _, spreads, axes = torch.linalg.svd(centred / len(centred) ** 0.5, full_matrices=False)
    shrinking = 1 - (_RIDGE / (_RIDGE + spreads.square())).sqrt()

    def whitened(rows: Tensor) -> Tensor:
        return rows - (rows @ axes.T * shrinking) @ axes

    points = whitened(points - centre)
    apart = torch.cdist(points, whitened(centred))
    nearest = apart.topk(min(_NUM_NEIGHBOURS, len(references)), largest=False).values.mean(1)
    # Equal points must tie, though a product's rounding depends on a row's place.
    return torch.stack([points.norm(dim=1), nearest], 1).round(decimals=5)
