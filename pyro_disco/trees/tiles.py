"""Cut the training images into tiles, and deal those into groups for cross-fitting and validation."""

from typing import NamedTuple

import numpy as np

from pyro_disco.trees.dataset import Dataset
from pyro_disco.trees.patches import Window, even_windows

NUM_GROUPS = 24
_SIDES = {2: (128, 64, 32, 16), 3: (24, 16, 12)}
_ENOUGH_UNITS = 8


class Tile(NamedTuple):
    image: int
    window: Window = ()  # the whole image
    group: int = 0


def cut_into_tiles(data: Dataset, reach: int = 0) -> list[Tile]:
    """The tiles that hold a target, as large as leaves enough of them, and well above a factor's ``reach``.

    Neighbours in the list are often alike (frames of a film, or augmented copies), so a group is a run of
    them; and images with identical labels stay together. Else a held-out group would flatter the model.
    """
    is_target = data.is_target
    for side in (max(side, 4 * reach) for side in _SIDES[len(data.planes.axes)]):
        tiles = [
            tile for image in range(len(data.images)) for tile in _tiles_of(data.view(is_target, image), image, side)
        ]
        if len(tiles) >= _ENOUGH_UNITS:
            break
    unit_of_labels: dict[int, int] = {}
    keys = [hash(data.view(data.labels, image).tobytes()) for image in range(len(data.images))]
    units = [unit_of_labels.setdefault(keys[tile.image], len(unit_of_labels)) for tile in tiles]
    if len(unit_of_labels) < _ENOUGH_UNITS:
        units = list(range(len(tiles)))
    count = max(units) + 1
    return [
        tile._replace(group=unit * min(NUM_GROUPS, count) // count) for tile, unit in zip(tiles, units, strict=True)
    ]


def _tiles_of(is_target: np.ndarray, image: int, side: int) -> list[Tile]:
    return [Tile(image, window) for window in even_windows(is_target.shape, side) if is_target[window].any()]


def held_out_groups(tiles: list[Tile]) -> list[int]:
    """About an eighth of the groups; none if there are too few to spare one."""
    return list(range(3, max(tile.group for tile in tiles) + 1, 7))


def group_of_pixels(data: Dataset, tiles: list[Tile]) -> np.ndarray:
    groups = np.zeros(len(data.labels), np.uint8)
    for tile in tiles:
        data.view(groups, tile.image)[tile.window] = tile.group
    return groups


def subsample(pixels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """At most ``count`` of the pixels, still in order."""
    return pixels if len(pixels) <= count else np.sort(rng.choice(pixels, count, replace=False))
