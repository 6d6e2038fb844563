"""The effect handler that puts the energy score in place of a missing density."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from pyro.poutine import get_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.dissimilarities import Variogram, flatten_event
from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.inspection import Inspector
from pyro_disco.implicit.observations import (
    NotFiniteDrawError,
    check_whole_events,
    is_implicit,
    is_simulated,
    observe,
)
from pyro_disco.implicit.options import SAMPLES_FOR_MCMC, ScoreOptions
from pyro_disco.implicit.probe import Probe
from pyro_disco.implicit.scopes import (
    guided_sites,
    is_conditioned_without_a_guide,
    is_under_a_guide,
    is_under_a_messenger_guide,
    is_used_as_a_density,
    same_noise,
)
from pyro_disco.implicit.scorer import ScoredRun, Scorer
from pyro_disco.implicit.simulator import SimulatorHandler
from pyro_disco.implicit.stages import Stages
from pyro_disco.pyro_internals import enumeration_dim, is_in_pyros_potential
from pyro_disco.runtime.checks import RefusalError, warn
from pyro_disco.runtime.workers import SentToWorkers, use_one_thread_in_a_worker
from pyro_disco.scoring.losses import EUCLIDEAN, Loss, prepare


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
        self._scorer = Scorer(options)
        self._warnings: set[str] = set()
        self._stages = Stages(0)
        self._inspector = Inspector()

    @property
    def stage_names(self) -> list[str]:
        """Of the last run."""
        return self._stages.names

    @property
    def _run(self) -> ScoredRun:
        return self._scorer.run

    def __enter__(self) -> "ScoreHandler":
        is_in_mcmc, is_fixed = is_used_as_a_density(), self.options.fixed_noise
        self._is_noise_in_doubt = (
            is_fixed is None and not is_in_mcmc and is_conditioned_without_a_guide()
        )
        is_fixed = is_in_mcmc if is_fixed is None else is_fixed
        if torch.jit.is_tracing() and (is_fixed or self.options.weight == "auto"):
            raise ValueError(
                "JIT compilation would break the fixed noise and the automatic weight. Turn it off."
            )
        guided = guided_sites()
        _check_guide(guided)
        self._scored_any = False
        super().__enter__()
        # The latents may come later, or be sampled outside the scored part of the model.
        has_latents = is_in_mcmc or bool(guided) or is_under_a_messenger_guide()
        self._scorer.run = ScoredRun(is_fixed, is_in_mcmc, has_latents)
        return self

    def __exit__(self, exc_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(exc_type, error, traceback)
        if exc_type is not None:
            self._run.latents = {}
        elif not self._scored_any:
            raise ValueError(
                "model has nothing to score: it observes no Implicit site. Pass the data as obs=, "
                "or condition the model before scoring it. For a model with only ordinary "
                "likelihoods, use Trace_ELBO."
            )

    def inspect(self, run_model: Callable[[], object]) -> None:
        """After a run. Refuse what the score cannot learn, and calibrate what it can."""
        run = self._run
        latents, run.latents = run.latents, {}
        is_inferred = run.is_fixed or is_under_a_guide() or torch.is_grad_enabled()
        if not (latents and run.sizes and is_inferred):
            return
        probe = Probe(run_model, latents, self.options.dissimilarity, sum(run.sizes.values()))
        is_auto = self.options.weight == "auto"
        self._inspector.check(probe, run.unscaled if is_auto else None, run.is_in_mcmc)
        if is_auto:
            self._scorer.calibrate(probe)

    def _count(self, event_size: int) -> int:
        return self.options.count(event_size, self._run.has_latents, self._run.is_fixed)

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], Scored):
            self._accept_scored(msg)
        elif not (msg["is_observed"] or site_is_subsample(msg) or is_simulated(msg)):
            self._run.latents[msg["name"]] = msg["value"]  # known once the site is done
            self._run.has_latents = True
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
            self._run.enumerated[name] = dim
        if name in self._run.latents:
            self._note_latent(msg)

    def _note_latent(self, msg: Any) -> None:
        name, support = msg["name"], getattr(msg["fn"], "support", None)
        if support is not None and not support.is_discrete:
            self._run.supports[name] = support
            if msg["value"].requires_grad:  # a view of its own, whose gradient is only the model's
                msg["value"] = msg["value"].view_as(msg["value"])
            if any(plate.full_size not in (None, plate.size) for plate in msg["cond_indep_stack"]):
                self._run.subsampled.add(name)
        self._run.latents[name] = msg["value"]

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

        log_density = self._scorer.log_density(name, seen, drawn, source)
        msg["fn"] = Scored(log_density, source.event_shape, self._recipe(), self._is_noise_in_doubt)

        self._values[name] = msg["value"]
        self._scored_any = True
        self._check_settings(len(drawn))

    def _reject(self, msg: Any, drawn: Tensor) -> None:
        """A leap of NUTS may land so far out that the simulator overflows. That is a divergence."""
        source = msg["fn"]
        totals = flatten_event(drawn.nan_to_num(0, 0, 0), source.event_dim)[0, ..., 0]
        msg["fn"] = Scored(totals - torch.inf, source.event_shape, self._recipe(), False)
        self._values[msg["name"]] = msg["value"]
        self._scored_any = True

    def _check_settings(self, count: int) -> None:
        loss = self.options.dissimilarity
        if fault := getattr(loss, "training_fault", None):
            self._warn_once(f"{loss} {fault}. Train on Euclidean(), and keep it for decide().")
        if self._run.is_in_mcmc and (count < SAMPLES_FOR_MCMC or not self._run.is_fixed):
            raise RefusalError(
                f"MCMC needs fixed noise and num_samples of at least {SAMPLES_FOR_MCMC}. Use the "
                "defaults."
            )

    def _noise_of(self, name: str) -> AbstractContextManager[None]:
        return same_noise(self._seed, name) if self._run.is_fixed else nullcontext()

    def _recipe(self) -> tuple[Any, ...]:
        options = self.options
        count = options.count(1, self._run.has_latents, self._run.is_fixed)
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
