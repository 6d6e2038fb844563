"""The effect handler that puts the energy score in place of a missing density."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.poutine import get_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.dissimilarities import Euclidean, Manhattan, Variogram, flatten_event
from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.observations import (
    Observation,
    check_whole_events,
    is_simulated,
    observe,
    plate_shape,
)
from pyro_disco.implicit.scopes import (
    is_conditioned_without_a_guide,
    is_used_as_a_density,
    same_noise,
)
from pyro_disco.implicit.stages import Stages
from pyro_disco.implicit.weighting import AutoWeight
from pyro_disco.pyro_internals import (
    enumeration_dim,
    is_deterministic,
    mark_deterministic,
    split_by_obs_mask,
)
from pyro_disco.runtime.checks import check_count, check_positive, warn
from pyro_disco.runtime.workers import SentToWorkers, use_one_thread_in_a_worker
from pyro_disco.scoring.digits import move
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, check_loss, prepare
from pyro_disco.scoring.operands import align
from pyro_disco.scoring.score import check_gamma, check_overflow, score

SAMPLES_FOR_SVI = 8
SAMPLES_FOR_MCMC = 64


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
        noise.
    :param dissimilarity: Δ, one of :mod:`pyro_disco.dissimilarities`, or a function of two
        tensors (…, *event) that returns (…).
    :param gamma: γ, the weight of the draws' diversity. The score is proper at 0.5.
    :param weight: w. ``"auto"`` is D / (β·mean score) at each site, with D the event size, which
        makes the posterior independent of the data's scale. It is 1 for other losses than
        ``Euclidean``.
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


def run_under(handler: Messenger, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    use_one_thread_in_a_worker()
    with handler:
        return model(*args, **kwargs)


@dataclass(frozen=True)
class ScoreOptions:
    num_samples: int | None
    dissimilarity: Loss
    gamma: float
    weight: float | str
    fixed_noise: bool | None

    def __post_init__(self) -> None:
        count = 2 if self.num_samples is None else check_count("num_samples", self.num_samples)
        check_gamma(self.gamma, count)
        check_loss(self.dissimilarity)
        if self.weight != "auto":
            check_positive('weight, unless "auto",', self.weight)


class ScoreHandler(Messenger):
    """Scores the observed implicit sites of each run, and draws the unobserved ones K times."""

    def __init__(self, options: ScoreOptions) -> None:
        self.options = options
        self._seed = torch.initial_seed()
        self._weights: dict[str, AutoWeight] = {}
        self._warnings: set[str] = set()
        self._stages = Stages(SAMPLES_FOR_SVI)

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
        self._enumerated: dict[str, int] = {}
        self._values: dict[str, Tensor] = {}  # of the sites that this run has drawn or scored
        self._stages = Stages(self._count)
        self._scored_any = False
        self._has_latents = False
        self._needs_gradient = False
        self._has_gradient = False
        return super().__enter__()

    def _choose_noise(self) -> None:
        self._is_in_mcmc = is_used_as_a_density()
        if self.options.fixed_noise is None:
            self._is_fixed = self._is_in_mcmc
            self._is_noise_in_doubt = not self._is_in_mcmc and is_conditioned_without_a_guide()
        else:
            self._is_fixed = self.options.fixed_noise
            self._is_noise_in_doubt = False
        default_count = SAMPLES_FOR_MCMC if self._is_fixed else SAMPLES_FOR_SVI
        self._count = self.options.num_samples or default_count

    def __exit__(self, exc_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(exc_type, error, traceback)
        if isinstance(error, RuntimeError | IndexError) and self._stages.names:
            error.add_note(
                f"The values of {self._stages.names} carry {self._count} draws on extra leading "
                "axes. Count their axes from the right, as in z[..., group] and z.sum(-1)."
            )
        self._values = {}
        if exc_type is not None:
            return
        if not self._scored_any:
            raise ValueError(
                "model has nothing to score: it observes no Implicit site. Pass the data as obs=, "
                "or condition the model before scoring it. For a model with only ordinary "
                "likelihoods, use Trace_ELBO."
            )
        if self._needs_gradient and not self._has_gradient and torch.is_grad_enabled():
            self._warn_once(
                "No gradient reaches the scored sites, so their data teach the model nothing. "
                "Write the generator in differentiable torch operations, or use an inference that "
                "needs no gradient."
            )

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], Scored):
            self._accept_scored(msg)
        elif site_is_subsample(msg) or is_deterministic(msg):
            return
        elif not is_simulated(msg):
            self._check_ordinary(msg)
        elif msg["is_observed"]:
            self._score(msg)
        else:
            self._draw_stage(msg)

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

        value = msg["value"]
        if name not in self._values and isinstance(value, Tensor):
            self._needs_gradient |= value.requires_grad
            # Under Gibbs, the score may be there for the labels alone.
            is_labels = not (value.is_floating_point() or site_is_subsample(msg))
            self._has_gradient |= self._is_in_mcmc and is_labels

    def _accept_scored(self, msg: Any) -> None:
        if msg["fn"].recipe != self._recipe():
            raise ValueError(
                f"Site {msg['name']!r} is scored twice, with different options. Use "
                "EnergyScoreELBO on the plain model, or Trace_ELBO on the scored one."
            )
        self._scored_any = True
        self._has_gradient = True

    def _check_ordinary(self, msg: Any) -> None:
        self._has_latents |= not msg["is_observed"]
        batch_shape = getattr(msg["fn"], "batch_shape", ())
        if self._stages.reach(batch_shape, plate_shape(get_plates())):
            kind = "unscored likelihood" if msg["is_observed"] else "latent variable"
            raise ValueError(
                f"The {kind} {msg['name']!r} depends on an unobserved implicit site "
                f"{self._stages.names}, "
                'which has no density. Make it part of the simulator, with infer={"score": True}.'
            )

    def _draw_stage(self, msg: Any) -> None:
        name = msg["name"]
        plates = plate_shape(get_plates())
        whole, observed_part = split_by_obs_mask(name) or (None, None)
        if observed_part in self._values:
            raise ValueError(
                f"obs_mask cannot impute at the implicit site {whole!r}. Hide the missing "
                "data with poutine.mask, and draw them afterwards with Predictive."
            )
        with self._noise_of(name):
            value = self._stages.add(name, msg["fn"], plates)
        # From here on it looks like pyro.deterministic, which guides and kernels pass over.
        point_mass = Delta(value, event_dim=value.dim(), validate_args=False)
        msg["fn"] = point_mass.expand(plates).mask(False)
        msg["infer"] = {"_simulated": True}
        mark_deterministic(msg)
        msg["value"] = self._values.setdefault(name, value)
        msg["is_observed"] = True
        msg["done"] = True

    def _score(self, msg: Any) -> None:
        name = msg["name"]
        source = msg["fn"]
        loss = self.options.dissimilarity
        with self._noise_of(name):
            drawn = self._stages.draw(name, source, plate_shape(get_plates()))
        seen = observe(name, source, prepare(loss, drawn), msg["value"], get_mask())
        if isinstance(loss, Variogram):
            check_whole_events(name, seen, source.event_dim)

        scores = self._scores_of(name, seen, source.event_dim, drawn)
        log_density = self._weigh(name, scores, seen, source.event_dim)
        msg["fn"] = Scored(log_density, source.event_shape, self._recipe(), self._is_noise_in_doubt)

        self._values[name] = msg["value"]
        self._scored_any = True
        self._has_gradient |= scores.requires_grad
        self._warn_of_settings(scores, source.event_shape)

    def _warn_of_settings(self, scores: Tensor, event_shape: torch.Size) -> None:
        loss = self.options.dissimilarity
        if scores.requires_grad and _is_piecewise_linear(loss, event_shape):
            scores.register_hook(_warn_of_second_derivative)
        if fault := getattr(loss, "training_fault", None):
            self._warn_once(f"{loss} {fault}. Train on Euclidean(), and keep it for decide().")
        if self._is_in_mcmc and (self._count < SAMPLES_FOR_MCMC or not self._is_fixed):
            self._warn_once(
                f"MCMC needs fixed noise and num_samples of at least {SAMPLES_FOR_MCMC}. Use the "
                "defaults."
            )

    def _scores_of(self, name: str, seen: Observation, event_dim: int, drawn: Tensor) -> Tensor:
        loss = self.options.dissimilarity
        samples, target = align(seen.samples, seen.target, event_dim, loss)
        scores = score(samples, target, event_dim, loss, self.options.gamma)
        if samples.dtype == torch.float64:  # perhaps only for the sake of the data's digits
            scores = move(scores, torch.promote_types(drawn.dtype, torch.float32), drawn.device)
        if not self._is_in_mcmc:  # which reads an overflow as a divergence, and carries on
            check_overflow(f"The score at site {name!r}", scores, loss)
        return scores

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

        has_weight = loss.roots_for(seen.samples, event_dim) > 0
        is_counted = has_weight if seen.is_seen is None else has_weight & seen.is_seen
        sizes = flatten_event(is_counted, event_dim).sum(-1)
        auto = self._weights.setdefault(name, AutoWeight(name))
        if self._has_latents and has_weight.sum() > 1:
            points = loss.embed(seen.samples.detach(), event_dim)[..., has_weight.flatten()]
            by_datum = points.reshape(len(points), -1, points.shape[-1])
            is_whole = (sizes == has_weight.sum()).expand(scores.shape).flatten()
            auto.check_isotropy(by_datum[:, is_whole])
        shapes = sizes.to(scores).expand(scores.shape) / loss.beta
        return auto.log_density(scores, shapes, self._is_fixed)

    def _check_not_enumerated(self, name: str, scores: Tensor) -> None:
        names = [
            own
            for own, dim in self._enumerated.items()
            if scores.dim() >= -dim and scores.shape[dim] > 1
        ]
        if names:
            raise ValueError(
                f"Site {name!r} depends on the enumerated {names}, whose wrong values spoil the "
                "automatic weight. Pass a number as weight: the event size over the score that a "
                "good fit gets."
            )

    def _recipe(self) -> tuple[Any, ...]:
        return self._count, self.options.dissimilarity, self.options.gamma, self.options.weight

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)


def _is_piecewise_linear(loss: Loss, event_shape: torch.Size) -> bool:
    if isinstance(loss, Euclidean) and loss.beta <= 1 and event_shape.numel() == 1:
        return True
    return isinstance(loss, Manhattan)


def _warn_of_second_derivative(gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # in a backward pass, only if it will be differentiated again
        warn(
            "This score has kinks in place of curvature, so a Hessian, as in a Laplace "
            "approximation, ignores the data. Use AutoNormal or NUTS."
        )
