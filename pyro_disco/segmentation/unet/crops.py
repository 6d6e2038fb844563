"""Random crops of the training images, for a head's minibatches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.segmentation.scene import Scene
from pyro_disco.segmentation.unet.augmentation import TRANSPOSE, Augmentation
from pyro_disco.segmentation.unet.inputs import NetworkInputs, centres, nearest_pixels
from pyro_disco.segmentation.unet.model import FEATURE_STRIDE, padded_shape

_SIDES = {2: 64, 3: 24}  # by the number of axes
_PIXELS_PER_BATCH = 24_576
_MOST_CROPS = 32
_OVERHANG = 4  # pixels, so that an image's edge does not always lie on the same side of a block


class Batch(NamedTuple):
    images: Tensor  # (N, C, *shape)
    labels: Tensor  # (N, *shape), and −1 where they do not count
    features: Tensor | None  # (N, feature, *blocks)


class Crops:
    """Each lies around a random target in one of the tiles. Only those tiles' labels count.

    :param targets: for each scene, its label indices, and −1 wherever they are not to be predicted.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        targets: Sequence[np.ndarray],
        tiles: Sequence[Tile],
        inputs: NetworkInputs,
    ) -> None:
        self._scenes = scenes
        self._tiles = tiles
        self._inputs = inputs
        self._labels = {tile.image: np.full_like(targets[tile.image], -1) for tile in tiles}
        for tile in tiles:
            self._labels[tile.image][tile.window] = targets[tile.image][tile.window]
        counts = [np.count_nonzero(targets[tile.image][tile.window] >= 0) for tile in tiles]
        self.num_targets = sum(counts)
        self._chances = np.array(counts) / self.num_targets

        usual_shape = np.median([labels.shape for labels in self._labels.values()], 0).astype(int)
        side = _SIDES[len(usual_shape)]
        self.shape = padded_shape([int(n) if n <= 1.5 * side else side for n in usual_shape])
        self.batch_size = min(max(round(_PIXELS_PER_BATCH / math.prod(self.shape)), 2), _MOST_CROPS)

    def batch(self, count: int, augmentation: Augmentation, rng: np.random.Generator) -> Batch:
        """A generator in the same state gives the same places, whatever the augmentation."""
        tiles = [self._tiles[n] for n in rng.choice(len(self._tiles), count, p=self._chances)]
        targets = [self._random_target(tile, rng) for tile in tiles]
        shares = rng.random((count, len(self.shape)))
        images, labels, features = zip(
            *(
                self._crop(tile.image, target, share, augmentation, rng)
                for tile, target, share in zip(tiles, targets, shares, strict=True)
            ),
            strict=True,
        )
        return Batch(
            torch.from_numpy(np.stack(images)).movedim(-1, 1),
            torch.from_numpy(np.stack(labels)).long(),
            None if features[0] is None else torch.stack(features).movedim(-1, 1),
        )

    def _random_target(self, tile: Tile, rng: np.random.Generator) -> np.ndarray:
        is_target = self._labels[tile.image][tile.window] >= 0
        place = np.unravel_index(rng.choice(np.flatnonzero(is_target)), is_target.shape)
        return np.add(place, [part.start for part in tile.window])

    def _crop(
        self,
        number: int,
        target: np.ndarray,
        shares: np.ndarray,
        augmentation: Augmentation,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
        """With channels last. ``shares`` say where in the crop the target lies."""
        scene, labels = self._scenes[number], self._labels[number]
        own = augmentation.draw(rng)
        shape = list(self.shape)
        if TRANSPOSE in own.moves:
            shape[-2:] = shape[-1], shape[-2]
        zoom = own.zoom(rng)
        extents = np.multiply(shape, zoom)
        ends = np.sort([0 * extents, labels.shape - extents], 0)
        overhangs = _OVERHANG * (shares * extents % 1)
        corners = np.clip(target - shares * extents, ends[0] - overhangs, ends[1] + overhangs)

        def places(stride: int) -> list[np.ndarray]:
            return [
                (round(corner) + zoom * centres(size, stride))[:: -1 if axis in own.moves else 1]
                for axis, corner, size in zip(range(-len(shape), 0), corners, shape, strict=True)
            ]

        # Interpolation would smooth the crops, which new images are not.
        pixels = places(1)
        image = self._inputs(scene, pixels)
        count = scene.image.shape[-1]
        image[..., :count] = own.changed(image[..., :count], rng)
        truth = labels[np.ix_(*map(nearest_pixels, pixels, labels.shape))]
        for axis, (along, size) in enumerate(zip(pixels, labels.shape, strict=True)):
            truth.swapaxes(0, axis)[(along < 0) | (along >= size)] = -1
        features = None
        if scene.features is not None:
            is_varied = scene.variants and not augmentation.is_certain and rng.random() < 0.5
            source = (
                scene.variants[rng.integers(len(scene.variants))] if is_varied else scene.features
            )
            features = source.at(places(FEATURE_STRIDE))
        if TRANSPOSE in own.moves:
            image, truth = image.swapaxes(-2, -3), truth.swapaxes(-1, -2)
            features = None if features is None else features.swapaxes(-2, -3)
        return image, truth, features
