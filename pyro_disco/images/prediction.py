"""What a model says of one image. Labels, draws, measurements and scores all come from it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyro_disco.images.draws.noise import GumbelMax, SmoothNoise
from pyro_disco.images.draws.shared import UNLIKE_REMEDY, ImageErrors
from pyro_disco.images.io.image import Header
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.measurement import Measured
from pyro_disco.images.measures.scores import NUM_DRAWS, ImageScores, score_image

# Gives that many draws of indices.
Sampler = Callable[["Prediction", int, np.random.Generator], Iterable[np.ndarray]]


@dataclass
class Prediction:
    """The probabilities are computed at their first use, since not every sampler needs them."""

    name: str
    code: LabelCode
    header: Header
    image: np.ndarray  # (*shape, channel), as the model gets it
    given: np.ndarray  # (*shape) label indices, and −1 where unknown
    key: int  # of the image's content
    get_errors: Callable[["Prediction"], ImageErrors]
    get_seed: Callable[[], int]
    solve: Callable[[], np.ndarray]
    sampler: Sampler

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(*shape, L). They are all 0 at a pixel that has no class."""
        return self.solve()

    @cached_property
    def errors(self) -> ImageErrors:
        return self.get_errors(self)

    def errors_to_draw(self) -> ImageErrors:
        """A label image has no NaN to stand for a draw that is withheld."""
        if self.errors.is_too_unlike:
            raise ValueError(
                f"{self.name} is so unlike the training images that no draws of it can be trusted. "
                f"{UNLIKE_REMEDY}"
            )
        return self.errors

    @property
    def has_class(self) -> np.ndarray:
        return np.asarray(self.probabilities.any(-1))

    def labels(self) -> np.ndarray:
        """Each pixel's most probable, in the training labels' values."""
        return self.code.decode(np.where(self.has_class, self.probabilities.argmax(-1), -1))

    def draws(self, count: int) -> Iterable[np.ndarray]:
        """Label indices (*shape), one draw after another, with −1 where there is no class."""
        return self.sampler(self, count, np.random.default_rng([self.get_seed(), self.key]))

    def sample(self, count: int) -> np.ndarray:
        """(count, *shape) in the training labels' values."""
        self.errors_to_draw()
        indices = np.fromiter(self.draws(count), np.dtype((np.int16, self.given.shape)), count)
        return self.code.decode(indices)

    def score(self, truth: np.ndarray) -> ImageScores:
        scores = score_image(self.probabilities, truth, self.draws(NUM_DRAWS))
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
                factors = errors.factors(quantity, len(draws))[:, chosen]
        mean = draws[errors.are_moderate(len(draws))].mean(0)
        return Measured(draws, mean, errors.unlikeness, errors.is_too_unlike, factors)


def noise_sampler(noise: SmoothNoise) -> Sampler:
    def sample(
        prediction: Prediction, count: int, rng: np.random.Generator
    ) -> Iterable[np.ndarray]:
        errors = prediction.errors
        own = rng.spawn(1)[0].standard_normal((count, errors.num_labels))
        offsets = errors.offsets(errors.normals(count), own)
        draws = GumbelMax(prediction.probabilities).draws(noise, offsets, rng)
        if prediction.has_class.all():
            return draws
        classless = prediction.has_class.astype(np.int16) - 1
        return (draw | classless for draw in draws)

    return sample
