"""The options that the estimators of label images share, and how they read their arguments."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pyro_disco.images.channels import is_grey_as_rgb
from pyro_disco.images.experience import Experience
from pyro_disco.images.labelled import LabelledImages
from pyro_disco.images.labels import LabelCode, read_indices
from pyro_disco.images.layout import Layout
from pyro_disco.images.masks import read_whole_numbers
from pyro_disco.images.pixels import Expectations, read_new_images, shape_of_no_images
from pyro_disco.images.stacks import Entries, Images, check_one_each, split
from pyro_disco.images.training_set import TrainingSet, collect
from pyro_disco.runtime.checks import as_integers, check_count, check_positive, check_range, new_rng
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.runtime.ranks import current_team

Item = TypeVar("Item")


class Query(NamedTuple):
    """New images, read and checked."""

    entries: Entries
    images: list[np.ndarray]  # each (*shape, channel)
    given: list[np.ndarray]  # each (*shape): label indices, and −1 where unknown

    @property
    def shares_given(self) -> np.ndarray:
        return np.array([np.mean(own >= 0) for own in self.given])

    def solve_either(
        self,
        choices: np.ndarray,
        if_true: Callable[["Query"], Iterable[Item]],
        if_false: Callable[["Query"], Iterable[Item]],
    ) -> Iterator[Item]:
        """Each image's result in its own way, so that it does not depend on the other images."""
        results = {}
        for choice, solve in ((True, if_true), (False, if_false)):
            images = list(compress(self.images, choices == choice))
            given = list(compress(self.given, choices == choice))
            if images:
                results[choice] = iter(solve(self._replace(images=images, given=given)))
        for choice in choices:
            yield next(results[choice])


class ImageReader(nn.Module, ABC):
    ignore_label: int
    random_state: int | None
    progress: bool
    _code: LabelCode

    # Older pickles lack these.
    channel_axis: int | None = None
    spatial_dims: int = 2
    memory_gb: float = 4.0
    normalize: bool | None = None
    _experience: Experience = Experience()

    @abstractmethod
    def _expectations(self) -> Expectations:
        """Raises if the estimator is not fitted."""

    @abstractmethod
    def _expects_given(self) -> bool: ...

    @property
    def normalizes_(self) -> bool:
        """Whether each image is scaled by its own percentiles, as ``normalize`` asked or chose."""
        self._expectations()
        return self._experience.normalizes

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
        highest = len(self._code.classes) - 1
        check_range("indices", indices, -1, highest, "Pass places in classes_, or -1.")
        return self._code.decode(indices.cpu().numpy())

    def _check_shared_options(self) -> None:
        check_count("ignore_label", self.ignore_label, minimum=-(2**31))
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

    def _open(
        self, images: Images, labels: Images, given: Images | None, expected: Expectations
    ) -> LabelledImages:
        layout = Layout(self.spatial_dims, self.channel_axis)
        return LabelledImages(images, labels, given, layout, expected)

    def _training_rng(self) -> np.random.Generator:
        """In the same state on every rank."""
        return current_team().gather(new_rng(self.random_state))[0]

    def _collect(
        self,
        source: LabelledImages,
        pixel_budget: Callable[[int, int], int],
        reach: int,
        rng: np.random.Generator,
        keeps_channels: bool = False,
    ) -> TrainingSet:
        # The ranks take different numbers of draws here, and must stay in step afterwards.
        own_rng = copy.deepcopy(rng)
        return collect(source, self.ignore_label, pixel_budget, reach, own_rng, keeps_channels)

    def _read(self, name: str, images: Images, given: Images | None) -> Query:
        expected = self._expectations()
        if given is None and self._expects_given():
            raise ValueError(
                "This field was fitted with given=, and never learned to predict those pixels. "
                "Pass given here too; it may be ignore_label everywhere."
            )
        layout = self._fitted_layout()
        has_channels = expected.num_channels > 1 or is_grey_as_rgb(images)
        entries = split(name, images, layout, has_channels=has_channels)
        arrays = read_new_images(entries, layout, expected, self._experience)
        return Query(entries, arrays, self._read_labels("given", given, entries, arrays))

    def _read_batch(self, image: Images, given: Images | None) -> Query:
        query = self._read("image", image, given)
        if len({own.shape for own in query.images}) > 1:
            raise ValueError(
                "image lists images of different sizes. Call the field on each, or use predict()."
            )
        return query

    def _read_labels(
        self, name: str, labels: Images | None, entries: Entries, images: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The label indices of each image."""
        own = None
        if labels is not None:
            own = split(name, labels, self._fitted_layout(), entries.is_single)
            check_one_each(own, entries)
        return [
            read_indices(own, number, image.shape[:-1], self._code)
            for number, image in enumerate(images)
        ]

    def _shape_if_empty(self, images: Images) -> tuple[int, ...] | None:
        return shape_of_no_images(images, self._fitted_layout(), self._expectations().num_channels)

    def _fitted_layout(self) -> Layout:
        return Layout(self._expectations().num_axes, self.channel_axis, self._experience.shape)

    def _with_progress(self, results: Iterable[Item], title: str, total: int) -> Iterable[Item]:
        return progress_bar(results, title, show=self.progress, total=total, leave=False, delay=1)
