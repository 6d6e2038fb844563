"""Bring numbers of any size and tail to the scale that a network works at."""

import math
from typing import NamedTuple

from torch import Tensor


class RobustScaling(NamedTuple):
    """Of the last axis: linear in the bulk, logarithmic in the tails, and with an inverse.

    It holds no state of a module, since saved files fix the names of each model's arrays.
    """

    centre: Tensor
    spread: Tensor
    knee: float  # the spreads from the centre at which the scale turns logarithmic
    is_heavy: Tensor | None = None  # the columns whose tails are drawn in; by default all

    def apply(self, values: Tensor) -> Tensor:
        standard = (values - self.centre) / self.spread
        return self._where_heavy(self.knee * (standard / self.knee).asinh(), standard)

    def invert(self, scaled: Tensor, most_knees: float = math.inf) -> Tensor:
        stretched = self.knee * (scaled / self.knee).clamp(-most_knees, most_knees).sinh()
        return self.centre + self.spread * self._where_heavy(stretched, scaled)

    def _where_heavy(self, heavy: Tensor, light: Tensor) -> Tensor:
        return heavy if self.is_heavy is None else heavy.where(self.is_heavy, light)
