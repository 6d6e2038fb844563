"""Put inputs and targets on the scale that the networks work at."""

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.regression.reading.columns import Columns
from pyro_disco.runtime.scaling import RobustScaling

_KNEE = 4.0  # the spreads from the median at which a heavy tail's scale turns logarithmic
_HEAVY = 5.0
_MOST_ROWS = 100_000
_FEWEST_DECADES = 2.9  # between the deciles of a column that is read by its orders of magnitude
_MOST_DECADES = 6
_MOST_INDICATORS = 128  # of a column. The trees read all its categories


class Scaling(nn.Module):
    """Standardises each column, after drawing in its tails with asinh if they are heavy."""

    median: Tensor
    spread: Tensor
    is_heavy: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("median", "spread", "is_heavy", "mean", "deviation"):
            dtype = torch.bool if name == "is_heavy" else torch.float64
            self.register_buffer(name, torch.ones(size, dtype=dtype))

    def learn(self, values: Tensor, is_light: Tensor | None = None) -> None:
        """The tails of the columns that are known to be light are left as they are."""
        for number, column in enumerate(values.T):
            known = column[~column.isnan()]
            may_be_heavy = is_light is None or not is_light[number]
            self._learn_column(number, known if len(known) else column.new_zeros(1), may_be_heavy)

    def _learn_column(self, number: int, column: Tensor, may_be_heavy: bool) -> None:
        some = column[:: 1 + len(column) // _MOST_ROWS]
        low, median, high = some.quantile(some.new_tensor([0.1, 0.5, 0.9]))
        distances = (column - median).abs()
        farthest = distances.max()
        has_bulk = high - low > 1e-9 * farthest  # and is not nearly all ties
        spread = (high - low) / 2.56 if has_bulk else distances.mean() * 4
        is_heavy = (farthest > _HEAVY * spread) & may_be_heavy
        self._set(number, column, median, spread, is_heavy)

    def learn_magnitudes(self, values: Tensor) -> None:
        """Doses of 0.1 and 1 would be one point beside 1,000, so they get a logarithmic scale."""
        for number, column in enumerate(values.T):
            known = column[~column.isnan()]
            positive = known[known > 0][:: 1 + len(known) // _MOST_ROWS]
            if not len(positive) or known.min() < 0:
                continue
            low, high = positive.quantile(positive.new_tensor([0.1, 0.9]))
            if high > 10**_FEWEST_DECADES * low:
                spread = low.maximum(high / 10**_MOST_DECADES) / _KNEE
                self._set(number, known, 0 * low, spread, high > low)

    def _set(
        self, number: int, column: Tensor, median: Tensor, spread: Tensor, is_heavy: Tensor
    ) -> None:
        varies = (column != median).any()
        scaled = (
            RobustScaling(median, spread, _KNEE, is_heavy).apply(column) if varies else column * 0
        )
        self.median[number] = median
        self.spread[number] = spread
        self.is_heavy[number] = is_heavy
        self.mean[number] = scaled.mean()
        self.deviation[number] = scaled.std(correction=0)

    def forward(self, values: Tensor) -> Tensor:
        """A column that was constant becomes 0, whatever it holds now."""
        varies = self.deviation > 0
        robust = RobustScaling(self.median, self.spread.where(varies, 1), _KNEE, self.is_heavy)
        return (robust.apply(values) - self.mean) / self.deviation.where(varies, torch.inf)

    def inverse(self, standard: Tensor) -> Tensor:
        robust = RobustScaling(self.median, self.spread, _KNEE, self.is_heavy)
        return robust.invert(standard * self.deviation + self.mean, most_knees=30)


class InputEncoder(nn.Module):
    """From a table's matrix to the networks' inputs, in two steps, to keep no one-hot matrix."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self._numeric = [number for number, known in enumerate(columns.categories) if known is None]
        self._flagged = [number for number, had in enumerate(columns.had_missing) if had]
        self._categorical = [
            number for number, known in enumerate(columns.categories) if known is not None
        ]
        # Each is a column of dates, and a period in it.
        self._cycles = tuple(
            (number, period)
            for number in self._numeric
            for period in columns.traits[number].periods
        )
        self.num_numeric = len(self._numeric) + 2 * len(self._cycles)
        self._first_code = self.num_numeric + len(self._flagged)

        indicators: list[tuple[int, int]] = []  # a compact column, and a code in it
        sizes = [len(known) for known in columns.categories if known is not None]
        self.leaves_categories_out = max(sizes, default=0) > _MOST_INDICATORS
        for place, size in enumerate(sizes, self._first_code):
            indicators += [(place, code) for code in range(min(size, _MOST_INDICATORS))]
        self._indicators = np.array(indicators)
        self.size = max(self._first_code + len(indicators), 1)
        self.scaling = Scaling(self.num_numeric)

    @property
    def num_categorical(self) -> int:
        return len(self._categorical)

    @property
    def num_compact(self) -> int:
        return self._first_code + self.num_categorical

    @property
    def light_tailed(self) -> list[int]:
        """The numeric columns in which a value beyond the range is no ordinary event."""
        is_heavy = self.scaling.is_heavy.tolist()
        return [number for place, number in enumerate(self._numeric) if not is_heavy[place]]

    def learn(self, matrix: Tensor) -> None:
        self.scaling.learn(self._numbers(matrix))
        self.scaling.learn_magnitudes(matrix[:, self._numeric])

    def _numbers(self, matrix: Tensor) -> Tensor:
        """With each date's place in its day, week and year, as a point on a circle."""
        parts = [matrix[:, self._numeric]]
        for number, period in self._cycles:
            # The turn by 1 keeps midnight and noon from a sine that is only rounding.
            angle = 1 + 2 * torch.pi * (matrix[:, number] % period) / period
            parts.append(torch.stack([angle.cos(), angle.sin()], 1))
        return torch.cat(parts, 1) if self._cycles else parts[0]

    def compact(self, matrix: Tensor) -> Tensor:
        """The standardised numbers, flags for the missing ones, and the categories' codes."""
        numbers = self._numbers(matrix)
        filled = numbers.where(~numbers.isnan(), self.scaling.median)
        flags = matrix[:, self._flagged].isnan()
        codes = matrix[:, self._categorical]
        return torch.cat([self.scaling(filled), flags, codes], 1)

    def expand(self, compact: Tensor) -> Tensor:
        """With an indicator for each category in place of the codes."""
        if not self._categorical:
            return compact
        numbers = compact[..., : self._first_code]
        if not len(self._indicators):
            return numbers if self._first_code else 0 * compact[..., :1]
        places, codes = torch.as_tensor(self._indicators, device=compact.device).T
        return torch.cat([numbers, compact[..., places] == codes], -1)
