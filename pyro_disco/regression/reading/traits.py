"""What a column was like in training."""

from typing import NamedTuple

import numpy as np

from pyro_disco.regression.reading.notations import PLAIN

DAY = 86_400.0
NUMBERS, DATES, DURATIONS, LABELS = "numbers", "dates", "durations", "labels"

_PERIODS = (DAY, 7 * DAY, 365.2425 * DAY)
_FEWEST_CYCLES = 1.5  # with fewer, a season cannot be told from a trend
_TAIL_REACH = 5


class Traits(NamedTuple):
    """The defaults stand for a column of which nothing is known. Pickles go by the order."""

    is_date: bool = False
    periods: tuple[float, ...] = ()  # in seconds
    missing_numbers: tuple[float, ...] = ()
    low: float = -np.inf
    high: float = np.inf
    reach: float = 0.0  # how far beyond those a value is still ordinary
    rare_share: float = 0.1
    kind: str = ""  # what its cells hold. Formats 1 to 3 have none of what follows
    notations: tuple[str, ...] = (PLAIN,)
    unit: str = ""  # that its text carries, such as "$"
    zone: str | None = "UTC"
    missing_texts: tuple[str, ...] = ()
    refuses_codes: bool = False
    stand_ins: tuple[float, ...] = ()  # for a gap or a category that training could not learn
    groups_by_point: bool = False  # its text had thousands as in "1.022.874"
    had_text: bool = True  # among its categories

    def distances(self, values: np.ndarray) -> np.ndarray:
        """Beyond the range of training. They are negative within it."""
        return np.maximum(self.low - values, values - self.high)

    def show(self, value: float) -> str:
        return str(np.datetime64(int(value // DAY), "D")) if self.is_date else f"{value:.10g}"


def with_range(traits: Traits, known: np.ndarray) -> Traits:
    low, low_tail, high_tail, high = np.quantile(known, [0, 0.01, 0.99, 1]).tolist()
    unseen = 1 + 20 / len(known)  # few rows understate a range
    longest_tail = max(low_tail - low, high - high_tail)
    reach = unseen * max(high - low, _TAIL_REACH * longest_tail)
    periods = _periods(known) if traits.is_date else ()
    return traits._replace(periods=periods, low=low, high=high, reach=reach)


def _periods(seconds: np.ndarray) -> tuple[float, ...]:
    span = np.ptp(seconds)
    return tuple(
        period
        for period in _PERIODS
        if span >= _FEWEST_CYCLES * period and np.ptp(seconds % period)
    )
