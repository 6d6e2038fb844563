"""Read images together with their masks, one at a time."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.images.io.channels import places_by_name
from pyro_disco.images.io.files import is_file, open_one
from pyro_disco.images.io.grid import Geometry, Grid
from pyro_disco.images.io.image import Header, Layout
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.masks import Mask, overlaid, read_mask
from pyro_disco.images.io.pixels import Expectations, read_training_image
from pyro_disco.images.io.spacing import Spacings, read_spacings
from pyro_disco.images.io.stacks import Entries, Images, check_one_each, split
from pyro_disco.images.io.survey import Survey, choose_code
from pyro_disco.runtime.ranks import current_team


class Reading(NamedTuple):
    """How an estimator wants its training images read."""

    expected: Expectations
    ignore_label: int = -1
    are_objects: bool = False
    keeps_channels: bool = False  # even an opaque alpha channel, and grey that is stored as RGB
    interpolates: bool = True  # as it cannot between categories
    turns_slices_first: bool = False


class Labels(NamedTuple):
    """Of one image, on the model's grid."""

    truth: np.ndarray  # indices, and −1 where unknown
    given: np.ndarray
    objects: np.ndarray | None  # their numbers


class LabelledImages:
    """The arguments of ``fit``. They may be lazy, so nothing that is read from them is kept."""

    def __init__(
        self,
        images: Images,
        labels: Images,
        given: Images | None,
        layout: Layout,
        reading: Reading,
        spacing: Spacings = None,
    ) -> None:
        check_may_be_given(given, reading.are_objects)
        self.layout = layout
        self.reading = reading
        self.channels: tuple[str, ...] = ()  # the names in the first file that has any
        # An image with more axes than one can have shows that the labels are a stack too.
        is_stack = len(getattr(images, "shape", ())) > layout.num_axes + 1
        is_stack &= getattr(images, "shape", ())[:1] == getattr(labels, "shape", (0,))[:1]
        self._labels = split("labels", labels, layout, False if is_stack else None)
        self._own_shapes = []
        self._checksums: dict[int, int] = {}
        self._survey = Survey()
        declare_directions = []
        for number, name in enumerate(self._labels.names):
            mask = self._stored_mask(number)
            self._own_shapes.append(mask.values.shape)
            declare_directions.append(bool(mask.header and mask.header.directions))
            if not reading.are_objects:
                self._survey.add(name, mask)

        is_single = self._labels.is_single
        of_labels = layout._replace(label_shape=(len(self._own_shapes), *self._own_shapes[0]))
        self._images = split("images", images, of_labels, is_single)
        self._given = None if given is None else split("given", given, layout, is_single)
        check_one_each(self._labels, self._images)
        check_one_each(self._given or self._labels, self._images)
        self.names = self._images.names
        self._headers = self._read_headers()
        for number in np.flatnonzero(declare_directions).tolist():
            self._own_shapes[number] = self._mask(number).values.shape
        told = read_spacings(spacing, len(self.names), layout.num_axes)
        self._geometries = list(map(Geometry.of, self.names, self._headers, told))

    def choose_grid(self) -> Grid:
        """From the images of all ranks, each of which must ask."""
        team = current_team()
        every = [image for share in team.gather(self._geometries) for image in share]
        grid = Grid.of(every, self.layout.num_axes, self.reading.turns_slices_first)
        with team.failing_together():
            self._regriddings = list(map(grid.regridding, self._geometries, self._own_shapes))
        self.shapes = [regridding.new for regridding in self._regriddings]
        return grid

    def choose_code(self, classes: Any) -> LabelCode:
        """From the masks of all ranks, each of which must ask."""
        team = current_team()
        ignore_label = self.reading.ignore_label
        if self.reading.are_objects:
            return LabelCode.of_objects(ignore_label)
        code = choose_code(Survey.joined(team.gather(self._survey)), ignore_label, classes)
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
        """On the grid that was chosen."""
        name = self.names[number]
        item = self._images.items[number]
        expected, keeps_channels = self.reading.expected, self.reading.keeps_channels
        shape = self._own_shapes[number]
        image, header = read_training_image(
            name, item, shape, self.layout, expected, keeps_channels
        )
        self.channels = self.channels or header.channels
        # Without names, or with a number of channels that is refused later, they go by place.
        if len(header.channels) == len(self.channels):
            image = image[..., places_by_name(name, header.channels, self.channels) or slice(None)]
        return self._regriddings[number].image(image, self.reading.interpolates)

    def labels(self, number: int, code: LabelCode) -> Labels:
        """On the grid that was chosen."""
        truth = code.read(self._labels.names[number], self._mask(number))
        given = read_indices(self._given, number, truth.shape, code, self._headers[number])
        if ((truth != given) & (truth >= 0) & (given >= 0)).any():
            raise ValueError(
                f"given[{number}] contradicts labels[{number}]. It must hold true labels, and "
                "ignore_label elsewhere; it is not a mask."
            )
        truth, given = map(self._regriddings[number].labels, (truth, given))
        return Labels(code.for_model(truth), given, truth if code.are_objects else None)

    def _read_headers(self) -> list[Header]:
        items = self._images.items
        headers = [Header()] * len(self.names)
        if isinstance(items, list | tuple) or is_file(items[0]):  # else it holds only arrays
            for number, (name, shape) in enumerate(zip(self.names, self._own_shapes, strict=True)):
                if is_file(item := items[number]):
                    layout = self.layout._replace(label_shape=(1, *shape))
                    headers[number] = open_one(name, item, layout).header
        return headers

    def _mask(self, number: int) -> Mask:
        name = self._labels.names[number]
        return overlaid(name, self._stored_mask(number), self._headers[number])

    def _stored_mask(self, number: int) -> Mask:
        name, item = self._labels.names[number], self._labels.items[number]
        mask = read_mask(name, item, self.layout.num_axes, self.reading.ignore_label)
        checksum = zlib.crc32(np.ascontiguousarray(mask.values).data, len(mask.values))
        if self._checksums.setdefault(number, checksum) != checksum:
            raise ValueError(
                f"{name} changed between two reads, as under random augmentation, so it may not "
                "match its image. Give the same items every time."
            )
        return mask


def check_may_be_given(given: Images | None, are_objects: bool) -> None:
    if given is not None and are_objects:
        raise ValueError(
            "given cannot go with objects=True, since some pixels of an object do not say where it "
            "ends. Leave it out, and pass corrected masks to fit() or adapt()."
        )


def read_indices(
    entries: Entries | None, number: int, shape: tuple[int, ...], code: LabelCode, image: Header
) -> np.ndarray:
    """The label indices of one image of this shape. Without ``entries``, all are unknown."""
    if entries is None:
        return np.broadcast_to(np.int16(-1), shape)
    name = entries.names[number]
    mask = overlaid(
        name, read_mask(name, entries.items[number], len(shape), code.ignore_label), image
    )
    if mask.values.shape != shape:
        raise ValueError(
            f"{name} has shape {mask.values.shape}, but its image is {shape}. Pass one label for "
            "each pixel."
        )
    return code.read(name, mask)
