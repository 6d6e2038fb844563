"""Another tool's probability maps or masks, as a part.

Tools write these in several forms, and order the classes as they like. The labelled images show
which reading is meant.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, softmax

from pyro_disco.images.data.training_set import Example
from pyro_disco.images.draws.correction import fit_weights
from pyro_disco.images.draws.held_out import normalized
from pyro_disco.images.io.labels import MAX_CLASSES, LabelCode
from pyro_disco.images.io.no_data import lacks_data
from pyro_disco.images.io.objects import with_seams
from pyro_disco.runtime.checks import require
from pyro_disco.segmentation.parts.base import Arrays, Task
from pyro_disco.segmentation.scene import Scene

# Saved models rest on these. Blurs give a mask its doubt, which is greatest near an outline.
_BLURS = (0.0, 1.0, 2.0, 4.0, 8.0)
_LEAST_CHANCE = 1e-4
_FORMS = {
    "objects": "a mask in which 0 is the background",
    "numbers": "a mask that numbers the objects",
    "probabilities": "a map of probabilities",
    "logits": "a map of logits",
    "values": "a mask with a value for each class",
}
_FULL_SCALES = (1, 255, 65535)
_CLEARLY_BETTER = 0.9  # of an earlier form's Brier score
_PIXELS_TO_CHOOSE = 2**20
_MOST_LONE = 0.05  # of the objects' pixels
_FEW_SPECKS = 20


@dataclass(frozen=True)
class OtherTool:
    form: str
    values: tuple[float, ...]  # of a mask; or the one that stands for a probability of 1
    classes: tuple[int, ...] = ()  # of each of the form's planes
    weights: tuple[float, ...] = ()  # of each blur

    @classmethod
    def fit(cls, examples: Sequence[Example], code: LabelCode) -> "OtherTool":
        num_labels = len(code.classes)
        step = 1 + sum(example.labels.size for example in examples) // _PIXELS_TO_CHOOSE
        some = [example for example in examples if (example.targets() >= 0).any()][::step]
        best = None
        for tool in _tools(examples, code):
            terms = [_terms(tool.read("images", example.image)) for example in some]
            found = fit_weights(terms, [example.targets() for example in some])
            if best is None or found.brier < _CLEARLY_BETTER * best[1].brier:
                best = tool, found
        if best is None and code.are_objects:
            raise ValueError(
                "images do not show where objects touch. Pass masks that number the objects, or "
                "maps with channels for the background, the insides and the boundaries."
            )
        if best is None:
            raise ValueError(
                f"images show no probability or value for some of the {num_labels} classes in "
                "labels. Pass maps with a channel for each class, or masks with a value for each."
            )
        return replace(best[0], weights=tuple(best[1].weights.tolist()))

    def read(self, name: str, image: np.ndarray) -> np.ndarray:
        """(*shape, L): the tool's probability of each class, and NaN where it has no data."""
        planes = self._planes(name, image)
        chances = planes @ np.eye(max(self.classes) + 1, dtype=np.float32)[list(self.classes)]
        chances[lacks_data(image)] = np.nan
        return chances

    def logits(self, scene: Scene) -> np.ndarray:
        return _terms(scene.image) @ np.array(self.weights, np.float32)

    def save(self) -> tuple[dict[str, Any], Arrays]:
        return {"other_tool": vars(self)}, {}

    @classmethod
    def load(cls, task: Task, settings: dict[str, Any], arrays: Arrays) -> Self:
        saved = settings["other_tool"]
        values, weights = (tuple(map(float, saved[name])) for name in ("values", "weights"))
        tool = cls(saved["form"], values, tuple(map(int, saved["classes"])), weights)
        require(tool.form in _FORMS and set(tool.classes) == set(range(task.num_labels)), "form")
        require(values and len(weights) == len(_BLURS) and np.isfinite(weights).all(), "form")
        return tool

    def _planes(self, name: str, image: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(image, nan=self.values[0]).astype(np.float32)
        has_one = image.shape[-1] == 1
        if self.form == "logits":
            return _with_rest(expit(values)) if has_one else softmax(values, -1)
        is_whole = not (values % 1).any()
        if self.form == "values":
            planes = values == np.array(self.values, np.float32)
            is_read = planes.any(-1).all()
        elif self.form == "numbers":
            planes = with_seams(values[..., 0].astype(np.int32))[..., None] == np.arange(3)
            is_read = is_whole and _has_flat_objects(values)
        elif self.form == "objects":
            planes, is_read = _with_rest(values > 0), is_whole and _has_flat_objects(values)
        elif has_one:
            scale = {np.uint8: 255, np.uint16: 65535}.get(image.dtype.type, self.values[0])
            scale = 1 if values.max() <= 1 and (not is_whole or self.values[0] == 1) else scale
            planes = _with_rest(np.where(np.isnan(image), 0, values) / np.float32(scale))
            is_read = planes.min() > -_LEAST_CHANCE
        else:
            planes, is_read = normalized(values + np.float32(1e-12)), True
        if not is_read or (values.min() < 0 and self.form != "values"):
            raise ValueError(
                f"{name} has values from {values.min():.4g} to {values.max():.4g}, and is not "
                f"{_FORMS[self.form]}, as those of fit() were. Export it from the tool alike."
            )
        return planes.astype(np.float32)

    def _classes_of_planes(self, examples: Sequence[Example], count: int) -> tuple[int, ...]:
        """By their overlap. Each class gets a plane, and any that is left joins its commonest."""

        def overlaps_in(example: Example) -> np.ndarray:
            labels = example.targets()
            planes = self._planes("images", example.image)[labels >= 0]
            return planes.T @ np.eye(count)[labels[labels >= 0]]

        overlaps = np.sum(list(map(overlaps_in, examples)), 0)
        if len(overlaps) < count:
            return ()
        classes = overlaps.argmax(1)
        sizes = np.add.outer(overlaps.sum(1), overlaps.sum(0)) + 1e-9
        planes, own = linear_sum_assignment(overlaps / sizes, maximize=True)
        classes[planes] = own
        return tuple(classes.tolist())


def _tools(examples: Sequence[Example], code: LabelCode) -> Iterator[OtherTool]:
    for reading in _readings([example.image for example in examples]):
        if code.are_objects and reading.form == "objects":
            yield OtherTool("numbers", (0,), tuple(code.classes.tolist()))
        elif classes := reading._classes_of_planes(examples, len(code.classes)):
            yield replace(reading, classes=classes)


def _readings(images: Sequence[np.ndarray]) -> Iterator[OtherTool]:
    """All that fit the values, the plainest first."""
    found = np.unique(np.concatenate([np.unique(image) for image in images]).astype(float))
    found = found[~np.isnan(found)]
    is_mask = images[0].shape[-1] == 1 and not (found % 1).any()
    if is_mask and found[0] >= 0 and len(found) > 2 and all(map(_has_flat_objects, images)):
        yield OtherTool("objects", (0,))
    if is_mask and len(found) <= MAX_CLASSES // 4:
        yield OtherTool("values", tuple(found.tolist()))
    scales = [scale for scale in _FULL_SCALES if found[-1] <= scale + _LEAST_CHANCE]
    if found[0] >= 0 and scales and (len(found) > 2 or not is_mask):
        yield OtherTool("probabilities", (scales[0],))
    if found[0] < 0 or (found[-1] > 1 and (found % 1).any()):
        yield OtherTool("logits", (0,))


def _has_flat_objects(image: np.ndarray) -> bool:
    """In a map of whole numbers, many pixels on a slope are equal to none of their neighbours."""
    values = np.nan_to_num(image[..., 0])
    has_twin = np.zeros(values.shape, bool)
    for axis in range(values.ndim):
        along, found = values.swapaxes(axis, 0), has_twin.swapaxes(axis, 0)
        found[1:] |= along[1:] == along[:-1]
        found[:-1] |= along[1:] == along[:-1]
    num_lone = np.count_nonzero(values[~has_twin])
    return bool(num_lone <= max(_MOST_LONE * np.count_nonzero(values), _FEW_SPECKS))


def _with_rest(chances: np.ndarray) -> np.ndarray:
    return np.concatenate([1 - chances.astype(np.float32), chances], -1)


def _terms(chances: np.ndarray) -> np.ndarray:
    """(*shape, L, blur)"""
    axes = range(chances.ndim - 1)
    known = np.nan_to_num(chances, nan=1 / chances.shape[-1]).clip(0)
    blurred = [gaussian_filter(known, blur, axes=axes) for blur in _BLURS]
    return np.log(np.stack(blurred, -1) + np.float32(_LEAST_CHANCE))
