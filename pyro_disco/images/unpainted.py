"""Notice strokes whose unpainted surroundings count as a class."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import binary_dilation, binary_erosion, uniform_filter

from pyro_disco.images.labels import LabelCode
from pyro_disco.images.no_data import filled
from pyro_disco.images.training_set import Example
from pyro_disco.runtime.checks import warn

_LEAST_UNPAINTED = 0.75
_MOST_IMAGES = 12
_LEAST_PAINTED = 0.1  # a class's share of the painted pixels
_FAINT = 0.4  # in standard deviations


def warn_if_unpainted(examples: Sequence[Example], code: LabelCode) -> None:
    """An object differs from what lies around it, and a stroke within a region does not."""
    some = examples[:: 1 + len(examples) // _MOST_IMAGES]
    labels = np.concatenate([own.labels[own.labels >= 0] for own in some])
    counts = np.bincount(labels, minlength=len(code.classes))
    blank = int(counts.argmax())
    is_blank = code.classes[blank] in (0, 0xFFFFFF)
    if not is_blank or len(counts) < 3 or counts[blank] < _LEAST_UNPAINTED * len(labels):
        return
    num_painted = len(labels) - counts[blank]
    for index in np.flatnonzero(counts > _LEAST_PAINTED * num_painted).tolist():
        if index != blank and _contrast(some, index, blank) < _FAINT:
            value = int(code.classes[blank])
            warn(
                f"labels seems to hold strokes: class {code.values[index].tolist()} looks just "
                f"like the {code.values[blank].tolist()} around it, which counts as a class. If "
                f"that means unpainted, pass ignore_label={value}, or --ignore-label {value}."
            )
            return


def _contrast(examples: Sequence[Example], index: int, blank: int) -> float:
    """Between a class and its blank surroundings, in brightness or in texture."""
    inside = []
    around = []
    for example in examples:
        image = filled(example.image).astype(np.float32)
        axes = tuple(range(example.labels.ndim))
        roughness = abs(image - uniform_filter(image, 3, axes=axes))
        features = np.concatenate([image, roughness], -1)
        is_own = example.labels == index
        is_rim = is_own & ~binary_erosion(is_own, iterations=3)
        is_around = binary_dilation(is_own, iterations=3) & (example.labels == blank)
        inside.append(features[is_rim])
        around.append(features[is_around])
    first, second = np.concatenate(inside), np.concatenate(around)
    if not len(first) or not len(second):
        return np.inf
    spreads = np.sqrt((first.var(0) + second.var(0)) / 2)
    return float((abs(first.mean(0) - second.mean(0)) / np.maximum(spreads, 1e-30)).max())
