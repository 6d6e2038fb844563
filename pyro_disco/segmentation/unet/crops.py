"""Random crops of the training images, for a network's minibatches."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.training_set import Example
from pyro_disco.segmentation.unet.augmentation import TRANSPOSE, Moves, moved

_SIDES = {2: 64, 3: 24}  # by the number of axes
_PIXELS_PER_BATCH = 24_576
_MOST_CROPS = 32
_JITTER = 0.1  # of contrast and brightness, in standard deviations of the images

Inputs = Callable[[np.ndarray, np.ndarray], Tensor]  # from an image and its given labels


class Crops:
    """Each lies around a random target in one of the tiles. Only those tiles' labels count."""

    def __init__(self, examples: Sequence[Example], tiles: Sequence[Tile], inputs: Inputs) -> None:
        self._examples = examples
        self._tiles = tiles
        self._inputs = inputs
        self._labels = {tile.image: np.full_like(examples[tile.image].labels, -1) for tile in tiles}
        counts = []
        for tile in tiles:
            targets = examples[tile.image].targets(tile.window)
            self._labels[tile.image][tile.window] = targets
            counts.append(np.count_nonzero(targets >= 0))
        self.num_channels = examples[0].image.shape[-1]
        self.num_targets = sum(counts)
        self._chances = np.array(counts) / self.num_targets

        usual_shape = np.median([labels.shape for labels in self._labels.values()], 0).astype(int)
        side = _SIDES[len(usual_shape)]
        self.shape = tuple(int(size) if size <= 1.5 * side else side for size in usual_shape)
        self.batch_size = min(max(round(_PIXELS_PER_BATCH / math.prod(self.shape)), 2), _MOST_CROPS)

    def batch(
        self, count: int, moves: Moves, rng: np.random.Generator, jitters: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Inputs (count, C, *shape) and labels (count, *shape), each after some of the moves."""
        images = []
        labels = []
        for place in rng.choice(len(self._tiles), count, p=self._chances):
            own_moves = [move for move in moves if rng.random() < 0.5]
            image, truth = self._crop(self._tiles[place], TRANSPOSE in own_moves, rng)
            if jitters:
                _jitter(image[: self.num_channels], rng)
            images.append(moved(image, own_moves))
            labels.append(moved(truth, own_moves))
        return torch.stack(images), torch.stack(labels)

    def _crop(
        self, tile: Tile, is_transposed: bool, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        shape = np.array(self.shape)
        if is_transposed:
            shape[-2:] = shape[-1], shape[-2]
        example = self._examples[tile.image]
        labels = self._labels[tile.image]
        is_target = labels[tile.window] >= 0
        place = np.unravel_index(rng.choice(np.flatnonzero(is_target)), is_target.shape)
        target = np.add(place, [part.start for part in tile.window])
        last_corner = np.maximum(labels.shape - shape, 0)
        corner = np.clip(target - rng.integers(shape), 0, last_corner)
        window = tuple(map(slice, corner, corner + shape))

        image = self._inputs(example.image[window], example.given[window])
        truth = torch.from_numpy(labels[window]).long()
        missing = [margin for size in (shape - truth.shape)[::-1] for margin in (0, int(size))]
        return pad(image, missing, "replicate"), pad(truth, missing, value=-1)


def _jitter(channels: Tensor, rng: np.random.Generator) -> None:
    contrast, brightness = _JITTER * rng.normal(size=2)
    channels.mul_(math.exp(contrast)).add_(brightness)
