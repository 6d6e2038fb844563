"""All that ``fit`` is given, checked, and without the rows that do not count."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_consistent_length
from torch import Tensor

from pyro_disco.regression.model.ensemble import NUM_MEMBERS
from pyro_disco.regression.reading.columns import Columns
from pyro_disco.regression.reading.frames import Column, as_key, as_keys, split_columns, values_of
from pyro_disco.regression.reading.missing_codes import (
    MissingValues,
    Suspects,
    codes_by_column,
    refuse_suspects,
    suspects_in_training,
)
from pyro_disco.regression.reading.quantities import learn_reading, read_quantities
from pyro_disco.regression.support import Support, Wanted, check_support, read_supports
from pyro_disco.runtime.checks import as_array

_MOST_OF_ONE_ROW = 0.9  # of the weight
_FEWEST_EFFECTIVE_ROWS = 5


class TrainingSet(NamedTuple):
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


def read_training_set(
    X: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    sample_weight: ArrayLike | Tensor | None,
    groups: ArrayLike | Tensor | None,
    support: Wanted,
    missing_values: MissingValues,
) -> TrainingSet:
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
    return TrainingSet(
        columns=columns,
        matrix=torch.from_numpy(matrix),
        targets=torch.from_numpy(outputs),
        weights=torch.from_numpy(weights / weights.max()),
        groups=None if groups is None else read_groups(groups, is_used),
        supports=supports,
        output_shape=output_shape,
    )


def split_outputs(y: Any) -> tuple[list[Column], tuple[int, ...]]:
    """Each output's cells, and the shape of a row."""
    if y is None:
        raise ValueError("DiscoRegressor requires y to be passed, but the target y is None.")
    if hasattr(y, "columns"):
        return split_columns(y)[1], y.shape[1:]
    if hasattr(y, "to_numpy") and np.ndim(y) == 1 and len(y):
        return [values_of(y)], ()
    values = as_array("y", y) if isinstance(y, Tensor) or np.ma.isMaskedArray(y) else y
    cells = check_array(
        values, dtype=None, ensure_2d=False, allow_nd=True, ensure_all_finite=False, input_name="y"
    )
    return list(cells.reshape(len(cells), -1).T), cells.shape[1:]


def read_targets(
    y: object, outputs: list[Column], codes: list[list[float | str] | None], is_used: np.ndarray
) -> tuple[np.ndarray, list[Suspects]]:
    """(row, output) float64, with times in seconds. NaN is where one of the codes stood."""
    suspects = []
    targets = np.empty((len(is_used), len(outputs)))
    is_bad = np.zeros(targets.shape, bool)
    for number, name in enumerate(output_names(y, len(outputs))):
        what = f"Output {name!r} of y"
        cells = outputs[number]
        traits = learn_reading(what, cells, codes[number])
        if traits is None:
            raise ValueError(
                f"{what} holds text that is no number. Convert it, or list what means missing in "
                "missing_values=. For classes, use a classifier."
            )
        traits = traits._replace(zone="UTC")  # predictions are instants
        targets[:, number] = values = read_quantities(what, cells, traits)
        is_bad[:, number] = np.isinf(values)
        if (is_gap := np.isnan(values)).any():
            plain = read_quantities(what, cells, traits._replace(missing_numbers=()))
            for row in np.flatnonzero(is_gap & np.isnan(plain)):
                key = as_key(cells[row])
                is_bad[row, number] = key is None or key.strip() not in traits.missing_texts
        if traits.refuses_codes:
            suspects.append(suspects_in_training(what, values[is_used], traits.is_date))
    _check_finite(y, is_bad)
    return targets, suspects


def output_names(y: object, num_outputs: int) -> list[object]:
    if hasattr(y, "columns"):
        return list(y.columns)
    name = getattr(y, "name", None)
    return [name] if name else list(range(num_outputs))


def _check_finite(y: object, is_bad: np.ndarray) -> None:
    if not is_bad.any():
        return
    if is_bad.shape[1] > 1 or hasattr(y, "columns"):
        names = list(getattr(y, "columns", range(is_bad.shape[1])))
        culprits = np.array(names, object)[is_bad.any(0)].tolist()
        which = f"y, in the columns {culprits},"
    else:
        name = getattr(y, "name", None)
        which = f"y ({name!r})" if name else "y"
    is_bad_row = is_bad.any(1)
    raise ValueError(
        f"{which} contains NaN or infinity in {is_bad_row.sum()} rows, first at position "
        f"{is_bad_row.argmax()}. Drop those rows."
    )


def read_weights(sample_weight: ArrayLike | Tensor | None, num_rows: int) -> np.ndarray:
    """(row,) float64."""
    if sample_weight is None:
        return np.ones(num_rows)
    weights = np.array(as_array("sample_weight", sample_weight), np.float64)
    if not weights.ndim:
        weights = np.full(num_rows, weights)
    is_valid = np.isfinite(weights) & (weights >= 0)
    if weights.shape != (num_rows,) or not is_valid.all():
        raise ValueError(
            f"sample_weight must be {num_rows} finite numbers, one for each row, and none negative."
        )
    return weights


def check_balance(weights: np.ndarray) -> None:
    """Of the rows that are used."""
    if len(weights) < 2:
        raise ValueError(
            f"X has {len(weights)} sample with a target and a weight above zero. Uncertainty needs "
            "at least 2."
        )
    shares = weights / weights.max()
    shares /= shares.sum()
    num_effective = 1 / np.square(shares).sum()
    fewest = min(_FEWEST_EFFECTIVE_ROWS, len(weights) / 4)
    if shares.max() > _MOST_OF_ONE_ROW or num_effective < fewest:
        raise ValueError(
            f"sample_weight is so uneven that {len(weights):,} rows count as {num_effective:.1f}, "
            "which cannot size an interval. Even the weights out, as by capping them."
        )


def read_groups(groups: ArrayLike | Tensor, is_used: np.ndarray) -> Tensor:
    """A number for the group of each row that is used."""
    labels = as_array("groups", groups) if isinstance(groups, Tensor) else np.asarray(groups)
    if labels.shape != is_used.shape:
        raise ValueError(
            f"groups has the shape {labels.shape}. Give one label for each of {len(is_used)} rows, "
            "as in groups=frame['patient']."
        )
    keys = as_keys(labels[is_used])
    if None in keys:
        raise ValueError(
            f"groups is missing for {keys.count(None):,} rows. Give each a group, or drop them."
        )
    distinct, numbers = np.unique(np.array(keys), return_inverse=True)
    if len(distinct) < NUM_MEMBERS:
        raise ValueError(
            f"groups has {len(distinct)} groups, and {NUM_MEMBERS} are needed to hold some out. "
            "Use finer groups."
        )
    return torch.from_numpy(numbers)
