"""The noise-fed network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from numpy.typing import ArrayLike
from pyro.distributions import Normal, Uniform
from pyro.nn import PyroModule
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from pyro_disco.implicit.distribution import Implicit, as_shape
from pyro_disco.implicit.observations import plate_shape
from pyro_disco.implicit.scopes import outside_data_plates
from pyro_disco.implicit.training import check_weights_are_loaded
from pyro_disco.runtime.checks import check_choice, check_count, check_finite
from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.scoring.digits import WHOLE_IN_FLOAT32, move, rounding_errors


class DiscoNet(PyroModule):
    """A network G(z, x) fed with noise z. ``net(x)`` is its :class:`Implicit` distribution.

    The encoder, and all layers up to the first noise, run once for all draws.

    :param input_dim: the number of features in x or, with an encoder, in the encoder's output.
    :param output_shape: the event shape; ``()`` for a scalar.
    :param encoder: any module from x to ``(*batch, input_dim)``.
    :param decoder: any module from the last hidden layer, ``(batch, hidden_dims[-1])``, to
        ``(batch, *output_shape)``. It replaces the linear output layer, and runs for each draw.
    :param hidden_dims: the width of each hidden layer.
    :param noise_dim: the numbers of noise that join each layer in ``noise_at``.
    :param noise: ``"normal"``, or ``"uniform"`` on (−1, 1) as in the paper.
    :param noise_at: the layers whose input is joined with ``noise_dim`` numbers of noise, each with
        its own. Layer 0 reads the features, and layer ``len(hidden_dims)`` gives the output.
    :param activation: applied to each element after every hidden layer.

    >>> import torch
    >>> DiscoNet(4, (2, 3))(torch.zeros(10, 4))
    Implicit(batch_shape=(10,), event_shape=(2, 3))
    """

    def __init__(
        self,
        input_dim: int,
        output_shape: Sequence[int] | int,
        encoder: nn.Module | None = None,
        *,
        decoder: nn.Module | None = None,
        hidden_dims: Sequence[int] = (128, 128),
        noise_dim: int = 16,
        noise: str = "normal",
        noise_at: Sequence[int] = (0,),
        activation: Callable[[Tensor], Tensor] = silu,
    ) -> None:
        super().__init__()
        self.input_dim = check_count("input_dim", input_dim)
        self.output_shape = as_shape(output_shape)
        check_choice("noise", noise, ("normal", "uniform"))
        self.noise_dim = check_count("noise_dim", noise_dim)
        self.noise = noise
        self.activation = activation
        if decoder is not None and not hidden_dims:
            raise ValueError("A decoder reads the last hidden layer. Give hidden_dims a width.")
        last = len(hidden_dims) - (decoder is not None)
        self.noise_at = sorted({check_count("noise_at", layer, 0, last) for layer in noise_at})
        if not self.noise_at:
            raise ValueError(
                "noise_at is empty, so every draw would be the same. Name a layer, as in "
                "noise_at=[0]."
            )
        widths = [
            input_dim,
            *(check_count("hidden_dims", size) for size in hidden_dims),
            self.output_shape.numel(),
        ][: last + 2]
        self.encoder = encoder
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.decoder = decoder
        first, *later = (
            nn.Linear(noise_dim, widths[layer + 1], bias=False) for layer in self.noise_at
        )
        self.noise_layer = first
        self.later_noise_layers = nn.ModuleList(later)
        # Strong noise from the start lets the net carve sharp gaps between modes.
        nn.init.normal_(first.weight, std=2 / noise_dim**0.5)

    def forward(self, x: ArrayLike | Tensor) -> Implicit:
        """The distribution of the output, with the batch shape of the features.

        :param x: (*batch, input_dim), or whatever the encoder reads.
        """
        check_weights_are_loaded(self)
        with outside_data_plates():
            layers = self._read_layers()
            hidden = self._encode(x, layers[0].weight)

        first_noisy = self.noise_at[0]
        for layer in layers[:first_noisy]:
            hidden = self.activation(_affine(hidden, layer.weight, layer.bias))
        noisy_layers = layers[first_noisy:]
        joined = _affine(hidden, noisy_layers[0].weight, noisy_layers[0].bias)

        one = joined.new_ones(())
        noise = Normal(0 * one, one, False) if self.noise == "normal" else Uniform(-one, one, False)
        particle_shapes = [layer.batch_shape() for layer in noisy_layers]
        batch_shape = torch.broadcast_shapes(joined.shape[:-1], *particle_shapes)
        noise = noise.expand((*batch_shape, self.noise_dim * len(self.noise_at))).to_event(1)
        decoder = getattr(self, "decoder", None)  # a net pickled by 0.1 has no such attribute
        head = _Head(
            joined, noisy_layers, self.activation, self.noise_dim, self.output_shape, decoder
        )
        return Implicit(head, noise, self.output_shape)

    def _read_layers(self) -> list["_Layer"]:
        """Each weight is read once, in case it is a PyroSample."""
        noise_layers = [self.noise_layer, *self.later_noise_layers]
        joins = dict(zip(self.noise_at, noise_layers, strict=True))
        layers = []
        for number, layer in enumerate(cast(Sequence[nn.Linear], self.layers)):
            weight = _by_particle(layer.weight, 2)
            bias = _by_particle(layer.bias, 1)
            noise_weight = _by_particle(joins[number].weight, 2) if number in joins else None
            layers.append(_Layer(weight, bias, noise_weight))
        return layers

    def _encode(self, x: Any, weight: Tensor) -> Tensor:
        is_array = isinstance(x, Tensor) or hasattr(x, "__array__")
        if is_array or self.encoder is None:  # an encoder may read anything
            x = as_exact_tensor("x", x)
            check_finite("x", x, "Fill in the missing inputs first.")
            is_numbers = x.is_floating_point() or self.encoder is None  # or want indices
            x = _like_the_weights(x, weight) if is_numbers else x.to(weight.device)
        features = x if self.encoder is None else self.encoder(x)
        if features.shape[-1:] != (self.input_dim,):
            source = "x" if self.encoder is None else "The encoder's output"
            raise ValueError(
                f"{source} has shape {tuple(features.shape)}, but input_dim is {self.input_dim}. "
                f"Reshape it to (*batch, {self.input_dim}), or change input_dim."
            )
        return features


@dataclass
class _Layer:
    weight: Tensor
    bias: Tensor
    noise_weight: Tensor | None

    def batch_shape(self) -> torch.Size:
        noise_shape = () if self.noise_weight is None else self.noise_weight.shape[:-2]
        return max(self.weight.shape[:-2], self.bias.shape[:-1], torch.Size(noise_shape), key=len)


@dataclass
class _Head:
    """The layers that run for each draw. ``joined`` is the first one's product with its input."""

    joined: Tensor
    layers: list[_Layer]
    activation: Callable[[Tensor], Tensor]
    noise_dim: int
    output_shape: tuple[int, ...]
    decoder: nn.Module | None

    def __call__(self, noise: Tensor) -> Tensor:
        hidden = self.joined
        parts = iter(noise.split(self.noise_dim, -1))
        for number, layer in enumerate(self.layers):
            if number:
                hidden = _affine(self.activation(hidden), layer.weight, layer.bias)
            if layer.noise_weight is not None:
                hidden = hidden + _affine(next(parts), layer.noise_weight, None)
        if self.decoder is not None:
            hidden = self._decode(self.decoder, self.activation(hidden))
        check_finite(
            "The net's draw",
            hidden,
            "Its training has diverged. Start again at a lower learning rate.",
        )
        return hidden.reshape(hidden.shape[:-1] + self.output_shape)

    def _decode(self, decoder: nn.Module, hidden: Tensor) -> Tensor:
        """Convolutions take one batch axis."""
        rows = hidden.reshape(-1, hidden.shape[-1])
        decoded = decoder(rows)
        if _long_axes(decoded.shape) != _long_axes((len(rows), *self.output_shape)):
            raise ValueError(
                f"decoder turned {tuple(rows.shape)} into {tuple(decoded.shape)}, but output_shape "
                f"is {tuple(self.output_shape)}. Change one of the two."
            )
        return decoded.reshape(*hidden.shape[:-1], math.prod(self.output_shape))


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _like_the_weights(x: Tensor, weight: Tensor) -> Tensor:
    rounded = move(x, weight.dtype, weight.device)
    if x.dtype == weight.dtype or rounded.is_meta or not x.dim() or not x.numel():
        return rounded
    # Only inputs as large as timestamps are worth the closer look.
    if (largest := float(rounded.detach().abs().max())) >= WHOLE_IN_FLOAT32:
        check_finite(f"x, as {weight.dtype},", rounded, "Standardise the inputs.")
        # Each number is judged alone, so that a row's fate does not depend on its batch.
        large = x[(rounded.detach().abs() >= WHOLE_IN_FLOAT32).to(x.device)]
        if rounding_errors(large, weight.dtype).max() >= 0.5:
            raise ValueError(
                f"x holds numbers as large as {largest:.3g}, with whole digits that {weight.dtype} "
                "drops. Standardise them, or call net.double(). If those digits do not matter, "
                f"pass x as {weight.dtype}."
            )
    return rounded


def _by_particle(weight: Tensor, event_dim: int) -> Tensor:
    """A parallel ``Predictive`` can hand over weights with their draws on the data's axis."""
    if weight.dim() == event_dim:
        return weight
    particles = plate_shape(get_plates())
    is_batch_of_them = weight.shape[:-event_dim].numel() == particles.numel()
    return weight.reshape(particles + weight.shape[-event_dim:]) if is_batch_of_them else weight


def _affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sampled weights may have a batch of particles."""
    if weight.dim() == 2 and (bias is None or bias.dim() == 1):
        return linear(inputs, weight, bias)
    product = torch.einsum("...i,...oi->...o", inputs, weight)
    return product if bias is None else product + bias
