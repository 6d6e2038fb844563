"""Random changes to a batch of inputs (N, C, *shape) and labels (N, *shape).

Moves flip or transpose. Distortions teach a network to bear other cameras and distances, but blur
a task that rests on exact values or sizes. The image's channels come before any of given labels.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

TRANSPOSE = 0  # of the last two axes. Any other move is the negative number of an axis to flip.

Moves = Sequence[int]
Batch = tuple[Tensor, Tensor]
Distortion = Callable[[Batch, int, np.random.Generator], Batch]  # given the image's channels

_LARGEST_ZOOM = 0.25  # as a logarithm
_LARGEST_SHIFT = 0.1  # of half the crop
_EXPOSURE = 0.23  # in standard deviations of the images


def all_moves(num_axes: int) -> list[int]:
    return [*range(-1, -1 - num_axes, -1), TRANSPOSE]


def moved(values: Tensor, moves: Moves) -> Tensor:
    for move in moves:
        values = values.mT if move == TRANSPOSE else values.flip(move)
    return values


def views_to_average(moves: Moves) -> list[tuple[int, ...]]:
    """Up to four combinations of flips. Each undoes itself."""
    flips = [move for move in moves if move != TRANSPOSE][:2]
    return [
        combination for count in range(len(flips) + 1) for combination in combinations(flips, count)
    ]


def zoomed(batch: Batch, num_channels: int, rng: np.random.Generator) -> Batch:
    images, labels = batch
    num_axes = labels.dim() - 1
    zooms = np.exp(rng.uniform(-_LARGEST_ZOOM, _LARGEST_ZOOM, (len(images), 1, 1)))
    shifts = rng.uniform(-_LARGEST_SHIFT, _LARGEST_SHIFT, (len(images), num_axes, 1))
    maps = torch.from_numpy(np.concatenate([zooms * np.eye(num_axes), shifts], -1)).to(images)
    grid = affine_grid(maps, list(images.shape), align_corners=False)
    # Interpolation would smooth the crops, which new images are not.
    images = grid_sample(images, grid, "nearest", "border", align_corners=False)
    # What lies outside the crop reads as 0, which must mean unknown.
    raised = grid_sample((labels + 1)[:, None].to(images), grid, "nearest", align_corners=False)
    zoomed_labels = raised[:, 0].long() - 1
    return (images, zoomed_labels) if (zoomed_labels >= 0).any() else batch


def exposed(batch: Batch, num_channels: int, rng: np.random.Generator) -> Batch:
    images, labels = batch
    changes = rng.normal(0, _EXPOSURE, (2, len(images), *[1] * labels.dim()))
    contrast, brightness = torch.from_numpy(changes).to(images)
    changed = images[:, :num_channels] * contrast.exp() + brightness
    return torch.cat([changed, images[:, num_channels:]], 1), labels
