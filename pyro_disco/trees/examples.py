"""Keep as much of the training images as fits in memory, and pool some of it between the ranks."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pyro_disco.checks import warn
from pyro_disco.ranks import Team
from pyro_disco.trees.features.base import USUAL_REACH
from pyro_disco.trees.inputs import count_channels, with_channels
from pyro_disco.trees.labels import LabelCode
from pyro_disco.trees.patches import Patch, cut_into_patches, whole
from pyro_disco.trees.recipe import Recipe
from pyro_disco.trees.source import Source

_LARGEST_PATCH = 2**16  # pixels in its core
_ENOUGH_PATCHES = 100
_PATCHES_PER_CLASS = 8  # are kept first, so that a sample misses no rare class


class Example(NamedTuple):
    image: np.ndarray  # (*shape, channel)
    labels: np.ndarray  # indices, and −1 where unknown
    given: np.ndarray
    patch: Patch


class TrainingSet(NamedTuple):
    code: LabelCode
    shared: list[Example]  # every rank holds these, and the trees are grown on them
    private: list[Example]  # the rest of this rank's


class _Candidate(NamedTuple):
    number: int  # of its image
    patch: Patch
    classes: np.ndarray  # that it has targets of


def collect(source: Source, recipe: Recipe, ignore_label: int, team: Team, rng: np.random.Generator) -> TrainingSet:
    code = LabelCode.of(team.gather(source.values), ignore_label)
    with team.failing_together():
        budget = recipe.pixel_budget(source.image(0).shape[-1], len(code.classes)) // min(team.size, 2)
        share = budget // team.size  # of the shared half of the memory
        sizes = list(map(math.prod, source.shapes))
        if sum(sizes) <= share or (sum(sizes) <= budget and max(sizes) <= share // _PATCHES_PER_CLASS):
            chosen = [(number, whole(shape)) for number, shape in enumerate(source.shapes)]
        else:
            chosen = _choose_patches(source, code, budget, share, rng)
        examples = list(_read(source, code, chosen))
    count = max(team.gather(max((count_channels(example.image) for example in examples), default=1)))
    with team.failing_together():
        images = with_channels(
            [source.names[number] for number, _ in chosen], [own.image for own in examples], count, True
        )
    examples = [example._replace(image=image) for example, image in zip(examples, images, strict=True)]
    return TrainingSet(code, *_pool(examples, share, team, rng) if team.size > 1 else (examples, []))


def _pool(
    examples: list[Example], share: int, team: Team, rng: np.random.Generator
) -> tuple[list[Example], list[Example]]:
    offered = [
        _Candidate(number, own.patch, _target_classes(own.labels, own.given)) for number, own in enumerate(examples)
    ]
    pooled = {own.number for own in _draw(offered, share, rng)}
    shared = team.gather([examples[number] for number in sorted(pooled)])
    private = [example for number, example in enumerate(examples) if number not in pooled]
    return [example for part in shared for example in part], private


def _choose_patches(
    source: Source, code: LabelCode, budget: int, share: int, rng: np.random.Generator
) -> list[tuple[int, Patch]]:
    side = max(round(min(share / _ENOUGH_PATCHES, _LARGEST_PATCH) ** (1 / source.layout.num_axes)), 16)
    halo, candidates = max(source.features.reach, min(USUAL_REACH, side // 4)), []
    for number, shape in enumerate(source.shapes):
        truth, given = source.labels(number, code)
        for patch in cut_into_patches(shape, side, halo):
            if len(classes := _target_classes(truth[patch.core], given[patch.core])):
                candidates.append(_Candidate(number, patch, classes))
    chosen = _draw(candidates, budget, rng)
    if len(chosen) < len(candidates):
        warn(
            f"The training images do not fit in memory_gb, so the field learns from {len(chosen):,} of their "
            f"{len(candidates):,} labelled patches, drawn at random. Raise memory_gb to use more."
        )
    return [(own.number, own.patch) for own in chosen]


def _target_classes(truth: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(truth[(truth >= 0) & (given < 0)]))


def _draw(candidates: Sequence[_Candidate], budget: int, rng: np.random.Generator) -> list[_Candidate]:
    """A random choice within the budget of pixels, still in order. Each class gets its first few patches."""
    order, seen, turns = rng.permutation(len(candidates)), np.zeros(2**8, int), []
    for place in order:
        turns.append(seen[candidates[place].classes].min(initial=_PATCHES_PER_CLASS))
        seen[candidates[place].classes] += 1
    order = order[np.argsort(turns, kind="stable")]
    totals = np.cumsum([math.prod(candidates[place].patch.shape) for place in order])
    return [candidates[place] for place in np.sort(order[: max(int(np.searchsorted(totals, budget, "right")), 1)])]


def _read(source: Source, code: LabelCode, chosen: list[tuple[int, Patch]]) -> Iterator[Example]:
    """A halo is context alone, so it loses its labels. Patches are copies, which lets their image go."""
    for number, group in groupby(chosen, key=lambda choice: choice[0]):
        image, (truth, given) = source.image(number), source.labels(number, code)
        for _, patch in group:
            labels = np.full(patch.shape, -1, np.int16)
            labels[patch.inner] = truth[patch.core]
            yield Example(image[patch.window].copy(), labels, given[patch.window].copy(), patch)
