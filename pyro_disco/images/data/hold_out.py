"""What is held out of training: the labelled tiles form groups, and the groups form folds."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pyro_disco.images.data.keys import NO_GROUP, key_of_image
from pyro_disco.images.data.patches import Window, even_windows
from pyro_disco.images.data.training_set import Example

MOST_IN_ONE_FOLD = 0.9  # of a class's pixels
_NUM_GROUPS = 24
_SIDES = {2: (128, 64, 32, 16), 3: (24, 16, 12)}  # by the number of axes
_ENOUGH_UNITS = 8
_LARGEST_WHOLE_IMAGE = 2**17  # pixels
_FEWEST_VOLUMES = 3


class Tile(NamedTuple):
    """A part of an image that is trained on, or held out, as one."""

    image: int
    window: Window = ()  # the whole image
    group: int = 0


class Fold(NamedTuple):
    train: list[Tile]
    held_out: list[Tile]


class Budget(NamedTuple):
    """How much that is held out can be worked on."""

    num_entries: float  # pixels times classes
    num_tiles: int

    def shared_by(self, count: int) -> "Budget":
        return Budget(self.num_entries / count, self.num_tiles // count)

    def choose(self, sizes: Sequence[int]) -> list[int]:
        """Evenly spaced places, among tiles with so many entries."""
        count = min(math.ceil(self.num_entries / np.mean(sizes)), self.num_tiles, len(sizes))
        return [place * len(sizes) // count for place in range(count)]


TO_FIT_ON = Budget(2_400_000, 64)
TO_FIT_MORE_ON = Budget(8_000_000, 64)  # for volumes, which are large, and for counts
TO_REPORT_ON = Budget(40_000_000, 2000)


class ValidationTiles(NamedTuple):
    """The held-out tiles on which a model's draws are calibrated."""

    tiles: list[Tile]
    num_images: int  # of those that were held out whole


def grouped_tiles(
    examples: Sequence[Example], is_target: Sequence[np.ndarray] | None = None, reach: int = 0
) -> list[Tile]:
    """The tiles that hold a target, each with its group.

    Neighbours in the list are often alike, as the frames of a film are, so a group is a run of
    them; and copies, and the user's groups, stay together. Else a held-out group would flatter the
    model.
    """
    if is_target is None:
        is_target = [example.targets() >= 0 for example in examples]
    tiles = _cut_into_tiles(is_target, reach)
    units = _units(examples, tiles)
    num_units = max(units) + 1
    num_groups = min(_NUM_GROUPS, num_units)
    return [
        tile._replace(group=unit * num_groups // num_units)
        for tile, unit in zip(tiles, units, strict=True)
    ]


def group_folds(
    tiles: Sequence[Tile], num_folds: int, examples: Sequence[Example] | None = None
) -> list[Fold]:
    """The groups take turns. With few groups, the last folds hold nothing out.

    :param examples: if given, no fold holds out nearly all of a class.
    """
    num_groups = max(tile.group for tile in tiles) + 1
    counts = np.zeros((num_groups, 1)) if examples is None else _class_counts(tiles, examples)
    folds = []
    for fold in range(num_folds):
        groups: list[int] = []
        for group in reversed(range(fold, num_groups, num_folds)):
            if (counts[[*groups, group]].sum(0) <= MOST_IN_ONE_FOLD * counts.sum(0)).all():
                groups.append(group)
        train = [tile for tile in tiles if tile.group not in groups]
        folds.append(Fold(train, [tile for tile in tiles if tile.group in groups]))
    return folds


def choose_validation_tiles(
    fold: Fold, examples: Sequence[Example], num_labels: int, budget: Budget = TO_FIT_ON
) -> ValidationTiles:
    """Evenly spaced held-out tiles, within a budget. Small images stay whole."""
    largest = _LARGEST_WHOLE_IMAGE
    if examples[0].labels.ndim == 3:  # whose tiles are too small to stand for it
        largest = max(largest, int(budget.num_entries / num_labels / _FEWEST_VOLUMES))
    partly_trained = {tile.image for tile in fold.train}
    candidates: list[Tile] = []
    sizes = []
    groups_of_image = defaultdict(set)
    for tile in fold.held_out:
        groups_of_image[tile.image].add(tile.group)
        size = examples[tile.image].labels.size
        if size > largest or tile.image in partly_trained:
            candidates.append(tile)
            sizes.append(math.prod(part.stop - part.start for part in tile.window))
        elif candidates[-1:] != [Tile(tile.image)]:
            candidates.append(Tile(tile.image))
            sizes.append(size)
    if not candidates:
        return ValidationTiles([], 0)
    chosen = [candidates[place] for place in budget.choose([num_labels * n for n in sizes])]
    # The parts of an image that was also learned from say little about new images.
    images = {tile.image for tile in chosen if len(groups_of_image[tile.image]) == 1}
    distinct = {key_of_image(examples[number].image) for number in images - partly_trained}
    return ValidationTiles(chosen, len(distinct))


def units_of_images(examples: Sequence[Example]) -> list[int]:
    """For each example, a number that it shares with those that may err alike."""
    if examples[0].group != NO_GROUP:
        return [example.group for example in examples]
    first_groups = {tile.image: tile.group for tile in reversed(grouped_tiles(examples))}
    return [first_groups.get(number, 0) for number in range(len(examples))]


def _cut_into_tiles(is_target: Sequence[np.ndarray], reach: int) -> list[Tile]:
    """As large as leaves enough of them, and well above a factor's ``reach``."""
    for side in _SIDES[is_target[0].ndim]:
        tiles = [
            Tile(image, window)
            for image, targets in enumerate(is_target)
            for window in even_windows(targets.shape, max(side, 4 * reach))
            if targets[window].any()
        ]
        if len(tiles) >= _ENOUGH_UNITS:
            break
    return tiles


def _units(examples: Sequence[Example], tiles: list[Tile]) -> list[int]:
    """For each tile, the largest whole that must not be split, if that leaves enough of them."""
    copies = DisjointSet(range(len(examples)))
    first_with: dict[Hashable, int] = {}
    for number, (image, *_) in enumerate(examples):
        is_blank = (image == image.flat[0]).all()  # and so a copy of nothing in particular
        key = number if is_blank else hash(image.tobytes())
        copies.merge(number, first_with.setdefault(key, number))
    by_image = [copies[tile.image] for tile in tiles]
    if examples[0].group != NO_GROUP:
        for number, example in enumerate(examples):
            copies.merge(number, first_with.setdefault(("group", example.group), number))
        if copies.n_subsets == 1 and len({example.group for example in examples}) > 1:
            raise ValueError(
                "groups puts copies of an image into different groups, which joins them all, so "
                "none can be held out. Name each image's plate or patient, and not its annotator."
            )
        return _numbered([copies[tile.image] for tile in tiles])
    for number, example in enumerate(examples):  # augmented copies may share only their labels
        copies.merge(number, first_with.setdefault((hash(example.labels.tobytes()),), number))
    by_window = [(image, str(tile.window)) for image, tile in zip(by_image, tiles, strict=True)]
    candidates: list[Sequence[Hashable]] = [[copies[tile.image] for tile in tiles], by_image]
    keys = next((keys for keys in candidates if len(set(keys)) >= _ENOUGH_UNITS), by_window)
    return _numbered(keys)


def _numbered(keys: Sequence[Hashable]) -> list[int]:
    unit_of_key: dict[Hashable, int] = {}
    return [unit_of_key.setdefault(key, len(unit_of_key)) for key in keys]


def _class_counts(tiles: Sequence[Tile], examples: Sequence[Example]) -> np.ndarray:
    """(group, class)"""
    num_labels = max(int(example.labels.max()) for example in examples) + 1
    counts = np.zeros((max(tile.group for tile in tiles) + 1, num_labels))
    for tile in tiles:
        targets = examples[tile.image].targets(tile.window)
        counts[tile.group] += np.bincount(targets[targets >= 0], minlength=num_labels)
    return counts
