"""Read images together with their masks, one at a time."""

import zlib
from typing import Any

import numpy as np

from pyro_disco.images.io.channels import places_by_name
from pyro_disco.images.io.image import Header, Layout
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.masks import Mask, check_overlays, read_mask
from pyro_disco.images.io.pixels import Expectations, read_training_image
from pyro_disco.images.io.stacks import Entries, Images, check_one_each, split
from pyro_disco.images.io.survey import Survey, choose_code
from pyro_disco.runtime.ranks import current_team


class LabelledImages:
    """The arguments of ``fit``. They may be lazy, so nothing that is read from them is kept.

    :param keeps_channels: even an opaque alpha channel, and grey that is stored as RGB.
    """

    def __init__(
        self,
        images: Images,
        labels: Images,
        given: Images | None,
        layout: Layout,
        expected: Expectations,
        ignore_label: int,
        keeps_channels: bool,
    ) -> None:
        self.layout = layout
        self.keeps_channels = keeps_channels
        self.channels: tuple[str, ...] = ()  # the names in the first file that has any
        self._expected = expected
        self._ignore_label = ignore_label
        # An image with more axes than one can have shows that the labels are a stack too.
        is_stack = len(getattr(images, "shape", ())) > layout.num_axes + 1
        is_stack &= getattr(images, "shape", ())[:1] == getattr(labels, "shape", (0,))[:1]
        self._labels = split("labels", labels, layout, False if is_stack else None)
        self.shapes = []
        self._checksums: dict[int, int] = {}
        self._survey = Survey()
        for number, name in enumerate(self._labels.names):
            mask = self._mask(number)
            self.shapes.append(mask.values.shape)
            self._survey.add(name, mask)

        is_single = self._labels.is_single
        of_labels = layout._replace(label_shape=(len(self.shapes), *self.shapes[0]))
        self._images = split("images", images, of_labels, is_single)
        self._given = None if given is None else split("given", given, layout, is_single)
        check_one_each(self._labels, self._images)
        check_one_each(self._given or self._labels, self._images)
        self.names = self._images.names

    def choose_code(self, classes: Any) -> LabelCode:
        """From the masks of all ranks, each of which must ask."""
        team = current_team()
        code = choose_code(Survey.joined(team.gather(self._survey)), self._ignore_label, classes)
        if classes is None:
            return code
        is_seen = np.zeros(len(code.classes) + 1, bool)
        with team.failing_together():
            for number, name in enumerate(self._labels.names):
                is_seen[code.read(name, self._mask(number))] = True
        if len(unseen := code.values[~np.any(team.gather(is_seen), 0)[:-1]]):
            raise ValueError(
                f"classes lists {unseen.tolist()}, which no mask shows. Label some, or leave "
                "them out."
            )
        return code

    def image(self, number: int) -> np.ndarray:
        name = self.names[number]
        item = self._images.items[number]
        image, header = read_training_image(
            name, item, self.shapes[number], self.layout, self._expected, self.keeps_channels
        )
        if header.orientation != 1:
            check_overlays(self._labels.names[number], self._mask(number), header)
        self.channels = self.channels or header.channels
        if len(header.channels) != len(self.channels):
            return image  # without names, or with a number of channels that is refused later
        return image[..., places_by_name(name, header.channels, self.channels) or slice(None)]

    def labels(self, number: int, code: LabelCode) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the true labels, and of the given ones."""
        truth = code.read(self._labels.names[number], self._mask(number))
        given = read_indices(self._given, number, truth.shape, code, Header())
        if ((truth != given) & (truth >= 0) & (given >= 0)).any():
            raise ValueError(
                f"given[{number}] contradicts labels[{number}]. It must hold true labels, and "
                "ignore_label elsewhere; it is not a mask."
            )
        return truth, given

    def _mask(self, number: int) -> Mask:
        name, item = self._labels.names[number], self._labels.items[number]
        mask = read_mask(name, item, self.layout.num_axes, self._ignore_label)
        checksum = zlib.crc32(np.ascontiguousarray(mask.values).data, len(mask.values))
        if self._checksums.setdefault(number, checksum) != checksum:
            raise ValueError(
                f"{name} changed between two reads, as under random augmentation, so it may not "
                "match its image. Give the same items every time."
            )
        return mask


def read_indices(
    entries: Entries | None, number: int, shape: tuple[int, ...], code: LabelCode, image: Header
) -> np.ndarray:
    """The label indices of one image of this shape. Without ``entries``, all are unknown."""
    if entries is None:
        return np.broadcast_to(np.int16(-1), shape)
    name = entries.names[number]
    mask = read_mask(name, entries.items[number], len(shape), code.ignore_label)
    if mask.values.shape != shape:
        raise ValueError(
            f"{name} has shape {mask.values.shape}, but its image is {shape}. Pass one label for "
            "each pixel."
        )
    check_overlays(name, mask, image)
    return code.read(name, mask)
