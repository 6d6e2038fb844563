"""Run a model forwards, so that its data are drawn with its latents."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import MaskedDistribution, Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.implicit.distribution import Implicit
from pyro_disco.implicit.observations import is_simulated
from pyro_disco.pyro_internals import is_deterministic
from pyro_disco.runtime.checks import as_tensor


class Site(NamedTuple):
    value: Tensor
    distribution: Any
    plate_dims: tuple[int, ...]  # counted from the right of the batch
    noise: Tensor | None  # what an Implicit made the value from
    is_deterministic: bool
    is_stage: bool  # it has no density
    has_data: bool


@dataclass(frozen=True)
class Simulator:
    """``observed`` is None while it is taken to be every site that has data."""

    model: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    observed: Collection[str] | None
    devices: Mapping[str, torch.device] | None = None  # of the sites' values
    ends_after: Collection[str] = ()  # sites, so that only the prior runs

    def run(
        self,
        given: Mapping[str, Tensor] | None = None,
        *,
        noises: Mapping[str, Tensor] | None = None,
        plate: tuple[int, int] | None = None,
        until: str | None = None,
    ) -> dict[str, Site]:
        """``plate`` is the size and the dimension of many runs at once."""
        devices = self.devices or {}
        given = {name: value.to(devices.get(name)) for name, value in (given or {}).items()}
        recorder = _Recorder(
            self.observed, given, noises or {}, [until] if until else self.ends_after
        )
        # Without validation, a simulation that fails gives NaN, and can be counted.
        with pyro.poutine.block(), torch.no_grad(), pyro.validation_enabled(False):
            many = pyro.plate("_simulations", plate[0], dim=plate[1]) if plate else nullcontext()
            with suppress(_FarEnough), recorder, many:
                self.model(*self.args, **self.kwargs)
        return recorder.sites


class _FarEnough(BaseException):
    pass


class _Recorder(Messenger):
    def __init__(
        self,
        observed: Collection[str] | None,
        given: Mapping[str, Tensor],
        noises: Mapping[str, Tensor],
        until: Collection[str],
    ) -> None:
        self._observed = observed
        self._given = given
        self._noises = noises
        self._until = until
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        name = msg["name"]
        source = msg["fn"]
        has_data = msg["is_observed"] and not is_deterministic(msg)
        if has_data:
            self._check_data(msg)
        if has_data or name in (self._observed or ()):
            _check_is_whole(msg)

        noise = None
        if is_deterministic(msg):
            value = msg["value"]
        elif name in self._given:
            value = self._given[name]
        elif isinstance(source, Implicit):
            noise = self._noises[name] if name in self._noises else source.noise.sample()
            value = source._generate(noise, torch.Size())
        else:
            value = source()
        msg["value"] = value

        dims = tuple(frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized)
        snapshot = as_tensor(f"Site {name!r}", value).clone()  # a simulator may reuse its buffer
        kinds = is_deterministic(msg), is_simulated(msg), has_data
        self.sites[name] = Site(snapshot, source, dims, noise, *kinds)
        if self._until and all(site in self.sites for site in self._until):
            raise _FarEnough

    def _check_data(self, msg: Any) -> None:
        name = msg["name"]
        if isinstance(msg["fn"], Unit):
            raise ValueError(
                f"The pyro.factor {name!r} cannot be simulated. Write it as a prior or as data."
            )
        if self._observed is not None and name not in self._observed:
            raise ValueError(
                f"Site {name!r} has data, which would be ignored. Add it to observed. To hold a "
                "latent fixed, use poutine.do or a plain number."
            )
        shape = msg["fn"].shape()
        data_shape = as_tensor(f"obs at site {name!r}", msg["value"]).shape
        if data_shape.numel() > shape.numel():
            raise ValueError(
                f"Site {name!r} has data of shape {tuple(data_shape)}, but draws {tuple(shape)}. "
                "Put it in a pyro.plate of the data's size."
            )


def _check_is_whole(msg: Any) -> None:
    is_masked = isinstance(msg["fn"], MaskedDistribution) and not is_deterministic(msg)
    is_scaled = bool((torch.as_tensor(msg["scale"]) != 1).any())
    if is_masked or is_scaled or msg["mask"] is not None:
        raise ValueError(
            f"Site {msg['name']!r} is masked, scaled or subsampled, which a simulation cannot "
            "follow. Let the model draw exactly the data that you have."
        )
