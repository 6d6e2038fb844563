"""The automatic weight, which puts a site's scores on the scale of a log likelihood."""

import math

import torch
from torch import Tensor

from pyro_disco.runtime.ranks import Team

_MEMORY = 0.95
_LEAST_MEAN = 1e-30  # in float32, and for scores that are all zero
_LEAST_MEAN_IN_FLOAT64 = 1e-300


class AutoWeight:
    """w = D / (β · mean score) maximises (D/β)·ln w − w·score, a generalised Laplace law's log."""

    def __init__(self) -> None:
        self._mean = math.nan
        self.weight = 1.0  # of the last call

    def log_density(self, scores: Tensor, shapes: Tensor, is_fixed: bool) -> Tensor:
        """``shapes`` is D/β for each datum, and 0 where it is masked, as is the score.

        Normally the mean is a running one of earlier calls. If ``is_fixed``, it is this call's,
        with its gradient: that integrates w out under the prior 1/w, and leaves a function of the
        latents alone. Under DistributedDataParallel, the mean is over the data of all ranks.
        """
        totals = torch.stack([scores.abs().sum(), shapes.sum()])  # β > 1 allows negative scores
        team = Team.of_running_module()
        if team.size > 1:
            totals = totals.detach()
            team.sum_([totals])
        if not totals[1]:
            return scores
        is_wide = totals.dtype == torch.float64 and bool(totals[0])
        least = _LEAST_MEAN_IN_FLOAT64 if is_wide else _LEAST_MEAN
        inverse = (totals[0] / totals[1]).clamp(min=least)  # of w
        if not is_fixed:
            inverse = inverse.new_tensor(self._running_mean(float(inverse.detach())))
        self.weight = 1 / float(inverse.detach())
        return -shapes * inverse.log() - scores / inverse

    def _running_mean(self, current: float) -> float:
        mean = self._mean if math.isfinite(self._mean) else current
        if torch.is_grad_enabled():
            self._mean = _MEMORY * mean + (1 - _MEMORY) * current
        return mean
