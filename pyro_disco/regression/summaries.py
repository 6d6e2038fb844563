"""A fitted regressor's means and quantiles."""

import numpy as np
import torch
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_BRANCHES, NUM_MEMBERS
from pyro_disco.regression.model.predictor import Predictor
from pyro_disco.runtime.checks import warn

DRAWS_FOR_MEAN = 512
_DRAWS_FOR_PLAIN_MEAN = 256
_DRAWS_FOR_QUANTILES = 1024
_MOST_FOR_QUANTILES = 2**17
_DRAWS_IN_A_TAIL = 4
_OUT_OF_REACH = 5  # spreads
_FINE_SPREAD = 30  # whole numbers
_WIDENING = 0.4


def has_exact_mean(predictor: Predictor) -> bool:
    """Bounds within reach, rounding and any bend of the scale make it a matter of sampling."""
    scaling = predictor.targets
    outcomes = predictor.outcomes
    if scaling.is_heavy.any() or predictor.extremes or predictor.bounds.isfinite().any():
        return False
    is_near = (outcomes.limits - scaling.median).abs() < _OUT_OF_REACH * scaling.spread
    is_coarse = outcomes.is_whole & (scaling.spread < _FINE_SPREAD)
    return not (is_near | is_coarse | outcomes.is_logarithmic).any()


def exact_mean(predictor: Predictor, matrix: Tensor) -> Tensor:
    """(row, output)."""
    _, _, centres = predictor.encode(matrix, widens=False)
    means = predictor.targets.inverse(centres.mean((0, 1)).T)
    return predictor.outcomes.bound(means)


def plain_mean(predictor: Predictor, noise: Tensor, matrix: Tensor) -> Tensor:
    """(row, output), as models of formats 1 and 2 have always answered."""
    return predictor.draw(matrix, noise[:_DRAWS_FOR_PLAIN_MEAN]).mean(0)


def weighted_mean(predictor: Predictor, noise: Tensor, matrix: Tensor) -> Tensor:
    """(row, output), from even noise.

    Rare, large values carry much of a mean. So every member and branch is drawn from, with noise
    that is widened and then weighted back.
    """
    if not len(matrix):
        return matrix.new_empty(0, predictor.num_outputs)
    encoded, means, centres = predictor.encode(matrix, widens=False)
    _, extra, with_branch = predictor.split_noise(noise)
    members_noise = with_branch[1:]
    widening = 1 + _WIDENING / len(members_noise) ** 0.5
    weights = ((1 - widening**2) * members_noise.square().sum((0, 2)) / 2).softmax(0)
    deviations = predictor.members.deviations(encoded.hidden, widening * members_noise)
    extra_noise = predictor.extra_noise[:, None] * extra.transpose(0, 1)
    shifts = centres - predictor.stretch * means + extra_noise

    total = matrix.new_zeros(len(matrix), predictor.num_outputs)
    for branch in range(NUM_BRANCHES):
        draws = encoded.locs[:, branch, None] + encoded.scales[:, branch, None] * deviations
        values = predictor.from_standard((predictor.stretch * draws + shifts).mT)
        shares = encoded.shares[:, branch] / NUM_MEMBERS
        total += torch.einsum("mdro,d,mr->ro", values, weights, shares)
    if predictor.extremes:
        total = predictor.extremes.mean_with(total)
    return total.clamp(*predictor.outcomes.limits)


def draws_to_resolve(levels: np.ndarray, num_rows: int) -> int:
    """Formats 1 and 2 give 0 for the rows of training, and keep their number of draws."""
    tails = np.minimum(levels, 1 - levels.astype(float))
    count = _DRAWS_FOR_QUANTILES
    if num_rows:
        needed = _DRAWS_IN_A_TAIL / tails[tails > 0].min(initial=1)
        count = int(np.clip(2 ** np.ceil(np.log2(needed)), count, _MOST_FOR_QUANTILES))
    enough_rows = max(num_rows or count, _DRAWS_FOR_QUANTILES // _DRAWS_IN_A_TAIL)
    rarest = 1 / min(enough_rows, count)
    if ((tails < rarest) & ~np.isclose(tails, rarest, atol=0)).any():
        warn(
            f"q has levels within {rarest:.2g} of 0 or 1. The training rows and the draws are too "
            "few to tell such rare values, so those quantiles are likely too mild."
        )
    return count


def quantiles(predictor: Predictor, noise: Tensor, levels: np.ndarray, matrix: Tensor) -> Tensor:
    """(level, row, output), from even noise."""
    blocks = predictor.draw_blocks(len(noise), max(len(matrix), 1))
    draws = torch.cat([predictor.draw(matrix, noise[block]) for block in blocks]).numpy()
    found = np.quantile(draws, levels, 0, method="hazen")
    found = np.where(predictor.outcomes.is_whole.numpy(), found.round(), found)
    return torch.from_numpy(found)
