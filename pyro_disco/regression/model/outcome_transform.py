"""Keep draws within their outputs' supports, and put skewed outputs on a logarithmic scale."""

import numpy as np
import torch
from torch import Tensor, nn

from pyro_disco.regression.support import Support

NUM_KNOTS = 48
_LEAST_GAIN = 0.03  # of the logarithm, in nats a row; a log-normal with σ = 0.25 gains as much
_LEAST_SKEW = 0.5  # a target with two even modes gains too, but has no long tail
_CLEAR_OF_THE_LIMIT = 0.25  # the least height, over that of the lowest tenth
_MARGIN = 0.05  # in spreads
_FAR = 0.25  # likewise


class OutcomeTransform(nn.Module):
    limits: Tensor  # (2, output)
    margins: Tensor  # (2, output): what falls beyond a limit is squeezed into this much within it
    is_whole: Tensor
    is_inferred: Tensor
    offsets: Tensor  # c in low + c·ln(1 + (y − low) / c), or 0 for no logarithm
    tops: Tensor  # the scale is straight again above low + top, so that no draw explodes
    knots: Tensor  # (output, 2, knot) of a last, rising map; or zeros for none

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("limits", "margins"):
            self.register_buffer(name, torch.zeros(2, size, dtype=torch.float64))
        for name in ("is_whole", "is_inferred"):
            self.register_buffer(name, torch.zeros(size, dtype=torch.bool))
        for name in ("offsets", "tops"):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))
        self.register_buffer("knots", torch.zeros(size, 2, NUM_KNOTS, dtype=torch.float64))

    def learn(self, output: int, values: np.ndarray, support: Support, is_inferred: bool) -> None:
        self.is_whole[output] = support.is_whole
        self.is_inferred[output] = is_inferred
        for end, limit in enumerate((support.low, support.high)):
            self.limits[end, output] = limit
            if np.isfinite(limit) and not support.is_whole:
                self.margins[end, output] = _margin(abs(values - limit))
        if np.isfinite(support.low):
            heights = values - support.low
            self.offsets[output] = _best_offset(heights)
            self.tops[output] = 2 * heights.max()

    @property
    def supports(self) -> list[Support]:
        lows, highs = self.limits.tolist()
        return list(map(Support, lows, highs, self.is_whole.tolist()))

    @property
    def is_logarithmic(self) -> Tensor:
        return self.offsets > 0

    def forward(self, values: Tensor) -> Tensor:
        """Onto the scale that the networks learn on, which keeps the unit of y."""
        if not self.is_logarithmic.any():
            return values
        low, offset, top = self._logarithms()
        height = (values - low) / offset
        curved = height.clamp(min=0).minimum(top)
        warped = curved.log1p() + (height - curved) / (1 + curved)
        return (low + offset * warped).where(self.is_logarithmic, values)

    def inverse(self, warped: Tensor) -> Tensor:
        if not self.is_logarithmic.any():
            return warped
        low, offset, top = self._logarithms()
        height = (warped - low) / offset
        curved = height.clamp(min=0).minimum(top.log1p())
        growth = curved.expm1()
        values = growth + (height - curved) * (1 + growth)
        return (low + offset * values).where(self.is_logarithmic, warped)

    def _logarithms(self) -> tuple[Tensor, Tensor, Tensor]:
        offset = self.offsets.where(self.is_logarithmic, 1)
        return self.limits[0].where(self.is_logarithmic, 0), offset, self.tops / offset

    def conform(self, values: Tensor) -> Tensor:
        """Values (..., output) within the supports."""
        return self._round(self.bound(self._bend(values)))

    def _bend(self, values: Tensor) -> Tensor:
        if not self.knots.any():
            return values
        pairs = zip(values.unbind(-1), self.knots, strict=True)
        return torch.stack([_follow(column, knots) for column, knots in pairs], -1)

    def bound(self, values: Tensor) -> Tensor:
        for sign, limit, margin in zip((1, -1), self.limits, self.margins, strict=True):
            is_finite = limit.isfinite()
            if not is_finite.any():
                continue
            limit = limit.where(is_finite, 0)
            shortfall = (margin - sign * (values - limit)).clamp(min=0)
            share = margin / (margin + shortfall).clamp(min=torch.finfo(values.dtype).tiny)
            values = (limit + sign * margin * share).where(is_finite & (shortfall > 0), values)
        return values

    def _round(self, values: Tensor) -> Tensor:
        """Whole outputs keep their gradient."""
        if not self.is_whole.any():
            return values
        plain = values.detach()
        return (plain.round() + (values - plain)).where(self.is_whole, values)

    def check_centres(self, centres: Tensor, spreads: Tensor) -> None:
        """A trend may run through a limit that training only suggested, and never reached."""
        low, high = self.limits
        overshoots = torch.stack([low - centres, centres - high], 1)
        is_doubtful = self.is_inferred & (self.margins > 0)
        is_past = (is_doubtful & (overshoots > _FAR * spreads)).flatten(0, 1).any(0)
        if is_past.any():
            output = int(is_past.nonzero()[0])
            raise ValueError(
                f"Some rows of X lie outside the range of training, and lead far beyond the "
                f"inferred support of output {output}, {self.supports[output]}. If y can lie "
                "there, fit with support='real'. If not, give its limits, as by support='positive'."
            )


def _follow(values: Tensor, knots: Tensor) -> Tensor:
    if not knots.any():
        return values
    starts, ends = knots
    slopes = ends.diff() / starts.diff()
    pieces = torch.searchsorted(starts[1:-1], values.detach().contiguous())
    return ends[pieces] + slopes[pieces] * (values - starts[pieces])


def _margin(distances: np.ndarray) -> float:
    """0 if values lie on the limit itself, so that draws may too."""
    if distances.min() == 0:
        return 0.0
    nearest, low, high = np.quantile(distances, [0.01, 0.25, 0.75])
    return float(min(nearest, _MARGIN * (high - low)))


def _best_offset(heights: np.ndarray) -> float:
    """That under which the heights are most nearly normal, or 0 if no logarithm gains much."""
    nearest = heights.min()
    heights = heights[heights > 0]
    if len(heights) < 10 or not np.ptp(heights):
        return 0.0
    deviations = (heights - heights.mean()) / np.ptp(heights)
    if np.mean(deviations**3) < _LEAST_SKEW * deviations.std() ** 3:
        return 0.0
    least = np.quantile(heights, 0.1)
    heights = heights / least
    # Where there are values near 0, a small offset would spend the networks on telling them apart.
    first_power = -3 if nearest > _CLEAR_OF_THE_LIMIT * least else 0
    offsets = 2.0 ** np.arange(first_power, 10)
    misfits = [
        np.log(np.log(heights + offset).std()) + np.log(heights + offset).mean()
        for offset in offsets
    ]
    gain = np.log(heights.std()) - min(misfits)
    return float(least * offsets[np.argmin(misfits)]) if gain > _LEAST_GAIN else 0.0
