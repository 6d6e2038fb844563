"""Sample, measure and evaluate, once for both estimators of label images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pyro_disco.images.base import Query
from pyro_disco.images.io.spacing import Spacings
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.measures.measurement import NO_TOTALS, Measurement, measurement_of
from pyro_disco.images.measures.quantities import Quantity, enough_draws, measurer
from pyro_disco.images.measures.report import Report
from pyro_disco.images.measures.scores import missed_totals, report_on
from pyro_disco.images.object_table import columns_of_objects, describe_objects
from pyro_disco.images.original import Original
from pyro_disco.images.prediction import Prediction
from pyro_disco.images.predictor import ImagePredictor
from pyro_disco.runtime.checks import check_count, warn
from pyro_disco.runtime.memory import check_fits

if TYPE_CHECKING:
    import pandas as pd


class ImageMeasurer(ImagePredictor):
    @property
    def validation_(self) -> Report:
        """The :meth:`evaluate` report on the images that ``fit`` held out."""
        self._expectations()
        return self._validation

    def sample(
        self,
        images: Images,
        num_samples: int,
        given: Images | None = None,
        *,
        groups: ArrayLike | None = None,
        spacing: Spacings = None,
    ) -> Results:
        """(num_samples, H, W) for each image: draws, in the training labels' values.

        The k-th draws of all images, in all calls, are one joint draw. It refuses an image that is
        too unlike those of training.

        :param images: one image, a stack, or a sequence of any sizes. A list gives a list.
        :param num_samples: how many draws of each image.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param groups: a name for each image, as for :meth:`measure`.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        check_count("num_samples", num_samples, minimum=0)
        if empty := self._shape_if_empty(images):
            return self._no_labels((0, num_samples, *empty[1:])) if len(empty) > 1 else []
        query = self._read_grouped(images, given, groups, spacing, warns=False)
        num_labels = num_samples * sum(original.given.size for original in query.originals)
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
        groups: ArrayLike | None = None,
        spacing: Spacings = None,
    ) -> Measurement:
        """A quantity of each image's labels: its ``draws``, ``mean``, ``low`` and ``high``.

        For N images and L classes, an area's ``draws`` are (N, num_samples, L), and the rest are
        (N, L). The draws are joint over images and calls, so they may be summed and subtracted. It
        warns unless the held-out images showed that such intervals hold.

        :param images: one image, a stack, or a sequence of any sizes.
        :param quantity: ``"area"``, each class's number of pixels; ``"size"``, the same in
            physical units; ``"count"``, its number of objects, or without ``objects`` of pieces in
            which neighbours share a side; or a function from one label image (H, W), as ``sample``
            gives it, to a number or an array of a fixed shape. If the function needs a second
            argument, that is the image, (H, W) or (H, W, channels).
        :param level: the chance that the interval is to hold the true value.
        :param label: one class to give the area or count of, in place of all.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param num_samples: the draws of each image; by default 199, or more for a high level.
        :param groups: a name for each image, of the kind that ``fit`` got. Images of one name share
            an error, in all calls. Without it, all are of one new group.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        self._expectations()
        num_samples = enough_draws(num_samples, level)
        of_draws, chosen = measurer(quantity, label, self._code)
        if self._shape_if_empty(images):
            shape = () if callable(quantity) or label is not None else (len(self._code.reported),)
            nothing = {"unlikeness": np.empty(0), "_factors": np.ones(())}
            return Measurement.of(np.empty((0, num_samples, *shape)), 1, level, **nothing)
        query = self._read_grouped(images, given, groups, spacing)
        scales, unit = [1.0], ""
        if quantity == "size":
            length = unit_of_length(self, query.originals)
            spacings = [original.known_spacing(length) for original in query.originals]
            scales, unit = [one.pixel_size for one in spacings], spacings[0].unit_of_size
        if doubt := self._validation.doubt(of_counts=quantity == "count"):
            warn(doubt)
        measured = []
        for number, prediction in enumerate(self._predict(query)):
            draws = of_draws(prediction.draws(num_samples), prediction.original.pixels)
            draws = scales[number] * draws if quantity == "size" else draws
            measured.append(prediction.measured(draws, quantity, chosen))
        return measurement_of(measured, level, query.entries.is_single, unit)

    def measure_objects(
        self,
        images: Images,
        level: float = 0.9,
        *,
        num_samples: int | None = None,
        spacing: Spacings = None,
    ) -> "pd.DataFrame":
        """A row for each object that :meth:`predict` numbers, in each ``image``.

        ``chance`` is that a true object overlaps it by an IoU over 0.5. ``area_low`` to
        ``area_high`` is an interval for the area of that one, and ``size`` is the same in a
        physical ``unit``. The other columns are its centre along each axis, in pixels; its mean
        intensity in each channel; and ``touches_border``.

        :param images: one image, a stack, or a sequence of any sizes.
        :param level: the chance that an interval is to hold the true value.
        :param num_samples: the draws of each image; by default 199, or more for a high level.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        import pandas as pd  # it takes a while

        names = object_columns(self)
        num_samples = enough_draws(num_samples, level)
        if self._shape_if_empty(images):
            return pd.DataFrame(columns=["image", *names])
        query = self._read("images", images, None, spacing=spacing)
        if doubt := self._validation.doubt():
            warn(doubt)
        unit = unit_of_length(self, query.originals)
        by_image = []
        for number, prediction in enumerate(self._predict(query)):
            columns = describe_objects(prediction, prediction.draws(num_samples), level, unit)
            by_image.append([np.full(len(columns[0]), number), *columns])
        joined = map(np.concatenate, zip(*by_image, strict=True))
        return pd.DataFrame(dict(zip(["image", *names], joined, strict=True)))

    def evaluate(
        self,
        images: Images,
        labels: Images,
        given: Images | None = None,
        *,
        spacing: Spacings = None,
    ) -> Report:
        """Accuracy, IoU by class, Brier score, and how often 90% intervals hold the truth.

        :param images: that the model has not learned from: one, a stack, or a sequence.
        :param labels: (H, W) for each image, with ``ignore_label`` where unknown.
        :param given: (H, W) for each image: known labels, and ``ignore_label`` elsewhere.
        :param spacing: of the pixels of arrays, as for :meth:`fit`.
        """
        query = self._read("images", images, given, spacing=spacing, warns=False)
        truths = self._truths(labels, query)
        pairs = zip(query.keys, truths, strict=True)
        num_labelled = len({key for key, truth in pairs if (truth >= 0).any()})
        if not num_labelled:
            raise ValueError("labels has no pixel to score: each is unknown or given. Label some.")
        scores = list(map(Prediction.score, self._predict(query), truths))
        report = report_on(scores, self._code.reported, num_labelled, units=query.keys)
        return replace(report, missed_totals=missed_totals(scores, self._code.reported))

    def _read_grouped(
        self,
        images: Images,
        given: Images | None,
        groups: Any,
        spacing: Spacings,
        warns: bool = True,
    ) -> Query:
        query = self._read("images", images, given, groups, spacing=spacing, warns=warns)
        if groups is not None and (doubt := doubt_of_groups(self)):
            warn(doubt)
        return query


def doubt_of_groups(model: ImageMeasurer) -> str:
    if model._errors and model._errors.has_groups:
        return ""
    if model._correction:
        return (
            "This model was adapted to one batch, so its intervals leave out how groups differ. "
            "Adapt the first model to each group, and leave out groups= or --groups."
        )
    return (
        "This model has held out no groups, so its intervals leave out how they differ. Pass "
        "groups= to fit(), or --groups to pyro-disco fit."
    )


def unit_of_length(model: ImageMeasurer, images: Sequence[Original]) -> str:
    """The model's, so that all calls agree; or else that of the first image that has one."""
    spacings = model._profile.grid.spacing, *(image.spacing for image in images)
    return next((spacing.unit for spacing in spacings if spacing and spacing.unit), "")


def object_columns(model: ImageMeasurer) -> list[str]:
    expected = model._expectations()
    if not model._code.are_objects:
        raise ValueError(
            "This model knows classes, and no single objects. Fit one with objects=True or "
            "--objects, to masks that number the objects."
        )
    return columns_of_objects(expected.num_axes, model.channels_ or [""] * expected.num_channels)


def check_has_totals(model: ImageMeasurer) -> None:
    if model._errors is None:
        raise ValueError(NO_TOTALS)
