"""Read the values of one column as numbers, as times in seconds, or as categories."""

import re
from datetime import date, datetime, timedelta
from itertools import takewhile
from typing import Any

import numpy as np

from pyro_disco.runtime.checks import warn

_FEWEST_STEPS = 100  # of float64 across a column's range
_MISSING_SIGNS = {"", "?", "-", "na", "n/a", "nat", "none", "null"}
_SECOND = np.timedelta64(1, "s")
_YEAR_FIRST = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")


def as_numbers(column: np.ndarray) -> np.ndarray | None:
    """Float64, with NaN for what is missing. None if the column holds other text."""
    if column.dtype.kind in "mM":
        return (column - np.zeros((), column.dtype)) / _SECOND
    if column.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Split each such column into its real and imaginary parts."
        )
    if _holds_only_numbers(column):
        return column.astype(np.float64, copy=False)
    numbers = list(takewhile(lambda number: number is not None, map(as_number, column.tolist())))
    return np.array(numbers, np.float64) if len(numbers) == len(column) else None


def _holds_only_numbers(column: np.ndarray) -> bool:
    if column.dtype == object:
        return set(map(type, column)) <= {bool, int, float}
    return column.dtype.kind in "biuf"


def as_number(value: Any) -> float | None:
    """Times are in seconds. Text that is no number, date or sign for "missing" gives None."""
    if is_missing(value) or (isinstance(value, str) and value.strip().lower() in _MISSING_SIGNS):
        return np.nan
    if isinstance(value, timedelta | np.timedelta64):
        return float(np.timedelta64(value) / _SECOND)
    moment = _as_moment(value)
    if isinstance(moment, datetime) and moment.tzinfo:
        return moment.timestamp()
    if moment is not None:
        return float((np.datetime64(moment) - np.datetime64(0, "s")) / _SECOND)
    try:
        return float(value)
    except (ValueError, TypeError):
        return None


def _as_moment(value: Any) -> date | np.datetime64 | None:
    if type(value).__name__ == "NaTType":  # which passes for a date
        return None
    value = getattr(value, "start_time", value)  # of a period
    if isinstance(value, str) and _YEAR_FIRST.match(value.strip()):
        try:
            return datetime.fromisoformat(value.strip().replace("/", "-"))
        except ValueError:
            return None
    return value if isinstance(value, date | np.datetime64) else None


def are_dates(column: np.ndarray) -> np.ndarray:
    """For each value."""
    if column.dtype.kind in "mM" or _holds_only_numbers(column):
        return np.full(len(column), column.dtype.kind == "M")
    return np.array([_as_moment(value) is not None for value in column.tolist()], bool)


def is_missing(value: Any) -> bool:
    if type(value).__name__ in ("NoneType", "NAType", "NaTType"):
        return True
    return isinstance(value, float | np.datetime64 | np.timedelta64) and bool(value != value)


def as_keys(column: np.ndarray) -> list[str | None]:
    return [_as_key(value) for value in column.tolist()]


def _as_key(value: Any) -> str | None:
    """Text that is the same for 1, 1.0 and True."""
    if is_missing(value):
        return None
    is_whole_float = isinstance(value, float) and value.is_integer()
    if is_whole_float or isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    return str(value)


def warn_of_lost_digits(what: str, values: np.ndarray) -> None:
    """Integers and times may vary in digits that float64 lacks, as nanoseconds since 1970 do."""
    if values.dtype.kind in "mM":
        values = values[~np.isnat(values)].astype(np.int64)
    if values.dtype.kind not in "iu" or not values.size:
        return
    least = int(values.min())
    most = int(values.max())
    step = np.spacing(float(max(-least, most)))
    if step > 1 and 0 < most - least < _FEWEST_STEPS * step:
        warn(f"{what} varies in digits that float64 cannot resolve. Subtract an offset from it.")
