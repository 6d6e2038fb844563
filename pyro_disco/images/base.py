"""The options that the estimators of label images share, and how they read their arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_disco.images.data.background import Background
from pyro_disco.images.data.keys import group_keys, key_of_image
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.draws.shared import TOO_UNLIKE, UNLIKE_REMEDY
from pyro_disco.images.io.channels import is_grey_as_rgb
from pyro_disco.images.io.grid import Geometry
from pyro_disco.images.io.image import Layout
from pyro_disco.images.io.labelled import check_may_be_given, read_indices
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.io.masks import read_whole_numbers
from pyro_disco.images.io.pixels import Expectations, read_new_image, shape_of_no_images
from pyro_disco.images.io.spacing import Spacings, read_spacings
from pyro_disco.images.io.stacks import Entries, Images, check_one_each, split
from pyro_disco.images.io.survey import read_classes
from pyro_disco.images.original import Original
from pyro_disco.runtime.checks import as_integers, check_count, check_positive, check_range, warn
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.pickling import PicklesAsStored
from pyro_disco.runtime.progress import progress_bar

Item = TypeVar("Item")

_TO_DRAW = 32  # bytes a pixel, for the noise and the labels
_LESS_AT_ONCE = "Pass fewer images at a time, or cut a huge one into tiles."


@dataclass
class Unlikeness:
    """The greatest that any check of an image has found. A model may add one as it predicts."""

    name: str  # of the image, if that is to be warned of
    value: float = np.nan

    def note(self, value: float) -> None:
        if self.name and value > TOO_UNLIKE and not self.value > TOO_UNLIKE:
            warn(
                f"{self.name} is so unlike the training images that its labels may be wrong, and "
                f"it gets no interval. {UNLIKE_REMEDY}"
            )
        self.value = float(np.fmax(self.value, value))


class Query(NamedTuple):
    """New images, read and checked."""

    entries: Entries
    images: list[np.ndarray]  # each (*shape, channel), on the model's grid
    given: list[np.ndarray]  # each (*shape): label indices, and −1 where unknown
    originals: list[Original]
    keys: list[int]  # of their content
    unlikeness: list[Unlikeness]
    groups: list[int]  # their keys

    def only(self, is_kept: np.ndarray) -> "Query":
        columns: tuple[list[Any], ...] = self[1:]
        return Query(self.entries, *(list(compress(column, is_kept)) for column in columns))

    @property
    def shares_given(self) -> np.ndarray:
        return np.array([np.mean(known >= 0) for known in self.given])

    def solve_either(
        self,
        choices: np.ndarray,
        if_true: Callable[["Query"], Iterable[Item]],
        if_false: Callable[["Query"], Iterable[Item]],
    ) -> Iterator[Item]:
        """Each image's result in its own way, so that it does not depend on the other images."""
        results = {}
        for choice, solve in ((True, if_true), (False, if_false)):
            if choice in choices:
                results[choice] = iter(solve(self.only(choices == choice)))
        for choice in choices:
            yield next(results[choice])


class ImageReader(PicklesAsStored, nn.Module, ABC):
    ignore_label: int
    random_state: int | None
    progress: bool
    _code: LabelCode

    # Older pickles lack these.
    channel_axis: int | None = None
    spatial_dims: int = 2
    memory_gb: float = 4.0
    normalize: bool | None = None
    classes: ArrayLike | None = None
    objects: bool = False
    _profile: InputProfile = InputProfile()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_experience" in state:  # in a pickle of 0.1
            state["_profile"] = state.pop("_experience")
        super().__setstate__(state)
        if (levels := self._profile.levels) and self._profile.normalizes:
            background = Background.of_levels(levels, self._expectations().num_channels)
            self._profile = replace(self._profile, background=background)

    @abstractmethod
    def _expectations(self) -> Expectations:
        """Raises if the estimator is not fitted."""

    @abstractmethod
    def _expects_given(self) -> bool: ...

    @abstractmethod
    def _reads_pictures(self) -> bool:
        """And not categories, depths or another tool's maps."""

    @abstractmethod
    def _working_bytes(self, num_pixels: int) -> int:
        """What the model needs to label an image, beside its results. The figures are measured."""

    @property
    def normalizes_(self) -> bool:
        """Whether each image is scaled by its own percentiles, as ``normalize`` asked or chose."""
        self._expectations()
        return self._profile.normalizes

    @property
    def channels_(self) -> tuple[str, ...]:
        """The names of the channels, in the order that arrays must have; or none."""
        self._expectations()
        return self._profile.channels

    @property
    def spacing_(self) -> tuple[Any, ...] | None:
        """The spacing to which images are resampled, as ``spacing=`` takes it; or None."""
        self._expectations()
        spacing = self._profile.grid.spacing
        return spacing and (*spacing.steps, *[spacing.unit] * bool(spacing.unit))

    def encode(self, labels: ArrayLike | Tensor) -> Tensor:
        """Label values as int64 indices into ``classes_``, with −1 for ``ignore_label``.

        :param labels: of any shape, with the values of the training labels.
        """
        self._expectations()
        values = read_whole_numbers("labels", labels)
        return torch.from_numpy(self._code.encode("labels", values)).long()

    def decode(self, indices: ArrayLike | Tensor) -> np.ndarray:
        """The reverse of :meth:`encode`.

        :param indices: of any shape, with places in ``classes_``, or −1 for ``ignore_label``.
        """
        self._expectations()
        indices = as_integers("indices", indices)
        highest = 2**31 - 2 if self._code.are_objects else len(self._code.classes) - 1
        check_range("indices", indices, -1, highest, "Pass places in classes_, or -1.")
        return self._code.decode(indices.cpu().numpy())

    def _check_options(self) -> None:
        check_count("ignore_label", self.ignore_label, minimum=-(2**31))
        if self.classes is not None:
            read_classes(self.classes, self.ignore_label)
        if self.objects not in (True, False):
            raise ValueError(f"objects must be True or False, not {self.objects!r}.")
        if self.objects and (self.classes is not None or self.ignore_label in (0, 1)):
            raise ValueError(
                "With objects, 0 is the background and 1 the class of all objects. Leave out "
                "classes, and give unknown pixels another ignore_label."
            )
        if self.channel_axis not in (None, 0, -1):
            raise ValueError(
                f"channel_axis must be 0, -1 or None, not {self.channel_axis!r}. It counts within "
                "one image."
            )
        if self.random_state is not None:
            check_count("random_state", self.random_state, minimum=0)
        if self.normalize not in (None, True, False):
            raise ValueError(f"normalize must be True, False or None, not {self.normalize!r}.")
        check_count("spatial_dims", self.spatial_dims, 2, 3)
        check_positive("memory_gb", self.memory_gb)

    def _read(
        self,
        name: str,
        images: Images,
        given: Images | None,
        groups: Any = None,
        *,
        spacing: Spacings = None,
        warns: bool = True,
    ) -> Query:
        expected = self._expectations()
        check_may_be_given(given, self._code.are_objects)
        if given is None and self._expects_given():
            raise ValueError(
                "This field was fitted with given=, and never learned to predict those pixels. "
                "Pass given here too; it may be ignore_label everywhere."
            )
        layout = self._fitted_layout()
        has_channels = expected.num_channels > 1 or is_grey_as_rgb(images)
        entries = split(name, images, layout, has_channels=has_channels)
        profile = self._profile
        query = Query(entries, [], [], [], [], [], group_keys(groups, len(entries.names)))
        spacings = read_spacings(spacing, len(entries.names), layout.num_axes)
        known = self._split_labels("given", given, entries)
        size_of_labels = 0
        for number, title in enumerate(entries.names):
            item = entries.items[number]
            pixels, header = read_new_image(
                title, item, layout, expected, profile.channels, profile.takes_grey
            )
            shape = pixels.shape[:-1]
            geometry = Geometry.of(title, header, spacings[number])
            regridding = profile.grid.regridding(geometry, shape)
            size = max(math.prod(shape), math.prod(regridding.new))
            size_of_labels += size * self._code.values[0].nbytes
            needed = self._working_bytes(size) + size * (8 * len(self._code.classes) + _TO_DRAW)
            check_fits(needed + size_of_labels, f"Labelling {title}", _LESS_AT_ONCE)
            own = read_indices(known, number, shape, self._code, header)
            query.originals.append(
                Original(title, pixels, header, geometry.spacing, regridding, own)
            )
            query.given.append(regridding.labels(own))
            image = regridding.image(pixels, self._reads_pictures())
            query.keys.append(self._key_of(title, image))
            query.images.append(image := self._prepared(title, image))
            query.unlikeness.append(Unlikeness(title if warns else ""))
            query.unlikeness[-1].note(profile.unlikeness(image))
        return query

    def _key_of(self, name: str, image: np.ndarray) -> int:
        return key_of_image(image)

    def _prepared(self, name: str, image: np.ndarray) -> np.ndarray:
        """As the model takes it."""
        image = self._profile.prepared(name, image)
        self._expectations().check(name, image)
        self._profile.check(name, image)
        return image

    def _read_batch(
        self, image: Images, given: Images | None, spacing: Spacings, warns: bool = True
    ) -> Query:
        query = self._read("image", image, given, spacing=spacing, warns=warns)
        if len({original.pixels.shape for original in query.originals}) > 1:
            raise ValueError(
                "image lists images of different sizes. Call the field on each, or use predict()."
            )
        return query

    def _split_labels(self, name: str, labels: Images | None, images: Entries) -> Entries | None:
        if labels is None:
            return None
        layout = self._fitted_layout()._replace(num_channels=None)
        entries = split(name, labels, layout, images.is_single)
        check_one_each(entries, images)
        return entries

    def _truths(self, labels: Images, query: Query) -> list[np.ndarray]:
        """The indices that are to be predicted, on each image's own grid."""
        entries = self._split_labels("labels", labels, query.entries)
        truths = []
        for number, original in enumerate(query.originals):
            truth = read_indices(entries, number, original.given.shape, self._code, original.header)
            truths.append(np.where(original.given < 0, truth, np.int16(-1)))
        return truths

    def _shape_if_empty(self, images: Images) -> tuple[int, ...] | None:
        return shape_of_no_images(images, self._fitted_layout(), self._expectations().num_channels)

    def _fitted_layout(self) -> Layout:
        expected = self._expectations()
        shape = None if self._profile.grid.first_axis else self._profile.shape
        return Layout(expected.num_axes, self.channel_axis, shape, expected.num_channels)

    def _with_progress(self, results: Iterable[Item], title: str, total: int) -> Iterable[Item]:
        return progress_bar(results, title, show=self.progress, total=total, leave=False, delay=1)
