"""Choose the rows that each member and each set of trees does not train on.

Rows that come in groups or in time order flatter a fit if they are held out one by one.
"""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_MEMBERS

_MOST_HELD_OUT = 400
_FEWEST_ROWS = 200
_MOST_ROWS = 5000
_NUM_BLOCKS = 25
_NUM_FOLDS = 3
_LEAST_RATIO = 1.3
_LEAST_EXCESS = 0.1  # in the target's mean deviations


class Folds(NamedTuple):
    of_rows: Tensor  # (row,)
    held_out: Tensor  # (member, row): some of each member's own fold, which judge it
    is_unseen: Tensor  # (member, row): what a member must not train on
    num_independent: int  # of the held-out rows


def folds_of_rows(order: Tensor, places: Tensor) -> Folds:
    """A member trains on all rows but those at its places in a random order."""
    held_out = order[places]
    of_rows = order.argsort() % NUM_MEMBERS
    of_rows[held_out] = torch.arange(NUM_MEMBERS)[:, None]
    is_unseen = torch.zeros(NUM_MEMBERS, len(order), dtype=torch.bool).scatter(1, held_out, True)
    return Folds(of_rows, held_out, is_unseen, len(held_out.unique()))


def folds_of_groups(order: Tensor, groups: Tensor) -> Folds:
    """A member trains on no row of the groups that judge it."""
    of_rows = torch.empty_like(order)
    for fold, (_, rows) in enumerate(GroupKFold(NUM_MEMBERS).split(order, groups=groups.numpy())):
        of_rows[rows] = fold
    is_unseen = of_rows == torch.arange(NUM_MEMBERS)[:, None]
    places = torch.arange(min(len(order) // NUM_MEMBERS, _MOST_HELD_OUT))
    rows_by_fold = [order[is_in_fold[order]] for is_in_fold in is_unseen]
    held_out = torch.stack([rows[places % len(rows)] for rows in rows_by_fold])
    return Folds(of_rows, held_out, is_unseen, len(groups[held_out].unique()))


def held_out_places(num_rows: int, end: int) -> Tensor:
    """(member, row): the last places before ``end``, where the smoother predicts most cheaply."""
    small_share = min(num_rows // NUM_MEMBERS, 40)
    size = min(max(num_rows // 10, small_share, 1), _MOST_HELD_OUT)
    from_the_end = torch.arange(NUM_MEMBERS * size).view(NUM_MEMBERS, size) % num_rows
    return end - 1 - from_the_end


def blocks_of_neighbours(num_rows: int) -> np.ndarray:
    return np.arange(num_rows) * _NUM_BLOCKS // num_rows


def neighbours_leak(compact: np.ndarray, target: np.ndarray) -> bool:
    """Whether rows are predicted much worse once their neighbours are held out with them."""
    compact = compact[:_MOST_ROWS]
    target = target[:_MOST_ROWS]
    if len(target) < _FEWEST_ROWS or not _has_an_order(compact):
        return False
    scattered = np.random.default_rng(0).permutation(len(target))
    by_rows = _held_out_error(compact, target, scattered)
    by_blocks = _held_out_error(compact, target, blocks_of_neighbours(len(target)))
    least_excess = _LEAST_EXCESS * abs(target - np.median(target)).mean()
    return bool(by_blocks > max(_LEAST_RATIO * by_rows, by_rows + least_excess))


def _has_an_order(compact: np.ndarray) -> bool:
    """In shuffled rows, the mean square of a step is twice the variance."""
    return bool((np.square(np.diff(compact, axis=0)).mean(0) < compact.var(0)).any())


def _held_out_error(compact: np.ndarray, target: np.ndarray, blocks: np.ndarray) -> float:
    """Splines bridge the gaps of a smooth table that is only sorted, where trees do not."""
    trees = HistGradientBoostingRegressor(learning_rate=0.3, max_iter=30, min_samples_leaf=5)
    splines = make_pipeline(SplineTransformer(n_knots=12, extrapolation="linear"), Ridge(0.01))
    folds = PredefinedSplit(blocks % _NUM_FOLDS)
    guesses = [cross_val_predict(model, compact, target, cv=folds) for model in (trees, splines)]
    return float(min(abs(guess - target).mean() for guess in guesses))
