"""Codes for missing values, such as −9999: those that the user lists, and those to ask about."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import pdtrc

from pyro_disco.regression.reading.traits import DAY, Traits, with_range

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
_WILD_AMONG_FEW = 1e7  # times the size of the other values
_FEWEST_ROWS = 5  # to show a range
_HEAP = 5  # times the rows that a value should have, by its neighbours
_CHANCE_OF_A_HEAP = 1e-3
_MOST_SHOWN = 20


class Suspects(NamedTuple):
    """A column's values that lie apart as codes and slips do. Only the user can tell."""

    what: str
    values: list[float]
    traits: Traits  # with the range of its other values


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


def refuse_suspects(columns: Iterable[Suspects]) -> None:
    """All at once, since what the user then leaves out of ``missing_values`` is taken for real."""
    findings = []
    codes: dict[str, None] = {}
    for what, values, traits in columns:
        if shown := list(dict.fromkeys(map(traits.show, values)))[:_MOST_SHOWN]:
            findings.append(
                f"{what} holds {' and '.join(shown)}, apart from the other values of training, "
                f"{traits.show(traits.low)} to {traits.show(traits.high)}."
            )
            codes |= dict.fromkeys(map(repr, shown) if traits.is_date else shown)
    if findings:
        raise ValueError(
            f"{' '.join(findings)} If that means missing, fit with missing_values="
            f"[{', '.join(codes)}]. If it is real, fit with missing_values=[]."
        )


def suspects_in_training(what: str, values: np.ndarray, is_date: bool) -> Suspects:
    known = values[np.isfinite(values)]
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) < 2:
        return Suspects(what, [], Traits())
    is_apart = _are_wild(distinct, float(np.median(known)))
    for places in (range(len(distinct)), reversed(range(len(distinct)))):
        for place in places:  # inwards from each end
            if not (is_apart[place] or _is_usual_code(distinct[place], is_date)):
                break
            is_apart[place] = True
    if not is_apart.any() or counts[~is_apart].sum() < _FEWEST_ROWS:
        return Suspects(what, [], Traits())

    others, other_counts = distinct[~is_apart], counts[~is_apart]
    traits = with_range(Traits(is_date), others.repeat(other_counts))
    found = [
        value
        for value, count in zip(distinct[is_apart].tolist(), counts[is_apart], strict=True)
        if (_is_far(value, traits) or _is_heaped(value, count, others, other_counts, is_date))
        and (is_date or not _is_a_price(value, others))
    ]
    return Suspects(what, found, traits)


def suspects_in_prediction(what: str, values: np.ndarray, traits: Traits) -> Suspects:
    outside = np.unique(values[traits.distances(values) > 0]).tolist()
    return Suspects(what, [value for value in outside if _is_far(value, traits)], traits)


def _are_wild(distinct: np.ndarray, median: float) -> np.ndarray:
    distances = abs(distinct - median)
    ranked = np.sort(distances)[max(_FEWEST_OTHERS, len(distinct) - _MOST_WILD) - 1 :]
    farthest = ranked[:-1][ranked[1:] > _WILD * ranked[:-1]].min(initial=np.inf)
    # A few values show no extent, but they do show a size.
    sizes = np.unique(abs(distinct[distinct != 0]))[-1 - _MOST_WILD :]
    is_below_a_leap = sizes[1:] / _WILD_AMONG_FEW > sizes[:-1].clip(min=1)
    return (distances > farthest) | (
        abs(distinct) > sizes[:-1][is_below_a_leap].min(initial=np.inf)
    )


def _is_far(value: float, traits: Traits) -> bool:
    distance = max(traits.low - value, value - traits.high)
    extent = traits.high - traits.low
    if distance > _WILD * extent > 0:
        return True
    has_wrong_sign = value <= -99 and value < 10 * traits.low
    is_seldom_real = value <= -999 and distance > extent / 10 and not traits.is_date
    is_apart = distance > traits.reach or has_wrong_sign or is_seldom_real
    return is_apart and _is_usual_code(value, traits.is_date)


def _is_heaped(
    value: float, count: int, others: np.ndarray, other_counts: np.ndarray, is_date: bool
) -> bool:
    """Whether it is repeated far more often than the density of its neighbours explains."""
    nearest = np.argsort(abs(others - value))[:_FEWEST_OTHERS]
    step = np.diff(others).min(initial=DAY if is_date else 1)
    expected = other_counts[nearest].sum() * step / abs(others[nearest[-1]] - value)
    # In a short list of levels, such as 10, 20, 50 and 99, every value is a heap.
    stands_out = len(others) >= _FEWEST_OTHERS and count >= 2 * np.median(other_counts[nearest])
    is_negative = value <= -99 and not is_date
    is_surprising = count > _HEAP * expected and pdtrc(count - 1, expected) < _CHANCE_OF_A_HEAP
    return bool(count > 1 and is_surprising and (stands_out or is_negative))


def _is_a_price(value: float, others: np.ndarray) -> bool:
    """Such as 999 beside 299 and 499, or 99.99 beside 29.99."""
    period = 1 if value % 1 else 10
    end_alike = np.isclose(others % period, value % period, atol=0.005)
    return bool(0 < value < 10 * others.max() and end_alike.mean() > 0.5)


def _is_usual_code(value: float, is_date: bool) -> bool:
    if is_date:  # within a day, as a zone may have moved it
        return bool((abs(value / DAY - _CODED_DAYS) <= 1).any())
    digits = f"{value:.0f}" if value % 1 == 0 else f"{value:.7g}"  # it may have been float32
    return value in _ENDS_OF_INTEGERS or bool(_REPEATED_DIGITS.fullmatch(digits))
