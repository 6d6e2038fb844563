"""The noise-fed network."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from pyro.distributions import Normal
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.nn.functional import silu

from pyro_disco.checks import as_tensor, check_count, check_finite
from pyro_disco.implicit.distribution import Implicit, as_shape


class DiscoNet(PyroModule):
    """A network G(z, x) fed with noise z. ``net(x)`` is the :class:`Implicit` distribution of its output.

    :param input_dim: the number of features in x or, with an encoder, in the encoder's output.
    :param output_shape: the event shape; ``()`` for a scalar.
    :param encoder: any module from x to (*batch, input_dim). It runs once for all draws.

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
        hidden_dims: Sequence[int] = (128, 128),
        noise_dim: int = 16,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_shape = check_count("input_dim", input_dim), as_shape(output_shape)
        self.noise_dim = check_count("noise_dim", noise_dim)
        widths = [input_dim, *(check_count("hidden_dims", size) for size in hidden_dims), self.output_shape.numel()]
        self.encoder = encoder
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.noise_layer = nn.Linear(noise_dim, widths[1], bias=False)
        # Strong noise from the start lets the net carve sharp gaps between modes.
        nn.init.normal_(self.noise_layer.weight, std=2 / noise_dim**0.5)

    def forward(self, x: Any) -> Implicit:
        joined = self.layers[0](self._encode(x))
        noise = Normal(joined.new_zeros(()), 1.0).expand((*joined.shape[:-1], self.noise_dim)).to_event(1)
        return Implicit(partial(self._generate, joined), noise, self.output_shape)

    def _encode(self, x: Any) -> Tensor:
        x, weight = as_tensor("x", x), self.noise_layer.weight
        check_finite("x", x, "Fill in the missing inputs first.")
        x = x.to(weight) if x.is_floating_point() or self.encoder is None else x  # an encoder may want indices
        features = x if self.encoder is None else self.encoder(x)
        if features.shape[-1:] != (self.input_dim,):
            source = "x" if self.encoder is None else "The encoder's output"
            raise ValueError(
                f"{source} has shape {tuple(features.shape)}, but input_dim is {self.input_dim}. Reshape it to "
                f"(*batch, {self.input_dim}), or change input_dim."
            )
        return features

    def _generate(self, joined: Tensor, noise: Tensor) -> Tensor:
        hidden = joined + self.noise_layer(noise)
        for layer in self.layers[1:]:
            hidden = layer(silu(hidden))
        return hidden.reshape(hidden.shape[:-1] + self.output_shape)
