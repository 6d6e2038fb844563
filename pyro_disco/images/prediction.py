"""What a model says of one image. Labels, draws, measurements and scores all come from it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyro_disco.images.draws.fragments import Fragments
from pyro_disco.images.draws.objects import foreground_of
from pyro_disco.images.draws.samplers import Drawing
from pyro_disco.images.draws.shared import UNLIKE_REMEDY, ImageErrors
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.measurement import Measured
from pyro_disco.images.measures.report import Report
from pyro_disco.images.measures.scores import NUM_DRAWS, ImageScores, score_image
from pyro_disco.images.original import Original

# Gives that many draws of indices, on the model's grid.
Sampler = Callable[["Prediction", int, np.random.Generator], Iterable[np.ndarray]]


@dataclass
class Prediction:
    """The marginals are computed at their first use, since not every sampler needs them.

    They, the image and the given labels are on the model's grid. All else is on the image's own.
    """

    code: LabelCode
    original: Original
    image: np.ndarray  # (*shape, channel)
    given: np.ndarray  # (*shape) label indices, and −1 where unknown
    key: int  # of the image's content
    drawing: Drawing
    get_errors: Callable[["Prediction"], ImageErrors]
    get_seed: Callable[[], int]
    solve: Callable[[], np.ndarray]
    sampler: Sampler
    validation: Report

    @cached_property
    def marginals(self) -> np.ndarray:
        """(*shape, L). They are all 0 at a pixel that has no class."""
        return self.solve()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Of the classes that the user sees."""
        are_objects = self.code.are_objects
        return self.original.probabilities(
            foreground_of(self.marginals) if are_objects else self.marginals
        )

    @cached_property
    def fragments(self) -> Fragments | None:
        return self.drawing.parting and Fragments.of(self.marginals)

    @cached_property
    def errors(self) -> ImageErrors:
        return self.get_errors(self)

    def errors_to_draw(self) -> ImageErrors:
        """A label image has no NaN to stand for a draw that is withheld."""
        if self.errors.is_too_unlike:
            raise ValueError(
                f"{self.original.name} is so unlike the training images that no draws of it can be "
                f"trusted. {UNLIKE_REMEDY}"
            )
        return self.errors

    @cached_property
    def indices(self) -> np.ndarray:
        """Each pixel's most probable label, or its object's number; and −1 where it has none."""
        if self.drawing.parting and self.fragments:
            objects = self.drawing.parting.best_objects(self.marginals, self.fragments)
            return self.original.labels(np.where(self.marginals.any(-1), objects, np.int32(-1)))
        return np.where(self.probabilities.any(-1), self.probabilities.argmax(-1), -1)

    def labels(self) -> np.ndarray:
        """In the training labels' values."""
        return self.code.decode(self.indices)

    def draws(self, count: int) -> Iterable[np.ndarray]:
        """Indices (*shape), one draw after another, with −1 where there is no class."""
        rng = np.random.default_rng([self.get_seed(), self.key])
        return map(self.original.labels, self.sampler(self, count, rng))

    def sample(self, count: int) -> np.ndarray:
        """(count, *shape) in the training labels' values."""
        self.errors_to_draw()
        dtype = np.dtype(
            (np.int32 if self.code.are_objects else np.int16, self.original.given.shape)
        )
        return self.code.decode(np.fromiter(self.draws(count), dtype, count))

    def score(self, truth: np.ndarray) -> ImageScores:
        scores = score_image(
            self.probabilities, truth, self.draws(NUM_DRAWS), self.code.are_objects
        )
        factors = self.errors.factors("area", NUM_DRAWS)
        means = scores.areas[self.errors.are_moderate(NUM_DRAWS)].mean(0)
        return scores._replace(mean_areas=means, factors=factors, unlikeness=self.errors.unlikeness)

    def measured(self, draws: np.ndarray, quantity: object, chosen: int | slice) -> Measured:
        """:param draws: (draw, …) of the quantity, for the chosen classes."""
        errors = self.errors
        factors = None
        if errors.shared is not None:
            factors = np.ones(())
            if isinstance(quantity, str):
                kind = "count" if quantity == "count" else "area"
                factors = errors.factors(kind, len(draws))[:, chosen]
        mean = draws[errors.are_moderate(len(draws))].mean(0)
        is_withheld = self.is_withheld(of_counts=quantity == "count")
        return Measured(draws, mean, errors.unlikeness, is_withheld, factors)

    def is_withheld(self, of_counts: bool = False) -> bool:
        return self.errors.is_too_unlike or self.validation.withholds(of_counts)


def draw_by_noise(
    prediction: Prediction, count: int, rng: np.random.Generator
) -> Iterable[np.ndarray]:
    errors, marginals = prediction.errors, prediction.marginals
    own = rng.spawn(1)[0].standard_normal((count, marginals.shape[-1]))
    offsets = errors.offsets(errors.normals(count), own)
    draws = prediction.drawing.draws(marginals, offsets, rng, prediction.fragments)
    if (has_class := marginals.any(-1)).all():
        return draws
    classless = has_class.astype(np.int16) - 1
    return (draw | classless for draw in draws)
