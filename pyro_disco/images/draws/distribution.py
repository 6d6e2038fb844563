"""Label images as an implicit distribution: a DISCO Net whose noise is white."""

from dataclasses import dataclass

import numpy as np
import torch
from pyro.distributions import Normal
from torch import Tensor

from pyro_disco.images.compiled.draws import waiting_times
from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise, num_clocks, white_size
from pyro_disco.implicit.distribution import Implicit


def label_images(probabilities: np.ndarray, noise: SmoothNoise, num_axes: int) -> Implicit:
    """With these marginals (*batch, *shape, L)."""
    *leading, num_labels = probabilities.shape
    batch_shape = tuple(leading[:-num_axes])
    shape = tuple(leading[-num_axes:])
    noise_shape = num_clocks(num_labels), white_size(shape)
    white = Normal(0.0, 1.0).expand(batch_shape + noise_shape).to_event(2)
    return Implicit(_Generator(probabilities, noise, batch_shape, shape), white, shape)


@dataclass(frozen=True, eq=False)
class _Generator:
    probabilities: np.ndarray
    noise: SmoothNoise
    batch_shape: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, white: Tensor) -> Tensor:
        """From (…, *batch, clock, white) to label indices (…, *batch, *shape)."""
        leading = np.broadcast_shapes(white.shape[:-2], self.batch_shape)
        values = np.broadcast_to(white.float().numpy(force=True), (*leading, *white.shape[-2:]))
        own_shape = self.probabilities.shape[len(self.batch_shape) :]
        probabilities = np.broadcast_to(self.probabilities, (*leading, *own_shape))
        labels = np.empty((*leading, *self.shape), np.int64)
        for place in np.ndindex(leading):
            times = waiting_times(self.noise.fields(values[place], self.shape))
            labels[place] = GumbelMax(probabilities[place])(iter(times))
        return torch.from_numpy(labels).to(white.device)
