"""The effect handler that puts the energy score in place of a missing density."""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Independent

from pyro_disco.checks import check_count, check_finite, check_positive
from pyro_disco.dissimilarities import Euclidean
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.scoring.losses import Loss, check_loss
from pyro_disco.scoring.score import check_gamma, energy_score

_MEMORY = 0.95  # of the running mean behind the automatic weight


class ScoreHandler(Messenger):
    def __init__(self, num_samples: int, dissimilarity: Loss, gamma: float, weight: float | str) -> None:
        check_gamma(gamma, check_count("num_samples", num_samples))
        check_loss(dissimilarity)
        self.num_samples, self.dissimilarity, self.gamma = num_samples, dissimilarity, gamma
        self.weight = None if weight == "auto" else check_positive('weight, unless "auto",', weight)
        self.mean_scores: dict[str, float] = {}

    def __enter__(self) -> "ScoreHandler":
        self._scored_any = False
        return super().__enter__()

    def __exit__(self, exc_type: Any, *rest: Any) -> None:
        super().__exit__(exc_type, *rest)
        if exc_type is None and not self._scored_any:
            raise ValueError(
                "model has nothing to score: it observes no Implicit site. Pass the data as obs=, or use "
                "Trace_ELBO for a model with ordinary likelihoods."
            )

    def _pyro_sample(self, msg: Any) -> None:
        if not isinstance(_unwrap(msg["fn"]), Implicit):
            return
        name, source, value = msg["name"], msg["fn"], msg["value"]
        if not msg["is_observed"]:
            raise ValueError(f"The Implicit site {name!r} has nothing to score. Pass the data as obs=.")
        if value.shape != source.shape()[-value.dim() :] or value.dim() < source.event_dim:
            raise ValueError(
                f"obs at site {name!r} has shape {tuple(value.shape)}, but the distribution's is "
                f"{tuple(source.shape())}. Reshape obs, and index it by the plate when subsampling."
            )
        check_finite(f"obs at site {name!r}", value, "Drop those data.")
        samples = source.rsample((self.num_samples,))
        scores = energy_score(
            samples,
            value.expand(samples.shape[1:]).to(samples),
            event_dim=source.event_dim,
            dissimilarity=self.dissimilarity,
            gamma=self.gamma,
        )
        msg["fn"] = _Scored(self._log_density(name, scores, source.event_shape.numel()), source.event_shape)
        self._scored_any = True

    def _log_density(self, name: str, scores: Tensor, event_size: int) -> Tensor:
        if self.weight is not None or not isinstance(self.dissimilarity, Euclidean):
            return -(self.weight or 1.0) * scores
        current = max(float(scores.detach().abs().mean()), 1e-30)  # scores can be negative if β > 1 or γ > ½
        mean = self.mean_scores.get(name, current)
        if torch.is_grad_enabled():
            self.mean_scores[name] = _MEMORY * mean + (1 - _MEMORY) * current
        shape = event_size / self.dissimilarity.beta
        return shape * (math.log(shape / mean) - scores / mean)


class _Scored(TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, log_density: Tensor, event_shape: torch.Size) -> None:
        self.log_density = log_density
        super().__init__(log_density.shape, event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


def _unwrap(distribution: Any) -> Any:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution
