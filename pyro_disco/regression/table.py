"""All that ``fit`` is given, checked, and without the rows that do not count."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from torch import Tensor

from pyro_disco.regression.arguments import (
    check_balance,
    output_names,
    read_groups,
    read_targets,
    read_weights,
    split_outputs,
)
from pyro_disco.regression.codes import MissingValues, codes_by_column, refuse_suspects
from pyro_disco.regression.columns import Columns
from pyro_disco.regression.frames import split_columns
from pyro_disco.regression.support import Support, Wanted, check_support, read_supports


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
    missing_values: MissingValues,
) -> Table:
    column_names, values, is_categorical = split_columns(X)
    cells, output_shape = split_outputs(y)
    weights = read_weights(sample_weight, len(cells[0]))
    check_consistent_length(values[0], weights)
    names = output_names(y, len(cells))
    supports = read_supports(support, names)
    labels = list(getattr(X, "columns", range(len(values))))
    input_codes, output_codes = codes_by_column(missing_values, labels, names)

    outputs, suspects = read_targets(y, cells, output_codes, weights > 0)
    is_used = (weights > 0) & ~np.isnan(outputs).any(1)
    check_balance(weights[is_used])
    if not is_used.all():
        values = [column[is_used] for column in values]
        outputs = outputs[is_used]
        weights = weights[is_used]

    columns, matrix = Columns.learn(
        column_names, values, is_categorical, input_codes, outputs[:, 0]
    )
    refuse_suspects(columns.training_suspects(matrix) + suspects)
    for name, given, output in zip(names, supports, outputs.T, strict=True):
        if given:
            check_support(name, given, output)
    return Table(
        columns=columns,
        matrix=torch.from_numpy(matrix),
        targets=torch.from_numpy(outputs),
        weights=torch.from_numpy(weights / weights.max()),
        groups=None if groups is None else read_groups(groups, is_used),
        supports=supports,
        output_shape=output_shape,
    )
