"""All that ``fit`` is given, checked, and without the rows that do not count."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from torch import Tensor

from pyro_disco.regression.arguments import (
    find_mistaken_rows,
    output_names,
    read_groups,
    read_targets,
    read_weights,
)
from pyro_disco.regression.columns import Columns
from pyro_disco.regression.frames import split_columns
from pyro_disco.regression.support import Support, Wanted, check_support, read_supports
from pyro_disco.runtime.checks import warn

_MOST_OF_ONE_ROW = 0.9  # of the weight


class Table(NamedTuple):
    columns: Columns
    matrix: Tensor  # (row, column)
    targets: Tensor  # (row, output)
    weights: Tensor  # (row,)
    groups: Tensor | None  # (row,)
    supports: list[Support | None]  # None is to be inferred
    output_shape: tuple[int, ...]

    def rows_in_proportion(self) -> Tensor | slice:
        """As many rows as there are, each about as often as its weight asks."""
        if self.weights.min() == self.weights.max():
            return slice(None)
        totals = self.weights.cumsum(0)
        steps = (torch.arange(len(totals), dtype=totals.dtype) + 0.5) / len(totals)
        return torch.searchsorted(totals, steps * totals[-1])


def read_table(
    X: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    sample_weight: ArrayLike | Tensor | None,
    groups: ArrayLike | Tensor | None,
    support: Wanted,
) -> Table:
    column_names, values, is_categorical = split_columns(X)
    targets = read_targets(y)
    weights = read_weights(sample_weight, len(targets))
    check_consistent_length(values[0], targets)
    outputs = targets.reshape(len(targets), -1)
    names = output_names(y, outputs.shape[1])
    supports = read_supports(support, names)

    is_used = weights > 0
    if is_used.sum() < 2:
        raise ValueError(
            f"X has {is_used.sum()} sample with a weight above zero. Uncertainty needs at least 2."
        )
    if weights.max() > _MOST_OF_ONE_ROW * weights.sum():
        warn(
            "One row has nearly all of sample_weight, so the intervals will be far too narrow. "
            "Even the weights out."
        )
    is_used[np.flatnonzero(is_used)] = ~find_mistaken_rows(outputs[is_used], names)
    if not is_used.all():
        values = [column[is_used] for column in values]
        outputs = outputs[is_used]
        weights = weights[is_used]
    for name, given, output in zip(names, supports, outputs.T, strict=True):
        if given:
            check_support(name, given, output)

    columns = Columns.learn(column_names, values, is_categorical)
    return Table(
        columns=columns,
        matrix=torch.from_numpy(columns.read(values, checks_ranges=False)),
        targets=torch.from_numpy(outputs),
        weights=torch.from_numpy(weights / weights.max()),
        groups=None if groups is None else read_groups(groups, is_used),
        supports=supports,
        output_shape=targets.shape[1:],
    )
