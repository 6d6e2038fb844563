"""What a column was like in training, and the warnings when it is unlike that later."""

from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from pyro_disco.regression.cells import are_dates
from pyro_disco.regression.strays import find_strays, in_words
from pyro_disco.runtime.checks import warn

_DAY = 86_400.0
_PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_FEWEST_CYCLES = 1.5  # with fewer, a season cannot be told from a trend
_TAIL_REACH = 5


class Traits(NamedTuple):
    """The defaults stand for a column of which nothing is known."""

    is_date: bool = False
    periods: tuple[float, ...] = ()  # in seconds
    strays: tuple[float, ...] = ()  # are read as missing
    low: float = -np.inf
    high: float = np.inf
    reach: float = 0.0  # how far beyond those a value is still ordinary
    rare_share: float = 0.1


def traits_of_numbers(name: str, column: np.ndarray, numbers: np.ndarray) -> Traits:
    strays = find_strays(numbers)
    is_stray = np.isin(numbers, strays)
    known = numbers[np.isfinite(numbers) & ~is_stray]
    if not len(known):
        return Traits()
    is_date = bool(are_dates(column).any())
    if strays:
        warn(
            f"Column {name} of X holds {_shown(strays, is_date)} in {is_stray.sum():,} rows, far "
            "from all its other values. That is read as missing. If it is real, take the column's "
            "logarithm, or give it a column of its own."
        )
    low, low_tail, high_tail, high = np.quantile(known, [0, 0.01, 0.99, 1]).tolist()
    unseen = 1 + 20 / len(known)  # few rows understate a range
    longest_tail = max(low_tail - low, high - high_tail)
    reach = unseen * max(high - low, _TAIL_REACH * longest_tail)
    periods = _periods(known) if is_date else ()
    return Traits(is_date, periods, tuple(strays), low, high, reach)


def _periods(seconds: np.ndarray) -> tuple[float, ...]:
    span = np.ptp(seconds)
    return tuple(
        period
        for period in _PERIODS
        if span >= _FEWEST_CYCLES * period and np.ptp(seconds % period)
    )


def check_range(name: str, traits: Traits, column: np.ndarray, numbers: np.ndarray) -> None:
    is_far = (numbers < traits.low - traits.reach) | (numbers > traits.high + traits.reach)
    if traits.is_date:
        is_plain = ~are_dates(column) & ~np.isnan(numbers)
        message = f"Column {name} of X held dates in training, but now holds numbers"
        if (is_plain & is_far).any():
            raise ValueError(f"{message}. Convert them, as by pandas.to_datetime with unit=.")
        if is_plain.any() and column.dtype.kind != "f":
            warn(f"{message}. They are read as seconds since 1970.")
    if is_far.any():
        low, high = (_shown([end], traits.is_date) for end in (traits.low, traits.high))
        warn(
            f"Column {name} of X has values far outside those of training, {low} to {high}. The "
            "intervals do not hold there. Check its unit, and write missing values as NaN."
        )


def has_too_many_new(traits: Traits, num_new: int, num_rows: int) -> bool:
    """More categories are unknown than training's share of rare ones explains."""
    if num_new <= num_rows * (1 + traits.rare_share) / 2:
        return False
    return bool(binom.sf(num_new - 1, num_rows, traits.rare_share) < 0.01)


def _shown(values: list[float], is_date: bool) -> str:
    if is_date:
        return " and ".join(str(np.datetime64(int(value // _DAY), "D")) for value in values)
    return in_words(values)
