"""Codes for missing values, such as −9999: those that the user lists, and those to ask about."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, TypeAlias

import numpy as np

from pyro_disco.regression.traits import DAY, Traits, with_range

Code: TypeAlias = float | str | date | timedelta | np.datetime64
Codes: TypeAlias = Code | Iterable[Code] | None
MissingValues: TypeAlias = Codes | Mapping[Any, Codes]

_REPEATED_DIGITS = re.compile(r"-9|-?(99|99+[5-8]|999+|888+|777+)(\.9+)?|-999\.25")
_ENDS_OF_INTEGERS = (-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, -(2**31), 2**31 - 1, 2**32 - 1)
_EPOCHS = ["0001-01-01", "1753-01-01", "1899-12-31", "1900-01-01", "1970-01-01"]
_ENDS_OF_TIME = ["2099-12-31", "2999-12-31", "9999-01-01", "9999-12-31"]
_CODED_DAYS = np.array(_EPOCHS + _ENDS_OF_TIME, "M8[D]").astype(float)
_WILD = 1e5  # times the extent of the other values
_MOST_WILD = 3
_FEWEST_OTHERS = 10  # distinct values, for one to be wild
_FEWEST_ROWS = 5  # to show a range


def codes_by_column(
    missing_values: MissingValues, inputs: Sequence[object], outputs: Sequence[object]
) -> tuple[list[list[float | str] | None], list[list[float | str] | None]]:
    """For each column of X, and of y. None is where the user has not said."""
    if not isinstance(missing_values, Mapping):
        codes = as_codes(missing_values)
        return [codes] * len(inputs), [codes] * len(outputs)
    # Numbers name the columns of X, so an output without a name is "y".
    outputs = [name if isinstance(name, str) else "y" for name in outputs]
    if unknown := [name for name in missing_values if name not in [*inputs, *outputs, "y"]]:
        raise ValueError(
            f"missing_values names {unknown}, but X has the columns {list(inputs)}, and y is "
            f"{list(dict.fromkeys(outputs))}."
        )
    of_all_outputs = None if "y" in inputs else missing_values.get("y")
    return (
        [as_codes(missing_values.get(name)) for name in inputs],
        [as_codes(missing_values.get(name, of_all_outputs)) for name in outputs],
    )


def as_codes(given: Any) -> list[float | str] | None:
    """Dates and durations become text, which files can hold."""
    if given is None:
        return None
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    codes: list[float | str] = []
    for code in given if is_many else [given]:
        if isinstance(code, timedelta):
            codes.append(f"{code.days} days {timedelta(0, code.seconds, code.microseconds)}")
        elif isinstance(code, str | date | np.datetime64):
            codes.append(str(code).strip())
        elif isinstance(code, numbers.Real) and not isinstance(code, bool | np.timedelta64):
            codes.append(float(code))
        elif code is not None:
            raise TypeError(
                f"missing_values must list numbers, text or dates, as in [-9999, 'unknown'], not "
                f"{code!r}. An empty list says that every value is real."
            )
    return codes


def check_training_values(what: str, values: np.ndarray, is_date: bool) -> None:
    """Refuse what lies apart from the rest as codes and slips do. Only the user can tell."""
    known = values[np.isfinite(values)]
    distinct = np.unique(known)
    if len(distinct) < 2:
        return
    distances = abs(distinct - np.median(known))
    ranked = np.sort(distances)[max(_FEWEST_OTHERS, len(distinct) - _MOST_WILD) - 1 :]
    is_apart = distances > ranked[:-1][ranked[1:] > _WILD * ranked[:-1]].min(initial=np.inf)
    for places in (range(len(distinct)), reversed(range(len(distinct)))):
        for place in places:  # inwards from each end
            if not (is_apart[place] or _is_usual_code(distinct[place], is_date)):
                break
            is_apart[place] = True
    others = known[~np.isin(known, distinct[is_apart])]
    if is_apart.any() and len(others) >= _FEWEST_ROWS:
        check_values(what, distinct[is_apart], with_range(Traits(is_date), others))


def check_values(what: str, values: np.ndarray, traits: Traits) -> None:
    """The same, beside a known range."""
    outside = np.unique(values[traits.distances(values) > 0])
    for value, distance in zip(outside.tolist(), traits.distances(outside), strict=True):
        has_wrong_sign = value <= -99 and traits.low >= 0
        is_apart = distance > traits.reach or has_wrong_sign
        is_wild = distance > _WILD * (traits.high - traits.low) > 0
        if is_wild or (is_apart and _is_usual_code(value, traits.is_date)):
            shown = traits.show(value)
            code = repr(shown) if traits.is_date else shown
            raise ValueError(
                f"{what} holds {shown}, far from the other values of training, "
                f"{traits.show(traits.low)} to {traits.show(traits.high)}. If it means missing, "
                f"fit with missing_values=[{code}]. If it is real, fit with missing_values=[]."
            )


def _is_usual_code(value: float, is_date: bool) -> bool:
    if is_date:  # within a day, as a zone may have moved it
        return bool((abs(value / DAY - _CODED_DAYS) <= 1).any())
    digits = f"{value:.0f}" if value % 1 == 0 else f"{value:.7g}"  # it may have been float32
    return value in _ENDS_OF_INTEGERS or bool(_REPEATED_DIGITS.fullmatch(digits))
