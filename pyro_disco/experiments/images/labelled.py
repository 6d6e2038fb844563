"""Labelled images, and how predictions of them are scored and shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure

from pyro_disco import DecisionTreeField
from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.sources import DataError, read_arrays

Images = Sequence[np.ndarray]
Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Labelled:
    images: Images
    labels: Images  # from 0, and −1 where unknown
    given: Images | None = None

    @classmethod
    def read(cls, path: Path, part: str) -> "Labelled":
        images, labels = read_arrays(path, f"x_{part}", f"y_{part}")
        if (
            labels.ndim != 3
            or images.shape[:3] != labels.shape
            or len(labels) < 2
            or labels.dtype.kind not in "iu"
        ):
            raise DataError(
                f"{path} has x_{part} of shape {images.shape} and y_{part} of {labels.shape}. "
                "Expected two or more images (N, H, W, …) with integer labels (N, H, W)."
            )
        return cls(list(images), list(labels.astype(np.int16)))

    def __len__(self) -> int:
        return len(self.images)

    def select(self, numbers: Any) -> "Labelled":
        images = [self.images[n] for n in numbers]
        labels = [self.labels[n] for n in numbers]
        return Labelled(images, labels, self.given and [self.given[n] for n in numbers])

    def at_most(self, count: int | None) -> "Labelled":
        return self.select(
            np.linspace(0, len(self) - 1, min(count or len(self), len(self))).astype(int)
        )

    def hold_out(self) -> tuple["Labelled", "Labelled"]:
        """All but the last fifth, and that fifth."""
        first, last = map(self.select, np.split(np.arange(len(self)), [len(self) * 4 // 5]))
        return first, last

    def targets(self) -> list[np.ndarray]:
        """For each image, the pixels that are to be predicted."""
        return [
            (truth >= 0) & (self.given is None or self.given[n] < 0)
            for n, truth in enumerate(self.labels)
        ]

    def accuracy(
        self, predictions: Images, among: Callable[[np.ndarray], Any] = lambda truth: True
    ) -> Estimate:
        """In %, over the targets whose true labels ``among`` accepts."""
        masks = [
            mask & among(truth) for mask, truth in zip(self.targets(), self.labels, strict=True)
        ]
        hits = [
            (predicted == truth)[mask].sum()
            for predicted, truth, mask in zip(predictions, self.labels, masks, strict=True)
        ]
        return Estimate.ratio(100 * np.array(hits), [mask.sum() for mask in masks])

    def class_accuracy(self, predictions: Images) -> Estimate:
        """The mean over the classes of each one's accuracy."""
        classes = np.unique(np.concatenate([truth[truth >= 0] for truth in self.labels]))
        each = [self.accuracy(predictions, label.__eq__) for label in classes]
        return Estimate(
            float(np.mean([estimate.value for estimate in each])),
            np.mean([estimate.influences for estimate in each], 0),
        )

    def fit(self, field: DecisionTreeField) -> DecisionTreeField:
        return field.fit(self.images, self.labels, self.given)

    def best(self, settings: Sequence[Setting], predict: Callable[[Setting], Images]) -> Setting:
        """The setting whose predictions of these images are most accurate."""
        return (
            settings[0]
            if len(settings) == 1
            else max(settings, key=lambda setting: self.accuracy(predict(setting)).value)
        )


def gallery(
    columns: Mapping[str, Images], styles: Mapping[str, Any], style: Any, count: int = 5
) -> Figure:
    """A row for each of some images.

    ``style`` goes to imshow, unless ``styles`` names the column. −1 is blank.
    """
    total = len(next(iter(columns.values())))
    numbers = np.linspace(0, total - 1, min(count, total)).astype(int)
    figure = Figure(figsize=(1.7 * len(columns), 1.5 * len(numbers) + 0.8), layout="constrained")
    grid = figure.subplots(len(numbers), len(columns), squeeze=False)
    for column, (title, images) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title.replace(", ", ",\n", 1), fontsize=9)
        for axes, number in zip(column, numbers, strict=True):
            axes.imshow(
                np.ma.masked_less(images[number], 0),
                interpolation="none",
                **styles.get(title, style),
            )
            axes.set(xticks=[], yticks=[])
    return figure
