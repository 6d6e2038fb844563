"""Judge the members on rows that they did not train on, and correct their draws by that."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_disco.regression.model.ensemble import Ensemble
from pyro_disco.regression.training.batches import Examples
from pyro_disco.regression.training.folds import Folds
from pyro_disco.scoring.losses import EUCLIDEAN
from pyro_disco.scoring.score import score

_NUM_DRAWS = 19  # whose range holds a calibrated target 90% of the time
_COVERAGE = 0.9
# The few rows that chose the checkpoint and the correction are covered more often than new ones.
_OPTIMISM = 8  # rows
_MOST_OPTIMISM = 0.05
_COVERAGE_PENALTY = 8.0
_CHOICES = {
    "smoother_share": (0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0),
    "trees_share": (0.0, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0),
    "extra_noise": (0.0, 0.3, 0.5, 0.7, 0.9, 1.1, 1.3),
    "stretch": (1.0, 0.5, 0.65, 0.8, 0.9, 1.1, 1.25, 1.5, 2.0),
}
_LEAST_GAIN = 5e-4
_LEAST_GAIN_AT_BOUNDS = 0.002  # where a slight correction moves much mass on or off the bound
_MANY_TIES = 0.1


class Correction(NamedTuple):
    smoother_share: float = 0.0
    trees_share: float = 0.0
    stretch: float = 1.0
    extra_noise: float = 0.0  # in units of each output's mean absolute error


class HeldOut:
    """Each member's own rows, and the same noise for every comparison."""

    def __init__(
        self,
        folds: Folds,
        data: Examples,
        bounds: Tensor,
        conform: Callable[[Tensor], Tensor],
        noise_size: int,
        generator: torch.Generator,
    ) -> None:
        """``conform`` moves standardised draws into their support."""
        rows = folds.held_out
        self.is_unseen = folds.is_unseen
        self._conform = conform
        self.bounds = bounds if bounds.isfinite().any() else None
        inputs, targets = data.take(rows)
        self._inputs = inputs
        self._targets = targets.mT
        self._weights = data.weights[rows] / data.weights[rows].sum()

        self._coverage = _COVERAGE + min(_OPTIMISM / folds.num_independent, _MOST_OPTIMISM)
        is_commonest = data.targets == data.targets.mode(0).values
        self._has_ties = bool((is_commonest.float().mean(0) > _MANY_TIES).any())

        noise_shape = (1 + noise_size, _NUM_DRAWS, rows.shape[1])
        extra_shape = (_NUM_DRAWS, *self._targets.shape)
        self._noise = torch.randn(noise_shape, generator=generator, dtype=torch.float32)
        self._extra = torch.randn(extra_shape, generator=generator, dtype=torch.float32)

    @torch.no_grad()
    def score(self, members: Ensemble) -> float:
        """The better of two corrections' scores, since the spread overfits before the mean does."""
        errors, deviations = self._draw(members)
        plain = self._corrected(errors, deviations, Correction())
        noisy = self._corrected(errors, deviations, Correction(extra_noise=0.7))
        return min(self._mean_score(plain), self._mean_score(noisy))

    @torch.no_grad()
    def calibrate(
        self, members: Ensemble, smoothed: Tensor | None, boosted: Tensor | None
    ) -> tuple[Correction, Tensor]:
        """The best correction by coordinate descent, and its extra noise's standard deviations."""
        errors, deviations = self._draw(members)

        def blended(correction: Correction) -> Tensor:
            blend = errors
            if smoothed is not None:
                blend = blend.lerp(smoothed - self._targets, correction.smoother_share)
            if boosted is not None:
                blend = blend.lerp(boosted - self._targets, correction.trees_share)
            return blend

        def cost_of(correction: Correction, name: str) -> float:
            draws = self._corrected(blended(correction), deviations, correction)
            if name.endswith("share"):  # a worse mean must not be the way to mend the coverage
                return self._mean_score(draws)
            return self._mean_score(draws) * self._coverage_penalty(draws)

        best = Correction()
        least_gain = _LEAST_GAIN if self.bounds is None else _LEAST_GAIN_AT_BOUNDS
        for name in 2 * list(_CHOICES):
            least_cost = cost_of(best, name)
            for value in _CHOICES[name]:
                trial = best._replace(**{name: value})
                cost = cost_of(trial, name)
                if cost < (1 - least_gain) * least_cost:
                    best = trial
                    least_cost = cost
        return best, best.extra_noise * self._typical(blended(best))

    def _draw(self, members: Ensemble) -> tuple[Tensor, Tensor]:
        """The means' errors (member, row, output), and the draws about the means (draw, ...)."""
        encoded = members(self._inputs)
        means = members.means(encoded)
        errors = means[:, 0].mT - self._targets
        deviations = members.draw(encoded, self._noise) - means
        return errors, deviations.permute(1, 0, 3, 2).contiguous()

    def _typical(self, errors: Tensor) -> Tensor:
        return (errors.abs() * self._weights[..., None]).sum((0, 1)).float()

    def _corrected(self, errors: Tensor, deviations: Tensor, correction: Correction) -> Tensor:
        """The draws minus their targets, (draw, member, row, output)."""
        extra = correction.extra_noise * self._typical(errors) * self._extra
        draws = correction.stretch * deviations + extra + errors
        return self._conform(draws + self._targets) - self._targets

    def _mean_score(self, draws: Tensor) -> float:
        origin = torch.zeros_like(self._targets)
        scores = score(draws, origin, event_dim=1, dissimilarity=EUCLIDEAN, gamma=0.5)
        return float((scores * self._weights).sum())

    def _coverage_penalty(self, draws: Tensor) -> float:
        """The score alone would let heavy-tailed errors fall outside the draws too often."""
        num_ties = (draws == 0).sum(0)
        num_ends = (draws.amin(0) >= 0).float() + (draws.amax(0) <= 0).float()
        chance_outside = num_ends / (num_ties + 1)  # if ties are broken at random
        coverage = 1 - float((chance_outside.mean(2) * self._weights).sum())
        excess = coverage - self._coverage
        if self._has_ties and not num_ties.any():  # draws crowd round such a value, and cover it
            excess = min(excess, 0)
        return 1 + _COVERAGE_PENALTY * excess**2
