"""From images that were read to a prediction for each, given a model's probabilities."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from pyro_disco.images.base import ImageReader, Query, Unlikeness
from pyro_disco.images.corrections import spread_corrections
from pyro_disco.images.data.keys import group_keys
from pyro_disco.images.draws.correction import Correction
from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.draws.noise_fit import USUAL_NOISE
from pyro_disco.images.draws.objects import Parting
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import ImageErrors, SharedErrors
from pyro_disco.images.io.spacing import Spacings
from pyro_disco.images.io.stacks import Images, Results
from pyro_disco.images.measures.report import Report, empty_report
from pyro_disco.images.prediction import Prediction, Sampler, draw_by_noise
from pyro_disco.runtime.checks import new_rng
from pyro_disco.runtime.memory import check_fits, is_lack_of_memory

Solve = Callable[[Query], Iterable[np.ndarray]]  # gives (*shape, L) for each image


class ImagePredictor(ImageReader):
    _validation: Report = empty_report("An earlier release fitted this model. Fit it again.")
    _noise: SmoothNoise | None = None
    _parting: Parting | None = None
    _errors: SharedErrors | None = None
    _correction: Correction | None = None  # from adapt

    @abstractmethod
    def _clamped_marginals(self, query: Query) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for. No given label spreads."""

    def _labels(
        self, images: Images, given: Images | None, spacing: Spacings, solve: Solve | None = None
    ) -> Results:
        if empty := self._shape_if_empty(images):
            return self._no_labels(empty) if len(empty) > 1 else []
        query = self._read("images", images, given, spacing=spacing)
        return query.entries.like_input(list(map(Prediction.labels, self._predict(query, solve))))

    def _probabilities(
        self, images: Images, given: Images | None, spacing: Spacings, solve: Solve | None = None
    ) -> Results:
        empty = self._shape_if_empty(images)
        num_labels = len(self._code.reported)
        if empty:
            return np.empty((*empty, num_labels), np.float32) if len(empty) > 1 else []
        query = self._read("images", images, given, spacing=spacing)
        num_values = num_labels * sum(original.given.size for original in query.originals)
        num_copies = 2 if query.entries.form == "stack" else 1
        check_fits(4 * num_values * num_copies, "The probabilities", "Pass fewer images at a time.")
        return query.entries.like_input([one.probabilities for one in self._predict(query, solve)])

    def _drawing(self) -> Drawing:
        """With the usual noise, where nothing was held out."""
        aspect = self._profile.grid.aspect
        parting = (self._parting or Parting()) if self._code.are_objects else None
        return Drawing(replace(self._noise or USUAL_NOISE, aspect=aspect), parting)

    def _predict(self, query: Query, solve: Solve | None = None) -> Iterator[Prediction]:
        """Use each before the next, since small images are solved together."""
        marginals = enumerate(self._marginals(query, solve))

        def marginals_of(wanted: int) -> np.ndarray:
            return next(found for number, found in marginals if number == wanted)

        get_seed = cache(lambda: int(new_rng(self.random_state).integers(2**62)))
        for number, sampler in enumerate(self._samplers(query)):
            yield Prediction(
                self._code,
                query.originals[number],
                query.images[number],
                query.given[number],
                query.keys[number],
                self._drawing(),
                partial(self._errors_of, query.groups[number], query.unlikeness[number]),
                get_seed,
                partial(marginals_of, number),
                sampler,
                self._validation,
            )

    def _errors_of(self, group: int, unlikeness: Unlikeness, prediction: Prediction) -> ImageErrors:
        return ImageErrors(len(self._code.reported), self._errors, group, unlikeness.value)

    def _samplers(self, query: Query) -> list[Sampler]:
        """For each image."""
        return [draw_by_noise] * len(query.images)

    def _marginals(self, query: Query, solve: Solve | None) -> Iterator[np.ndarray]:
        """(*shape, L) for each image, computed when it is asked for."""

        def adapted(solver: Solve, some: Query) -> Iterable[np.ndarray]:
            return map(self._correction.apply, solver(some)) if self._correction else solver(some)

        clamped = partial(adapted, solve or self._clamped_marginals)

        def corrected(some: Query) -> Iterator[np.ndarray]:
            unknown = [np.broadcast_to(np.int16(-1), known.shape) for known in some.given]
            unaided = adapted(self._clamped_marginals, some._replace(given=unknown))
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
    model: ImagePredictor,
    images: Images,
    given: Images | None = None,
    group: str | None = None,
    spacing: Spacings = None,
) -> Iterator[Prediction]:
    query = model._read("images", images, given, spacing=spacing)
    return model._predict(query._replace(groups=group_keys(group, 1) * len(query.images)))
