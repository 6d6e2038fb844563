"""Refuse masks whose values seem to be no classes: numbers of objects, or strokes on a blank.

Naming the classes settles either doubt.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import ndimage
from scipy.stats import f as f_distribution

from pyro_disco.images.data.training_set import Example
from pyro_disco.images.io.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.io.no_data import filled
from pyro_disco.images.io.survey import OBJECTS_REMEDY

_MOST_IMAGES = 12
_FEWEST_OBJECTS = 4  # if no number occurs in several images
_SURELY_OBJECTS = 40  # even if they touch
_LEAST_UNPAINTED = 0.5
_LEAST_PAINTED = 0.02  # a class's share of the painted pixels
_FAINT = 0.4  # in standard deviations
_ALONE = 0.85  # of what lies around a class of strokes is unpainted
_SAME_PLACE = 20  # the variance of places between numbers, over that within one
_RIM = 3  # pixels
_ELONGATED = 4  # times as long as wide


def check_not_objects(examples: Sequence[Example], code: LabelCode) -> None:
    """Each object is one piece, and its number says nothing of how it looks."""
    num_numbers = len(code.classes) - 1
    if code.rounds_to or code.are_objects or num_numbers < 2 or code.ignore_label == 0:
        return
    examples = _with_background_first(_some(examples, 4 * _MOST_IMAGES))
    num_sightings = sum(len(_numbers_in(example.labels)) for example in examples)
    are_unique = _FEWEST_OBJECTS <= num_sightings <= num_numbers
    some = _some([x for x in examples if len(_numbers_in(x.labels)) > (0 if are_unique else 1)])
    if not some or np.mean([_are_single_pieces(example.labels) for example in some]) < 0.7:
        return
    numbers = [_numbers_in(example.labels) for example in some]
    counts = list(map(len, numbers))
    are_many = max(counts) >= _FEWEST_OBJECTS
    count_up = all(found[-1] == len(found) for found in numbers) and len(set(counts)) > 2
    stand_apart = np.mean([_share_touching(example.labels) for example in some]) < 0.5
    if len(some) < 3:  # too few to compare
        are_objects = num_numbers >= (_FEWEST_OBJECTS if stand_apart else _SURELY_OBJECTS)
    else:
        are_objects = bool(stand_apart) or count_up or are_many
    # Many objects that are numbered row by row have their places too.
    if are_objects and not _numbers_tell_looks(some, numbers, not (are_many and stand_apart)):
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
    are_named = code.rounds_to or code.are_objects
    if are_named or not is_blank or counts[blank] < _LEAST_UNPAINTED * len(labels):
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


def _some(examples: Sequence[Example], count: int = _MOST_IMAGES) -> Sequence[Example]:
    return examples[:: 1 + len(examples) // count]


def _with_background_first(examples: Sequence[Example]) -> list[Example]:
    """The commonest class swaps its index with the first."""
    labels = np.concatenate([example.labels[example.labels >= 0] for example in examples])
    background = int(np.bincount(labels, minlength=1).argmax())
    indices = np.append(np.arange(MAX_CLASSES), -1).astype(np.int16)
    indices[[0, background]] = background, 0
    return [example._replace(labels=indices[example.labels]) for example in examples]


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


def _describe_objects(example: Example, numbers: np.ndarray) -> np.ndarray:
    """(object, feature): brightness, roughness, size, shape, and last the centre."""
    labels = example.labels.clip(min=0)
    means = [
        ndimage.mean(plane, labels, numbers) for plane in np.moveaxis(_features(example), -1, 0)
    ]
    sizes = np.bincount(labels.ravel())[numbers]
    boxes = [labels[box].shape for box in ndimage.find_objects(labels) if box]
    shapes = sizes / np.prod(boxes, 1), np.max(boxes, 1) / np.min(boxes, 1)
    centres = ndimage.center_of_mass(labels > 0, labels, numbers)
    return np.column_stack([*means, np.log(sizes), *shapes, centres])


def _numbers_tell_looks(
    examples: Sequence[Example], numbers: list[np.ndarray], counts_places: bool
) -> bool:
    """By an analysis of variance."""
    rows = map(_describe_objects, examples, numbers)
    looks = np.concatenate([row - row.mean(0) for row in rows])
    _, groups, counts = np.unique(np.concatenate(numbers), return_inverse=True, return_counts=True)
    num_free = len(looks) - len(counts) - len(examples) + 1
    if num_free < 1:
        return False
    centres = np.column_stack([np.bincount(groups, column) for column in looks.T]) / counts[:, None]
    between = (counts[:, None] * centres**2).sum(0)
    within = np.maximum(((looks - centres[groups]) ** 2).sum(0), 1e-12)
    ratios = between / (len(counts) - 1) / (within / num_free)
    is_clear = f_distribution.sf(ratios, len(counts) - 1, num_free) < 0.01 / looks.shape[1]
    least_ratios = np.ones(looks.shape[1])
    least_ratios[-examples[0].labels.ndim :] = _SAME_PLACE if counts_places else np.inf
    return bool((is_clear & (between > least_ratios * within)).any())
