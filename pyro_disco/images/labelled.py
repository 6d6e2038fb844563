"""The arguments of ``fit``, read one image at a time."""

import numpy as np

from pyro_disco.images.labels import LabelCode, read_indices, read_label_image
from pyro_disco.images.pixels import read_training_image
from pyro_disco.images.stacks import Images, Layout, check_one_each, split


class LabelledImages:
    """The arguments may be lazy sequences, so nothing that is read from them is kept."""

    def __init__(
        self, images: Images, labels: Images, given: Images | None, layout: Layout, takes_nan: bool
    ) -> None:
        self.layout = layout
        self._takes_nan = takes_nan
        self._labels = split("labels", labels, layout)
        is_single = self._labels.is_single
        self._images = split("images", images, layout, is_single)
        self._given = None if given is None else split("given", given, layout, is_single)
        check_one_each(self._labels, self._images)
        check_one_each(self._given or self._labels, self._images)

        self.names = self._images.names
        self.shapes = []
        values = []
        for number in range(len(self.names)):
            own = self._label_values(number)
            self.shapes.append(own.shape)
            values.append(np.unique(own))
        self.values = np.unique(np.concatenate(values))

    def image(self, number: int) -> np.ndarray:
        item = self._images.items[number]
        shape = self.shapes[number]
        return read_training_image(self.names[number], item, shape, self.layout, self._takes_nan)

    def labels(self, number: int, code: LabelCode) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the true labels, and of the given ones."""
        truth = code.encode(self._labels.names[number], self._label_values(number))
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

    def _label_values(self, number: int) -> np.ndarray:
        name = self._labels.names[number]
        return read_label_image(name, self._labels.items[number], self.layout.num_axes)
