"""Make an implicit distribution a latent, by giving its noise a site."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, Independent, Normal
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, TransformedDistribution

from pyro_disco.implicit.distribution import Coordinates, Implicit
from pyro_disco.implicit.observations import is_implicit, layers_of
from pyro_disco.implicit.scopes import is_under_a_guide, outside_data_plates
from pyro_disco.pyro_internals import mark_deterministic, split_by_obs_mask
from pyro_disco.runtime.workers import SentToWorkers


def reparameterized(model: Callable[..., object]) -> Callable[..., Any]:
    """``model``, with the noise of each unobserved :class:`Implicit` site as its latent.

    It is for NUTS and SVI, which need the generator's gradient. A site ``"z"`` becomes
    deterministic, below a latent ``"z_noise"``. :class:`Gibbs` and :class:`VectorizedMCMC` take the
    plain model.

    :param model: a Pyro model. Give the result to the guide too.

    >>> def model():
    ...     pyro.sample("z", Implicit(torch.exp, Normal(0.0, 1.0)))
    >>> pyro.poutine.trace(reparameterized(model)).get_trace().stochastic_nodes
    ['z_noise']
    """
    if not callable(model):
        raise TypeError(f"model is {model!r}. Pass the model itself: reparameterized(model).")
    return under(NoiseAsLatent(), model)


def under(handler: Messenger, model: Callable[..., object]) -> Callable[..., Any]:
    return _Handled(_run_under, handler, model)


class _Handled(SentToWorkers, partial):
    """A partial of (handler, model), which is the form that ``poutine.unwrap`` sees through."""


def _run_under(handler: Messenger, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with handler:
        return model(*args, **kwargs)


class NoiseAsLatent(Messenger):
    """Samples the noise in place of the site. Where it can, it makes that noise standard normal."""

    # Of the last run.
    sources: dict[str, Implicit]  # by the site's name
    is_white: dict[str, bool]  # by the name of a site of noise

    def __init__(self, needs_gradient: bool = True) -> None:
        super().__init__()
        self._needs_gradient = needs_gradient
        self._checked: set[str] = set()

    def __enter__(self) -> Any:
        self.sources, self.is_white = {}, {}
        self._shared: dict[object, Tensor] = {}
        return super().__enter__()

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] or msg["value"] is not None or not is_implicit(msg["fn"]):
            return
        if split_by_obs_mask(msg["name"]):
            return
        source, value = self._draw(msg["name"], msg["fn"], msg["fn"].shape(), msg["fn"].event_dim)
        point_mass = Delta(value, event_dim=msg["fn"].event_dim, validate_args=False)
        msg["fn"] = point_mass.mask(False)
        self.sources[msg["name"]] = source
        msg["infer"] = {}
        mark_deterministic(msg)
        msg["value"] = value
        msg["is_observed"] = msg["done"] = True

    def _draw(
        self, name: str, distribution: Any, shape: torch.Size, event_dim: int
    ) -> tuple[Implicit, Tensor]:
        source = layers_of(distribution)[-1]
        source = source.whole if isinstance(source, Coordinates) else source
        if isinstance(source, TransformedDistribution):
            base: Any = source.base_dist
            inner, value = self._draw(name, base, base.shape(), event_dim)
            for transform in source.transforms:
                value = transform(value)
            return inner, value

        source = source.expand(shape[: len(shape) - source.event_dim])
        noise = self._sample_noise(name, source, event_dim - source.event_dim)
        leading = noise.shape[: noise.dim() - len(source.noise.event_shape)]
        source = source.expand(leading)  # plates around this handler add axes
        if self._needs_gradient and noise.requires_grad and name not in self._checked:
            _check_gradient(name, source, noise)
            self._checked.add(name)
        return source, source._generate(noise, torch.Size())

    def _sample_noise(self, name: str, source: Implicit, num_event_axes: int) -> Tensor:
        noise = source.noise
        colour = _colouring(noise)
        if colour is None:
            self.is_white[noise_of(name)] = False
            return pyro.sample(noise_of(name), Independent(noise, num_event_axes))

        like = _like(noise)
        shape = noise.batch_shape + noise.event_shape
        num_axes = num_event_axes + len(noise.event_shape)
        key, num_shared = source._shared_noise()
        if not num_shared:
            return colour(self._white(noise_of(name), shape, num_axes, like))
        if key not in self._shared:
            with outside_data_plates():
                self._shared[key] = self._white(f"{name}_shared_noise", (num_shared,), 1, like)
        own = self._white(noise_of(name), (*shape[:-1], shape[-1] - num_shared), num_axes, like)
        return colour(torch.cat([self._shared[key].expand(*own.shape[:-1], -1), own], -1))

    def _white(self, name: str, shape: tuple[int, ...], event_dim: int, like: Tensor) -> Tensor:
        self.is_white[name] = True
        standard = Normal(like.new_zeros(()), like.new_ones(()), validate_args=False)
        return pyro.sample(name, standard.expand(shape).to_event(event_dim))


def noise_of(site: str) -> str:
    return f"{site}_noise"


def _like(noise: Distribution) -> Tensor:
    """A parameter of it, for its type and device."""
    base = layers_of(noise)[-1]
    return next(getattr(base, name) for name in ("loc", "low") if hasattr(base, name))


def _colouring(noise: Distribution) -> Callable[[Tensor], Tensor] | None:
    """What turns standard normals into this noise, if that is known."""
    base = layers_of(noise)[-1]
    kinds = torch.distributions
    if isinstance(base, kinds.Normal):
        return lambda white: torch.addcmul(base.loc, base.scale, white)
    if isinstance(base, MultivariateNormal):
        return lambda white: base.loc + (base.scale_tril @ white[..., None])[..., 0]
    if isinstance(base, kinds.Uniform):
        return lambda white: base.icdf(torch.special.ndtr(white))
    return None


def _check_gradient(name: str, source: Implicit, noise: Tensor) -> None:
    """Noise that moves the draw and has no gradient would stay at its prior under SVI."""
    with torch.random.fork_rng([]), pyro.poutine.block():
        torch.default_generator.manual_seed(0)
        here, elsewhere = source.noise.sample((2, 16))
        here.requires_grad_()
        value = source._generate(here, torch.Size([16])) if source._has_gradient else here.detach()
        is_flat = torch.ones(noise.shape, dtype=torch.bool, device=noise.device)
        if value.requires_grad:
            total = (value * torch.randn_like(value)).sum()
            is_flat = (torch.autograd.grad(total, here, materialize_grads=True)[0] == 0).all(0)
        if not is_flat.all() and not (is_flat.any() and is_under_a_guide()):
            return
        with torch.no_grad():
            moved = source._generate(elsewhere.where(is_flat, here), torch.Size([16]))
    if moved.shape != value.shape or not torch.allclose(moved.double(), value.double()):
        raise ValueError(
            f"The draw at site {name!r} jumps with its noise, and no gradient shows that. SVI and "
            "NUTS would learn too little. Sample the plain model with Gibbs(model), which needs "
            "no gradient."
        )
