"""Notice data that are unlike all simulations."""

from typing import NamedTuple

import torch
from torch import Tensor

_MOST_REFERENCES = 2000
_MOST_TRIED = 8000
_NUM_NEIGHBOURS = 3
_RIDGE = 0.003  # of the variance, so that no direction counts for too much
_MARGIN = 0.25
EDGE = (1.0, 1.0)  # about one simulation in 2,000 lies beyond
FAR_OUT = (1.25, 2.0)  # and one in 30,000


class Novelty(NamedTuple):
    """A statistic is outside its range, or all together are far from the nearest simulations."""

    lowest: Tensor
    highest: Tensor
    whitening: Tensor
    references: Tensor
    farthest: Tensor

    def are_strange(self, statistics: Tensor, limits: tuple[float, float]) -> Tensor:
        """Of (data set, statistic). The limits multiply the range and the distance."""
        offsets = (2 * statistics - self.lowest - self.highest) / (self.highest - self.lowest)
        distance = _distances(statistics @ self.whitening, self.references) / self.farthest
        return ~((offsets.abs().amax(1) <= limits[0]) & (distance <= limits[1]))


def fit_novelty(statistics: Tensor) -> Novelty:
    lowest, highest = statistics.aminmax(dim=0)
    slack = _MARGIN * (highest - lowest) + 1e-3
    covariance = torch.atleast_2d(statistics.double().T.cov())
    ridge = _RIDGE * covariance.diagonal().clamp(min=1e-3)
    whitening = torch.linalg.cholesky(covariance + ridge.diag()).inverse().T.float()

    points = statistics @ whitening
    references, others = points.tensor_split([min(len(points) // 3, _MOST_REFERENCES)])
    # The very farthest may be a freak of the prior's tails.
    typical = _distances(others[:_MOST_TRIED], references).quantile(0.999, 0, keepdim=True)
    farthest = (1 + _MARGIN) * typical + 1e-2
    return Novelty(lowest - slack, highest + slack, whitening, references.clone(), farthest)


def _distances(points: Tensor, references: Tensor) -> Tensor:
    distances = torch.cdist(points.double(), references.double())
    return distances.topk(_NUM_NEIGHBOURS, largest=False).values.mean(1)
