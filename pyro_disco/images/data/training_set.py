"""Keep as much of the training images as fits in memory, and pool some between the ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.data.exposure import levels_of, normalized
from pyro_disco.images.data.keys import NO_GROUP
from pyro_disco.images.data.patches import USUAL_REACH, Patch, Window, cut_into_patches, whole
from pyro_disco.images.io.channels import count_channels, with_channels
from pyro_disco.images.io.grid import UNKNOWN_GRID, Grid
from pyro_disco.images.io.labelled import LabelledImages
from pyro_disco.images.io.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.io.no_data import lacks_data
from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.ranks import current_team

_LARGEST_PATCH = 2**16  # pixels in its core
_SMALLEST_SIDE = 16
_ENOUGH_PATCHES = 100
_PLENTY = 300_000  # labelled pixels
_PATCHES_PER_CLASS = 8  # are kept first, so that a sample misses no rare class


class Example(NamedTuple):
    """A training image, or a patch of one."""

    image: np.ndarray  # (*shape, channel)
    labels: np.ndarray  # indices, and −1 where unknown
    given: np.ndarray
    patch: Patch
    levels: np.ndarray  # of the whole image's exposure
    group: int = NO_GROUP  # the key of the user's
    objects: np.ndarray | None = None  # their numbers

    def normalized(self) -> "Example":
        num_channels = self.image.shape[-1]
        is_widened_grey = num_channels > self.levels.shape[1]
        levels = self.levels[:, : 1 if is_widened_grey else num_channels]
        return self._replace(image=normalized(self.image, levels))

    def unlabelled_in_holes(self) -> "Example":
        return self._replace(labels=np.where(lacks_data(self.image), np.int16(-1), self.labels))

    def targets(self, window: Window = ()) -> np.ndarray:
        """The labels that are to be predicted, and −1 elsewhere."""
        return np.where(self.given[window] < 0, self.labels[window], np.int16(-1))

    def objects_in(self, window: Window) -> np.ndarray | None:
        return None if self.objects is None else self.objects[window]


class TrainingSet(NamedTuple):
    code: LabelCode
    shared: list[Example]  # every rank holds these
    private: list[Example]  # the rest of this rank's
    channels: tuple[str, ...] = ()  # their names, if the files gave any
    has_grey: bool = False  # among images in colour
    grid: Grid = UNKNOWN_GRID

    @property
    def is_scarce(self) -> bool:
        """Whether a model is likely to flatter the images that it learned from."""
        return sum(int((example.targets() >= 0).sum()) for example in self.shared) < _PLENTY

    @property
    def num_axes(self) -> int:
        return self.shared[0].labels.ndim

    @property
    def has_groups(self) -> bool:
        return self.shared[0].group != NO_GROUP

    def count_classes(self) -> np.ndarray:
        """(L,): the labelled pixels of each."""
        count = len(self.code.classes)
        labels = (example.labels[example.labels >= 0] for example in self.shared)
        return np.sum([np.bincount(known, minlength=count) for known in labels], 0)

    def map(self, change: Callable[[Example], Example]) -> "TrainingSet":
        shared = [change(example) for example in self.shared]
        return self._replace(shared=shared, private=[change(example) for example in self.private])

    def has_given(self) -> bool:
        """On any rank, all of which must ask."""
        on_this_rank = any((example.given >= 0).any() for example in self.shared + self.private)
        return any(current_team().gather(on_this_rank))

    def check_has_targets(self) -> None:
        check_has_targets(sum(int((example.targets() >= 0).any()) for example in self.shared))
        if self.code.are_objects and not np.add.reduceat(self.count_classes(), [0, 1]).all():
            raise ValueError("labels lacks objects or background. Number the first from 1, on 0.")


def check_has_targets(num_targets: int) -> None:
    if not num_targets:
        raise ValueError(
            "No labelled pixel is left to predict. Label pixels that are not NaN, and set given "
            "to ignore_label wherever it will be unknown."
        )


class _Choice(NamedTuple):
    number: int  # of its image
    patch: Patch


def collect(
    source: LabelledImages,
    groups: Sequence[int],
    classes: Any,
    pixel_budget: Callable[[int, int], int],
    reach: int,
    rng: np.random.Generator,
) -> TrainingSet:
    """Read whole images if they fit, and else a random choice of patches.

    :param pixel_budget: how many pixels fit in memory, given the numbers of channels and classes.
    :param reach: the least halo of a patch.
    """
    team = current_team()
    code = source.choose_code(classes)
    grid = source.choose_grid()
    with team.failing_together():
        num_channels = source.image(0).shape[-1]
    source.channels = next(filter(None, team.gather(source.channels)), ())
    with team.failing_together():
        budget = pixel_budget(num_channels, len(code.classes))
        if team.size > 1:
            budget //= 2  # the other half holds the pool
        pool_share = budget // team.size
        if _fit_whole(source.shapes, budget, pool_share):
            chosen = [_Choice(number, whole(shape)) for number, shape in enumerate(source.shapes)]
        else:
            chosen = _choose_patches(source, code, budget, pool_share, reach, rng)
        examples = list(_read(source, code, chosen))
    examples = [one._replace(group=groups[n]) for one, (n, _) in zip(examples, chosen, strict=True)]
    names = [source.names[choice.number] for choice in chosen]
    examples, has_grey = _with_common_channels(names, examples, source.reading.keeps_channels)
    shared, private = (examples, []) if team.size == 1 else _pool(examples, pool_share, rng)
    channels = _common_names(source.channels, shared[0].image.shape[-1] if shared else 0)
    return TrainingSet(code, shared, private, channels, has_grey, grid)


def _common_names(names: tuple[str, ...], num_channels: int) -> tuple[str, ...]:
    """Of the channels that are left. A rank may have met its first names after the others."""
    found = {found[:num_channels] for found in current_team().gather(names) if found}
    if len(found) > 1:
        raise ValueError(
            f"The ranks' images name their channels in the orders {sorted(found)}. Begin each "
            "rank's images with a file that has names."
        )
    return found.pop() if found else ()


def _fit_whole(shapes: Sequence[tuple[int, ...]], budget: int, pool_share: int) -> bool:
    sizes = [math.prod(shape) for shape in shapes]
    several_fit_the_pool = max(sizes) <= pool_share // _PATCHES_PER_CLASS
    return sum(sizes) <= pool_share or (sum(sizes) <= budget and several_fit_the_pool)


def _choose_patches(
    source: LabelledImages,
    code: LabelCode,
    budget: int,
    pool_share: int,
    reach: int,
    rng: np.random.Generator,
) -> list[_Choice]:
    patch_size = min(pool_share / _ENOUGH_PATCHES, _LARGEST_PATCH)
    side = max(round(patch_size ** (1 / source.layout.num_axes)), _SMALLEST_SIDE)
    halo = max(reach, min(USUAL_REACH, side // 4))
    candidates = []
    classes = []
    for number, shape in enumerate(source.shapes):
        truth, given, _ = source.labels(number, code)
        for patch in cut_into_patches(shape, side, halo):
            own_classes = _target_classes(truth[patch.core], given[patch.core])
            if len(own_classes):
                candidates.append(_Choice(number, patch))
                classes.append(own_classes)
    kept = _draw([choice.patch for choice in candidates], classes, budget, rng)
    if len(kept) < len(candidates):
        warn(
            f"The training images do not fit in memory_gb, so the field learns from {len(kept):,} "
            f"of their {len(candidates):,} labelled patches, drawn at random. Raise memory_gb to "
            "use more."
        )
    return [candidates[place] for place in kept]


def _target_classes(truth: np.ndarray, given: np.ndarray) -> np.ndarray:
    is_target = (truth >= 0) & (given < 0)
    return np.flatnonzero(np.bincount(truth[is_target]))


def _draw(
    patches: Sequence[Patch], classes: Sequence[np.ndarray], budget: int, rng: np.random.Generator
) -> list[int]:
    """Sorted places of random patches within a budget of pixels. Each class gets a few first."""
    order = rng.permutation(len(patches))
    times_seen = np.zeros(MAX_CLASSES, int)
    turns = []
    for place in order:
        turns.append(times_seen[classes[place]].min(initial=_PATCHES_PER_CLASS))
        times_seen[classes[place]] += 1
    order = order[np.argsort(turns, kind="stable")]
    totals = np.cumsum([patches[place].size for place in order])
    count = max(int(np.searchsorted(totals, budget, "right")), 1)
    return sorted(order[:count].tolist())


def _read(source: LabelledImages, code: LabelCode, chosen: list[_Choice]) -> Iterator[Example]:
    for number, choices in groupby(chosen, key=lambda choice: choice.number):
        image = source.image(number)
        truth, given, objects = source.labels(number, code)
        levels = levels_of(image)
        for _, patch in choices:
            # A halo is context alone, so it loses its labels. Copies let the whole image go.
            labels = np.full(patch.shape, -1, np.int16)
            labels[patch.inner] = truth[patch.core]
            window = patch.window
            example = Example(image[window].copy(), labels, given[window].copy(), patch, levels)
            yield example if objects is None else example._replace(objects=objects[window].copy())


def _with_common_channels(
    names: list[str], examples: list[Example], keeps_channels: bool
) -> tuple[list[Example], bool]:
    """And whether some are grey among others in colour."""
    team = current_team()
    images = [example.image for example in examples]
    counts = {image.shape[-1] if keeps_channels else count_channels(image) for image in images}
    counts = set.union(*team.gather(counts))
    count = max(counts, default=1)
    with team.failing_together():
        examples = [
            example._replace(image=with_channels(name, example.image, count, takes_grey=True))
            for name, example in zip(names, examples, strict=True)
        ]
    return examples, count == 3 and 1 in counts


def _pool(
    examples: list[Example], pool_share: int, rng: np.random.Generator
) -> tuple[list[Example], list[Example]]:
    patches = [example.patch for example in examples]
    classes = [_target_classes(example.labels, example.given) for example in examples]
    pooled = _draw(patches, classes, pool_share, rng)
    by_rank = current_team().gather([examples[place] for place in pooled])
    shared = [example for share in by_rank for example in share]
    private = [examples[place] for place in sorted(set(range(len(examples))) - set(pooled))]
    return shared, private
