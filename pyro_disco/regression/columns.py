"""Read tables as people have them into one matrix of floats, with NaN for what is missing."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
from sklearn.utils import check_array
from torch import Tensor

from pyro_disco.runtime.checks import as_array, warn

_MOST_CATEGORIES = 128
_FEWEST_OF_A_CATEGORY = 2
_FEWEST_STEPS = 100  # of float64 across a column's range
_MISSING_SIGNS = {"", "?", "-", "na", "n/a", "none", "null"}
_SECOND = np.timedelta64(1, "s")
RARE = -1  # the code of categories that are too rare to learn from, or new


@dataclass(frozen=True)
class Columns:
    names: list[str]  # for messages
    # None for a numeric column. Within a list, None is the category "missing".
    categories: list[list[str | None] | None]
    had_rare: list[bool]
    had_missing: list[bool]

    @classmethod
    def learn(
        cls, names: list[str], columns: list[np.ndarray], is_categorical: list[bool]
    ) -> "Columns":
        categories: list[list[str | None] | None] = []
        had_rare = []
        had_missing = []
        for name, column, is_marked in zip(names, columns, is_categorical, strict=True):
            numbers = None if is_marked else _as_numbers(column)
            if numbers is None:
                counts = Counter(_as_keys(column))
                common = _commonest(counts)
                _check_categories(name, counts, common, is_marked)
                categories.append(common)
                had_rare.append(len(common) < len(counts))
                had_missing.append(False)
            else:
                warn_of_lost_digits(f"Column {name} of X", column)
                categories.append(None)
                had_rare.append(False)
                had_missing.append(bool(np.isnan(numbers).any()))
        return cls(names, categories, had_rare, had_missing)

    def read(self, columns: list[np.ndarray]) -> np.ndarray:
        """(row, column) float64, in which categories are their codes."""
        matrix = np.empty((len(columns[0]), len(columns)))
        for number, (column, categories) in enumerate(zip(columns, self.categories, strict=True)):
            if categories is None:
                matrix[:, number] = self._numbers(number, column)
            else:
                matrix[:, number] = self._codes(number, column)
        return matrix

    def _numbers(self, number: int, column: np.ndarray) -> np.ndarray:
        name = self.names[number]
        values = _as_numbers(column)
        if values is None:
            raise ValueError(
                f"Column {name} of X held numbers in training, but now holds text. Convert it."
            )
        if np.isinf(values).any():
            raise ValueError(
                f"Column {name} of X holds inf. Replace it with a number, or with NaN if it is "
                "missing."
            )
        if not self.had_missing[number] and np.isnan(values).any():
            warn(
                f"Column {name} of X has missing values, but had none in training. A typical value "
                "stands in for them."
            )
        return values

    def _codes(self, number: int, column: np.ndarray) -> list[int]:
        codes = {key: code for code, key in enumerate(self.categories[number] or ())}
        keys = _as_keys(column)
        new = set(keys) - codes.keys()
        if new and not self.had_rare[number]:
            examples = sorted(map(str, new))[:5]
            warn(
                f"Column {self.names[number]} of X has the categories {examples}, which training "
                "did not. They are treated as no category in particular."
            )
        return [codes.get(key, RARE) for key in keys]


def split_columns(table: Any, min_rows: int = 1) -> tuple[list[str], list[np.ndarray], list[bool]]:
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


def _split_frame(frame: Any) -> tuple[list[str], list[np.ndarray], list[bool]]:
    if hasattr(frame, "iloc"):  # by place, since pandas lets names repeat
        series = [frame.iloc[:, number] for number in range(len(frame.columns))]
    else:
        series = [frame[name] for name in frame.columns]
    names = [repr(name) for name in frame.columns]
    values = [_values_of(column) for column in series]
    is_categorical = [str(column.dtype).lower().startswith("categor") for column in series]
    return names, values, is_categorical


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


def _values_of(series: Any) -> np.ndarray:
    if getattr(series.dtype, "tz", None) is not None:
        series = series.dt.tz_convert(None)
    return series.to_numpy()


def _as_numbers(column: np.ndarray) -> np.ndarray | None:
    if column.dtype.kind in "mM":
        return (column - np.zeros((), column.dtype)) / _SECOND
    if column.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Split each such column into its real and imaginary parts."
        )
    try:
        return column.astype(np.float64, copy=False)
    except (ValueError, TypeError):
        numbers = list(map(_as_number, column.tolist()))
        return None if None in numbers else np.array(numbers)


def _as_number(value: Any) -> float | None:
    """Times are in seconds. Text that is neither a number nor a sign for "missing" gives None."""
    if _is_missing(value) or (isinstance(value, str) and value.strip().lower() in _MISSING_SIGNS):
        return np.nan
    value = getattr(value, "start_time", value)  # of a period
    if isinstance(value, datetime) and value.tzinfo:
        return value.timestamp()
    if isinstance(value, timedelta):
        return float(np.timedelta64(value) / _SECOND)
    if isinstance(value, date):
        return float((np.datetime64(value) - np.datetime64(0, "s")) / _SECOND)
    try:
        return float(value)
    except (ValueError, TypeError):
        return None


def _is_missing(value: Any) -> bool:
    if type(value).__name__ in ("NoneType", "NAType", "NaTType"):
        return True
    return isinstance(value, float) and value != value


def _commonest(counts: Counter[str | None]) -> list[str | None]:
    ranked = sorted(counts, key=lambda key: (-counts[key], str(key)))
    return [key for key in ranked[:_MOST_CATEGORIES] if counts[key] >= _FEWEST_OF_A_CATEGORY]


def _check_categories(
    name: str, counts: Counter[str | None], common: list[str | None], is_marked: bool
) -> None:
    texts = [key for key in counts if _as_number(key) is None]
    if not is_marked and len(counts) > 10 * len(texts) + 10:
        raise ValueError(
            f"Column {name} of X holds numbers, and the text {texts[:3]}. Replace that with NaN, "
            "or make the column categorical."
        )
    if sum(counts[key] for key in common) < counts.total() / 2:
        warn(
            f"Most categories in column {name} of X are too rare to learn from. Drop it, group "
            "them, or use numbers."
        )


def _as_keys(column: np.ndarray) -> list[str | None]:
    return [_as_key(value) for value in column.tolist()]


def _as_key(value: Any) -> str | None:
    """Text that is the same for 1, 1.0 and True."""
    if _is_missing(value):
        return None
    is_whole_float = isinstance(value, float) and value.is_integer()
    if is_whole_float or isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    return str(value)
