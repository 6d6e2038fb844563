"""Read a column of numbers, dates or durations as floats. Times are in seconds."""

import re
from collections import Counter
from datetime import date, time, timedelta, tzinfo
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_disco.regression.reading.frames import Column, as_key, is_missing
from pyro_disco.regression.reading.notations import (
    COMMA,
    MISSING_SIGNS,
    PLAIN,
    Value,
    choose_reading,
    learn_notations,
    readings,
)
from pyro_disco.regression.reading.time_zones import learn_zone, offsets_at, on_the_clock
from pyro_disco.regression.reading.traits import DATES, DURATIONS, NUMBERS, Traits

_FEWEST_STEPS = 100  # of float64 across a column's range
_EARLIEST_SECONDS = 1e8  # since 1970. Less may be a count of days, or 20241231
_SECOND = np.timedelta64(1, "s")


class _Cells(NamedTuple):
    values: np.ndarray  # NaN if missing. A zoned time is its instant
    kinds: dict[str, np.ndarray]  # which cells hold each
    offsets: np.ndarray | None = None  # from UTC, or NaN without a zone
    zones: tuple[tzinfo | None, ...] = ()


def learn_reading(what: str, column: Column, codes: list[float | str] | None) -> Traits | None:
    """How to read this column, or None if it holds categories."""
    traits = Traits(missing_texts=missing_texts(codes), refuses_codes=codes is None)
    if not _is_uniform(column):
        cells = [cell for cell in column.tolist() if not _is_absent(cell, traits)]
        if any(_from_object(cell) is None for cell in cells if not isinstance(cell, str)):
            return None
        texts = Counter(cell.strip() for cell in cells if isinstance(cell, str))
        others = {as_key(cell) for cell in cells if not isinstance(cell, str)}
        learnt = learn_notations(what, texts, len(others))
        if learnt is None:
            return None
        notations, unit = learnt
        has_points = any(re.search(r"\d\.\d", text) for text in texts)
        groups_by_point = notations == (COMMA,) and has_points
        traits = traits._replace(notations=notations, unit=unit, groups_by_point=groups_by_point)

    found = _read_cells(what, column, traits)
    if len(found.kinds) > 1:
        raise ValueError(
            f"{what} mixes {' and '.join(found.kinds)}. Convert it, list what means missing in "
            "missing_values=, or make the column categorical."
        )
    if not found.kinds:
        return traits
    (kind,) = found.kinds
    traits = traits._replace(kind=kind, is_date=kind == DATES, zone=learn_zone(what, found.zones))
    _check_digits(what, column, found.values)
    return traits._replace(missing_numbers=_missing_numbers(what, codes or [], traits))


def missing_texts(codes: list[float | str] | None) -> tuple[str, ...]:
    return tuple(key for key in map(as_key, codes or ()) if key is not None)


def _missing_numbers(what: str, codes: list[float | str], traits: Traits) -> tuple[float, ...]:
    """Of those codes that are of the column's kind."""
    traits = traits._replace(missing_texts=(), groups_by_point=False)
    numbers = []
    for code in codes:
        values = readings(code, traits.unit) if isinstance(code, str) else {PLAIN: code}
        value = next((values[name] for name in (*traits.notations, PLAIN) if name in values), None)
        if value is not None and _kind_of(value) == traits.kind:
            numbers.append(read_quantities(what, np.array([value], object), traits)[0])
    return tuple(float(number) for number in numbers if not np.isnan(number))


def read_quantities(
    what: str, column: Column, traits: Traits, is_tensor: bool = False
) -> np.ndarray:
    """Float64, with NaN for what is missing. Dates are on the clock of training's zone."""
    found = _read_cells(what, column, traits)
    values = found.values
    offsets = np.full(len(values), np.nan) if found.offsets is None else found.offsets
    for kind, is_of_kind in found.kinds.items():
        if kind == NUMBERS and traits.is_date:
            _check_seconds_since_1970(what, values[is_of_kind], traits)
            offsets[is_of_kind] = 0 if traits.zone else np.nan
        elif traits.kind not in ("", kind) and not is_tensor:
            raise ValueError(
                f"{what} held {traits.kind} in training, but now holds {kind}. Convert them, as "
                "by pandas.to_timedelta with unit=, or by dividing by a Timedelta."
            )
    if (is_zoned := ~np.isnan(offsets)).any():
        values[is_zoned] = on_the_clock(what, values[is_zoned], offsets[is_zoned], traits.zone)
    for code in traits.missing_numbers:  # it may have passed through float32
        values = np.where(np.isclose(values, code, rtol=1e-7, atol=0), np.nan, values)
    if traits.groups_by_point and not is_tensor:
        _check_floats(what, column, values)
    return values


def _check_floats(what: str, column: Column, values: np.ndarray) -> None:
    """pandas reads "850.000" as 850.0, unless the file has a cell that is no float."""
    for row in np.flatnonzero((abs(values) >= 1) & (abs(values) < 1000)):
        if isinstance(column[row], float | np.floating):
            raise ValueError(
                f"{what} had points between thousands in training, and now holds the float "
                f"{values[row]:.7g}, which may have been '{values[row]:.3f}'. Pass it as text, as "
                "by pandas.read_csv with dtype=str, or read both tables with thousands='.' and "
                "decimal=','."
            )


def _check_seconds_since_1970(what: str, numbers: np.ndarray, traits: Traits) -> None:
    if ((traits.distances(numbers) > traits.reach) | (abs(numbers) < _EARLIEST_SECONDS)).any():
        raise ValueError(
            f"{what} held dates in training, but now holds numbers. Convert them, as by "
            "pandas.to_datetime with unit= or format=."
        )


def _is_uniform(column: Column) -> bool:
    """Whether it can be read at once."""
    if column.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Split each such column into its real and imaginary parts."
        )
    if column.dtype == object:
        return set(map(type, column)) <= {bool, int, float}
    return column.dtype.kind in "biufmM"


def _read_cells(what: str, column: Column, traits: Traits) -> _Cells:
    if not _is_uniform(column):
        return _read_one_by_one(what, column.tolist(), traits)
    kind = {"M": DATES, "m": DURATIONS}.get(column.dtype.kind, NUMBERS)
    offsets = None
    zones: tuple[tzinfo | None, ...] = ()
    if isinstance(column, pd.DatetimeIndex):
        values = _seconds(column.tz_convert(None).to_numpy())
        offsets = np.where(np.isnan(values), np.nan, offsets_at(values, column.tz))
        zones = (column.tz,)
    else:
        values = column.astype(np.float64) if kind == NUMBERS else _seconds(column)
    if kind == NUMBERS and traits.kind in (DATES, DURATIONS):  # as the same cells beside text
        return _read_one_by_one(what, column.tolist(), traits)
    is_known = ~np.isnan(values)
    return _Cells(values, {kind: is_known} if is_known.any() else {}, offsets, zones)


def _read_one_by_one(what: str, cells: list[Any], traits: Traits) -> _Cells:
    @cache
    def from_text(text: str) -> Value | None:
        return choose_reading(what, text, readings(text, traits.unit), traits.notations)

    values, offsets = np.full((2, len(cells)), np.nan)
    kinds: dict[str, np.ndarray] = {}
    zones = {}
    for row, cell in enumerate(cells):
        if _is_absent(cell, traits):
            continue
        value = from_text(cell.strip()) if isinstance(cell, str) else _from_object(cell)
        if value is None:
            raise ValueError(
                f"{what} held {DATES if traits.is_date else traits.kind or NUMBERS} in training, "
                f"but now holds text that is not written as they were, {cell!r}. Convert the "
                "column. If that means missing, fit with it in missing_values=."
            )
        kind = _kind_of(value)
        if kind not in kinds:
            kinds[kind] = np.zeros(len(cells), bool)
        kinds[kind][row] = True
        values[row] = value if isinstance(value, float) else _seconds(value.asm8)
        if isinstance(value, pd.Timestamp):
            zones[repr(value.tzinfo)] = value.tzinfo  # not every zone can be hashed
            if value.tzinfo:
                offsets[row] = value.utcoffset().total_seconds()
    return _Cells(values, kinds, offsets, tuple(zones.values()))


def _is_absent(cell: Any, traits: Traits) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in MISSING_SIGNS or cell.strip() in traits.missing_texts
    return is_missing(cell) or bool(traits.missing_texts and as_key(cell) in traits.missing_texts)


def _from_object(cell: Any) -> Value | None:
    if isinstance(cell, timedelta | np.timedelta64):
        return pd.Timedelta(cell)
    if isinstance(cell, date | np.datetime64 | pd.Period):
        return pd.Timestamp(getattr(cell, "start_time", cell))
    if isinstance(cell, time):
        return pd.Timedelta(cell.replace(tzinfo=None).isoformat())
    try:
        return float(cell)
    except (ValueError, TypeError):
        return None


def _kind_of(value: Value) -> str:
    return {pd.Timestamp: DATES, pd.Timedelta: DURATIONS}.get(type(value), NUMBERS)


def _seconds(times: Any) -> np.ndarray:
    """Whole seconds are split off, so that the rounding is the same in any unit of storage."""
    whole = times.astype(f"{times.dtype.kind}8[s]")
    return (whole - np.zeros((), whole.dtype)) / _SECOND + (times - whole) / _SECOND


def _check_digits(what: str, column: Column, values: np.ndarray) -> None:
    """Integers and times may vary in digits that float64 lacks, as nanoseconds since 1970 do."""
    is_known = np.isfinite(values)
    known = values[is_known]
    if not len(known) or np.ptp(known) >= _FEWEST_STEPS * np.spacing(abs(known).max()):
        return
    cells = column[is_known]
    if cells.dtype == object or cells.dtype.kind in "UT":  # "1.0" and "1" lose nothing
        cells = np.array([str(cell).strip() for cell in cells if len(str(cell)) > 15], object)
    if cells.dtype.kind != "f" and len(pd.unique(cells)) > len(np.unique(known)):
        raise ValueError(
            f"{what} varies in digits that float64 cannot resolve. Subtract an offset from it, or "
            "if it holds identifiers, make it categorical."
        )
