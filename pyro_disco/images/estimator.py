"""Fit, predict, sample, measure and evaluate, once for both estimators of label images."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from pyro_disco.images.base import ImageReader, Query
from pyro_disco.images.corrections import spread_corrections
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.data.training_set import TrainingSet, collect
from pyro_disco.images.draws.calibration import USUAL_NOISE, Calibration
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.io.image import Layout
from pyro_disco.images.io.labelled import LabelledImages
from pyro_disco.images.io.pixels import Expectations
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.measures.quantities import Measurement, Quantity, enough_draws, measurer
from pyro_disco.images.measures.report import Report, empty_report, report_on
from pyro_disco.images.prediction import Prediction, Sampler, noise_sampler
from pyro_disco.images.suggestions import Suggestion, suggestion_for
from pyro_disco.runtime.checks import check_count, new_rng, warn
from pyro_disco.runtime.memory import check_fits, is_lack_of_memory
from pyro_disco.runtime.ranks import Ranks, Team

Solve = Callable[[Query], Iterable[np.ndarray]]  # gives (*shape, L) for each image

OF_AN_EARLIER_RELEASE = empty_report("An earlier release fitted this model. Fit it again.")


class Plan(NamedTuple):
    """How an estimator wants its training images read."""

    expected: Expectations
    reach: int  # the least halo of a patch
    pixel_budget: Callable[[int, int], int]  # from the numbers of channels and classes
    settings: object  # which all ranks must share
    keeps_channels: bool = False  # even an opaque alpha channel, and grey that is stored as RGB


class ImageEstimator(ImageReader):
    _noise: SmoothNoise | None = None
    _validation: Report = OF_AN_EARLIER_RELEASE

    @abstractmethod
    def _plan(self) -> Plan: ...

    @abstractmethod
    def _train(
        self, examples: TrainingSet, rng: np.random.Generator
    ) -> tuple[InputProfile, Calibration]:
        """Every rank passes a generator in the same state. A failure must change nothing."""

    @abstractmethod
    def _clamped_marginals(self, query: Query) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for. No given label spreads."""

    @property
    def validation_(self) -> Report:
        """The :meth:`evaluate` report on the images that ``fit`` held out."""
        self._expectations()
        return self._validation

    def fit(
        self,
        images: Images,
        labels: Images,
        given: Images | None = None,
        *,
        distributed: Ranks = None,
    ) -> Self:
        """Learn to label the pixels, and calibrate the draws on held-out images.

        :param images: each (H, W), or with channels last or first. One image, a stack, or a
            sequence of any sizes, which may be lazy.
        :param labels: (H, W) whole numbers for each image, with ``ignore_label`` where unknown.
        :param given: (H, W) for each image: the labels that will be known at prediction too, and
            ``ignore_label`` elsewhere.
        :param distributed: True, or a process group, to fit one field with the other ranks of
            ``torch.distributed``. Each passes its own images.
        """
        with Team.asked_for(distributed).at_work() as team, torch.enable_grad():
            with team.failing_together():
                self._check_options()
                plan = self._plan()
                layout = Layout(self.spatial_dims, self.channel_axis)
                reading = layout, plan.expected, self.ignore_label, plan.keeps_channels
                source = LabelledImages(images, labels, given, *reading)
            settings = plan.settings, self.ignore_label, self.normalize, self.classes
            team.require_same_settings(type(self).__name__, settings)
            rng = team.gather(new_rng(self.random_state))[0]
            # The ranks take different numbers of draws in reading, and must stay in step after it.
            options = self.classes, plan.pixel_budget, plan.reach, copy.deepcopy(rng)
            self._profile, calibration = self._train(collect(source, *options), rng)
        self._noise, self._validation = calibration
        if failure := self._validation.failure():
            warn(failure)
        return self

    def predict(self, images: Images, given: Images | None = None) -> Results:
        """(H, W) for each image: each pixel's most probable label, in the training labels' values.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        return self._labels(images, given)

    def predict_proba(self, images: Images, given: Images | None = None) -> Results:
        """(H, W, L) for each image, in the order of ``classes_``.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        return self._probabilities(images, given)

    def sample(self, images: Images, num_samples: int, given: Images | None = None) -> Results:
        """(num_samples, H, W) for each image: independent draws, in the training labels' values.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param num_samples: how many draws of each image.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        check_count("num_samples", num_samples, minimum=0)
        if empty := self._shape_if_empty(images):
            return self._no_labels((0, num_samples, *empty[1:])) if len(empty) > 1 else []
        query = self._read("images", images, given)
        num_labels = num_samples * sum(labels_given.size for labels_given in query.given)
        size = num_labels * (2 * self._code.values[0].nbytes + 2)
        check_fits(size, "The draws", "Draw fewer at a time, or use measure(), which keeps none.")
        if self._validation.failure() or self._validation.is_empty:
            warn(self._validation.doubt())
        results = [prediction.sample(num_samples) for prediction in self._predict(query)]
        return query.entries.like_input(results)

    def measure(
        self,
        images: Images,
        quantity: Quantity = "area",
        level: float = 0.9,
        *,
        label: ArrayLike | None = None,
        given: Images | None = None,
        num_samples: int | None = None,
    ) -> Measurement:
        """A quantity of each image's labels: its ``draws``, ``mean``, ``low`` and ``high``.

        For N images and L classes, an area's ``draws`` are (N, num_samples, L), and the rest are
        (N, L). It warns unless the held-out images showed that such intervals hold.

        :param images: one image, a stack, or a sequence of any sizes.
        :param quantity: ``"area"``, each class's number of pixels; ``"count"``, its number of
            connected pieces, in which neighbours share a side; or a function from one label image
            (H, W), in the training labels' values, to a number or an array of a fixed shape.
        :param level: the chance that the interval is to hold the true value.
        :param label: one class to give the area or count of, in place of all.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param num_samples: the draws of each image; by default 199, or more for a high level.
        """
        self._expectations()
        num_samples = enough_draws(num_samples, level)
        of_draws = measurer(quantity, label, self._code)
        if self._shape_if_empty(images):
            shape = () if callable(quantity) or label is not None else (len(self._code.classes),)
            return Measurement.of(np.empty((0, num_samples, *shape)), 1, level)
        query = self._read("images", images, given)
        if doubt := self._validation.doubt(of_counts=quantity == "count"):
            warn(doubt)
        values = [of_draws(prediction.draws(num_samples)) for prediction in self._predict(query)]
        if query.entries.is_single:
            return Measurement.of(values[0], 0, level)
        return Measurement.of(np.stack(values), 1, level)

    def evaluate(self, images: Images, labels: Images, given: Images | None = None) -> Report:
        """Accuracy, IoU by class, Brier score, and how often 90% intervals hold the truth.

        :param images: that the model has not learned from: one, a stack, or a sequence.
        :param labels: (H, W) for each image, with ``ignore_label`` where unknown.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        """
        query = self._read("images", images, given)
        truths = self._read_labels("labels", labels, query)
        truths = [
            np.where(known < 0, truth, -1) for truth, known in zip(truths, query.given, strict=True)
        ]
        num_labelled = sum(bool((truth >= 0).any()) for truth in truths)
        if not num_labelled:
            raise ValueError("labels has no pixel to score: each is unknown or given. Label some.")
        scores = list(map(Prediction.score, self._predict(query), truths))
        return report_on(scores, self._code.classes, num_labelled)

    def suggest_labels(
        self, images: Images, given: Images | None = None, *, num_windows: int = 3, side: int = 32
    ) -> list[Suggestion]:
        """Which images are most worth labelling next, and where: the most doubtful come first.

        :param images: one image, a stack, or a sequence of any sizes.
        :param given: (H, W) for each image: the labels that you have, and ``ignore_label``
            elsewhere.
        :param num_windows: the most to suggest in each image.
        :param side: of a window, in pixels.
        """
        check_count("num_windows", num_windows)
        check_count("side", side)
        if self._shape_if_empty(images):
            return []
        suggestions = [
            suggestion_for(number, prediction.probabilities, num_windows, side)
            for number, prediction in enumerate(predict_each(self, images, given))
        ]
        return sorted(suggestions, key=lambda suggestion: suggestion.doubt, reverse=True)

    def _labels(self, images: Images, given: Images | None, solve: Solve | None = None) -> Results:
        if empty := self._shape_if_empty(images):
            return self._no_labels(empty) if len(empty) > 1 else []
        query = self._read("images", images, given)
        return query.entries.like_input(list(map(Prediction.labels, self._predict(query, solve))))

    def _probabilities(
        self, images: Images, given: Images | None, solve: Solve | None = None
    ) -> Results:
        empty = self._shape_if_empty(images)
        num_labels = len(self._code.classes)
        if empty:
            return np.empty((*empty, num_labels), np.float32) if len(empty) > 1 else []
        query = self._read("images", images, given)
        num_values = num_labels * sum(known.size for known in query.given)
        num_copies = 2 if query.entries.form == "stack" else 1
        check_fits(4 * num_values * num_copies, "The probabilities", "Pass fewer images at a time.")
        return query.entries.like_input(list(self._marginals(query, solve)))

    def _predict(self, query: Query, solve: Solve | None = None) -> Iterator[Prediction]:
        """Use each before the next, since small images are solved together."""
        marginals = enumerate(self._marginals(query, solve))

        def marginals_of(wanted: int) -> np.ndarray:
            return next(found for number, found in marginals if number == wanted)

        for number, sampler in enumerate(self._samplers(query)):
            header, given = query.headers[number], query.given[number]
            yield Prediction(self._code, header, given, partial(marginals_of, number), sampler)

    def _samplers(self, query: Query) -> list[Sampler]:
        """For each image."""
        get_rng = cache(partial(new_rng, self.random_state))
        return [noise_sampler(self._noise or USUAL_NOISE, get_rng)] * len(query.images)

    def _marginals(self, query: Query, solve: Solve | None) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for."""
        clamped = solve or self._clamped_marginals

        def corrected(some: Query) -> Iterator[np.ndarray]:
            unknown = [np.broadcast_to(np.int16(-1), known.shape) for known in some.given]
            unaided = self._clamped_marginals(some._replace(given=unknown))
            return map(spread_corrections, some.images, some.given, unaided, clamped(some))

        try:
            yield from query.solve_either(self._spreads(query), corrected, clamped)
        except RuntimeError as error:  # what a user's network needs cannot be known beforehand
            if not is_lack_of_memory(error):
                raise
            raise MemoryError("The model ran out of memory. Cut the image into tiles.") from error

    def _spreads(self, query: Query) -> np.ndarray:
        """For each image. Labels on most of it are no corrections: the rest is to be filled in."""
        shares = query.shares_given
        return self._profile.spreads_corrections & (shares > 0) & (shares < 0.5)

    def _no_labels(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._code.decode(np.empty(shape, int))


def predict_each(
    model: ImageEstimator, images: Images, given: Images | None = None
) -> Iterator[Prediction]:
    return model._predict(model._read("images", images, given))


def rename_channels(model: ImageEstimator, names: Sequence[str]) -> None:
    """To what new files call them."""
    count = model._expectations().num_channels
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"The model takes {count} channels. Name each once, in their order.")
    model._profile = replace(model._profile, channels=tuple(names))
