"""Tell which cells of a column are missing, and which hold the same category."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd

Column: TypeAlias = np.ndarray | pd.DatetimeIndex  # NumPy has no times with a zone


def is_missing(value: Any) -> bool:
    if value is None or value is pd.NA or value is pd.NaT:
        return True
    is_float = isinstance(value, float | np.floating | np.datetime64 | np.timedelta64)
    return is_float and bool(value != value)


def as_keys(column: Column) -> list[str | None]:
    return [as_key(value) for value in column.tolist()]


def as_key(value: Any) -> str | None:
    """Text that is the same for 1, 1.0 and True."""
    if is_missing(value):
        return None
    is_whole_float = isinstance(value, float) and value.is_integer()
    is_integer = isinstance(value, int | np.integer | np.bool_)
    if is_whole_float or (is_integer and not isinstance(value, np.timedelta64)):
        return str(int(value))
    return str(value)
