"""A distribution defined by its sampler."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution


class Implicit(TorchDistribution):
    """The distribution of ``generator(noise.rsample())``. It has the noise's batch shape, and no density.

    :param generator: maps noise (…, *batch, *noise event) to (…, *batch, *event_shape), for any leading axes.

    >>> from pyro.distributions import Normal
    >>> Implicit(torch.exp, Normal(torch.zeros(3), 1.0)).sample((5,)).shape
    torch.Size([5, 3])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self, generator: Callable[[Tensor], Tensor], noise: Distribution, event_shape: Sequence[int] | int = ()
    ) -> None:
        if not callable(generator) or not isinstance(noise, Distribution):
            raise TypeError("Implicit takes a function as generator, then a distribution as noise.")
        self.generator, self.noise = generator, noise
        super().__init__(noise.batch_shape, as_shape(event_shape), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Implicit":
        return Implicit(self.generator, self.noise.expand(batch_shape), self.event_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draw = self.noise.rsample if self.noise.has_rsample else self.noise.sample
        noise = draw(torch.Size(sample_shape))
        value, expected = self.generator(noise), self.shape(torch.Size(sample_shape))
        if value.shape != expected:
            raise ValueError(
                f"generator turned noise of shape {tuple(noise.shape)} into {tuple(value.shape)}, not "
                f"{tuple(expected)}. Set event_shape, give the noise a batch entry for each datum, and mark "
                "its own axes with .to_event()."
            )
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError(
            "An Implicit distribution has no density. Train with EnergyScoreELBO, or wrap the model in scored()."
        )

    def __repr__(self) -> str:
        return f"Implicit(batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)})"


def as_shape(shape: Sequence[int] | int) -> torch.Size:
    return torch.Size(shape if isinstance(shape, Sequence) else [shape])
