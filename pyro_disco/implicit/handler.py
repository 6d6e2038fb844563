"""The effect handler that puts the energy score in place of a missing density."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from pyro.poutine import get_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.dissimilarities import Euclidean, Manhattan, Variogram, flatten_event
from pyro_disco.implicit.calibration import Calibration, ScoredSites
from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.inspection import Inspector
from pyro_disco.implicit.misfit import Misfit
from pyro_disco.implicit.observations import (
    NotFiniteDrawError,
    Observation,
    check_whole_events,
    is_implicit,
    is_simulated,
    observe,
)
from pyro_disco.implicit.options import SAMPLES_FOR_MCMC, ScoreOptions, order_of_spacings
from pyro_disco.implicit.probe import Probe
from pyro_disco.implicit.sandwich import LogDensity
from pyro_disco.implicit.scaled import scaled_log_density
from pyro_disco.implicit.scopes import (
    guided_sites,
    is_conditioned_without_a_guide,
    is_under_a_guide,
    is_under_a_messenger_guide,
    is_used_as_a_density,
    same_noise,
)
from pyro_disco.implicit.sharpening import Sharpening
from pyro_disco.implicit.simulator import SimulatorHandler
from pyro_disco.implicit.stages import Stages
from pyro_disco.implicit.training import trains_a_network
from pyro_disco.implicit.weighting import AutoWeight
from pyro_disco.pyro_internals import enumeration_dim, is_in_pyros_potential
from pyro_disco.runtime.checks import RefusalError, warn
from pyro_disco.runtime.workers import SentToWorkers, use_one_thread_in_a_worker
from pyro_disco.scoring.digits import move
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, prepare
from pyro_disco.scoring.operands import align
from pyro_disco.scoring.score import check_overflow, score

_LEAST_DRAWS_FOR_THE_SANDWICH = 8


def scored(
    model: Callable[..., object],
    num_samples: int | None = None,
    dissimilarity: Loss = EUCLIDEAN,
    gamma: float = 0.5,
    weight: float | str = "auto",
    *,
    fixed_noise: bool | None = None,
) -> Callable[..., Any]:
    """``model``, with the log density −w·(energy score) at each observed :class:`Implicit` site.

    A reparameterised site with ``infer={"score": True}`` is treated like an ``Implicit`` one.
    Unobserved sites of both kinds are stages of the simulator: they are drawn K times, and no guide
    sees them.

    :param model: a Pyro model. The result takes its arguments, and suits any inference.
    :param num_samples: K, the draws that each datum is scored on. By default 8, or 64 with fixed
        noise, and at least 32 and 128 where the automatic weight meets latents.
    :param dissimilarity: Δ, one of :mod:`pyro_disco.dissimilarities`, or a function of two
        tensors (…, *event) that returns (…).
    :param gamma: γ, the weight of the draws' diversity. The score is proper at 0.5.
    :param weight: w. ``"auto"`` scales the score so that the latents' posterior is calibrated, and
        refuses where it cannot.
    :param fixed_noise: use the same noise in every run, so that the density is a function of the
        latents alone. By default it is fixed under Pyro's kernels and ours, which would freeze
        without it, and fresh otherwise. Pass ``True`` for a potential function of your own.

    >>> import pyro, pyro.distributions as dist
    >>> def model(y):
    ...     pyro.sample("y", dist.Normal(0.0, 1.0), obs=y, infer={"score": True})
    >>> scored_model = scored(model, num_samples=10_000, weight=1)
    >>> trace = pyro.poutine.trace(scored_model).get_trace(torch.tensor(0.0))
    >>> round(float(trace.log_prob_sum()), 1)  # minus the CRPS
    -0.2
    """
    if not callable(model):
        raise TypeError(f"model is {model!r}. Pass the model itself, as in scored(model).")
    options = ScoreOptions(num_samples, dissimilarity, gamma, weight, fixed_noise)
    return ScoredModel(run_under, ScoreHandler(options), model)


class ScoredModel(SentToWorkers, partial):
    """A partial of (handler, model), which is the form that ``poutine.unwrap`` sees through."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else partial(self, instance)


def run_under(
    handler: "ScoreHandler", model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    use_one_thread_in_a_worker()
    with handler:
        result = model(*args, **kwargs)
    handler.inspect(partial(model, *args, **kwargs))
    return result


class ScoreHandler(SimulatorHandler):
    """Scores the observed implicit sites of each run."""

    def __init__(self, options: ScoreOptions) -> None:
        self.options = options
        self._seed = torch.initial_seed()
        self._weights: dict[str, AutoWeight] = {}
        self._misfits: dict[str, Misfit] = {}
        self._sharpenings: dict[str, Sharpening] = {}
        self._trains_a_network: dict[str, bool] = {}
        self._warnings: set[str] = set()
        self._stages = Stages(0)
        self._inspector = Inspector()
        self._calibration = Calibration()

    @property
    def stage_names(self) -> list[str]:
        """Of the last run."""
        return self._stages.names

    def __enter__(self) -> "ScoreHandler":
        self._choose_noise()
        if torch.jit.is_tracing() and (self._is_fixed or self.options.weight == "auto"):
            raise ValueError(
                "JIT compilation would break the fixed noise and the automatic weight. Turn it off."
            )
        guided = guided_sites()
        _check_guide(guided)
        self._enumerated: dict[str, int] = {}
        self._latents: dict[str, Tensor] = {}
        self._sizes: dict[str, int] = {}  # of the data at each site that this handler scores
        self._supports: dict[str, Any] = {}  # of the continuous latents
        self._subsampled: set[str] = set()
        self._unscaled: set[str] = set()  # the sites with one automatic weight for all their data
        self._log_densities: dict[str, LogDensity] = {}
        self._is_settled = True
        self._sandwich_draws = _LEAST_DRAWS_FOR_THE_SANDWICH
        self._scored_any = False
        super().__enter__()
        # The latents may come later, or be sampled outside the scored part of the model.
        self._has_latents = self._is_in_mcmc or bool(guided) or is_under_a_messenger_guide()
        return self

    def _choose_noise(self) -> None:
        self._is_in_mcmc = is_used_as_a_density()
        if self.options.fixed_noise is None:
            self._is_fixed = self._is_in_mcmc
            self._is_noise_in_doubt = not self._is_in_mcmc and is_conditioned_without_a_guide()
        else:
            self._is_fixed = self.options.fixed_noise
            self._is_noise_in_doubt = False

    def __exit__(self, exc_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(exc_type, error, traceback)
        if exc_type is not None:
            self._latents = {}
        elif not self._scored_any:
            raise ValueError(
                "model has nothing to score: it observes no Implicit site. Pass the data as obs=, "
                "or condition the model before scoring it. For a model with only ordinary "
                "likelihoods, use Trace_ELBO."
            )

    def inspect(self, run_model: Callable[[], object]) -> None:
        """After a run. Refuse what the score cannot learn, and calibrate what it can."""
        latents = self._latents
        self._latents = {}
        is_inferred = self._is_fixed or is_under_a_guide() or torch.is_grad_enabled()
        if not (latents and self._sizes and is_inferred):
            return
        probe = Probe(run_model, latents, self.options.dissimilarity, sum(self._sizes.values()))
        is_auto = self.options.weight == "auto"
        is_density = self._is_in_mcmc or (self._is_fixed and not is_under_a_guide())
        self._inspector.check(probe, self._unscaled if is_auto else None, self._is_in_mcmc)
        if not is_auto:
            return
        networks = [name for name, trains in self._trains_a_network.items() if trains]
        count = self._sandwich_draws
        sites = ScoredSites(self._log_densities, count, self._unscaled, networks, self._is_settled)
        has_discrete = latents.keys() != self._supports.keys()
        if is_density:
            self._calibration.before_sampling(probe, sites, has_discrete)
        elif torch.is_grad_enabled() and any(value.requires_grad for value in latents.values()):
            self._calibration.after_a_step(probe, sites, self._subsampled)

    def _count(self, event_size: int) -> int:
        return self.options.count(event_size, self._has_latents, self._is_fixed)

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], Scored):
            self._accept_scored(msg)
        elif not (msg["is_observed"] or site_is_subsample(msg) or is_simulated(msg)):
            self._latents[msg["name"]] = msg["value"]  # known once the site is done
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self._values and msg["value"] is not self._values[name]:
            raise ValueError(
                f"Site {name!r} was conditioned after it was scored. Use scored(condition(model, "
                "data))."
            )
        dim = enumeration_dim(msg)
        if dim is not None:
            self._enumerated[name] = dim
        if name in self._latents:
            self._note_latent(msg)

    def _note_latent(self, msg: Any) -> None:
        name, support = msg["name"], getattr(msg["fn"], "support", None)
        if support is not None and not support.is_discrete:
            self._supports[name] = support
            if msg["value"].requires_grad:  # a view of its own, whose gradient is only the model's
                msg["value"] = msg["value"].view_as(msg["value"])
            if any(plate.full_size not in (None, plate.size) for plate in msg["cond_indep_stack"]):
                self._subsampled.add(name)
        self._latents[name] = msg["value"]

    def _accept_scored(self, msg: Any) -> None:
        if msg["fn"].recipe != self._recipe():
            raise ValueError(
                f"Site {msg['name']!r} is scored twice, with different options. Use "
                "EnergyScoreELBO on the plain model, or Trace_ELBO on the scored one."
            )
        self._scored_any = True

    def _observe(self, msg: Any) -> None:
        name = msg["name"]
        source = msg["fn"]
        loss = self.options.dissimilarity
        drawn = self._draw(msg)
        try:
            seen = observe(name, source, prepare(loss, drawn), msg["value"], get_mask())
        except NotFiniteDrawError:
            if not is_in_pyros_potential():
                raise
            self._reject(msg, drawn)
            return
        if isinstance(loss, Variogram):
            check_whole_events(name, seen, source.event_dim)

        samples, target = align(seen.samples, seen.target, source.event_dim, loss)
        log_density = self._log_density(
            name, Observation(samples, target, seen.is_seen), drawn, source
        )
        if self.options.weight == "auto":
            log_density = self._calibrated(name, log_density, seen, source.event_dim)
        msg["fn"] = Scored(log_density, source.event_shape, self._recipe(), self._is_noise_in_doubt)

        self._values[name] = msg["value"]
        self._sizes[name] = target.numel()
        self._scored_any = True
        self._check_settings(len(drawn))

    def _reject(self, msg: Any, drawn: Tensor) -> None:
        """A leap of NUTS may land so far out that the simulator overflows. That is a divergence."""
        source = msg["fn"]
        totals = flatten_event(drawn.nan_to_num(0, 0, 0), source.event_dim)[0, ..., 0]
        msg["fn"] = Scored(totals - torch.inf, source.event_shape, self._recipe(), False)
        self._values[msg["name"]] = msg["value"]
        self._scored_any = True

    def _log_density(self, name: str, seen: Observation, drawn: Tensor, source: Any) -> Tensor:
        loss = self.options.dissimilarity
        event_dim = source.event_dim
        is_calibrated = self.options.weight == "auto" and self._has_latents
        if is_calibrated and name not in self._trains_a_network and torch.is_grad_enabled():
            latents = list(self._latents.values())
            self._trains_a_network[name] = not self._is_in_mcmc and trains_a_network(drawn, latents)
        if is_calibrated and isinstance(loss, Euclidean) and self._can_scale(name, drawn, source):
            return self._checked(name, self._scaled(name, seen, event_dim, loss), drawn)

        scores = score(seen.samples, seen.target, event_dim, loss, self.options.gamma)
        if scores.requires_grad and (
            is_calibrated or _is_piecewise_linear(loss, source.event_shape)
        ):
            scores.register_hook(_refuse_second_derivative)
        log_density = self._weigh(name, self._checked(name, scores, drawn), seen, event_dim)
        if is_calibrated:
            self._unscaled.add(name)
            self._log_densities[name] = partial(self._weighted_score, name, event_dim)
        return log_density

    def _weighted_score(self, name: str, event_dim: int, seen: Observation) -> Tensor:
        """Of the sandwich's replicates. Under MCMC the weight is the one that they would get."""
        loss = self.options.dissimilarity
        scores = score(seen.samples, seen.target, event_dim, loss, self.options.gamma)
        if name not in self._weights or not isinstance(loss, Euclidean):
            return -scores
        if not self._is_fixed:
            return -self._weights[name].weight * scores
        typical = score(seen.samples[1:], seen.samples[0], event_dim, loss, self.options.gamma)
        shapes = _shapes(seen, event_dim, loss, scores)
        return -scores * (shapes.sum() / typical.abs().sum()).detach()

    def _calibrated(
        self, name: str, log_density: Tensor, seen: Observation, event_dim: int
    ) -> Tensor:
        if self._is_fixed and name in self._unscaled:
            log_density = self._calibration.weight * log_density
        if self._is_in_mcmc or not log_density.requires_grad or not log_density.numel():
            return log_density
        latents = {name: (self._latents[name], support) for name, support in self._supports.items()}
        surrogate = self._calibration.surrogate(log_density, latents)
        if seen.is_seen is None:
            return log_density + surrogate / log_density.numel()
        is_datum = flatten_event(seen.is_seen, event_dim).any(-1).expand(log_density.shape)
        return log_density + surrogate * is_datum / is_datum.sum().clamp(min=1)

    def _scaled(self, name: str, seen: Observation, event_dim: int, loss: Euclidean) -> Tensor:
        highest = order_of_spacings(len(seen.samples), self._is_fixed)
        sharpening = self._sharpenings.setdefault(name, Sharpening())
        order = highest if self._is_fixed else sharpening.order(highest)
        self._sandwich_draws = max(self._sandwich_draws, len(seen.samples))
        self._is_settled &= order == highest
        scaled = partial(scaled_log_density, event_dim=event_dim, loss=loss, order=order)
        self._log_densities[name] = scaled
        log_density = scaled(seen)
        if log_density.requires_grad and not self._is_fixed:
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
        if not self._is_in_mcmc:  # which reads an overflow as a divergence, and carries on
            check_overflow(f"The score at site {name!r}", scores, self.options.dissimilarity)
        return scores

    def _check_settings(self, count: int) -> None:
        loss = self.options.dissimilarity
        if fault := getattr(loss, "training_fault", None):
            self._warn_once(f"{loss} {fault}. Train on Euclidean(), and keep it for decide().")
        if self._is_in_mcmc and (count < SAMPLES_FOR_MCMC or not self._is_fixed):
            raise RefusalError(
                f"MCMC needs fixed noise and num_samples of at least {SAMPLES_FOR_MCMC}. Use the "
                "defaults."
            )

    def _noise_of(self, name: str) -> AbstractContextManager[None]:
        return same_noise(self._seed, name) if self._is_fixed else nullcontext()

    def _weigh(self, name: str, scores: Tensor, seen: Observation, event_dim: int) -> Tensor:
        loss = self.options.dissimilarity
        weight = self.options.weight
        if not isinstance(weight, str):
            return -weight * scores
        if not isinstance(loss, Euclidean):
            return -scores
        self._check_not_enumerated(name, scores)

        auto = self._weights.setdefault(name, AutoWeight())
        return auto.log_density(scores, _shapes(seen, event_dim, loss, scores), self._is_fixed)

    def _check_not_enumerated(self, name: str, scores: Tensor) -> None:
        names = [
            site
            for site, dim in self._enumerated.items()
            if scores.dim() >= -dim and scores.shape[dim] > 1
        ]
        if names:
            raise ValueError(
                f"Site {name!r} depends on the enumerated {names}, whose wrong values spoil the "
                "automatic weight. Pass a number as weight: the event size over the score that a "
                "good fit gets."
            )

    def _recipe(self) -> tuple[Any, ...]:
        options = self.options
        count = options.count(1, self._has_latents, self._is_fixed)
        return count, options.dissimilarity, options.gamma, options.weight

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)


def _check_guide(sites: list[Any]) -> None:
    if names := [site["name"] for site in sites if is_implicit(site["fn"])]:
        raise ValueError(
            f"The guide draws {names} from an Implicit distribution, but every ELBO needs the "
            "guide's density. To have a network as the posterior, use AmortizedPosterior."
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
