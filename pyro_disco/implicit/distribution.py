"""A distribution defined by its sampler."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.ops.provenance import ProvenanceTensor
from torch import Tensor
from torch.distributions import Distribution

from pyro_disco.implicit.scopes import outside_data_plates
from pyro_disco.runtime.precision import as_exact_tensor, has_own_precision
from pyro_disco.scoring.digits import narrowed


class Implicit(TorchDistribution):
    """The distribution of ``generator(noise.rsample())``: the noise's batch, and no density.

    :param generator: maps noise (…, *batch, *noise event) to (…, *batch, *event_shape), for any
        leading axes.
    :param noise: any distribution. Give it a batch entry for each datum.
    :param event_shape: of one outcome; ``()`` for a scalar.

    >>> from pyro.distributions import Normal
    >>> Implicit(torch.exp, Normal(torch.zeros(3), 1.0)).sample((5,)).shape
    torch.Size([5, 3])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True
    _has_gradient = True  # as far as is known
    _num_labels: int | None = None  # if its values are labels

    def __init__(
        self,
        generator: Callable[[Tensor], Tensor],
        noise: Distribution,
        event_shape: Sequence[int] | int = (),
    ) -> None:
        if not callable(generator) or not isinstance(noise, Distribution):
            raise TypeError("Implicit takes a function as generator, then a distribution as noise.")
        self.generator = generator
        self.noise = noise
        super().__init__(noise.batch_shape, as_shape(event_shape), validate_args=False)

    @property
    def support(self) -> Any:
        """All real values."""
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Implicit":
        """The same generator on a larger batch of noise.

        :param batch_shape: a shape that the present batch shape broadcasts to.
        :param _instance: unused; part of torch's signature.
        """
        return Implicit(self.generator, self.noise.expand(tuple(batch_shape)), self.event_shape)

    def mask(self, mask: Tensor | bool) -> Any:
        """Hide some data; or with a mask of the data's own shape, single coordinates.

        The coordinates are then a batch, so follow that with ``.to_event()``.

        :param mask: True where the data were seen: (*batch), or (*batch, *event).
        """
        is_by_coordinate = isinstance(mask, Tensor) and mask.shape == self.shape()
        if is_by_coordinate and self.event_shape and self.batch_shape:
            return Coordinates(self).mask(mask)
        return super().mask(mask)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws (*sample_shape, *batch, *event), differentiable in the generator and the noise.

        :param sample_shape: the leading axes of independent draws.
        """
        return self._generate(self._draw_noise(torch.Size(sample_shape)), torch.Size(sample_shape))

    def _generate(self, noise: Tensor, sample_shape: torch.Size) -> Tensor:
        with outside_data_plates():
            result = self.generator(noise)
        value = as_exact_tensor("generator's result", result)
        if not has_own_precision(result):
            value = narrowed(value.reshape(-1)).view(value.shape)
        expected = self.shape(sample_shape)
        if value.shape != expected:
            raise ValueError(
                f"generator turned noise of shape {tuple(noise.shape)} into {tuple(value.shape)}, "
                f"not {tuple(expected)}. Set event_shape, give the noise a batch entry for each "
                "datum, and mark its own axes with .to_event()."
            )
        return value

    def _draw_noise(self, sample_shape: torch.Size) -> Tensor:
        if self.noise.has_rsample:
            return self.noise.rsample(sample_shape)
        noise = self.noise.sample(sample_shape)
        if torch.is_grad_enabled() and self.noise.log_prob(noise).requires_grad:
            raise ValueError(
                f"The noise {self.noise} has no rsample, so no gradient would reach its "
                "parameters. Use a relaxed distribution, detach them, or draw under "
                "torch.no_grad()."
            )
        return noise

    def _shared_noise(self) -> tuple[object, int]:
        """A key, and how many of the noise's first entries all draws with that key share."""
        return None, 0

    def log_prob(self, value: Tensor) -> Tensor:
        """Raise, because there is no density.

        :param value: (…, *batch, *event).
        """
        if isinstance(value, ProvenanceTensor):  # render_model asks only what the result depends on
            unknown = value.new_full(self.batch_shape, torch.nan, dtype=torch.float)
            return (self.rsample().sum() + value.sum()) * unknown
        raise NotImplementedError(
            "An Implicit distribution has no density. Train with EnergyScoreELBO if it is "
            "observed, or wrap the model in scored(). If it is a latent, sample with "
            "Gibbs(model), or give NUTS and SVI reparameterized(model). It cannot be a guide: for "
            "that, use AmortizedPosterior."
        )

    def cdf(self, value: Tensor) -> Tensor:
        """Raise, and say how to estimate it from draws.

        :param value: (…, *batch, *event).
        """
        raise _no_formula("cdf", "(draws <= value).double().mean(0)")

    def icdf(self, value: Tensor) -> Tensor:
        """Raise, and say how to estimate it from draws.

        :param value: probabilities.
        """
        raise _no_formula("icdf", "draws.quantile(value, dim=0)")

    @property
    def mean(self) -> Tensor:
        """Raise, and say how to estimate it from draws."""
        raise _no_formula("mean", "draws.mean(0)")

    @property
    def variance(self) -> Tensor:
        """Raise, and say how to estimate it from draws."""
        raise _no_formula("variance", "draws.var(0)")

    def __repr__(self) -> str:
        batch_shape = tuple(self.batch_shape)
        return f"Implicit(batch_shape={batch_shape}, event_shape={tuple(self.event_shape)})"


class Coordinates(Implicit):
    """The same draws, with the event's axes counted as the batch's."""

    def __init__(self, whole: Implicit) -> None:
        super().__init__(whole.generator, whole.noise)
        self.whole = whole
        self._batch_shape = whole.shape()

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Implicit":
        return Coordinates(self.whole.expand(batch_shape[: -self.whole.event_dim]))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.whole.rsample(sample_shape)


def _no_formula(name: str, estimate: str) -> NotImplementedError:
    return NotImplementedError(
        f"An Implicit distribution has no formula for its {name}. Take draws with "
        f".sample((1000,)), and estimate it as {estimate}."
    )


def as_shape(shape: Sequence[int] | int) -> torch.Size:
    return torch.Size(shape if isinstance(shape, Sequence) else [shape])
