"""Run a simulator again on the same noise, with its latents moved, to see what they do."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, NamedTuple

import pyro
import torch
from pyro.poutine import get_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_disco.dissimilarities import Euclidean, flatten_event
from pyro_disco.implicit.observations import Observation, is_simulated, observe
from pyro_disco.implicit.scopes import same_noise
from pyro_disco.implicit.simulator import SimulatorHandler
from pyro_disco.scoring.losses import Loss

_NUMBERS_AT_ONCE = 500_000
_FEWEST_DRAWS = 8
_MOST_DRAWS = 256
_MOST_LATENTS = 40  # each costs a few runs


class Run(NamedTuple):
    draws: dict[str, Tensor]  # at each scored site: (K, *batch, coordinate), 0 where hidden
    shifts: dict[str, Tensor]  # of each continuous latent; the draws are differentiable in them
    seen: dict[str, Observation]  # as the score gets them
    scales: dict[str, float]  # of the scored sites
    spreads: dict[str, Tensor]  # of each continuous latent's prior, on the unconstrained scale
    plate_sizes: dict[str, int]  # the entries in its batch
    latents: dict[str, Tensor]  # the continuous ones, after their shifts


class Probe:
    """The user's handlers, traces and random numbers see nothing of its runs."""

    seed = 0

    def __init__(
        self, run_model: Callable[[], object], latents: dict[str, Tensor], loss: Loss, size: int
    ) -> None:
        self.latents = latents
        self.size = max(size, 1)  # the numbers in the data
        self._run_model = run_model
        self._loss = loss
        self._count = min(max(_NUMBERS_AT_ONCE // self.size, _FEWEST_DRAWS), _MOST_DRAWS)

    def with_draws(self, count: int) -> "Probe":
        probe = copy(self)
        probe._count = count
        return probe

    def elsewhere(self) -> "Probe":
        """With the continuous latents moved by about the spread of their priors, or by 1."""
        probe, base = copy(self), self.run({}, with_gradients=False)
        if base is not None:
            shifts = {
                name: unit_shift(one) * one.clamp(max=1) for name, one in base.spreads.items()
            }
            moved = self.run(shifts, with_gradients=False)
            probe.latents = self.latents | (moved.latents if moved else {})
        return probe

    def run(self, shifts: Mapping[str, Tensor], with_gradients: bool = True) -> Run | None:
        """With the latents shifted on their unconstrained scale. None if the model refuses that."""
        recorder = _Recorder(self.latents, shifts, self._loss, self._count)
        with suppress(ValueError, RuntimeError, IndexError), _in_private(self.seed), recorder:
            with torch.set_grad_enabled(with_gradients):
                self._run_model()
            return recorder.run
        return None


def some_latents(run: Run) -> list[str]:
    names = list(run.shifts)
    return names[:: len(names) // _MOST_LATENTS + 1]


def unit_shift(like: Tensor) -> Tensor:
    """Far enough to leave a special point, such as a coefficient of 0, and unlike in each entry."""
    steps = torch.arange(like.numel(), device=like.device).view(like.shape)
    return (1 - 0.6 * (0.618 * steps % 1)).to(like.dtype)


def standardize(draws: Tensor, like: Tensor) -> Tensor:
    """Within ±1, by the location and scale of each datum in ``like``. Tails count for little."""
    centre = like.detach().median(0).values
    spread = (like.detach() - centre).abs().mean(0)
    return ((draws - centre) / spread.masked_fill(spread == 0, 1) / 2).tanh()


@contextmanager
def _in_private(seed: int) -> Iterator[None]:
    state = pyro.util.get_rng_state()
    num_gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(range(num_gpus)), pyro.poutine.block():
            pyro.set_rng_seed(seed)
            yield
    finally:
        pyro.util.set_rng_state(state)


def _spread_of(prior: Any, like: Tensor) -> Tensor:
    """Without using up random numbers, which all runs must share."""
    with torch.no_grad(), same_noise(0, "spread"), suppress(NotImplementedError):
        free = biject_to(prior.support).inv(prior.sample((15,))).sort(0).values
        return (free[11] - free[3]).nan_to_num(1, 1, 1).clamp(min=1e-12)
    return torch.ones_like(like)


class _Recorder(SimulatorHandler):
    def __init__(
        self, latents: dict[str, Tensor], shifts: Mapping[str, Tensor], loss: Loss, count: int
    ) -> None:
        self._latents = latents
        self._asked_shifts = shifts
        self._loss = loss
        self._num_samples = count
        self.run = Run({}, {}, {}, {}, {}, {}, {})

    def _count(self, event_size: int) -> int:
        return self._num_samples

    def _pyro_sample(self, msg: Any) -> None:
        is_latent = not (msg["is_observed"] or site_is_subsample(msg) or is_simulated(msg))
        super()._pyro_sample(msg)
        if is_latent and msg["name"] in self._latents:
            msg["value"] = self._value_of(msg["name"], msg["fn"])

    def _value_of(self, name: str, prior: Any) -> Tensor | None:
        """The first particle of the real run's value, shifted. None asks the prior for one."""
        value = self._latents[name].detach()
        shape = prior.batch_shape + prior.event_shape
        if not shape.numel() or value.numel() % shape.numel():
            return None
        value = value.reshape(-1, *shape)[0]
        if prior.support.is_discrete or not value.is_floating_point():
            return value
        transform = biject_to(prior.support)
        free = transform.inv(value).detach()
        shift = self._asked_shifts.get(name, torch.zeros_like(free))
        self.run.shifts[name] = shift.detach().requires_grad_()
        self.run.plate_sizes[name] = prior.batch_shape.numel()
        if not self._asked_shifts:
            self.run.spreads[name] = _spread_of(prior, free)
        self.run.latents[name] = transform(free + self.run.shifts[name])
        return self.run.latents[name]

    def _observe(self, msg: Any) -> None:
        name = msg["name"]
        source = msg["fn"]
        seen = observe(name, source, self._draw(msg), msg["value"], get_mask())
        samples = seen.samples.to(torch.promote_types(seen.samples.dtype, torch.float32))
        if samples.numel():
            self.run.seen[name] = seen._replace(samples=samples)
            self.run.scales[name] = float(torch.as_tensor(msg["scale"]).float().mean())
        if isinstance(self._loss, Euclidean):
            samples = samples * self._loss.roots_for(samples, source.event_dim)
        if samples.numel():
            self.run.draws[name] = flatten_event(samples, source.event_dim)
        self._values[name] = msg["value"]
