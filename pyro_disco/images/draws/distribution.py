"""Label images as an implicit distribution: a DISCO Net whose noise is white."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import Normal
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import NUM_SHARED, ImageErrors
from pyro_disco.implicit.distribution import Implicit
from pyro_disco.pyro_internals import active_handlers


class Marginal(NamedTuple):
    """Of one image."""

    probabilities: np.ndarray  # (*shape, L), on the model's grid
    errors: ImageErrors
    key: int
    on_own_grid: Callable[[np.ndarray], np.ndarray]  # of a draw


def label_images(
    images: Sequence[Marginal],
    drawing: Drawing,
    batch_shape: tuple[int, ...],
    shape: tuple[int, ...],
) -> Implicit:
    """:param shape: of a label image."""
    shapes = (image.probabilities.shape for image in images)
    sizes = [
        count + drawing.num_clocks(count) * drawing.noise.white_size(tuple(grid))
        for *grid, count in shapes
    ]
    white = Normal(0.0, 1.0).expand((*batch_shape, NUM_SHARED + max(sizes, default=0))).to_event(1)
    return _LabelImages(_Generator(images, drawing, batch_shape, shape), white, shape)


@dataclass(frozen=True, eq=False)
class _Generator:
    images: Sequence[Marginal]
    drawing: Drawing
    batch_shape: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, white: Tensor) -> Tensor:
        """From (…, *batch, white) to label indices (…, *batch, *shape)."""
        leading = np.broadcast_shapes(white.shape[:-1], self.batch_shape)
        values = np.broadcast_to(white.float().numpy(force=True), (*leading, white.shape[-1]))
        numbers = np.broadcast_to(np.arange(len(self.images)).reshape(self.batch_shape), leading)
        labels = np.empty((*leading, *self.shape), np.int64)
        for number, (probabilities, errors, _, on_own_grid) in enumerate(self.images):
            sample = self.drawing.sampler(probabilities)
            count = probabilities.shape[-1]
            by_clock = (
                self.drawing.num_clocks(count),
                self.drawing.noise.white_size(probabilities.shape[:-1]),
            )
            for place in map(tuple, np.argwhere(numbers == number)):
                shared, own, fields = np.split(values[place], [NUM_SHARED, NUM_SHARED + count])
                clocks = np.array(fields[: math.prod(by_clock)].reshape(by_clock))
                labels[place] = on_own_grid(sample(errors.offsets(shared, own), iter(clocks)))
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
