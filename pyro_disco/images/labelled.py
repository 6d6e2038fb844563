"""The arguments of ``fit``, read one image at a time."""

import numpy as np

from pyro_disco.images.labels import LabelCode, read_indices
from pyro_disco.images.layout import Layout
from pyro_disco.images.masks import Mask, read_mask
from pyro_disco.images.pixels import Expectations, read_training_image
from pyro_disco.images.stacks import Images, check_one_each, shape_of, split
from pyro_disco.images.survey import Survey
from pyro_disco.runtime.checks import warn


class LabelledImages:
    """The arguments may be lazy sequences, so nothing that is read from them is kept."""

    def __init__(
        self,
        images: Images,
        labels: Images,
        given: Images | None,
        layout: Layout,
        expected: Expectations,
    ) -> None:
        self.layout = layout
        self._expected = expected
        # An image with more axes than one can have shows that the labels are a stack too.
        is_stack = len(getattr(images, "shape", ())) > layout.num_axes + 1
        is_stack &= getattr(images, "shape", ())[:1] == getattr(labels, "shape", (0,))[:1]
        self._labels = split("labels", labels, layout, False if is_stack else None)
        is_single = self._labels.is_single
        self._images = split("images", images, layout, is_single)
        self._given = None if given is None else split("given", given, layout, is_single)
        check_one_each(self._labels, self._images)
        check_one_each(self._given or self._labels, self._images)

        self.names = self._images.names
        self.shapes = []
        self.survey = Survey()
        for number in range(len(self.names)):
            mask = self._mask(number)
            self.shapes.append(mask.values.shape)
            self.survey.add(mask)
        if is_single:
            self._warn_if_columns()

    def image(self, number: int) -> np.ndarray:
        item = self._images.items[number]
        shape = self.shapes[number]
        return read_training_image(self.names[number], item, shape, self.layout, self._expected)

    def labels(self, number: int, code: LabelCode) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the true labels, and of the given ones."""
        truth = code.read(self._labels.names[number], self._mask(number))
        if truth.shape != self.shapes[number]:
            raise ValueError(
                f"labels[{number}] changed its shape between two reads. Give the same items every "
                "time."
            )
        given = read_indices(self._given, number, truth.shape, code)
        if ((truth != given) & (truth >= 0) & (given >= 0)).any():
            raise ValueError(
                f"given[{number}] contradicts labels[{number}]. It must hold true labels, and "
                "ignore_label elsewhere; it is not a mask."
            )
        return truth, given

    def _warn_if_columns(self) -> None:
        shape = shape_of(self._labels.items[0])
        if shape[self.layout.num_axes :] == (1,) and shape == shape_of(self._images.items[0]):
            warn(
                f"images and labels have shape {shape}, and are read as one image with one "
                "channel. If they are a stack of images one pixel wide, pass a list of each; if "
                "not, drop the last axis of labels."
            )

    def _mask(self, number: int) -> Mask:
        name = self._labels.names[number]
        return read_mask(name, self._labels.items[number], self.layout.num_axes)
