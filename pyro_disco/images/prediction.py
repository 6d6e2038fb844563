"""What a model says of one image. Labels, draws, measurements and scores all come from it."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from pyro_disco.images.draws.noise import SmoothNoise
from pyro_disco.images.io.image import Header
from pyro_disco.images.io.labels import LabelCode
from pyro_disco.images.measures.report import NUM_DRAWS, ImageScores, score_image

Sampler = Callable[["Prediction", int], Iterable[np.ndarray]]  # gives that many draws of indices


class Prediction:
    """The probabilities are computed when they are first used, since not every sampler needs them.

    :param given: (*shape) label indices, and −1 where unknown.
    """

    def __init__(
        self,
        code: LabelCode,
        header: Header,
        given: np.ndarray,
        solve: Callable[[], np.ndarray],
        sampler: Sampler,
    ) -> None:
        self.code = code
        self.header = header
        self.given = given
        self._solve = solve
        self._sampler = sampler

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(*shape, L). They are all 0 at a pixel that has no class."""
        return self._solve()

    @property
    def has_class(self) -> np.ndarray:
        return np.asarray(self.probabilities.any(-1))

    def labels(self) -> np.ndarray:
        """Each pixel's most probable, in the training labels' values."""
        return self.code.decode(np.where(self.has_class, self.probabilities.argmax(-1), -1))

    def draws(self, count: int) -> Iterable[np.ndarray]:
        """Label indices (*shape), one draw after another, with −1 where there is no class."""
        return self._sampler(self, count)

    def sample(self, count: int) -> np.ndarray:
        """(count, *shape) in the training labels' values."""
        indices = np.fromiter(self.draws(count), np.dtype((np.int16, self.given.shape)), count)
        return self.code.decode(indices)

    def score(self, truth: np.ndarray) -> ImageScores:
        draws = self.draws(NUM_DRAWS)
        return score_image(self.probabilities, truth, draws)


def noise_sampler(noise: SmoothNoise, get_rng: Callable[[], np.random.Generator]) -> Sampler:
    def sample(prediction: Prediction, count: int) -> Iterable[np.ndarray]:
        rng = get_rng()
        classless = np.where(prediction.has_class, np.int16(0), np.int16(-1))
        return (draw | classless for draw in noise.draws(prediction.probabilities, count, rng))

    return sample
