"""Read the training images one at a time."""

from typing import Any

import numpy as np

from pyro_disco.trees.features.base import FeatureTests
from pyro_disco.trees.inputs import Layout, read_training_image, split
from pyro_disco.trees.labels import LabelCode, check_one_each, read_given, read_label_image


class Source:
    """The arguments of ``fit``, which may be lazy sequences. Nothing that is read from them is kept here."""

    def __init__(self, images: Any, labels: Any, given: Any, features: FeatureTests, layout: Layout) -> None:
        self._labels, self.features, self.layout = split("labels", labels, layout), features, layout
        is_single = self._labels.form == "single"
        self._images = split("images", images, layout, is_single)
        self._given = None if given is None else split("given", given, layout, is_single)
        check_one_each(self._labels, self._images)
        check_one_each(self._given or self._labels, self._images)
        self.names = self._images.names
        surveyed = [(own.shape, np.unique(own)) for own in map(self._label_values, range(len(self.names)))]
        self.shapes = [shape for shape, _ in surveyed]
        self.values = np.unique(np.concatenate([values for _, values in surveyed]))

    def image(self, number: int) -> np.ndarray:
        item = self._images.items[number]
        return read_training_image(self.names[number], item, self.shapes[number], self.features, self.layout)

    def labels(self, number: int, code: LabelCode) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the true labels, and of the given ones."""
        truth = code.encode(self._labels.names[number], self._label_values(number))
        if truth.shape != self.shapes[number]:
            raise ValueError(f"labels[{number}] changed its shape between two reads. Give the same items every time.")
        given = read_given(self._given, number, truth.shape, code)
        if ((truth != given) & (truth >= 0) & (given >= 0)).any():
            raise ValueError(
                f"given[{number}] contradicts labels[{number}]. It must hold true labels, and ignore_label elsewhere; "
                "it is not a mask."
            )
        return truth, given

    def _label_values(self, number: int) -> np.ndarray:
        return read_label_image(self._labels.names[number], self._labels.items[number], self.layout.num_axes)
