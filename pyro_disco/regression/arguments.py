"""Read the targets, weights and seeds that the estimator is given."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state
from torch import Tensor

from pyro_disco.regression.columns import warn_of_lost_digits
from pyro_disco.runtime.checks import as_array, new_rng

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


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
    targets = check_array(
        values,
        dtype=np.float64,
        ensure_2d=False,
        allow_nd=True,
        ensure_all_finite=False,
        order="C",
        copy=True,
        input_name="y",
    )
    for column in np.asarray(values).reshape(len(targets), -1).T:
        warn_of_lost_digits("y", column)
    _check_finite(y, targets)
    return targets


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
