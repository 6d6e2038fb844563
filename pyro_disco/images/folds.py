"""Deal the labelled parts of the training images into groups, for cross-fitting and validation."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.images.patches import Window, even_windows

NUM_GROUPS = 24
_SIDES = {2: (128, 64, 32, 16), 3: (24, 16, 12)}  # by the number of axes
_ENOUGH_UNITS = 8
_LARGEST_CHECKED_IMAGE = 2**17  # pixels
_CHECKED_ENTRIES = 2_400_000  # pixels times classes
_MOST_CHECKED = 64


class Tile(NamedTuple):
    """A part of an image that is trained on, or held out, as one."""

    image: int
    window: Window = ()  # the whole image
    group: int = 0


def deal_into_groups(
    labels: Sequence[np.ndarray], is_target: Sequence[np.ndarray], reach: int = 0
) -> list[Tile]:
    """The tiles that hold a target, each with its group. The arguments have an array an image.

    Neighbours in the list are often alike (frames of a film, or augmented copies), so a group is
    a run of them; and images with identical labels stay together. Else a held-out group would
    flatter the model.
    """
    tiles = _cut_into_tiles(is_target, reach)
    keys = [hash(image.tobytes()) for image in labels]
    unit_of_key: dict[int, int] = {}
    units = [unit_of_key.setdefault(keys[tile.image], len(unit_of_key)) for tile in tiles]
    if len(unit_of_key) < _ENOUGH_UNITS:
        units = list(range(len(tiles)))
    num_units = max(units) + 1
    num_groups = min(NUM_GROUPS, num_units)
    return [
        tile._replace(group=unit * num_groups // num_units)
        for tile, unit in zip(tiles, units, strict=True)
    ]


def held_out_groups(tiles: Sequence[Tile]) -> list[int]:
    """About an eighth of the groups; none if there are too few to spare one."""
    num_groups = max(tile.group for tile in tiles) + 1
    return list(range(3, num_groups, 7))


def choose_for_checking(
    tiles: Sequence[Tile], groups: Sequence[int], shapes: Sequence[tuple[int, ...]], num_labels: int
) -> list[Tile]:
    """Evenly spaced tiles of these groups, within a budget. Small images stay whole."""
    others = Counter(tile.image for tile in tiles if tile.group not in groups)
    sizes = {}
    for tile in tiles:
        shape = shapes[tile.image]
        if not others[tile.image] and math.prod(shape) <= _LARGEST_CHECKED_IMAGE:
            sizes[tile.image, ()] = Tile(tile.image), math.prod(shape)
        elif tile.group in groups:
            corner = tuple(part.start for part in tile.window)
            sizes[tile.image, corner] = tile, math.prod(p.stop - p.start for p in tile.window)
    candidates = list(sizes.values())
    if not candidates:
        return []
    mean_entries = num_labels * np.mean([size for _, size in candidates])
    count = min(math.ceil(_CHECKED_ENTRIES / mean_entries), _MOST_CHECKED, len(candidates))
    return [candidates[place * len(candidates) // count][0] for place in range(count)]


def _cut_into_tiles(is_target: Sequence[np.ndarray], reach: int) -> list[Tile]:
    """As large as leaves enough of them, and well above a factor's ``reach``."""
    for side in _SIDES[is_target[0].ndim]:
        tiles = [
            Tile(image, window)
            for image, own in enumerate(is_target)
            for window in even_windows(own.shape, max(side, 4 * reach))
            if own[window].any()
        ]
        if len(tiles) >= _ENOUGH_UNITS:
            break
    return tiles
