"""Fit, adapt, predict and suggest what to label, once for both estimators of label images."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from pyro_disco.images.adaptation import heeding, new_examples, recalibrate, representatives
from pyro_disco.images.base import Unlikeness
from pyro_disco.images.data.keys import group_keys, key_of_image
from pyro_disco.images.data.likeness import Likeness
from pyro_disco.images.data.profile import InputProfile
from pyro_disco.images.data.training_set import Example, TrainingSet, collect
from pyro_disco.images.draws.calibration import Calibration, calibrate_own_draws
from pyro_disco.images.draws.correction import Correction
from pyro_disco.images.draws.held_out import Units
from pyro_disco.images.io.image import Layout
from pyro_disco.images.io.labelled import LabelledImages, Reading
from pyro_disco.images.io.spacing import Spacings
from pyro_disco.images.io.stacks import Images, Results, starts_with_volume
from pyro_disco.images.measurer import ImageMeasurer
from pyro_disco.images.prediction import Prediction
from pyro_disco.images.predictor import predict_each
from pyro_disco.images.suggestions import Suggestion, doubts_of, suggestion_for
from pyro_disco.runtime.checks import check_count, new_rng, warn
from pyro_disco.runtime.ranks import Ranks, Team


class Plan(NamedTuple):
    """What an estimator needs of its training images."""

    reading: Reading
    reach: int  # the least halo of a patch
    pixel_budget: Callable[[int, int], int]  # from the numbers of channels and classes
    settings: object  # which all ranks must share
    learns: bool = True  # and does not only calibrate


class ImageEstimator(ImageMeasurer):
    @abstractmethod
    def _plan(self, num_axes: int) -> Plan: ...

    @abstractmethod
    def _train(
        self, examples: TrainingSet, rng: np.random.Generator
    ) -> tuple[InputProfile, Calibration]:
        """Every rank passes a generator in the same state. A failure must change nothing."""

    def fit(
        self,
        images: Images,
        labels: Images,
        given: Images | None = None,
        *,
        groups: ArrayLike | None = None,
        spacing: Spacings = None,
        distributed: Ranks = None,
    ) -> Self:
        """Learn to label the pixels, and calibrate the draws on held-out images.

        :param images: each (H, W), or with channels last or first. One image, a stack, or a
            sequence of any sizes, which may be lazy.
        :param labels: (H, W) whole numbers for each image, with ``ignore_label`` where unknown. For
            several annotators, pass an image once with each of its masks.
        :param given: (H, W) for each image: the labels that will be known at prediction too, and
            ``ignore_label`` elsewhere.
        :param groups: a name for each image, such as its plate, patient or day. Whole groups are
            then held out, and the intervals are for a new group.
        :param spacing: between the pixels of arrays: one number or one for each axis, and then
            perhaps a unit, as in ``(3, 1, 1, "mm")``; or a list of such tuples. Files bring their
            own. Images of another spacing than the usual one of training are resampled.
        :param distributed: True, or a process group, to fit one field with the other ranks of
            ``torch.distributed``. Each passes its own images.
        """
        with Team.asked_for(distributed).at_work() as team, torch.enable_grad():
            with team.failing_together():
                self._check_options()
                num_axes = 3 if starts_with_volume(images) else self.spatial_dims
                plan = self._plan(num_axes)
                layout = Layout(num_axes, self.channel_axis)
                source = LabelledImages(images, labels, given, layout, plan.reading, spacing)
                keys = group_keys(groups, len(source.names))
            settings = (
                plan.settings,
                self.ignore_label,
                self.normalize,
                self.classes,
                self.objects,
                num_axes,
                groups is None,
            )
            team.require_same_settings(type(self).__name__, settings)
            if groups is not None and len(set().union(*team.gather(keys))) < 2:
                raise ValueError("groups names one group, so none can be held out. Leave it out.")
            rng = team.gather(new_rng(self.random_state))[0]
            # The ranks take different numbers of draws in reading, and must stay in step after it.
            options = self.classes, plan.pixel_budget, plan.reach, copy.deepcopy(rng)
            learnt_from: list[int] = []
            profile, calibration = self._train(
                _noted(collect(source, keys, *options), learnt_from), rng
            )
            learnt_from = sorted(set().union(*team.gather(learnt_from))) if plan.learns else []
        self._profile = replace(profile, learnt_from=tuple(learnt_from))
        self._calibrated(None, calibration)
        return self

    def adapt(
        self,
        images: Images,
        labels: Images,
        given: Images | None = None,
        *,
        spacing: Spacings = None,
    ) -> Self:
        """A new estimator, whose labels and intervals suit images like these few. This one stays.

        :param images: about five of a new batch, chosen at random or by :meth:`suggest_images`.
        :param labels: (H, W) for each image, with ``ignore_label`` where unknown.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        query = self._read("images", images, given, spacing=spacing, warns=False)
        truths = self._truths(labels, query)
        examples = new_examples(query, truths, self._code, self._profile.learnt_from)
        rng = new_rng(self.random_state)
        classes = self._code.reported
        earlier = Calibration(self._noise, self._validation, self._errors)
        twin = copy.deepcopy(self)
        twin._correction = twin._errors = None
        if self._reads_pictures():
            twin._profile = replace(self._profile, likeness=Likeness.of(query.images, query.keys))
        # Noise would break hard rules, so it is the last resort.
        if self._noise is None and not self._code.are_objects:
            own = twin._predict(query._replace(unlikeness=[Unlikeness("") for _ in truths]))
            units = Units(query.keys, len(set(query.keys)))
            scores = list(map(Prediction.score, own, truths))
            if calibration := calibrate_own_draws(scores, units, classes):
                return twin._calibrated(None, heeding(calibration, earlier))
        probabilities = twin._learn_more(examples, list(twin._marginals(query, None)), rng)
        aspect = self._profile.grid.aspect
        correction, calibration = recalibrate(examples, probabilities, classes, rng, aspect)
        return twin._calibrated(correction, heeding(calibration, earlier))

    def predict(
        self, images: Images, given: Images | None = None, *, spacing: Spacings = None
    ) -> Results:
        """(H, W) for each image: each pixel's most probable label, in the training labels' values.

        With ``objects``, it is the number of the pixel's object, or 0.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        return self._labels(images, given, spacing)

    def predict_proba(
        self, images: Images, given: Images | None = None, *, spacing: Spacings = None
    ) -> Results:
        """(H, W, L) for each image, in the order of ``classes_``.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        return self._probabilities(images, given, spacing)

    def suggest_labels(
        self,
        images: Images,
        given: Images | None = None,
        *,
        num_windows: int = 3,
        side: int = 32,
        spacing: Spacings = None,
    ) -> list[Suggestion]:
        """Which images are most worth labelling next, and where: the most doubtful come first.

        :param images: one image, a stack, or a sequence of any sizes.
        :param given: (H, W) for each image: the labels that you have, and ``ignore_label``
            elsewhere.
        :param num_windows: the most to suggest in each image.
        :param side: of a window, in pixels.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        check_count("num_windows", num_windows)
        check_count("side", side)
        if self._shape_if_empty(images):
            return []
        suggestions = [
            suggestion_for(number, prediction.probabilities, num_windows, side)
            for number, prediction in enumerate(predict_each(self, images, given, spacing=spacing))
        ]
        return sorted(suggestions, key=lambda suggestion: suggestion.doubt, reverse=True)

    def suggest_images(
        self,
        images: Images,
        count: int = 5,
        given: Images | None = None,
        *,
        spacing: Spacings = None,
    ) -> list[int]:
        """The numbers of the images to label for :meth:`adapt`: a fair sample, from easy to hard.

        :param images: the new batch: a stack, or a sequence of any sizes.
        :param count: how many you will label.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        check_count("count", count)
        if self._shape_if_empty(images):
            return []
        predictions = self._predict(
            self._read("images", images, given, spacing=spacing, warns=False)
        )
        doubts = [float(doubts_of(prediction.probabilities).mean()) for prediction in predictions]
        return representatives(doubts, count, new_rng(self.random_state))

    def _calibrated(self, correction: Correction | None, calibration: Calibration) -> Self:
        self._correction = correction
        self._noise, self._validation, self._errors, self._parting = calibration
        if failure := self._validation.failure():
            warn(failure)
        return self

    def _learn_more(
        self, examples: Sequence[Example], probabilities: list[np.ndarray], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Learn from the examples if that helps, and give each one's held-out probabilities."""
        return probabilities


def _noted(examples: TrainingSet, keys: list[int]) -> TrainingSet:
    """Add their keys, and keep no hold on them, since training lets go of them."""
    keys += [key_of_image(example.image) for example in examples.shared + examples.private]
    return examples


def rename_channels(model: ImageEstimator, names: Sequence[str]) -> None:
    """To what new files call them."""
    count = model._expectations().num_channels
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"The model takes {count} channels. Name each once, in their order.")
    model._profile = replace(model._profile, channels=tuple(names))
