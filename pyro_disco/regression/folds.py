"""Choose the rows that each member and each set of trees does not train on."""

from typing import NamedTuple

import torch
from sklearn.model_selection import GroupKFold
from torch import Tensor

from pyro_disco.regression.members import NUM_MEMBERS

_MOST_HELD_OUT = 400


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
    own_rows = [order[is_own[order]] for is_own in is_unseen]
    held_out = torch.stack([rows[places % len(rows)] for rows in own_rows])
    return Folds(of_rows, held_out, is_unseen, len(groups[held_out].unique()))


def held_out_places(num_rows: int, end: int) -> Tensor:
    """(member, row): the last places before ``end``, where the smoother predicts most cheaply."""
    small_share = min(num_rows // NUM_MEMBERS, 40)
    size = min(max(num_rows // 10, small_share, 1), _MOST_HELD_OUT)
    from_the_end = torch.arange(NUM_MEMBERS * size).view(NUM_MEMBERS, size) % num_rows
    return end - 1 - from_the_end
