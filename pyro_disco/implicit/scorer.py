"""Turn the draws and the data of a site into its log density: a score, and its weight."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_disco.dissimilarities import Euclidean, Manhattan, flatten_event
from pyro_disco.implicit.calibration import Calibration, ScoredSites
from pyro_disco.implicit.misfit import Misfit
from pyro_disco.implicit.observations import Observation
from pyro_disco.implicit.options import ScoreOptions, order_of_spacings
from pyro_disco.implicit.probe import Probe
from pyro_disco.implicit.sandwich import LogDensity
from pyro_disco.implicit.scaled import scaled_log_density
from pyro_disco.implicit.scopes import is_under_a_guide
from pyro_disco.implicit.sharpening import Sharpening
from pyro_disco.implicit.training import trains_a_network
from pyro_disco.implicit.weighting import AutoWeight
from pyro_disco.runtime.checks import RefusalError
from pyro_disco.scoring.digits import move
from pyro_disco.scoring.losses import Loss
from pyro_disco.scoring.operands import align
from pyro_disco.scoring.score import check_overflow, score

_LEAST_DRAWS_FOR_THE_SANDWICH = 8


@dataclass
class ScoredRun:
    """What one run of the model has shown so far."""

    is_fixed: bool = False  # its noise
    is_in_mcmc: bool = False
    has_latents: bool = False
    latents: dict[str, Tensor] = field(default_factory=dict)
    supports: dict[str, Any] = field(default_factory=dict)  # of the continuous latents
    subsampled: set[str] = field(default_factory=set)
    enumerated: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of the data at each scored site
    unscaled: set[str] = field(default_factory=set)  # sites with one weight for all their data
    log_densities: dict[str, LogDensity] = field(default_factory=dict)
    is_settled: bool = True
    sandwich_draws: int = _LEAST_DRAWS_FOR_THE_SANDWICH


class Scorer:
    """It keeps what the automatic weight learns from run to run."""

    def __init__(self, options: ScoreOptions) -> None:
        self.options = options
        self.run = ScoredRun()
        self._weights: dict[str, AutoWeight] = {}
        self._misfits: dict[str, Misfit] = {}
        self._sharpenings: dict[str, Sharpening] = {}
        self._trains_a_network: dict[str, bool] = {}
        self._calibration = Calibration()

    def log_density(self, name: str, seen: Observation, drawn: Tensor, source: Any) -> Tensor:
        loss = self.options.dissimilarity
        samples, target = align(seen.samples, seen.target, source.event_dim, loss)
        aligned = Observation(samples, target, seen.is_seen)
        log_density = self._log_density(name, aligned, drawn, source)
        self.run.sizes[name] = target.numel()
        if self.options.weight != "auto":
            return log_density
        return self._calibrated(name, log_density, seen, source.event_dim)

    def calibrate(self, probe: Probe) -> None:
        """After a run with the automatic weight."""
        run, latents = self.run, probe.latents
        networks = [name for name, trains in self._trains_a_network.items() if trains]
        sites = ScoredSites(
            run.log_densities, run.sandwich_draws, run.unscaled, networks, run.is_settled
        )
        if run.is_in_mcmc or (run.is_fixed and not is_under_a_guide()):
            self._calibration.before_sampling(probe, sites, latents.keys() != run.supports.keys())
        elif torch.is_grad_enabled() and any(value.requires_grad for value in latents.values()):
            self._calibration.after_a_step(probe, sites, run.subsampled)

    def _log_density(self, name: str, seen: Observation, drawn: Tensor, source: Any) -> Tensor:
        loss = self.options.dissimilarity
        event_dim = source.event_dim
        is_calibrated = self.options.weight == "auto" and self.run.has_latents
        if is_calibrated and name not in self._trains_a_network and torch.is_grad_enabled():
            latents = list(self.run.latents.values())
            self._trains_a_network[name] = not self.run.is_in_mcmc and trains_a_network(
                drawn, latents
            )
        if is_calibrated and isinstance(loss, Euclidean) and self._can_scale(name, drawn, source):
            return self._checked(name, self._scaled(name, seen, event_dim, loss), drawn)

        scores = score(seen.samples, seen.target, event_dim, loss, self.options.gamma)
        if scores.requires_grad and (
            is_calibrated or _is_piecewise_linear(loss, source.event_shape)
        ):
            scores.register_hook(_refuse_second_derivative)
        log_density = self._weigh(name, self._checked(name, scores, drawn), seen, event_dim)
        if is_calibrated:
            self.run.unscaled.add(name)
            self.run.log_densities[name] = partial(self._weighted_score, name, event_dim)
        return log_density

    def _weighted_score(self, name: str, event_dim: int, seen: Observation) -> Tensor:
        """Of the sandwich's replicates. Under MCMC the weight is the one that they would get."""
        loss = self.options.dissimilarity
        scores = score(seen.samples, seen.target, event_dim, loss, self.options.gamma)
        if name not in self._weights or not isinstance(loss, Euclidean):
            return -scores
        if not self.run.is_fixed:
            return -self._weights[name].weight * scores
        typical = score(seen.samples[1:], seen.samples[0], event_dim, loss, self.options.gamma)
        shapes = _shapes(seen, event_dim, loss, scores)
        return -scores * (shapes.sum() / typical.abs().sum()).detach()

    def _calibrated(
        self, name: str, log_density: Tensor, seen: Observation, event_dim: int
    ) -> Tensor:
        if self.run.is_fixed and name in self.run.unscaled:
            log_density = self._calibration.weight * log_density
        if self.run.is_in_mcmc or not log_density.requires_grad or not log_density.numel():
            return log_density
        latents = {
            name: (self.run.latents[name], support) for name, support in self.run.supports.items()
        }
        surrogate = self._calibration.surrogate(log_density, latents)
        if seen.is_seen is None:
            return log_density + surrogate / log_density.numel()
        is_datum = flatten_event(seen.is_seen, event_dim).any(-1).expand(log_density.shape)
        return log_density + surrogate * is_datum / is_datum.sum().clamp(min=1)

    def _scaled(self, name: str, seen: Observation, event_dim: int, loss: Euclidean) -> Tensor:
        highest = order_of_spacings(len(seen.samples), self.run.is_fixed)
        sharpening = self._sharpenings.setdefault(name, Sharpening())
        order = highest if self.run.is_fixed else sharpening.order(highest)
        self.run.sandwich_draws = max(self.run.sandwich_draws, len(seen.samples))
        self.run.is_settled &= order == highest
        scaled = partial(scaled_log_density, event_dim=event_dim, loss=loss, order=order)
        self.run.log_densities[name] = scaled
        log_density = scaled(seen)
        if log_density.requires_grad and not self.run.is_fixed:
            sharpening.note(float(log_density.detach().mean()), highest)
            self._misfits.setdefault(name, Misfit(name)).check(seen, log_density)
        return log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _can_scale(self, name: str, drawn: Tensor, source: Any) -> bool:
        event_size = source.event_shape.numel()
        if not self.options.can_scale(len(drawn), event_size) or (drawn == drawn[0]).all():
            return False
        # Only the energy score teaches a network every kind of dependence between its outputs.
        return event_size == 1 or not self._trains_a_network.get(name)

    def _checked(self, name: str, scores: Tensor, drawn: Tensor) -> Tensor:
        if scores.dtype == torch.float64:  # perhaps only for the sake of the data's digits
            scores = move(scores, torch.promote_types(drawn.dtype, torch.float32), drawn.device)
        if not self.run.is_in_mcmc:  # which reads an overflow as a divergence, and carries on
            check_overflow(f"The score at site {name!r}", scores, self.options.dissimilarity)
        return scores

    def _weigh(self, name: str, scores: Tensor, seen: Observation, event_dim: int) -> Tensor:
        loss = self.options.dissimilarity
        weight = self.options.weight
        if not isinstance(weight, str):
            return -weight * scores
        if not isinstance(loss, Euclidean):
            return -scores
        self._check_not_enumerated(name, scores)

        auto = self._weights.setdefault(name, AutoWeight())
        return auto.log_density(scores, _shapes(seen, event_dim, loss, scores), self.run.is_fixed)

    def _check_not_enumerated(self, name: str, scores: Tensor) -> None:
        names = [
            site
            for site, dim in self.run.enumerated.items()
            if scores.dim() >= -dim and scores.shape[dim] > 1
        ]
        if names:
            raise ValueError(
                f"Site {name!r} depends on the enumerated {names}, whose wrong values spoil the "
                "automatic weight. Pass a number as weight: the event size over the score that a "
                "good fit gets."
            )


def _shapes(seen: Observation, event_dim: int, loss: Euclidean, scores: Tensor) -> Tensor:
    """D/β for each datum, where D counts its coordinates."""
    has_weight = loss.roots_for(seen.samples, event_dim) > 0
    is_counted = has_weight if seen.is_seen is None else has_weight & seen.is_seen
    return flatten_event(is_counted, event_dim).sum(-1).to(scores).expand(scores.shape) / loss.beta


def _is_piecewise_linear(loss: Loss, event_shape: torch.Size) -> bool:
    if isinstance(loss, Euclidean) and loss.beta <= 1 and event_shape.numel() == 1:
        return True
    return isinstance(loss, Manhattan)


def _refuse_second_derivative(gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # in a backward pass, only if it will be differentiated again
        raise RefusalError(
            "This score's Hessian does not tell the latents' uncertainty, so a Laplace "
            "approximation would be wrong. Use AutoMultivariateNormal."
        )
