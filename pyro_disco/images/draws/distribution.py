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
from pyro_disco.implicit.scopes import is_used_as_a_density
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


@dataclass(eq=False)
class _Generator:
    images: Sequence[Marginal]
    drawing: Drawing
    batch_shape: tuple[int, ...]
    shape: tuple[int, ...]
    # A chain draws the same images over and over, and often from the noise of its last run.
    _samplers: dict[int, Any] = field(default_factory=dict)
    _latest: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def __call__(self, white: Tensor) -> Tensor:
        """From (…, *batch, white) to label indices (…, *batch, *shape)."""
        if white.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "Label images have no gradient, so SVI and NUTS would learn nothing of their "
                'noise. Write pyro.sample("z", field(image)), and sample with Gibbs(model).'
            )
        leading = np.broadcast_shapes(white.shape[:-1], self.batch_shape)
        values = np.broadcast_to(white.float().numpy(force=True), (*leading, white.shape[-1]))
        numbers = np.broadcast_to(np.arange(len(self.images)).reshape(self.batch_shape), leading)
        labels = np.empty((*leading, *self.shape), np.int64)
        is_reused = is_used_as_a_density()
        for number, image in enumerate(self.images):
            sample = self._samplers.get(number) or self.drawing.sampler(image.probabilities)
            for place in map(tuple, np.argwhere(numbers == number)):
                latest = self._latest.get((number, *place))
                if latest is None or not np.array_equal(latest[0], values[place]):
                    latest = values[place].copy(), self._draw(image, sample, values[place])
                labels[place] = latest[1]
                if is_reused:
                    self._samplers[number], self._latest[number, *place] = sample, latest
        return torch.from_numpy(labels).to(white.device)

    def _draw(self, image: Marginal, sample: Any, white: np.ndarray) -> np.ndarray:
        *grid, count = image.probabilities.shape
        by_clock = self.drawing.num_clocks(count), self.drawing.noise.white_size(tuple(grid))
        shared, own, fields = np.split(white, [NUM_SHARED, NUM_SHARED + count])
        clocks = np.array(fields[: math.prod(by_clock)].reshape(by_clock))
        return image.on_own_grid(sample(image.errors.offsets(shared, own), iter(clocks)))


@dataclass
class _Run:
    """One run of a Pyro model, in which all images have the same shared errors."""

    trace: weakref.ref[Any] | None
    normals: Tensor  # (*draws, NUM_SHARED)
    keys: set[int] = field(default_factory=set)  # of the images that it has drawn


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()  # each fit's latest


class _LabelImages(Implicit):
    generator: _Generator
    _has_gradient = False

    @property
    def _num_labels(self) -> int | None:  # type: ignore[override]
        """Objects' numbers have no bound."""
        images = self.generator.images
        has_classes = images and self.generator.drawing.parting is None
        return images[0].probabilities.shape[-1] if has_classes else None

    def _shared_noise(self) -> tuple[object, int]:
        fit = self.generator.images[0].errors.shared if self.generator.images else None
        return fit or self.generator, NUM_SHARED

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
