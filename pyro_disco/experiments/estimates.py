"""Means with standard errors over independent units, such as images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Estimate:
    """The difference of two estimates from the same units is paired.

    >>> mean = Estimate.mean([1.0, 2.0, 3.0])
    >>> print(mean, mean - Estimate.mean([0.0, 1.0, 2.0]))
    2.00 ± 0.58 1.00 ± 0.00
    """

    value: float
    influences: np.ndarray  # how far each unit pulls the value

    @classmethod
    def ratio(cls, sums: Any, counts: Any) -> "Estimate":
        sums = np.asarray(sums, float)
        counts = np.asarray(counts, float)
        total = counts.sum() or math.nan
        return cls(float(sums.sum() / total), (sums - sums.sum() / total * counts) / total)

    @classmethod
    def mean(cls, values: Any, num_blocks: int | None = None) -> "Estimate":
        """With ``num_blocks``, the units are that many runs of consecutive values."""
        values = np.asarray(values, float)
        blocks = np.arange(len(values)) * min(num_blocks or len(values), len(values)) // len(values)
        return cls.ratio(np.bincount(blocks, values), np.bincount(blocks))

    @classmethod
    def over_runs(cls, runs: Sequence["Estimate"]) -> "Estimate":
        """The mean of several training runs on the same test units.

        Each run is one more unit, so the standard error counts the variation between them too.
        """
        if len(runs) == 1:
            return runs[0]
        values = np.array([run.value for run in runs])
        of_test_units = np.mean([run.influences for run in runs], 0)
        of_runs = (values - values.mean()) / math.sqrt(len(runs) * (len(runs) - 1))
        return cls(float(values.mean()), np.concatenate([of_test_units, of_runs]))

    @property
    def stderr(self) -> float:
        count = len(self.influences)
        return (
            math.sqrt(np.square(self.influences).sum() * count / (count - 1))
            if count > 1
            else math.nan
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        count = max(len(self.influences), len(other.influences))  # one may have more runs
        influences, others = (
            np.pad(part.influences, (0, count - len(part.influences))) for part in (self, other)
        )
        return Estimate(self.value - other.value, influences - others)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.stderr:{spec}}"

    def __str__(self) -> str:
        return f"{self:.2f}"
