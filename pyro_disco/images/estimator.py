"""What both estimators of label images do with their marginals: draw, measure and evaluate."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import tee

import numpy as np
from numpy.typing import ArrayLike

from pyro_disco.images.corrections import spread_corrections
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.measurement import Measurement, Quantity, enough_draws, measurer
from pyro_disco.images.noise import SmoothNoise
from pyro_disco.images.noise_fitting import USUAL_NOISE
from pyro_disco.images.reader import ImageReader, Query
from pyro_disco.images.report import NUM_DRAWS, Report, empty_report, examine, report_on
from pyro_disco.images.suggestions import Suggestion, suggestion_for
from pyro_disco.runtime.checks import check_count, new_rng, warn
from pyro_disco.runtime.memory import check_fits, is_lack_of_memory

OF_AN_EARLIER_RELEASE = empty_report("An earlier release fitted this model. Fit it again.")


class ImageEstimator(ImageReader):
    _noise: SmoothNoise | None = None
    _validation: Report = OF_AN_EARLIER_RELEASE

    @abstractmethod
    def _own_marginals(self, query: Query) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for. No given label spreads."""

    @property
    def validation_(self) -> Report:
        """The :meth:`evaluate` report on the images that ``fit`` held out."""
        self._expectations()
        return self._validation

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
        num_labels = num_samples * sum(own.size for own in query.given)
        size = num_labels * (2 * self._code.values[0].nbytes + 2)
        check_fits(size, "The draws", "Draw fewer at a time, or use measure(), which keeps none.")
        if self._validation.failure() or self._validation.is_empty:
            warn(self._validation.doubt())
        results = []
        all_draws = self._draws(query, self._marginals(query), num_samples)
        for draws, known in zip(all_draws, query.given, strict=True):
            indices = np.fromiter(draws, np.dtype((np.int16, known.shape)), num_samples)
            results.append(self._code.decode(indices))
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
        values = [of_draws(own) for own in self._draws(query, self._marginals(query), num_samples)]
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
            np.where(known < 0, own, -1) for own, known in zip(truths, query.given, strict=True)
        ]
        num_labelled = sum(bool((truth >= 0).any()) for truth in truths)
        if not num_labelled:
            raise ValueError("labels has no pixel to score: each is unknown or given. Label some.")
        marginals, to_draw_from = tee(self._marginals(query))
        draws = self._draws(query, to_draw_from, NUM_DRAWS)
        findings = list(map(examine, marginals, truths, draws))
        return report_on(findings, self._code.classes, num_labelled)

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
        marginals = self._marginals(self._read("images", images, given))
        suggestions = [
            suggestion_for(number, own, num_windows, side) for number, own in enumerate(marginals)
        ]
        return sorted(suggestions, key=lambda own: own.doubt, reverse=True)

    def _marginals(
        self, query: Query, solve: Callable[[Query], Iterable[np.ndarray]] | None = None
    ) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for."""
        clamped = solve or self._own_marginals

        def corrected(own: Query) -> Iterator[np.ndarray]:
            unknown = [np.broadcast_to(np.int16(-1), known.shape) for known in own.given]
            unaided = self._own_marginals(own._replace(given=unknown))
            return map(spread_corrections, own.images, own.given, unaided, clamped(own))

        return _naming_shortages(query.solve_either(self._spreads(query), corrected, clamped))

    def _spreads(self, query: Query) -> np.ndarray:
        """For each image. Labels on most of it are no corrections: the rest is to be filled in."""
        shares = query.shares_given
        return self._experience.spreads_corrections & (shares > 0) & (shares < 0.5)

    def _no_labels(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._code.decode(np.empty(shape, int))

    def _draws(
        self, query: Query, marginals: Iterator[np.ndarray], count: int
    ) -> Iterator[Iterable[np.ndarray]]:
        """For each image, its draws of label indices. A pixel that has no class gets −1."""
        noise = self._noise or USUAL_NOISE
        rng = new_rng(self.random_state)
        for probabilities in marginals:
            classless = np.where(probabilities.any(-1), np.int16(0), np.int16(-1))
            draws = noise.draws(probabilities, count, rng)
            yield (draw | classless for draw in draws)

    def _predictions(self, query: Query, marginals: Iterable[np.ndarray]) -> Results:
        """Each pixel's most probable label."""
        predictions = []
        for probabilities in marginals:
            indices = np.where(probabilities.any(-1), probabilities.argmax(-1), -1)
            predictions.append(self._code.decode(indices))
        return query.entries.like_input(predictions)

    def _probabilities(self, query: Query, marginals: Iterable[np.ndarray]) -> Results:
        num_values = len(self._code.classes) * sum(known.size for known in query.given)
        num_copies = 2 if query.entries.form == "stack" else 1
        check_fits(4 * num_values * num_copies, "The probabilities", "Pass fewer images at a time.")
        return query.entries.like_input(list(marginals))

    def _warn_if_dishonest(self) -> None:
        if failure := self._validation.failure():
            warn(failure)


def _naming_shortages(marginals: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """What a user's network needs cannot be known beforehand."""
    try:
        yield from marginals
    except RuntimeError as error:
        if not is_lack_of_memory(error):
            raise
        raise MemoryError("The model ran out of memory. Cut the image into tiles.") from error
