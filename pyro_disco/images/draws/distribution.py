"""Label images as an implicit distribution: a DISCO Net whose noise is white."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import Normal
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise, num_clocks
from pyro_disco.images.draws.shared import NUM_SHARED, ImageErrors
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.pyro_internals import active_handlers


class Marginal(NamedTuple):
    """Of one image."""

    probabilities: np.ndarray  # (*shape, L)
    errors: ImageErrors
    key: int


def label_images(
    images: Sequence[Marginal],
    noise: SmoothNoise,
    batch_shape: tuple[int, ...],
    shape: tuple[int, ...],
) -> Implicit:
    """:param shape: of an image's probabilities."""
    size = NUM_SHARED + shape[-1] + num_clocks(shape[-1]) * noise.white_size(shape[:-1])
    white = Normal(0.0, 1.0).expand((*batch_shape, size)).to_event(1)
    return _LabelImages(_Generator(images, noise, batch_shape, shape), white, shape[:-1])


@dataclass(frozen=True, eq=False)
class _Generator:
    images: Sequence[Marginal]
    noise: SmoothNoise
    batch_shape: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, white: Tensor) -> Tensor:
        """From (…, *batch, white) to label indices (…, *batch, *shape)."""
        leading = np.broadcast_shapes(white.shape[:-1], self.batch_shape)
        values = np.broadcast_to(white.float().numpy(force=True), (*leading, white.shape[-1]))
        numbers = np.broadcast_to(np.arange(len(self.images)).reshape(self.batch_shape), leading)
        *shape, num_labels = self.shape
        labels = np.empty((*leading, *shape), np.int64)
        for number, (probabilities, errors, _) in enumerate(self.images):
            sampler = GumbelMax(probabilities)
            for place in map(tuple, np.argwhere(numbers == number)):
                shared, own, fields = np.split(values[place], [NUM_SHARED, NUM_SHARED + num_labels])
                by_clock = np.array(fields.reshape(num_clocks(num_labels), -1))
                labels[place] = sampler(self.noise, errors.offsets(shared, own), iter(by_clock))
        return torch.from_numpy(labels).to(white.device)


@dataclass
class _Run:
    """One run of a Pyro model, in which all images have the same shared errors."""

    trace: weakref.ref[Any] | None
    normals: Tensor  # (*draws, NUM_SHARED)
    keys: set[int] = field(default_factory=set)  # of the images that it has drawn


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()  # each fit's latest


class _LabelImages(Implicit):
    generator: _Generator

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> Implicit:
        noise = self.noise.expand(tuple(batch_shape))
        return _LabelImages(self.generator, noise, self.event_shape)

    def _draw_noise(self, sample_shape: torch.Size) -> Tensor:
        noise = super()._draw_noise(sample_shape)
        if noise.numel():
            of_batch = noise if self.generator.batch_shape > (1,) else noise[..., None, :]
            normals = of_batch[..., 0, :NUM_SHARED]
            of_batch[..., :NUM_SHARED] = self._of_this_run(normals.clone())[..., None, :]
        return noise

    def _of_this_run(self, fresh: Tensor) -> Tensor:
        """A run is a trace. Without one, it ends when one of its images is drawn again."""
        fit = self.generator.images[0].errors.shared
        if fit is None:
            return fresh
        handlers = (one for one in active_handlers() if isinstance(one, TraceMessenger))
        trace = next((weakref.ref(one.trace) for one in handlers), None)
        keys = {image.key for image in self.generator.images}
        run = _runs.get(fit)
        if (
            run is None
            or run.trace is not trace
            or run.normals.numel() != fresh.numel()
            or (trace is None and keys & run.keys)
        ):
            run = _runs[fit] = _Run(trace, fresh)
        run.keys |= keys
        return run.normals.to(fresh).reshape(fresh.shape)
