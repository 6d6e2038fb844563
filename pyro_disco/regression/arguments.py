"""Read the targets, weights, groups and seeds that the estimator is given."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state
from torch import Tensor

from pyro_disco.regression.cells import as_keys, is_missing, warn_of_lost_digits
from pyro_disco.regression.members import NUM_MEMBERS
from pyro_disco.regression.strays import find_strays, in_words
from pyro_disco.runtime.checks import as_array, new_rng, warn

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
_FEW_STRAYS = 0.01  # of the rows
_MANY_VALUES = 10


def new_generator(random_state: Seed, salt: int = 0) -> torch.Generator:
    if isinstance(random_state, np.random.Generator):
        rng = random_state
    elif random_state is None:
        rng = new_rng()
    else:
        rng = new_rng(check_random_state(random_state).randint(2**31))
    seed = int(rng.integers(2**62))
    return torch.Generator().manual_seed(seed ^ salt)


def read_targets(y: ArrayLike | Tensor | None) -> np.ndarray:
    """A float64 copy, (row, *outputs)."""
    if y is None:
        raise ValueError("DiscoRegressor requires y to be passed, but the target y is None.")
    values = as_array("y", y) if isinstance(y, Tensor) or np.ma.isMaskedArray(y) else y
    cells = np.asarray(values)
    is_absent = _are_absent(cells)
    targets = check_array(
        np.where(is_absent, np.nan, cells) if cells.dtype == object and cells.ndim else values,
        dtype=np.float64,
        ensure_2d=False,
        allow_nd=True,
        ensure_all_finite=False,
        order="C",
        copy=True,
        input_name="y",
    )
    targets[is_absent] = np.nan
    for column in cells.reshape(len(targets), -1).T:
        warn_of_lost_digits("y", column)
    _check_finite(y, targets)
    return targets


def _are_absent(cells: np.ndarray) -> np.ndarray:
    """As a float, NaT would be a huge negative number."""
    if cells.dtype == object:
        return np.vectorize(is_missing, otypes=[bool])(cells)
    return np.isnat(cells) if cells.dtype.kind in "mM" else np.zeros(cells.shape, bool)


def output_names(y: object, num_outputs: int) -> list[object]:
    if hasattr(y, "columns"):
        return list(y.columns)
    name = getattr(y, "name", None)
    return [name] if name else list(range(num_outputs))


def find_mistaken_rows(outputs: np.ndarray, names: list[object]) -> np.ndarray:
    """Those few that would squeeze all other targets into one point."""
    is_mistaken = np.zeros(len(outputs), bool)
    for name, values in zip(names, outputs.T, strict=True):
        strays = [stray for stray in find_strays(values) if stray != 0]
        is_stray = np.isin(values, strays)
        if not strays or len(np.unique(values)) < _MANY_VALUES:
            continue
        if is_stray.sum() <= max(_FEW_STRAYS * len(values), 1):
            is_mistaken |= is_stray
            advice = "Those rows are left out. If they are real, fit the logarithm of y."
        else:
            advice = "It is learnt as a real value. If it means missing, drop those rows."
        warn(
            f"Output {name!r} of y holds {in_words(strays)} in {is_stray.sum():,} rows, far from "
            f"all its other values. {advice}"
        )
    return is_mistaken


def _check_finite(y: object, targets: np.ndarray) -> None:
    is_bad = ~np.isfinite(targets.reshape(len(targets), -1))
    if not is_bad.any():
        return
    if targets.ndim > 1:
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
