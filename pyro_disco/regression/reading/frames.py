"""Take a DataFrame, an array or a tensor apart into its columns, and tell their cells apart."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.utils import check_array
from torch import Tensor

from pyro_disco.runtime.checks import as_array

Column: TypeAlias = np.ndarray | pd.DatetimeIndex  # NumPy has no times with a zone


def split_columns(table: Any, min_rows: int = 1) -> tuple[list[str], list[Column], list[bool]]:
    """The columns' names, their values, and whether their dtype marks them as categorical."""
    if hasattr(table, "columns") and table.shape[1] and table.shape[0] >= min_rows:
        return _split_frame(table)
    if isinstance(table, Tensor):
        table = as_array("X", table)
    elif np.ma.isMaskedArray(table):
        table = np.where(np.ma.getmaskarray(table), np.nan, table)
    elif isinstance(table, list | tuple) and np.asarray(table).dtype.kind == "U":
        table = np.array(table, object)  # else numbers and None would turn to text
    matrix = check_array(
        table, dtype=None, ensure_all_finite=False, ensure_min_samples=min_rows, input_name="X"
    )
    names = [str(number) for number in range(matrix.shape[1])]
    return names, list(matrix.T), [False] * len(names)


def _split_frame(frame: Any) -> tuple[list[str], list[Column], list[bool]]:
    if hasattr(frame, "iloc"):  # by place, since pandas lets names repeat
        series = [frame.iloc[:, number] for number in range(len(frame.columns))]
    else:
        series = [frame[name] for name in frame.columns]
    names = [repr(name) for name in frame.columns]
    values = [values_of(column) for column in series]
    is_categorical = [str(column.dtype).lower().startswith("categor") for column in series]
    return names, values, is_categorical


def values_of(series: Any) -> Column:
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return pd.DatetimeIndex(series)
    if zone := getattr(series.dtype, "time_zone", None):  # Polars gives its times in UTC
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(zone)
    return series.to_numpy()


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
