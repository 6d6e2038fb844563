"""The automatic weight, which puts a site's scores on the scale of a log likelihood."""

import math

import torch
from torch import Tensor

from pyro_disco.dissimilarities import norm_power
from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.ranks import Team

_MEMORY = 0.95
_LEAST_MEAN = 1e-30  # in float32, and for scores that are all zero
_LEAST_MEAN_IN_FLOAT64 = 1e-300
_CLEAR_ANISOTROPY = 1.15  # two outputs with sds 1 and 0.4, or ten with correlations of 0.2
_WINDOW = 20_000  # pairs of directions


class AutoWeight:
    """w = D / (β · mean score) maximises (D/β)·ln w − w·score, a generalised Laplace law's log."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._mean = math.nan
        self._alignment = 0.0
        self._num_pairs = 0
        self._has_warned = False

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
        return -shapes * inverse.log() - scores / inverse

    def _running_mean(self, current: float) -> float:
        mean = self._mean if math.isfinite(self._mean) else current
        if torch.is_grad_enabled():
            self._mean = _MEMORY * mean + (1 - _MEMORY) * current
        return mean

    def check_isotropy(self, points: Tensor) -> None:
        """Warn once if the draws (K, datum, D) clearly spread more in some directions.

        For two independent directions, D·cos² has the mean 1 under isotropy, and a larger one
        otherwise.
        """
        if self._has_warned or len(points) < 2:
            return
        differences = (points[1::2] - points[:-1:2]).transpose(0, 1).flatten(0, 1)
        lengths = norm_power(differences, 1)
        directions = (differences / lengths[:, None])[lengths > 0]
        if self._num_pairs > _WINDOW:  # the draws change as training goes on
            self._alignment = 0.0
            self._num_pairs = 0
        cosines = (directions[1:] * directions[:-1]).sum(1)
        self._alignment += points.shape[2] * float(cosines.square().sum())
        self._num_pairs += len(cosines)
        if not self._num_pairs:
            return

        mean = self._alignment / self._num_pairs
        margin = 6 / self._num_pairs**0.5
        if mean * (1 - margin) > _CLEAR_ANISOTROPY:
            self._has_warned = True
            warn(
                f"The draws at site {self._site!r} are anisotropic: the outputs are correlated or "
                "differ in scale. The automatic weight then miscalibrates the posterior of latent "
                "variables. Whiten the outputs, or pass Euclidean(weights=1 / variances) if only "
                "their scales differ. For a series, use AmortizedPosterior."
            )
