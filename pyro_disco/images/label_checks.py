"""Refuse masks whose values seem to be no classes: numbers of objects, or strokes on a blank.

Naming the classes settles either doubt.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import ndimage
from scipy.stats import f as f_distribution

from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.survey import OBJECTS_REMEDY
from pyro_disco.images.no_data import filled
from pyro_disco.images.training_set import Example

_MOST_IMAGES = 12
_FEWEST_OBJECTS = 4  # if no number occurs in several images
_SURELY_OBJECTS = 40  # even if they touch
_LEAST_UNPAINTED = 0.6
_LEAST_PAINTED = 0.1  # a class's share of the painted pixels
_FAINT = 0.4  # in standard deviations
_ALONE = 0.85  # of what lies around a class of strokes is unpainted
_RIM = 3  # pixels
_ELONGATED = 4  # times as long as wide


def check_not_objects(examples: Sequence[Example], code: LabelCode) -> None:
    """Each object is one piece, and its number says nothing of how it looks."""
    if code.rounds_to or len(code.classes) < 3 or code.classes[0] != 0:
        return
    several = _some([example for example in examples if len(_numbers_in(example.labels)) > 1])
    if not several or np.mean([_are_single_pieces(example.labels) for example in several]) < 0.7:
        return
    numbers = [_numbers_in(example.labels) for example in several]
    counts = list(map(len, numbers))
    count_up = all(found[-1] == len(found) for found in numbers) and len(set(counts)) > 2
    stand_apart = np.mean([_share_touching(example.labels) for example in several]) < 0.5
    if not (stand_apart or count_up or max(counts) >= _SURELY_OBJECTS):
        return
    is_enough = len(several) >= 3 or len(code.classes) > _FEWEST_OBJECTS
    if is_enough and not _numbers_tell_looks(several, numbers):
        raise ValueError(
            "labels seems to give each object its own number, so the field would learn to tell "
            f"object 1 from object 2. If so, {OBJECTS_REMEDY}. If they are classes, name them "
            "with classes= or --classes."
        )


def check_not_strokes(examples: Sequence[Example], code: LabelCode) -> None:
    """An object differs from what lies around it, and a stroke within a region does not."""
    some = _some(examples)
    labels = np.concatenate([example.labels[example.labels >= 0] for example in some])
    counts = np.bincount(labels, minlength=len(code.classes))
    blank = int(counts.argmax())
    whites = (0xFFFFFF,) if code.is_colour else (255,) * (len(counts) > 2)
    is_blank = code.classes[blank] in (0, *whites) and code.ignore_label != 0
    if code.rounds_to or not is_blank or counts[blank] < _LEAST_UNPAINTED * len(labels):
        return
    painted = np.flatnonzero(counts > _LEAST_PAINTED * (len(labels) - counts[blank])).tolist()
    painted.remove(blank)
    features = [_features(example) for example in some]

    def looks(regions: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([f[region] for f, region in zip(features, regions, strict=True)])

    regions = {index: [example.labels == index for example in some] for index in [blank, *painted]}
    faint = []
    for index in painted:
        rims = [ndimage.binary_dilation(part, iterations=_RIM) & ~part for part in regions[index]]
        around = [rim & unpainted for rim, unpainted in zip(rims, regions[blank], strict=True)]
        stands_alone = len(looks(around)) > _ALONE * len(looks(rims))
        if stands_alone and _contrast(looks(regions[index]), looks(around)) < _FAINT:
            faint.append(index)
    are_thin = any(_is_elongated(regions[index]) for index in faint)
    if not faint or not (are_thin or len(faint) == len(painted) > 1):
        return
    # In an image that shows little of any class, everything looks like its surroundings.
    pairs = combinations(regions.values(), 2)
    if max(_contrast(looks(a), looks(b)) for a, b in pairs) > 2 * _FAINT:
        value = int(code.classes[blank])
        raise ValueError(
            f"labels seems to hold strokes: {code.values[faint[0]].tolist()} looks just like the "
            f"{code.values[blank].tolist()} around it. If that is unpainted, pass "
            f"ignore_label={value} or --ignore-label {value}, and paint the background too. If it "
            "is a class, name it with the others in classes= or --classes."
        )


def _some(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: 1 + len(examples) // _MOST_IMAGES]


def _features(example: Example) -> np.ndarray:
    """(*shape, feature): each channel's brightness and roughness."""
    image = np.nan_to_num(filled(example.image).astype(np.float32), posinf=0, neginf=0)
    smooth = ndimage.uniform_filter(image, 3, axes=tuple(range(example.labels.ndim)))
    return np.concatenate([image, abs(image - smooth)], -1)


def _contrast(first: np.ndarray, second: np.ndarray) -> float:
    if not len(first) or not len(second):
        return np.inf
    spreads = np.sqrt((first.var(0) + second.var(0)) / 2)
    return float((abs(first.mean(0) - second.mean(0)) / np.maximum(spreads, 1e-30)).max())


def _is_elongated(regions: list[np.ndarray]) -> bool:
    """Whether most of their pixels lie in long, thin pieces."""
    num_thin = 0
    for region in regions:
        pieces, count = ndimage.label(region, np.ones((3,) * region.ndim))
        depths = np.zeros(count + 1)
        np.maximum.at(depths, pieces, ndimage.distance_transform_edt(region))
        sizes = np.bincount(pieces.ravel())[1:]
        num_thin += sizes[sizes >= _ELONGATED * (2 * depths[1:] - 1) ** 2].sum()
    return bool(num_thin > np.sum([region.sum() for region in regions]) / 2)


def _numbers_in(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(labels[labels > 0]))


def _are_single_pieces(labels: np.ndarray) -> bool:
    neighbours = np.ones((3,) * labels.ndim)
    boxes = enumerate(ndimage.find_objects(labels.clip(min=0)), 1)
    pieces = [labels[box] == number for number, box in boxes if box]
    are_whole = [piece.sum() > 1 and ndimage.label(piece, neighbours)[1] == 1 for piece in pieces]
    return bool(np.mean(are_whole) > 0.8)


def _share_touching(labels: np.ndarray) -> float:
    touching = labels[(labels > 0) & (ndimage.maximum_filter(labels, 3) > labels)]
    return len(np.unique(touching)) / len(_numbers_in(labels))


def _numbers_tell_looks(examples: Sequence[Example], numbers: list[np.ndarray]) -> bool:
    """By an analysis of variance of each object's brightness, roughness and size."""
    rows = []
    for example, found in zip(examples, numbers, strict=True):
        planes = np.moveaxis(_features(example), -1, 0)
        means = [ndimage.mean(plane, example.labels, found) for plane in planes]
        sizes = np.bincount(example.labels[example.labels > 0])[found]
        looks = np.column_stack([*means, np.log(sizes)])
        rows.append(looks - looks.mean(0))
    looks = np.concatenate(rows)
    _, groups, counts = np.unique(np.concatenate(numbers), return_inverse=True, return_counts=True)
    num_free = len(looks) - len(counts) - len(examples) + 1
    if num_free < 1:
        return False
    centres = np.column_stack([np.bincount(groups, column) for column in looks.T]) / counts[:, None]
    between = (counts[:, None] * centres**2).sum(0)
    within = np.maximum(((looks - centres[groups]) ** 2).sum(0), 1e-12)
    ratios = between / (len(counts) - 1) / (within / num_free)
    is_clear = f_distribution.sf(ratios, len(counts) - 1, num_free) < 0.01 / looks.shape[1]
    return bool((is_clear & (between > within)).any())
