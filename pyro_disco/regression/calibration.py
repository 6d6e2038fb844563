"""Judge the members on rows that they did not train on, and correct their draws by what that shows."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_disco.regression.members import Members
from pyro_disco.regression.rows import Rows
from pyro_disco.scoring.losses import EUCLIDEAN
from pyro_disco.scoring.score import score

_NUM_DRAWS = 19  # whose range holds a calibrated target 90% of the time
_COVERAGE_PENALTY = 8.0
_CHOICES = {
    "smoother_share": (0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0),
    "extra_noise": (0.0, 0.3, 0.5, 0.7, 0.9, 1.1),
    "stretch": (1.0, 0.5, 0.65, 0.8, 0.9, 1.1, 1.25, 1.5, 2.0),
}
_LEAST_GAIN = 5e-4
_LEAST_GAIN_AT_BOUNDS = 0.02  # where a slight correction moves much mass on or off the bound
_MANY_TIES = 0.1


class Correction(NamedTuple):
    smoother_share: float = 0.0
    stretch: float = 1.0
    extra_noise: float = 0.0  # in units of each output's mean absolute error


class HeldOut:
    """Each member's own rows, and the same noise for every comparison."""

    def __init__(
        self, rows: Tensor, data: Rows, bounds: Tensor, noise_size: int, generator: torch.Generator
    ) -> None:
        self.rows, self.bounds = rows, bounds if bounds.isfinite().any() else None
        self._inputs, targets = data.take(rows)
        self._targets, self._weights = targets.mT, data.weights[rows] / data.weights[rows].sum()
        self._has_ties = bool(
            ((data.targets == data.targets.mode(0).values).float().mean(0) > _MANY_TIES).any()
        )
        shapes = (1 + noise_size, _NUM_DRAWS, rows.shape[1]), (_NUM_DRAWS, *self._targets.shape)
        self._noise, self._extra = (
            torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes
        )

    @torch.no_grad()
    def score(self, members: Members) -> float:
        """With the better of two corrections, so that the mean may go on improving after the spread has overfitted."""
        errors, deviations = self._draw(members)
        return min(
            self._score(errors, deviations, Correction(extra_noise=size), False)
            for size in (0.0, 0.7)
        )

    @torch.no_grad()
    def calibrate(self, members: Members, smoothed: Tensor | None) -> tuple[Correction, Tensor]:
        """The best correction by coordinate descent, and the standard deviations of its extra noise."""
        errors, deviations = self._draw(members)

        def blended(correction: Correction) -> Tensor:
            return (
                errors
                if smoothed is None
                else errors.lerp(smoothed - self._targets, correction.smoother_share)
            )

        best, least = Correction(), self._score(errors, deviations, Correction())
        least_gain = _LEAST_GAIN if self.bounds is None else _LEAST_GAIN_AT_BOUNDS
        for name in 2 * list(_CHOICES):
            for trial in [best._replace(**{name: value}) for value in _CHOICES[name]]:
                if (found := self._score(blended(trial), deviations, trial)) < (
                    1 - least_gain
                ) * least:
                    best, least = trial, found
        return best, best.extra_noise * self._typical(blended(best))

    def _draw(self, members: Members) -> tuple[Tensor, Tensor]:
        """The means' errors (member, row, output), and the draws about the means (draw, member, row, output)."""
        encoded = members(self._inputs)
        means = members.means(encoded)
        deviations = members.draw(encoded, self._noise) - means
        return means[:, 0].mT - self._targets, deviations.permute(1, 0, 3, 2).contiguous()

    def _typical(self, errors: Tensor) -> Tensor:
        return (errors.abs() * self._weights[..., None]).sum((0, 1)).float()

    def _score(
        self, errors: Tensor, deviations: Tensor, correction: Correction, strict: bool = True
    ) -> float:
        draws = (
            correction.stretch * deviations
            + correction.extra_noise * self._typical(errors) * self._extra
        )
        draws = draws + errors
        if self.bounds is not None:
            draws = draws.clamp(*(self.bounds[:, None, None] - self._targets))
        is_inside = (draws.amin(0) <= 0) & (draws.amax(0) >= 0)
        excess = float((is_inside.float().mean(2) * self._weights).sum()) - 0.9
        # The score alone would let heavy-tailed errors fall outside too often. Tied targets are rightly over-covered.
        penalty = (
            1 + strict * _COVERAGE_PENALTY * (min(excess, 0) if self._has_ties else excess) ** 2
        )
        return (
            float((score(draws, torch.zeros_like(errors), 1, EUCLIDEAN, 0.5) * self._weights).sum())
            * penalty
        )
