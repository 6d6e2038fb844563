"""Flips and transposes of images, which are laid out as (…, *shape)."""

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

TRANSPOSE = 0  # of the last two axes. Any other move is the negative number of an axis to flip.

Moves = Sequence[int]


def all_moves(num_axes: int) -> list[int]:
    return [*range(-1, -1 - num_axes, -1), TRANSPOSE]


def moved(values: Tensor, moves: Moves) -> Tensor:
    for move in moves:
        values = values.mT if move == TRANSPOSE else values.flip(move)
    return values


def views_to_average(moves: Moves) -> list[tuple[int, ...]]:
    """Up to four combinations of flips. Each undoes itself."""
    flips = [move for move in moves if move != TRANSPOSE][:2]
    return [own for count in range(len(flips) + 1) for own in combinations(flips, count)]
