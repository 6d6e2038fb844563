"""Read the targets, weights, groups and seeds that the estimator is given."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state
from torch import Tensor

from pyro_disco.regression.cells import Column, as_key, as_keys
from pyro_disco.regression.codes import Suspects, suspects_in_training
from pyro_disco.regression.frames import split_columns, values_of
from pyro_disco.regression.members import NUM_MEMBERS
from pyro_disco.regression.quantities import learn_reading, read_quantities
from pyro_disco.runtime.checks import as_array, new_rng

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
_MOST_OF_ONE_ROW = 0.9  # of the weight
_FEWEST_EFFECTIVE_ROWS = 5


def new_generator(random_state: Seed, salt: int = 0) -> torch.Generator:
    if isinstance(random_state, np.random.Generator):
        rng = random_state
    elif random_state is None:
        rng = new_rng()
    else:
        rng = new_rng(check_random_state(random_state).randint(2**31))
    seed = int(rng.integers(2**62))
    return torch.Generator().manual_seed(seed ^ salt)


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
