"""Deal the labelled parts of the training images into groups, for cross-fitting and validation."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pyro_disco.images.patches import Window, even_windows

NUM_GROUPS = 24
_SIDES = {2: (128, 64, 32, 16), 3: (24, 16, 12)}  # by the number of axes
_ENOUGH_UNITS = 8
_LARGEST_WHOLE_WITNESS = 2**17  # pixels
_WITNESS_ENTRIES = 2_400_000  # pixels times classes
_MOST_WITNESSES = 64


class Tile(NamedTuple):
    """A part of an image that is trained on, or held out, as one."""

    image: int
    window: Window = ()  # the whole image
    group: int = 0


class Witnesses(NamedTuple):
    """The held-out tiles on which a model's draws are fitted and checked."""

    tiles: list[Tile]
    num_images: int  # of those that were held out whole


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


def held_out_groups(tiles: Sequence[Tile], every: int = 7) -> list[int]:
    """None if there are too few to spare one."""
    num_groups = max(tile.group for tile in tiles) + 1
    return list(range(3, num_groups, every))


def choose_witnesses(
    tiles: Sequence[Tile],
    groups: Collection[int],
    shapes: Sequence[tuple[int, ...]],
    num_labels: int,
    num_sharing: int = 1,
) -> Witnesses:
    """Evenly spaced tiles of these groups, within a budget. Small images stay whole.

    :param num_sharing: how many such choices share the budget.
    """
    groups_of_image = defaultdict(set)
    for tile in tiles:
        groups_of_image[tile.image].add(tile.group)
    candidates: list[Tile] = []
    sizes = []
    for tile in (own for own in tiles if own.group in groups):
        size = math.prod(shapes[tile.image])
        if size > _LARGEST_WHOLE_WITNESS or not groups_of_image[tile.image] <= set(groups):
            candidates.append(tile)
            sizes.append(math.prod(part.stop - part.start for part in tile.window))
        elif candidates[-1:] != [Tile(tile.image)]:
            candidates.append(Tile(tile.image))
            sizes.append(size)
    if not candidates:
        return Witnesses([], 0)
    affordable = math.ceil(_WITNESS_ENTRIES / (num_sharing * num_labels * np.mean(sizes)))
    count = min(affordable, _MOST_WITNESSES, len(candidates))
    chosen = [candidates[place * len(candidates) // count] for place in range(count)]
    # The parts of an image that was also learned from say little about new images.
    images = {tile.image for tile in chosen if len(groups_of_image[tile.image]) == 1}
    return Witnesses(chosen, len(images))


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
